"""Checking and writing JSON text, strictly."""

import json
import math
import re
from json.encoder import encode_basestring
from typing import NoReturn

from thinkroute.actors.parser.lexicon import Spelling

MAX_DEPTH = 128
CONTROLS = "".join(map(chr, range(32)))
INVALID = object()

_SURROGATE = re.compile("[\ud800-\udfff]")


def escape(text: str) -> str:
    """`text` as the inside of a JSON string."""
    return encode_basestring(text)[1:-1]


RAW = Spelling(escape, special='"\\' + CONTROLS)
"""Text that stands for itself, on its way into a JSON string."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse(text)


# Checking needs no numbers, and Python refuses to convert very long integers.
_CHECKER = json.JSONDecoder(parse_constant=_refuse, parse_int=len, parse_float=len)
_LOADER = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite, strict=False)


def _decode(decoder: json.JSONDecoder, text: str) -> object:
    try:
        return decoder.decode(text)
    except (ValueError, RecursionError):
        return INVALID


def load(text: str) -> object:
    """The value of a JSON text whose strings may hold raw control characters (rule 22), or `INVALID`."""
    value = _decode(_LOADER, text)
    return INVALID if _too_deep(value) else value


def dump(value: object) -> str:
    # Half a surrogate pair is legal as a JSON escape, but can't be encoded as UTF-8.
    return _SURROGATE.sub(lambda half: f"\\u{ord(half[0]):04x}", json.dumps(value, ensure_ascii=False))


def is_object(text: str) -> bool:
    """Whether `text` is one strict JSON object, of a depth that any client can read (rule 19)."""
    value = _decode(_CHECKER, text)
    return isinstance(value, dict) and not _too_deep(value)


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True
