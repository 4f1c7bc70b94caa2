"""The way into a stream. It checks and counts each item, and whatever it accepts will be parsed.

This is the only part of a stream that other threads touch.
"""

import math
import operator
import threading
from collections.abc import Mapping, Set
from typing import Any, Literal, TypeAlias, get_args

from msgspec.structs import asdict

from thinkroute.schemas import (
    ChannelFull,
    ContentChunk,
    End,
    Event,
    Finished,
    FinishReason,
    Ids,
    InvalidItem,
    InvalidOptions,
    MissingTokenizer,
    ReasoningChunk,
    StreamClosed,
    Text,
    Tokens,
    ToolCall,
    ToolCallDelta,
)
from thinkroute.schemas.items import Rescue, Restart

Accepted: TypeAlias = str | list[int] | Text | Ids | End | Event | Restart | Rescue

# An id's text isn't known until it is parsed, which is too late to refuse it.
_ID_BYTES = 4
_REASONS = get_args(FinishReason)
_CHUNKS = (ReasoningChunk, ContentChunk, ToolCallDelta)
# Events without text count too, so that an endless source of them meets `max_stream_bytes`.
_EVENT_BYTES = 16
LOWEST_LOGPROB = -9999.0
"""Stands for anything lower, as in OpenAI's API. JSON has no -inf, which a grammar gives what it forbids."""


class Channel:
    """A bounded queue that any thread may fill. An `End` is the last thing in it.

    Limits apply here, on entry, so that how a stream ends depends on the order
    of the calls and never on when the actor gets to run. With `describes_ids`, all ids come out
    as `Ids`, for a stream that publishes `Tokens`.
    """

    __slots__ = (
        "_bare_ids",
        "_items",
        "_lock",
        "_max_bytes",
        "_max_tokens",
        "_room",
        "_size",
        "_takes_ids",
        "bytes",
        "closed",
        "describes_ids",
        "tokens",
    )

    def __init__(
        self,
        *,
        size: int,
        max_tokens: int | None,
        max_bytes: int,
        takes_ids: bool,
        describes_ids: bool = False,
    ) -> None:
        self._size = size
        self._max_tokens = math.inf if max_tokens is None else max_tokens
        self._max_bytes = max_bytes
        self._takes_ids = takes_ids
        self._bare_ids = takes_ids and not describes_ids
        self.describes_ids = takes_ids and describes_ids
        self._items: list[Accepted] = []
        self._lock = threading.Lock()
        self._room: threading.Condition | None = None
        self.tokens = 0
        self.bytes = 0
        self.closed = False

    def put(self, item: object, if_full: Literal["raise", "block", "enter"]) -> bool:
        """Accept an item, and say whether it is first in the queue, so that the actor needs waking.

        Raises:
            StreamClosed: the stream has ended, or ends now because the item would pass `max_bytes`.
            ChannelFull: there is no room, and `if_full` is "raise".
            InvalidItem, MissingTokenizer: the item can't be parsed. The stream goes on.
        """
        if isinstance(item, End | Finished):
            if not self.close(item if isinstance(item, End) else as_end(item)):
                raise _closed()
            return True
        accepted, tokens, size = self._measure(item)

        with self._lock:
            if if_full != "enter" and len(self._items) >= self._size:
                self._make_room(if_full == "block")
            if self.closed:
                raise _closed()
            if tokens > self._max_tokens - self.tokens and isinstance(accepted, list | Ids):
                tokens = int(self._max_tokens) - self.tokens
                accepted = accepted[:tokens] if isinstance(accepted, list) else accepted.cut(0, tokens)
                size = tokens * _ID_BYTES
            if self.bytes + size > self._max_bytes:
                error = f"The output passed max_stream_bytes ({self._max_bytes})."
                self._close(End("error", error=error))
                raise StreamClosed(error)
            first = not self._items
            self._items.append(accepted)
            self.bytes += size
            self.tokens += tokens
            if self.tokens >= self._max_tokens:
                self._close(End("length"))
            return first

    def pass_through(self, item: object) -> str | list[int] | None:
        """Accept a single token without queueing it, for the actor to parse at once. Most items go this way.

        `None` means that the item must go through `put`: it isn't one plain token, something is waiting
        before it, or it reaches a limit.
        """
        if type(item) is str:
            return item if item.isascii() and self._count_token(len(item)) else None
        if type(item) is list and len(item) == 1 and type(item[0]) is int and self._bare_ids:
            return item.copy() if self._count_token() else None
        return None

    def _count_token(self, size: int = _ID_BYTES) -> bool:
        """Count a token that skips the queue, unless something waits before it or it reaches a limit."""
        with self._lock:
            tokens, size = self.tokens + 1, self.bytes + size
            if self._items or self.closed or tokens >= self._max_tokens or size > self._max_bytes:
                return False
            self.tokens, self.bytes = tokens, size
            return True

    def close(self, end: End) -> bool:
        """Queue the ending, full or not, and say whether it was the first."""
        if end.reason not in _REASONS:
            raise InvalidOptions(f"A finish reason is one of {', '.join(_REASONS)}.")
        with self._lock:
            if self.closed:
                return False
            self._close(end)
            return True

    def take(self) -> list[Accepted]:
        """Everything that is waiting, in order."""
        with self._lock:
            items, self._items = self._items, []
            if self._room is not None:
                self._room.notify_all()
            return items

    def _close(self, end: End) -> None:
        self.closed = True
        self._items.append(end)
        if self._room is not None:
            self._room.notify_all()

    def _make_room(self, block: bool) -> None:
        while len(self._items) >= self._size and not self.closed:
            if not block:
                raise ChannelFull(f"{self._size} items are waiting to be parsed. Use `await send()`.")
            if self._room is None:
                self._room = threading.Condition(self._lock)
            self._room.wait()

    def _measure(self, item: object) -> tuple[Accepted, int, int]:
        """The item as it will be queued, its tokens and its bytes."""
        if isinstance(item, str):
            return str.__str__(item), 1, _utf8_size(item)
        if type(item) is list and self._bare_ids:
            return _read_ids(item), len(item), len(item) * _ID_BYTES
        if type(item) is Ids:
            return self._measure_ids(item)
        if isinstance(item, Text):
            if not (isinstance(item.text, str) and isinstance(item.tokens, int) and item.tokens >= 0):
                raise InvalidItem("Text takes a str and a count of tokens that isn't negative.")
            return item, item.tokens, _utf8_size(item.text)
        if isinstance(item, _CHUNKS):
            return item, tokens_in(item), _utf8_size(item.text)
        if isinstance(item, ToolCall):
            return item, 0, _EVENT_BYTES + _utf8_size(item.arguments)
        if isinstance(item, Tokens):
            return item, 0, _EVENT_BYTES + len(item.ids) * _ID_BYTES
        if isinstance(item, Event | Restart | Rescue):
            return item, 0, _EVENT_BYTES
        return self._measure_ids(Ids(item))  # type: ignore[arg-type]

    def _measure_ids(self, item: Ids) -> tuple[Accepted, int, int]:
        ids = _read_ids(item.ids)
        if not self._takes_ids:
            raise MissingTokenizer(
                "This stream has no tokenizer to decode ids. Pass tokenizer= to open(), or send text."
            )
        is_bare = self._bare_ids and item.read_as is None
        return ids if is_bare else _described(item, ids), len(ids), len(ids) * _ID_BYTES


def tokens_in(event: Event) -> int:
    """An event that brings text counts as one token, as a `str` does."""
    return int(isinstance(event, _CHUNKS))


def as_end(finished: Finished) -> End:
    """The item that ends another stream in the same way."""
    return End(**asdict(finished))


def _read_ids(item: object) -> list[int]:
    # A copy, because engines reuse their buffers.
    try:
        if not isinstance(item, bytes | bytearray | Mapping | Set):
            return list(map(operator.index, item))  # type: ignore[call-overload]
    except TypeError:
        pass
    raise InvalidItem(
        f"An item is a str, a sequence of int ids, Ids, Text, End or an event; "
        f"this {type(item).__name__} isn't."
    )


def _described(item: Ids, ids: list[int]) -> Ids:
    """A checked copy."""
    logprobs, top = item.logprobs, item.top_logprobs
    try:
        logprobs = None if logprobs is None else list(map(_logprob, logprobs))
        top = None if top is None else list(map(_likeliest, top))
        if all(values is None or len(values) == len(ids) for values in (logprobs, top)):
            return Ids(ids, logprobs, top, bool(item.sampled), item.read_as)
    except (TypeError, ValueError, LookupError):
        pass
    raise InvalidItem(
        "For each of its ids, Ids takes one number in logprobs, and one mapping of tokens to numbers in "
        "top_logprobs."
    )


def _logprob(value: float) -> float:
    return float(value) if value > LOWEST_LOGPROB else LOWEST_LOGPROB


def _likeliest(logprobs: Mapping[Any, float]) -> dict[Any, float]:
    return {key if type(key) is str else operator.index(key): _logprob(logprobs[key]) for key in logprobs}


def _utf8_size(text: object) -> int:
    if not isinstance(text, str):
        raise InvalidItem(f"An event's text must be a str, not {type(text).__name__}.")
    return len(text.encode("utf-8", "surrogatepass"))


def _closed() -> StreamClosed:
    return StreamClosed("The stream has ended and takes no more items.")
