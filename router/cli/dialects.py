"""`thinkroute dialects` and `thinkroute detect`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from thinkroute.actors import detect_dialect, dialect_names, get_dialect
from thinkroute.actors.dialects import aliases_of, load_tokenizer
from thinkroute.router.cli.text import BadFile, read_json, read_text
from thinkroute.schemas import UnknownDialect


def dialects() -> None:
    """List the dialects, with their models and their other names."""
    rows = [(name, get_dialect(name).models, ", ".join(aliases_of(name))) for name in dialect_names()]
    console = Console()
    if not console.is_terminal:
        print("\n".join("\t".join(row).rstrip() for row in rows))
        return
    table = Table("dialect", "models", "also accepted", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for name, models, aliases in rows:
        table.add_row(Text(name, "cyan"), Text(models), Text(aliases, "dim"))
    console.print(table)


def detect(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_TEMPLATE_FILE",
            help="A model's name on the hub, its folder, a chat template, or a tokenizer_config.json.",
        ),
    ],
) -> None:
    """Print the dialect that a model's chat template writes."""
    path = Path(model)
    is_file = not path.is_dir() and (
        os.path.exists(path) or path.suffix in (".jinja", ".j2", ".json", ".txt")
    )
    try:
        print(detect_dialect(_template(path) if is_file else load_tokenizer(model)).name)
    except UnknownDialect as error:
        raise UnknownDialect(f"{model}: {error}") from None


def _template(path: Path) -> str:
    if path.suffix != ".json":
        # The newline keeps a short file from being taken for a model's name.
        return read_text(path) + "\n"
    config = read_json(path)
    template = config.get("chat_template") if isinstance(config, dict) else None
    if not template:
        raise BadFile(f"{path}: there is no chat_template in this file. Give the model's folder instead.")
    return f"{template}\n"
