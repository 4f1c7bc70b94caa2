"""What every API's writer shares: events become a run of blocks, one open at a time.

A block is a part (reasoning or answer) or a call. This class decides when one opens and closes, and a
subclass only spells the frames.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import replace

from thinkroute.actors.relay import conclude_call
from thinkroute.router.adapters.arguments import ArgumentGate
from thinkroute.router.adapters.exchange import Callee, Reply, Style
from thinkroute.router.adapters.round_trip import distinct_id
from thinkroute.router.adapters.sse import payloads
from thinkroute.router.adapters.tokens import KeptTokens, id_fields
from thinkroute.schemas import (
    CallStatus,
    ContentChunk,
    Event,
    Finished,
    ReasoningChunk,
    Tokens,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
    Usage,
)
from thinkroute.schemas.wire.common import Json


class Failure(NamedTuple):
    """An ending that is an error to a client. `code` is OpenAI's name for it."""

    status: int
    message: str
    code: str = "server_error"


# By `Finished.cause`, for an engine's refusal that came after a stream's headers had gone out.
_REFUSALS = {
    "too_long": (400, "context_length_exceeded"),
    "refused": (400, "invalid_prompt"),
    "busy": (429, "rate_limit_exceeded"),
    "unavailable": (503, "server_error"),
}


def failure_of(finished: Finished) -> Failure | None:
    if ending_of(finished) == "cancelled":
        return Failure(503, finished.error or "The stream was cancelled.")
    if ending_of(finished) != "error":
        return None
    status, code = _REFUSALS.get(finished.cause or "", (502, "server_error"))
    return Failure(status, finished.error or "The stream failed.", code)


def ending_of(finished: Finished) -> str:
    """How a stream ended for a client: its reason, or `filtered`, which no API counts as an error."""
    return "filtered" if finished.cause == "filtered" else finished.reason


class Writer(ABC):
    """Turns one stream's events into one API's SSE frames. The same events give the same bytes."""

    def __init__(
        self, style: Style, id: str, created: int, input_tokens: int, prompt_ids: Sequence[int] = ()
    ) -> None:
        self._style = style
        self._id = id
        self._created = created
        self._input_tokens = input_tokens
        self._prompt_ids = prompt_ids
        self._tokens = KeptTokens(style)
        self._used_ids = set(style.used_call_ids)
        self._part: type[ReasoningChunk] | type[ContentChunk] | None = None
        self._call: ToolCallStart | None = None
        self._gate = ArgumentGate()
        self._is_open = False
        self._sent_calls: list[ToolCall] = []

    @abstractmethod
    def start(self) -> bytes:
        """The frames that come before any event."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """Frames that say nothing, for a stream that has been silent."""

    def feed(self, event: Event) -> bytes:
        """The frames for the next event: any number, maybe none."""
        chunk: Any = event
        if type(event) is self._part:
            return self._delta(chunk.text)
        match event:
            case ToolCallDelta():
                return self._send_arguments(self._gate.more(event.text))
            case Tokens():
                self._tokens.add(event)
            case ReasoningChunk() if self._style.hide_reasoning:
                return b""
            case ReasoningChunk() | ContentChunk():
                frames = self._end_block()
                self._part, self._is_open = type(event), True
                return frames + self._open_part() + self._delta(event.text)
            case ToolCallStart():
                frames = self._end_block()
                self._call = self._with_distinct_id(event)
                if not self._streams(event):
                    self._gate.hold_all()
                return frames
            case ToolCall():
                return self._end_call(event.status)
            case Finished():
                return self._end_block(cut=ending_of(event) != "stop") + self._finish(event)
        # The wire can't take text back, so `ReasoningRetracted` has no frame.
        return b""

    def frames(self, events: Iterable[Event]) -> Iterator[bytes]:
        """The streamed reply: `start`, and `feed` for each event."""
        yield self.start()
        yield from map(self.feed, events)

    @abstractmethod
    def whole(self, events: Iterable[Event]) -> Reply:
        """The non-streamed reply, assembled from the frames that these events stream as.

        Call it on a new writer, in place of `start` and `feed`.
        """

    def whole_payloads(self, events: Iterable[Event]) -> Iterator[bytes]:
        """The JSON objects of the streamed reply, in as few frames as can be, for `whole` to assemble."""
        return payloads(b"".join(self.frames(_merged(events))))

    def _send_arguments(self, text: str) -> bytes:
        if not text:
            return b""
        if self._is_open:
            return self._delta(text)
        if self._call is None:
            return b""
        self._is_open = True
        return self._open_call(self._call) + self._delta(text)

    def _end_call(self, status: CallStatus) -> bytes:
        start = self._call
        if start is None:
            return b""
        written, rest = self._gate.written, self._gate.end(status)
        call = ToolCall(index=start.index, id=start.id, name=start.name, arguments=written, status=status)
        sent = replace(call, arguments=self._gate.passed)
        frames = self._send_arguments(rest) if self._streams(start) else b""
        if self._is_open or (sent.arguments and self._sends_held(call)):
            frames += self._close_call(sent)
            self._sent_calls.append(sent)
        elif not self._streams(start):
            frames += self._withheld(call)
        self._call, self._is_open, self._gate = None, False, ArgumentGate()
        return frames

    def _end_block(self, *, cut: bool = False) -> bytes:
        if self._call is not None:
            # A stream always ends its calls, but a writer may be fed the events of one that died.
            return self.feed(conclude_call(self._call, self._gate.written, cut=True))
        if self._part is None:
            return b""
        frames = self._close_part(cut)
        self._part, self._is_open = None, False
        return frames

    def _with_distinct_id(self, call: ToolCallStart) -> ToolCallStart:
        if call.id in self._used_ids:
            return replace(call, id=distinct_id(call.id, self._id, call.index))
        self._used_ids.add(call.id)
        return call

    def _usage(self, finished: Finished) -> Usage:
        usage = finished.usage or Usage()
        return replace(usage, input_tokens=usage.input_tokens or self._input_tokens)

    def _all_ids(self) -> Json:
        """The fields that answer `return_token_ids`, for an API that sends them all at the end."""
        if not self._style.token_ids:
            return {}
        return {"prompt_token_ids": list(self._prompt_ids), **id_fields(self._tokens.all)}

    def _callee(self, name: str) -> Callee:
        return self._style.callees.get(name) or Callee(name)

    def _streams(self, call: ToolCallStart) -> bool:
        """Whether a call goes out as it comes. If not, it is held, and only `_close_call` sees it."""
        return True

    def _sends_held(self, call: ToolCall) -> bool:
        """Whether a call that was held goes out as a call, now that it has ended."""
        return call.status == "ok"

    def _withheld(self, call: ToolCall) -> bytes:
        """The frames for a held call that doesn't."""
        return b""

    @abstractmethod
    def _open_part(self) -> bytes: ...

    @abstractmethod
    def _open_call(self, call: ToolCallStart) -> bytes: ...

    @abstractmethod
    def _delta(self, text: str) -> bytes:
        """More text for the open block. This runs once per token, so it only fills in a template."""

    @abstractmethod
    def _close_part(self, cut: bool) -> bytes: ...

    @abstractmethod
    def _close_call(self, call: ToolCall) -> bytes: ...

    @abstractmethod
    def _finish(self, finished: Finished) -> bytes: ...


def _merged(events: Iterable[Any]) -> Iterator[Event]:
    """Each run of chunks as one, since nobody watches a non-streamed reply arrive.

    `Tokens` don't break a run. They follow it, and so still come while its block is open.
    """
    chunks: list[Any] = []
    tokens: list[Tokens] = []
    for kind, run in groupby(events, type):
        if kind is Tokens:
            tokens += run
            continue
        if not chunks or kind is not type(chunks[0]):
            yield from _joined(chunks) + tokens
            chunks, tokens = [], []
        if kind in (ReasoningChunk, ContentChunk, ToolCallDelta):
            chunks += run
        else:
            yield from run
    yield from _joined(chunks) + tokens


def _joined(chunks: list[Any]) -> list[Any]:
    return [replace(chunks[0], text="".join(chunk.text for chunk in chunks))] if chunks else []
