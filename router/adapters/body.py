"""From a request's bytes to its JSON, within limits that keep one body from stalling the rest.

A server reads bodies in threads, but a call into C holds the interpreter's lock, and so pauses every
stream until it returns. So a body is measured before it is decoded, and in short steps.
"""

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import filterfalse, islice, tee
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
MAX_WIDE_BYTES = 12 << 20
"""Of strings that aren't ASCII. One emoji makes a whole string take four bytes a character, and decoding
pauses all other threads. This is three million tokens of usual text, and images don't count."""

_MAX_LONE_SURROGATES = 100_000
_SLICE_BYTES = 256 * 1024
# Python converts a long integer in quadratic time, so a number counts as one value for this many digits.
_DIGITS_PER_VALUE = 16
_NOT_DIGITS = bytes(set(range(256)) - set(b"0123456789"))
# The escape of a high surrogate with no low one after it, or of a low one with no high one before it.
_LONE_SURROGATE = re.compile(rb"\\ud(?:[89ab](?!..\\ud[c-f])|[c-f](?<!\\ud[89ab]..\\ud.))[0-9a-f]{2}")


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
    if excess := excess_in(body):
        raise RequestTooLarge(f"The body holds more than {excess}.")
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
    if too_deep(value, MAX_DEPTH):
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


def excess_in(body: bytes) -> str | None:
    """The limit that makes a body too dear to decode, in words. It is found without decoding."""
    if len(body) <= 2 * MAX_VALUES:  # A value and its comma take two bytes.
        return None
    slices, again = tee(_masked_slices(body))
    if _has_too_many_values(slices):
        return f"{MAX_VALUES:,} JSON values"
    if len(body) > MAX_WIDE_BYTES and _wide_bytes(again) > MAX_WIDE_BYTES:
        return f"{MAX_WIDE_BYTES >> 20} MiB of strings that aren't plain ASCII"
    return None


def _has_too_many_values(slices: Iterator[bytes]) -> bool:
    """A comma or an opening bracket comes before every value."""
    values = quotes = 0
    for text in slices:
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


def _wide_bytes(slices: Iterator[bytes]) -> int:
    """About the size of all strings that have a character beyond ASCII, written out or escaped."""
    total, size, is_wide = 0, 0, False  # the last two are of the string that the slice before left open
    for text in slices:
        if b"\\u" in text:
            # An escape up to U+00FF widens nothing, and some encoders write the `+` of base64 so.
            text = text.removesuffix(b"\\u").removesuffix(b"\\u0").replace(b"\\u00", b"")
            text = text.replace(b"\\u", b"\xff")
        first, *later = text.split(b'"')
        size, is_wide = size + len(first), is_wide or not first.isascii()
        if later:
            last = later.pop()
            total += size * is_wide + sum(map(len, filterfalse(bytes.isascii, later)))
            size, is_wide = len(last), not last.isascii()
    return total + size * is_wide


def _decode(body: bytes, type: Any, repair: Callable[[bytes], bytes | bytearray]) -> Any:
    # A body that was saved to a file on Windows may start with a byte-order mark.
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(body, type=type)
    except msgspec.DecodeError:
        if (repaired := repair(body)) == body:
            raise
    return msgspec.json.decode(repaired, type=type)


def _without_lone_surrogates(body: bytes) -> bytearray:
    """`body` with U+FFFD for each escape of half a surrogate pair, which msgspec refuses.

    A JavaScript client that shortens a tool's output may cut an emoji in two, and then sends that half
    with every later turn.
    """
    # These grow by slices, since to copy a large body in one step would pause all other threads.
    masked, repaired = bytearray(), bytearray()
    for text in _masked_slices(body):
        repaired += body[len(masked) : len(masked) + len(text)]
        masked += text.lower()
    halves = (
        half
        for start in range(0, len(body), _SLICE_BYTES)
        # The search runs a little past the slice, to see the whole of a pair that begins in it.
        for half in _LONE_SURROGATE.finditer(masked, start, start + _SLICE_BYTES + 12)
        if half.start() < start + _SLICE_BYTES
    )
    for half in islice(halves, _MAX_LONE_SURROGATES):
        repaired[half.start() : half.end()] = rb"\ufffd"
    return repaired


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
