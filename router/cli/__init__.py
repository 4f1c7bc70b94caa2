"""The `thinkroute` command. Nothing here imports transformers or torch until a command needs them."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from thinkroute.router.cli.check import check
from thinkroute.router.cli.dialects import detect, dialects
from thinkroute.router.cli.help import HelpfulCommand, HelpfulGroup
from thinkroute.router.cli.inspect import inspect
from thinkroute.router.cli.parse import parse
from thinkroute.router.cli.route import route
from thinkroute.router.cli.serve import serve
from thinkroute.router.cli.text import visible
from thinkroute.router.cli.watch import watch
from thinkroute.schemas import ThinkrouteError

# Every command, with the examples that end its help.
EXAMPLES: dict[Callable[..., None], tuple[str, ...]] = {
    parse: (
        "printf '<think>2 + 2.</think>Four.' | thinkroute parse --dialect qwen3",
        "thinkroute parse --jsonl --dialect qwen3 outputs.jsonl > turns.jsonl",
    ),
    route: ("thinkroute route recordings/*.jsonl", "thinkroute route --raw examples/one-call.jsonl"),
    inspect: ("thinkroute inspect recordings --port 8100",),
    check: (
        "thinkroute check --model Qwen/Qwen3-8B --upstream http://127.0.0.1:8001/v1",
        "thinkroute check --config thinkroute.toml --json",
    ),
    dialects: ("thinkroute dialects | grep -i llama",),
    detect: (
        "thinkroute detect Qwen/Qwen3-8B",
        "thinkroute detect chat_template.jinja --json > dialect.json",
    ),
    serve: (
        "thinkroute serve --model Qwen/Qwen3-8B --upstream http://127.0.0.1:8001/v1",
        "thinkroute serve --config thinkroute.toml --record recordings",
    ),
    watch: ("thinkroute watch http://127.0.0.1:8000 --admin-key KEY",),
}

app = typer.Typer(
    cls=HelpfulGroup,
    epilog="thinkroute parse --help",
    help="A stream router for reasoning models: thinking, answer and tool calls as typed events.",
    no_args_is_help=True,
    add_completion=False,
    # typer's tracebacks can show locals, which hold prompts and keys.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command, examples in EXAMPLES.items():
    app.command(cls=HelpfulCommand, epilog="\n".join(examples))(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"thinkroute {version('thinkroute')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    # JSON is UTF-8 whatever the locale, and a model's emoji mustn't crash a pipe on Windows.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="thinkroute")
    except ThinkrouteError as error:
        sys.exit(f"thinkroute: {visible(str(error))}")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        sys.exit(f"thinkroute: {visible(cause)}")
