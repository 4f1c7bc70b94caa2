"""From a request's bytes to its JSON, within limits that keep one body from stalling the rest.

A server reads bodies in threads, but a call into C holds the interpreter's lock, and so pauses every
stream until it returns. So a body is measured before it is decoded, and in short steps.
"""

import codecs
import re
from typing import Any

import msgspec

from thinkroute.schemas import InvalidRequest, RequestTooLarge
from thinkroute.schemas.wire.common import Json

MAX_DEPTH = 200
"""Room for arguments 128 levels deep in the history, and well short of Python's recursion limit."""
MAX_VALUES = 500_000
"""Decoded, a body of `[],[],...` takes thirty times its size. An agent's 200,000 tokens hold about 10,000."""
MAX_ENTRIES = 50_000
"""Messages, blocks, calls and tools together. Each costs Python code, where a plain value costs only C."""

_SLICE_BYTES = 256 * 1024
_MAX_REPAIRS = 100_000
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
# Up to 4,096 runs of plain text and escapes. It stops before half a surrogate pair.
_WHOLE_CHARACTERS = re.compile(
    rb"(?:[^\\]{1,256}+|\\[^u]|\\u(?![dD][89a-fA-F])|\\u[dD][89abAB]..\\u[dD][c-fC-F]..){1,4096}+"
)


class EntryBudget:
    """Counts the entries of one request's lists, before they are read."""

    def __init__(self) -> None:
        self._left = MAX_ENTRIES

    def spend(self, entries: int) -> None:
        self._left -= entries
        if self._left < 0:
            raise RequestTooLarge(f"The request holds more than {MAX_ENTRIES:,} messages, blocks and tools.")


def load(body: bytes) -> Json:
    """A body as a JSON object of bounded depth and breadth.

    Raises:
        InvalidRequest: it is no JSON object, or is past a limit.
    """
    value = decode(body)
    if not isinstance(value, dict):
        raise InvalidRequest("The body must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if child and type(child) in (dict, list)
        ]
        if not level:
            return value
    raise _too_deep()


def decode(body: bytes, type: Any = Any) -> Any:
    """A body as a value of `type`. Fields that a struct doesn't name are skipped, which is cheap."""
    if _has_too_many_values(body):
        raise RequestTooLarge(f"The body holds more than {MAX_VALUES:,} JSON values.")
    # A body that was saved to a file on Windows may start with a byte-order mark.
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            return msgspec.json.decode(body, type=type)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return msgspec.json.decode(_without_lone_surrogates(body), type=type)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeDecodeError:
        raise InvalidRequest("The body is not valid JSON: it isn't UTF-8.") from None
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None


def _too_deep() -> InvalidRequest:
    return InvalidRequest(f"The body is nested more than {MAX_DEPTH} levels deep.")


def _has_too_many_values(body: bytes) -> bool:
    """Counted without decoding: a comma or an opening bracket comes before every value."""
    if len(body) <= MAX_VALUES:
        return False
    values = quotes = 0
    unpaired = b""
    for start in range(0, len(body), _SLICE_BYTES):
        text = (unpaired + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        unpaired = b"\\" if text.endswith(b"\\") else b""
        # The quotes that are left enclose strings, whose commas and brackets are only text.
        pieces = text.split(b'"')
        values += sum(map(b"".join(pieces[quotes % 2 :: 2]).count, b",[{"))
        quotes += len(pieces) - 1
        # A member of an object has at most four quotes.
        if values > MAX_VALUES or quotes > 4 * MAX_VALUES:
            return True
    return False


def _without_lone_surrogates(body: bytes) -> bytes:
    """`body` with U+FFFD for each escape of half a surrogate pair, which msgspec refuses.

    A JavaScript client that shortens a tool's output may cut an emoji in two, and then sends that half
    with every later turn.
    """
    repaired = bytearray(body)
    position = 0
    for _ in range(_MAX_REPAIRS):
        while run := _WHOLE_CHARACTERS.match(body, position):
            position = run.end()
        if not (half := _SURROGATE.match(body, position)):
            break
        repaired[position : half.end()] = rb"\ufffd"
        position = half.end()
    return bytes(repaired)
