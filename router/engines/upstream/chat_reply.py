"""Reads the chunks of a streamed chat completion into a stream's items. No I/O.

Reasoning and calls that the upstream has split become events. Content stays text, since markers may have
leaked into it, and finding those is for the stream's actor.
"""

import secrets
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkroute.actors.parser.json_text import is_object
from thinkroute.actors.relay import conclude_call
from thinkroute.router.engines.upstream.replies import UNREADABLE, ReplyReader, ReportedUsage
from thinkroute.schemas import (
    End,
    EngineError,
    Item,
    ReasoningChunk,
    ToolCallDelta,
    ToolCallStart,
    Usage,
)


class FunctionPiece(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class ChatCallPiece(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: FunctionPiece | None = None


class ContentPart(Struct):
    """A piece of content, where the upstream sends a list of them as Mistral's API does."""

    text: str | None = None
    thinking: "list[ContentPart] | None" = None


class ChatDelta(Struct, gc=False):
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatCallPiece] | None = None


class ChatChoice(Struct, gc=False):
    index: int | None = None
    delta: ChatDelta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class ChatChunk(Struct, gc=False):
    choices: list[ChatChoice] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(ChatChunk).decode


class ChatReplyReader(ReplyReader):
    """`max_tokens` is the limit that was sent. With `by_ids`, token ids replace the deltas if they come."""

    def __init__(self, max_tokens: int | None = None, *, by_ids: bool = False) -> None:
        super().__init__()
        self._max_tokens = max_tokens
        self._wants_ids = by_ids
        self._has_ids = False
        self._calls = CallAssembler()

    @classmethod
    def for_body(cls, body: dict[str, Any]) -> Self:
        """A reader for the reply to this request."""
        return cls(
            body.get("max_tokens") or body.get("max_completion_tokens"), by_ids="return_token_ids" in body
        )

    def read(self, events: Iterable[bytes]) -> list[Item]:
        items: list[Item] = []
        for data in events:
            try:
                chunk = self._decode(data)
            except UNREADABLE:
                chunk = self._reread(data, self._decode) or ChatChunk()
            items += self.read_chunk(chunk)
            if chunk.error is not None:
                self.error, self.done = data, True
            if self.done:
                break
        return items

    def _decode(self, data: bytes | str) -> ChatChunk:
        return _decode_chunk(data)

    def read_chunk(self, chunk: ChatChunk) -> list[Item]:
        self._counts = chunk.usage or self._counts
        choice = next((choice for choice in chunk.choices or () if not choice.index), None)
        if choice is None:
            return []
        self._reason = choice.finish_reason or self._reason
        if self._wants_ids and choice.token_ids:
            self._has_ids = True
            return [choice.token_ids]
        return [] if self._has_ids or choice.delta is None else self._read_delta(choice.delta)

    def _read_delta(self, delta: ChatDelta) -> list[Item]:
        items: list[Item] = []
        # Some servers send the same text in both fields.
        if thought := delta.reasoning_content or delta.reasoning:
            self.reasoning_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            items += self._calls.text(ReasoningChunk(text=thought))
        if isinstance(delta.content, list):
            for part in delta.content:
                thought = "".join(inner.text or "" for inner in part.thinking or ())
                items += self._read_delta(ChatDelta(content=part.text, reasoning_content=thought))
        elif text := delta.content or delta.refusal:
            items += self._calls.text(text)
        for piece in delta.tool_calls or ():
            items += self._calls.piece(piece)
        return items

    def flush(self) -> list[Item]:
        try:
            cut = self.error is not None or self.ending().reason != "stop"
        except EngineError:
            cut = True
        return self._calls.finish(cut=cut)

    def ending(self) -> End:
        end = super().ending()
        usage = end.usage or Usage()
        # Some servers say `tool_calls` whenever a call has begun, even if the limit then cut it.
        if self._reason == "tool_calls" and usage.output_tokens >= (self._max_tokens or float("inf")):
            end = replace(end, reason="length")
        return replace(end, usage=replace(usage, estimated=not (usage.input_tokens and usage.output_tokens)))


class _AssembledCall:
    def __init__(self, id: str, upstream_id: str | None) -> None:
        self.id = id
        self.upstream_id = upstream_id
        self.name = ""
        self.pieces: list[str] = []
        self.index: int | None = None  # ours, from when its start has been given


class CallAssembler:
    """Puts an upstream's pieces of calls in the order that a stream has: one whole call after another.

    The open call's pieces pass at once. It ends when something else starts and its arguments are whole. If
    they aren't, the upstream is interleaving, and everything else waits for the end of the reply.
    """

    def __init__(self) -> None:
        # The open call, then what waits for it.
        self._queue: deque[_AssembledCall | str | ReasoningChunk] = deque()
        self._by_index: dict[int | None, _AssembledCall] = {}
        self._ids: set[str] = set()
        self._count = 0

    def text(self, item: str | ReasoningChunk) -> list[Item]:
        if not self._queue:
            return [item]
        if len(self._queue) == 1 and isinstance(item, str) and item.isspace():
            return []  # it only separates two calls
        return self._enqueue(item)

    def piece(self, piece: ChatCallPiece) -> list[Item]:
        function, items = piece.function or FunctionPiece(), []
        call = self._by_index.get(piece.index)
        if call is None or _begins_another(call, piece.id, function):
            id = piece.id if piece.id and piece.id not in self._ids else f"call_{secrets.token_hex(12)}"
            call = _AssembledCall(id, piece.id)
            self._by_index[piece.index] = call
            self._ids.add(call.id)
            items = self._enqueue(call)
        if call.index is None and function.name not in (None, call.name):
            call.name += function.name or ""
        if arguments := function.arguments:
            call.pieces.append(arguments if isinstance(arguments, str) else _json(arguments))
            if self._queue and call is self._queue[0] and call.name:
                items += self._start(call) if call.index is None else [_delta(call, call.pieces[-1])]
        return items

    def finish(self, *, cut: bool) -> list[Item]:
        items: list[Item] = []
        while self._queue:
            entry = self._queue.popleft()
            if not isinstance(entry, _AssembledCall):
                items.append(entry)
            elif entry.name:
                # The cut didn't reach a whole call that something else followed.
                items += self._conclude(entry, cut=cut and not (self._queue and _is_whole(entry)))
        return items

    def _enqueue(self, entry: _AssembledCall | str | ReasoningChunk) -> list[Item]:
        queue, items = self._queue, []
        if len(queue) == 1 and isinstance(call := queue[0], _AssembledCall) and call.name and _is_whole(call):
            queue.clear()
            items = self._conclude(call, cut=False)
        if queue or isinstance(entry, _AssembledCall):
            queue.append(entry)
        else:
            items.append(entry)
        return items

    def _start(self, call: _AssembledCall) -> list[Item]:
        call.index = self._count
        self._count += 1
        start = _start_of(call)
        return [start, _delta(call, "".join(call.pieces))] if call.pieces else [start]

    def _conclude(self, call: _AssembledCall, *, cut: bool) -> list[Item]:
        if not call.pieces and not cut:
            call.pieces.append("{}")
        items = self._start(call) if call.index is None else []
        return [*items, conclude_call(_start_of(call), "".join(call.pieces), cut=cut)]


def _begins_another(call: _AssembledCall, id: str | None, function: FunctionPiece) -> bool:
    """Whether a piece with this call's index is the start of a new call.

    Some servers give all calls one index, and even one id or none. Some repeat the name in every piece.
    """
    if not (function.name and call.name):
        return False
    if id and id != call.upstream_id:
        return True
    arguments = function.arguments or ""
    opens = function.name != call.name or not isinstance(arguments, str) or arguments.lstrip()[:1] == "{"
    return opens and _is_whole(call)


def _is_whole(call: _AssembledCall) -> bool:
    return is_object("".join(call.pieces))


def _start_of(call: _AssembledCall) -> ToolCallStart:
    return ToolCallStart(index=call.index or 0, id=call.id, name=call.name)


def _delta(call: _AssembledCall, text: str) -> ToolCallDelta:
    return ToolCallDelta(index=call.index or 0, text=text)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


class ChatSource:
    """A source for `Router.open`, made of a chat completion's chunks: the `openai` SDK's objects, or dicts.

    Pass the request's `max_tokens`, if it has one, so that a call that the limit cut is never taken for
    whole. The chunk stream is closed when the stream ends, which aborts the request.
    """

    def __init__(self, chunks: AsyncIterable[Any], *, max_tokens: int | None = None) -> None:
        self._chunks = chunks
        self._reader = ChatReplyReader(max_tokens)

    async def __aiter__(self) -> AsyncGenerator[Item, None]:
        reader = self._reader
        try:
            async for chunk in self._chunks:
                for item in reader.read_chunk(msgspec.convert(chunk, ChatChunk, from_attributes=True)):
                    yield item
        except Exception:
            for item in reader.flush():
                yield item
            raise
        for item in reader.flush():
            yield item
        yield reader.ending()

    async def aclose(self) -> None:
        if close := getattr(self._chunks, "aclose", None) or getattr(self._chunks, "close", None):
            await close()
