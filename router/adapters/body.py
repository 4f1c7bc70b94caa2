"""From a request's bytes to its JSON, within limits that keep one body from stalling the rest.

A server reads bodies in threads, but a call into C holds the interpreter's lock, and so pauses every
stream until it returns. So a body is measured before it is decoded, and in short steps.
"""

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

import msgspec

from thinkroute.actors.parser.json_text import too_deep
from thinkroute.schemas import InvalidRequest, RequestTooLarge
from thinkroute.schemas.wire.common import Json

T = TypeVar("T")

MAX_DEPTH = 200
"""Room for arguments 128 levels deep in the history, and well short of Python's recursion limit."""
MAX_VALUES = 200_000
"""Decoded, a body of `[],[],...` takes thirty times its size. An agent's 200,000 tokens hold about 10,000."""
MAX_ENTRIES = 50_000
"""Messages, blocks, calls and tools together. Each costs Python code, where a plain value costs only C."""

_MAX_LONE_SURROGATES = 100_000
_SLICE_BYTES = 256 * 1024
# Python converts a long integer in quadratic time, so a number counts as one value for this many digits.
_DIGITS_PER_VALUE = 16
_NOT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))
# The escape of a high surrogate with no low one after it, or of a low one with no high one before it.
_LONE_SURROGATE = re.compile(rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f][0-9a-f]{2})")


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
    if has_too_many_values(body):
        raise RequestTooLarge(f"The body holds more than {MAX_VALUES:,} JSON values.")
    nested_too_deep = InvalidRequest(f"The body is nested more than {MAX_DEPTH} levels deep.")
    try:
        value = _decode(body, Any, _without_lone_surrogates)
    except RecursionError:
        raise nested_too_deep from None
    except UnicodeDecodeError:
        raise InvalidRequest("The body is not valid JSON: it isn't UTF-8.") from None
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The body must be a JSON object.")
    if too_deep(value, MAX_DEPTH, is_json=True):
        raise nested_too_deep
    return value


def peek(body: bytes, struct: type[T]) -> T | None:
    """The fields of a body that `struct` names, or `None` if it can't be read. The rest is skipped.

    This is for ids and types. It may garble the characters of other text, which is quicker than repairing it.
    """
    try:
        value: T = _decode(
            body, struct, lambda body: body.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0")
        )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return value


def has_too_many_values(body: bytes) -> bool:
    """Counted without decoding: a comma or an opening bracket comes before every value."""
    if len(body) <= 2 * MAX_VALUES:  # A value and its comma take two bytes.
        return False
    values = quotes = 0
    for text in _masked_slices(body):
        # The quotes that are left enclose strings, whose commas and brackets are only text.
        pieces = text.split(b'"')
        outside = b"".join(pieces[quotes % 2 :: 2])
        values += (
            sum(map(outside.count, b",[{")) + len(outside.translate(None, _NOT_DIGITS)) // _DIGITS_PER_VALUE
        )
        quotes += len(pieces) - 1
        # A member of an object has at most four quotes.
        if values > MAX_VALUES or quotes > 4 * MAX_VALUES:
            return True
    return False


def _decode(body: bytes, type: Any, repair: Callable[[bytes], bytes]) -> Any:
    # A body that was saved to a file on Windows may start with a byte-order mark.
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(body, type=type)
    except msgspec.DecodeError:
        if (repaired := repair(body)) == body:
            raise
    return msgspec.json.decode(repaired, type=type)


def _without_lone_surrogates(body: bytes) -> bytes:
    """`body` with U+FFFD for each escape of half a surrogate pair, which msgspec refuses.

    A JavaScript client that shortens a tool's output may cut an emoji in two, and then sends that half
    with every later turn.
    """
    masked = b"".join(text.lower() for text in _masked_slices(body))
    halves = (
        half
        for start in range(0, len(body), _SLICE_BYTES)
        # The search runs a little past the slice, to see the whole of a pair that begins in it.
        for half in _LONE_SURROGATE.finditer(masked, start, start + _SLICE_BYTES + 12)
        if half.start() < start + _SLICE_BYTES
    )
    kept, start = [], 0
    for half in islice(halves, _MAX_LONE_SURROGATES):
        kept.append(body[start : half.start()])
        start = half.end()
    return rb"\ufffd".join([*kept, body[start:]])


def _masked_slices(body: bytes) -> Iterator[bytes]:
    """`body` in slices, with underscores for its escaped backslashes and quotes.

    Each quote that is left then opens or closes a string, and each backslash begins an escape.
    """
    start = 0
    while start < len(body):
        text = body[start : start + _SLICE_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if len(text) > 1:
            text = text.removesuffix(b"\\")  # An escape that the slice cut in two goes to the next one.
        start += len(text)
        yield text
