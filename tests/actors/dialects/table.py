"""Writes the table in docs/dialects.md: `python -m tests.actors.dialects.table`."""

import re
from pathlib import Path

from tests.support.templates import DETECTED, abilities
from thinkroute.actors import dialect_names, get_dialect
from thinkroute.actors.dialects import aliases_of

PAGE = Path(__file__).parents[3] / "docs/dialects.md"


def row(name):
    dialect = get_dialect(name)
    templates = [found for found, its in DETECTED.items() if its == name and "training" not in found]
    confirmed = " and ".join(sorted(set().union(*map(abilities, templates)), reverse=True))
    return [
        f"`{name}`",
        dialect.models,
        ", ".join(f"`{alias}`" for alias in aliases_of(name)),
        dialect.start,
        f"`{type(dialect.calls).__name__}`" if dialect.calls else "",
        f"{confirmed} ({len(templates)})" if confirmed else "no",
    ]


def page():
    head = ["Dialect", "Models", "Also accepted", "Starts", "Calls", "Confirmed by a real template"]
    rows = [head, ["---"] * len(head), *map(row, dialect_names())]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    return re.sub(
        r"(?m)^\| Dialect .*\n(\|.*\n)*", lambda _: table, PAGE.read_text(encoding="utf-8"), count=1
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
