"""What `--help` prints. typer's own page names Python types, such as `<bool>`, and wraps the examples."""

from collections import defaultdict
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text
from typer.core import TyperArgument, TyperCommand, TyperGroup

# Longer flags go on in the next line, so that one of them doesn't squeeze every description.
_WIDEST_FLAG = 30


class HelpfulCommand(TyperCommand):
    """A command whose `epilog` holds its examples, one a line."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [param for param in self.params if isinstance(param, TyperArgument)]
        return ["[OPTIONS]", *(f"{one.metavar}" if one.required else f"[{one.metavar}]" for one in arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _print_page(self, ctx, {})


class HelpfulGroup(TyperGroup):
    """The command that holds the others."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _print_page(self, ctx, {name: command.help or "" for name, command in self.commands.items()})


def _print_page(command: TyperCommand | TyperGroup, context: Any, commands: dict[str, str]) -> None:
    sections: dict[str, list[tuple[Text, Text]]] = defaultdict(list)
    for name, summary in commands.items():
        sections["Commands"].append((Text(name, "cyan"), Text(summary)))
    for param in command.get_params(context):
        if isinstance(param, TyperArgument):
            sections["Arguments"].append((Text(param.metavar or "", "yellow"), Text(param.help or "")))
        else:
            # In older releases of typer, `--help` itself is click's option, which has no panel.
            sections[getattr(param, "rich_help_panel", None) or "Options"].append(_row(param))

    console = Console(highlight=False)
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    console.print(Text.assemble(("Usage: ", "bold"), usage, "\n\n", command.help or ""), soft_wrap=True)
    width = min(_WIDEST_FLAG, max(len(name) for rows in sections.values() for name, _ in rows))
    for title, rows in sections.items():
        table = Table.grid(padding=(0, 2))
        table.add_column(width=width, overflow="fold")
        table.add_column(overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.print(Text(f"\n{title}:", "bold"), Padding.indent(table, 2))
    examples = (command.epilog or "").splitlines()
    console.print(Text("\nExamples:" if len(examples) > 1 else "\nExample:", "bold"))
    for example in examples:
        console.print(Text(f"  {example}"), soft_wrap=True)  # whole, so that it can be copied


def _row(option: Any) -> tuple[Text, Text]:
    """An option's flags with the name of its value, and its description."""
    flags = Text(", ".join([*sorted(option.opts, key=len), *option.secondary_opts]), "cyan")
    notes = ["required"] if option.required else []
    if not option.is_flag:
        flags.append(" " + (option.metavar or option.opts[0].rpartition("-")[2].upper()), "yellow")
        notes += [] if option.required or option.default is None else [f"default: {option.default}"]
    elif option.secondary_opts:
        notes.append(f"default: {(option.opts if option.default else option.secondary_opts)[0]}")
    notes += [f"${option.envvar}"] if option.envvar else []
    return flags, Text.assemble(option.help or "", (f" [{'; '.join(notes)}]" if notes else "", "dim"))
