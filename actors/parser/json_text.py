"""Reads, checks and writes JSON text, strictly. It has the project's one check of a value's depth."""

import json
import math
import re
from collections.abc import Iterator
from itertools import islice
from json.encoder import encode_basestring
from typing import Any, NoReturn

import msgspec

from thinkroute.actors.parser.lexicon import Spelling

MAX_DEPTH = 128
MAX_DIGITS = 4300  # Python converts no longer integer
CONTROLS = "".join(map(chr, range(32)))
INVALID = object()

_CONTAINERS = (dict, list)
SURROGATE = re.compile("[\ud800-\udfff]")


def escape(text: str) -> str:
    """`text` as the inside of a JSON string."""
    return encode_basestring(text)[1:-1]


RAW = Spelling(escape, special='"\\' + CONTROLS)
"""Text that stands for itself, on its way into a JSON string."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse(text)


_ENCODER = json.JSONEncoder(ensure_ascii=False)
_LOADER = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite, strict=False)


def load(text: str) -> object:
    """The value of a JSON text whose strings may hold raw control characters (rule 22), or `INVALID`."""
    try:
        value = _LOADER.decode(text)
    except (ValueError, RecursionError):
        return INVALID
    return INVALID if too_deep(value) else value


def dump(value: object) -> str:
    text = encode_basestring(value) if type(value) is str else _ENCODER.encode(value)
    # Half a surrogate pair is legal as a JSON escape, but can't be encoded as UTF-8.
    return text if text.isascii() else SURROGATE.sub(lambda half: f"\\u{ord(half[0]):04x}", text)


def is_object(text: str) -> bool:
    """Whether `text` is one strict JSON object that any client can read (rule 19).

    The decoder refuses what clients choke on: a number that isn't finite, an integer of more than
    `MAX_DIGITS` characters, and half a surrogate pair.
    """
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return isinstance(value, dict) and not (text.count("[") + text.count("{") > MAX_DEPTH and too_deep(value))


def breaks_off(text: str) -> bool:
    """Whether `text` is valid JSON as far as it goes, but ends too early."""
    try:
        _LOADER.decode(text)
    except json.JSONDecodeError as error:
        return error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated string")
    except (ValueError, RecursionError):
        pass
    return False


def too_deep(value: object, limit: int = MAX_DEPTH) -> bool:
    """Whether a value has more than `limit` levels of lists and dicts."""
    return next(islice(levels(value), limit, None), None) is not None


def levels(value: object) -> Iterator[list[Any]]:
    """The lists and dicts of a JSON value, one level at a time from the outside in. It uses no recursion."""
    members = [value]
    while level := [member for member in members if isinstance(member, _CONTAINERS)]:
        yield level
        members = []
        for container in level:
            members += container.values() if isinstance(container, dict) else container
