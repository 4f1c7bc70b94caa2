"""Text for the commands: reading the files that they are given, and printing what a terminal can't obey."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from thinkroute.schemas import ThinkrouteError

# What a terminal would obey: control characters but for tab and newline, and changes of direction.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class BadFile(ThinkrouteError):
    """A file given on the command line can't be used. The message names it."""


def visible(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """So that no text of a model's or an upstream's can pass for a line of ours."""
    return visible(" ".join(text.split()))


def safe_json(value: Any, *, indent: int = -1) -> str:
    """JSON that is as safe for a terminal as for a program. It is one line, unless it has an `indent`."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def print_json(value: Any) -> None:
    print(safe_json(value), flush=True)


def not_utf8(name: object, error: UnicodeDecodeError, lines_before: int = 0) -> BadFile:
    line = lines_before + error.object.count(b"\n", 0, error.start) + 1
    return BadFile(f"{name}:{line}: this isn't UTF-8 text. Save the file as UTF-8.")


@contextmanager
def open_input(path: Path | None, mode: str, **settings: Any) -> Iterator[tuple[str, Any]]:
    """The name for messages, and the open file. `None` and `-` stand for standard input."""
    piped = path is None or str(path) == "-"
    with open(sys.stdin.fileno() if piped else str(path), mode, closefd=not piped, **settings) as file:
        yield "standard input" if piped else str(path), file


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise BadFile(
            f"{path}:{error.lineno}: this isn't valid JSON: {error.msg}, at column {error.colno}."
        ) from None
    except (RecursionError, ValueError):
        raise BadFile(f"{path}: this JSON is nested too deeply, or holds too long a number.") from None
