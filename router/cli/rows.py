"""`thinkroute parse --jsonl`: reads a file of outputs, one JSON row each, and prints a turn for each row."""

import json
import math
import re
import sys
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from thinkroute.actors import parse
from thinkroute.actors.dialects.names import by_name
from thinkroute.actors.parser.calls import derive_id
from thinkroute.actors.parser.json_text import SURROGATE
from thinkroute.router.cli.text import BadFile, open_input, print_json, visible
from thinkroute.router.engines.upstream.replies import ENDINGS
from thinkroute.schemas import Dialect, FinishReason, Options, ThinkrouteError

OUTPUT_KEYS = ("output", "text", "completion", "response", "generation", "generated_text")
# Our own reasons, and the words that engines and APIs have for them.
FINISHES: dict[str, FinishReason] = {
    **{word: ending.reason for word, ending in ENDINGS.items()},
    **{reason: reason for reason in get_args(FinishReason)},
    "tool_use": "stop",
    "max_tokens": "length",
}

# As UTF-16 looks when it is read as UTF-8: a BOM that can't be decoded, or a zero beside the first character.
_UTF16 = re.compile("\udcff\udcfe|\udcfe\udcff|.?\0")
# The first line of a JSON array that goes on in the next.
_OPEN_ARRAY = re.compile(r"\[(.*[,{])?")
_ARRAY_ADVICE = "Write one row a line, as `jq -c '.[]'` does."


class RowDefaults(Struct, frozen=True, kw_only=True):
    """What the flags say, for the rows that don't."""

    dialect: Dialect | None
    prompt: str | None
    tools: list[Any] | None
    finish: FinishReason
    options: Options
    field: str | None
    """The key that holds the output. `None` takes whichever of `OUTPUT_KEYS` a row has."""


class _RowSettings(Struct):
    id: str | int | float | None = None
    dialect: str | None = None
    prompt: str | list[dict[str, Any]] | None = None
    """Data sets often keep the messages here. Unlike a rendered prompt, they tell the parser nothing."""
    tools: list[Any] | str | None = None
    """Data sets often keep the list as JSON text, since each tool's schema has another shape."""
    options: dict[str, Any] | None = None
    finish: str | None = None
    finish_reason: str | None = None


def print_turns(path: Path | None, defaults: RowDefaults) -> bool:
    """Print each row's turn, or its fault on standard error. Returns whether every row was good.

    Raises:
        BadFile: the file as a whole isn't JSON Lines in UTF-8.
    """
    all_good = True
    for position, (name, number, line) in enumerate(_lines(path)):
        try:
            print_json({"line": number, **_turn_of(_decode(line), position, defaults)})
        except (ValueError, ThinkrouteError) as error:
            print(visible(f"{name}:{number}: {error}".replace("\n", " ")), file=sys.stderr)
            all_good = False
    return all_good


def _lines(path: Path | None) -> Iterator[tuple[str, int, str]]:
    """The file's name, with the number and the text of each line that isn't blank."""
    is_first = True
    # A byte that isn't UTF-8 becomes a surrogate, so that it spoils only its own row.
    with open_input(path, "r", encoding="utf-8", errors="surrogateescape") as (name, file):
        for number, text in enumerate(file, 1):
            # Files that were joined with `cat` have a BOM in the middle too.
            if not (line := text.lstrip("\ufeff").strip()):
                continue
            if is_first and _UTF16.match(line):
                raise BadFile(f"{name}:{number}: this is UTF-16 text. Save the file as UTF-8.")
            if is_first and _OPEN_ARRAY.fullmatch(line):
                raise BadFile(f"{name}:{number}: this is a JSON array, not JSON Lines. {_ARRAY_ADVICE}")
            is_first = False
            yield name, number, line


def _decode(line: str) -> Any:
    if SURROGATE.search(line):
        raise ValueError("this row isn't UTF-8 text. Save the file as UTF-8.")
    return _read_json(line, "this row")


def _read_json(text: str, what: str) -> Any:
    # Unlike msgspec, `json` reads what Python writes, such as a score of NaN beside the output.
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"{what} isn't one JSON value: {cause}, at column {error.colno}.") from None
    except (RecursionError, ValueError):
        raise ValueError(f"{what} is nested too deeply, or holds too long a number.") from None


def _turn_of(row: Any, position: int, defaults: RowDefaults) -> dict[str, Any]:
    """The row's id, and the fields of its turn. `position` counts the rows before it."""
    if isinstance(row, list):
        raise ValueError(f"this row is a JSON array, not a string or an object. {_ARRAY_ADVICE}")
    if not isinstance(row, str | dict):
        raise ValueError("this row is neither a JSON string nor an object.")
    output = _whole(row if isinstance(row, str) else _output_of(row, defaults.field))
    given = {} if isinstance(row, str) else row
    # A table's export has an empty text, or NaN, in a cell that holds nothing.
    own = msgspec.convert(
        {key: given[key] for key in _RowSettings.__struct_fields__ if not _is_empty(given.get(key))},
        _RowSettings,
    )
    dialect = by_name(own.dialect) if own.dialect else defaults.dialect
    if dialect is None:
        raise ValueError("this row names no `dialect`. Give one with --dialect.")
    tools = _read_json(own.tools, "`tools`") if isinstance(own.tools, str) else own.tools
    turn = parse(
        dialect,
        output,
        prompt=_whole(own.prompt) if isinstance(own.prompt, str) else defaults.prompt,
        tools=defaults.tools if tools is None else tools,
        finish=_finish_of(own) or defaults.finish,
        options=msgspec.convert(asdict(defaults.options) | (own.options or {}), Options),
    )
    # Even an id that the model wrote is replaced: some formats number their calls from 0 in every turn.
    # The output's digest keeps the ids of a file's shards apart too.
    origin = f"{position}:{sha256(output.encode()).hexdigest()}"
    calls = [replace(call, id=derive_id(dialect, f"{origin}:{call.index}")) for call in turn.tool_calls]
    return {"id": _whole(own.id) if isinstance(own.id, str) else own.id, **asdict(turn), "tool_calls": calls}


def _output_of(row: dict[str, Any], field: str | None) -> str:
    wanted = OUTPUT_KEYS if field is None else (field,)
    keys = [key for key in wanted if row.get(key) is not None]
    texts = [key for key in keys if isinstance(row[key], str)]
    if not keys:
        names = " or ".join(f"`{key}`" for key in wanted)
        raise ValueError(f"this row has no {names}. Name the key of its output with --field.")
    if not texts:
        raise ValueError(f"`{keys[0]}` isn't a string. It must be the model's output, as text.")
    if len({row[key] for key in texts}) > 1:
        names = " and ".join(f"`{key}`" for key in texts)
        raise ValueError(f"this row has {names}. Say which is the output with --field.")
    return str(row[texts[0]])


def _finish_of(row: _RowSettings) -> FinishReason | None:
    words = [word.strip().lower() for word in (row.finish, row.finish_reason) if word]
    if unknown := [word for word in words if word not in FINISHES]:
        choices = ", ".join(get_args(FinishReason))
        raise ValueError(f"the finish reason must be one of {choices}, not {unknown[0][:40]!r}.")
    reasons = {FINISHES[word] for word in words}
    if len(reasons) > 1:
        raise ValueError("`finish` and `finish_reason` disagree. Leave one of them out.")
    return next(iter(reasons), None)


def _is_empty(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _whole(text: str) -> str:
    """Half a surrogate pair, which a cut in an emoji leaves, becomes U+FFFD, as a tokenizer would have it."""
    return SURROGATE.sub("\ufffd", text)
