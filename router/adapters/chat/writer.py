"""Writes a stream's events as the Chat Completions chunks of one choice."""

from collections.abc import Iterable

from msgspec.structs import replace

from thinkroute.router.adapters.chat.completion import Completion
from thinkroute.router.adapters.exchange import Reply
from thinkroute.router.adapters.round_trip import distinct_id
from thinkroute.router.adapters.sse import dumps
from thinkroute.router.adapters.tokens import id_fields, logprob_entries
from thinkroute.router.adapters.toolbox import free_text
from thinkroute.router.adapters.writer import Writer, ending_of, failure_of
from thinkroute.schemas import Event, Finished, ReasoningChunk, ToolCall, ToolCallStart
from thinkroute.schemas.wire import chat as wire

# What closes a chunk's one choice, its list of choices, the chunk and its frame.
_CHUNK_END = b"}]}\n\n"


class ChatWriter(Writer):
    _pieces: tuple[bytes, ...] = ()
    """A delta's frame, cut where its text goes."""

    def __init__(self, completion: Completion, index: int, input_tokens: int) -> None:
        super().__init__(completion.style, completion.id, completion.created, input_tokens)
        self.completion = completion
        self._index = index
        self._unsent = self._tokens.all if self._style.token_ids else self._tokens.answer

    def start(self) -> bytes:
        choice = wire.ChunkChoice(index=self._index, delta=wire.Delta(role="assistant"))
        if self._style.logprobs is not None:
            choice.logprobs = wire.Logprobs([])
        return self.completion.chunk(choice, first=self._index == 0)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def whole(self, events: Iterable[Event]) -> Reply:
        return self.completion.whole([self], [events])

    def _open_part(self) -> bytes:
        if self._part is ReasoningChunk:
            self._prepare(wire.Delta(reasoning_content="", reasoning=""), places=2)
        else:
            self._prepare(wire.Delta(content=""))
        return b""

    def _open_call(self, call: ToolCallStart) -> bytes:
        index = len(self._sent_calls)
        self._prepare(wire.Delta(tool_calls=[wire.CallDelta(index, wire.FunctionDelta(""))]))
        opening = wire.CallDelta(index, wire.FunctionDelta("", call.name), call.id, "function")
        return self._chunk(wire.Delta(tool_calls=[opening]))

    def _prepare(self, empty: wire.Delta, places: int = 1) -> None:
        # The frame is cut from the right, since the model's name comes earlier and may hold quotes too.
        self._pieces = tuple(self._chunk(empty).rsplit(b'""', places))

    def _delta(self, text: str) -> bytes:
        chunk = dumps(text).join(self._pieces)
        return self._with_tokens(chunk) if self._unsent else chunk

    def _with_tokens(self, chunk: bytes) -> bytes:
        """Add to a chunk's choice the tokens that have come since the last chunk."""
        unsent, style = self._unsent, self._style
        if not unsent:
            return chunk
        fields = id_fields(unsent) if style.token_ids else {}
        if style.logprobs is not None:
            fields["logprobs"] = wire.Logprobs(logprob_entries(unsent, style.logprobs))
        unsent.clear()
        return b"%b,%b%b" % (chunk.removesuffix(_CHUNK_END), dumps(fields)[1:-1], _CHUNK_END)

    def _with_distinct_id(self, call: ToolCallStart) -> ToolCallStart:
        if self._index == 0:
            return super()._with_distinct_id(call)
        # A model that writes its own ids writes the same in each choice. To add the suffix only where two
        # meet would let the order of their arrival decide.
        return replace(call, id=distinct_id(call.id, f"{self._id}-{self._index}", call.index))

    def _close_part(self, cut: bool) -> bytes:
        return b""

    def _streams(self, call: ToolCallStart) -> bool:
        # Free text that was cut looks whole.
        return self._callee(call.name).kind != "custom"

    def _close_call(self, call: ToolCall) -> bytes:
        if self._callee(call.name).kind != "custom":
            return b""
        # The SDK's type for a chunk knows only `function`, so the name and the text stand there too.
        text = free_text(call.arguments)
        function, custom = wire.FunctionDelta(text, call.name), wire.Custom(call.name, text)
        whole = wire.CallDelta(len(self._sent_calls), function, call.id, "custom", custom)
        return self._chunk(wire.Delta(tool_calls=[whole]))

    def _finish(self, finished: Finished) -> bytes:
        if failure := failure_of(finished):
            last_tokens = self._with_tokens(self._chunk(wire.Delta())) if self._unsent else b""
            return last_tokens + self.completion.fail(failure)
        ending = ending_of(finished)
        if ending == "filtered":
            ending = "content_filter"
        elif ending == "stop" and finished.stop_sequence is None and self._sent_calls:
            ending = "tool_calls"
        last = self._with_tokens(self._chunk(wire.Delta(), ending))
        return last + self.completion.end_choice(self._usage(finished))

    def _chunk(self, delta: wire.Delta, finish_reason: str | None = None) -> bytes:
        choice = wire.ChunkChoice(index=self._index, delta=delta, finish_reason=finish_reason)
        return self.completion.chunk(choice)
