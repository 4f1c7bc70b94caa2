"""Writes a stream's events as Chat Completions chunks, and joins those chunks into a whole reply."""

from collections.abc import Iterable

import msgspec

from thinkroute.router.adapters.exchange import Reply
from thinkroute.router.adapters.openai import openai_error
from thinkroute.router.adapters.sse import dumps, frame
from thinkroute.router.adapters.toolbox import free_text
from thinkroute.router.adapters.writer import Writer, ending_of, failure_of
from thinkroute.schemas import Event, Finished, ReasoningChunk, ToolCall, ToolCallStart
from thinkroute.schemas.wire import chat as wire

_DONE = b"data: [DONE]\n\n"
_read_event = msgspec.json.Decoder(wire.StreamEvent).decode


class ChatWriter(Writer):
    _pieces: tuple[bytes, ...] = ()
    """A delta's frame, cut where its text goes."""
    _status = 200

    def start(self) -> bytes:
        return self._chunk(wire.Delta(role="assistant"))

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def whole(self, events: Iterable[Event]) -> Reply:
        self._style = msgspec.structs.replace(self._style, include_usage=True)
        return super().whole(events)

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
        return dumps(text).join(self._pieces)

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
            self._status = failure.status
            return frame(None, {"error": openai_error(*failure)}) + _DONE
        ending = ending_of(finished)
        if ending == "filtered":
            ending = "content_filter"
        elif ending == "stop" and finished.stop_sequence is None and self._sent_calls:
            ending = "tool_calls"
        frames = self._chunk(wire.Delta(), ending)
        if self._style.include_usage:
            counts = self._usage(finished)
            usage = wire.Usage(
                prompt_tokens=counts.input_tokens,
                completion_tokens=counts.output_tokens,
                total_tokens=counts.input_tokens + counts.output_tokens,
                prompt_tokens_details=wire.PromptDetails(counts.cached_tokens),
                completion_tokens_details=wire.CompletionDetails(counts.reasoning_tokens),
                estimated=counts.estimated or msgspec.UNSET,
            )
            frames += self._frame([], usage)
        return frames + _DONE

    def _chunk(self, delta: wire.Delta, finish_reason: str | None = None) -> bytes:
        return self._frame([wire.ChunkChoice(delta=delta, finish_reason=finish_reason)])

    def _frame(self, choices: list[wire.ChunkChoice], usage: wire.Usage | None = None) -> bytes:
        model = self._style.model
        return frame(
            None, wire.Chunk(self._id, "chat.completion.chunk", self._created, model, choices, usage)
        )

    def _assemble(self, payloads: Iterable[bytes]) -> Reply:
        chunks = list(map(_read_event, payloads))
        if chunks[-1].error:
            return Reply(self._status, dumps({"error": chunks[-1].error}))
        choices = [choice for chunk in chunks for choice in chunk.choices]
        calls: list[wire.Call | wire.CustomCall] = []
        for choice in choices:
            for piece in choice.delta.tool_calls:
                if piece.id is not None:
                    custom = piece.custom
                    calls.append(
                        wire.CustomCall(piece.id, custom) if custom else wire.Call(piece.id, piece.function)
                    )
                elif isinstance(call := calls[piece.index], wire.Call):
                    call.function.arguments += piece.function.arguments
        content = "".join(choice.delta.content or "" for choice in choices) or None
        reasoning = "".join(choice.delta.reasoning or "" for choice in choices) or None
        message = wire.Message("assistant", content, reasoning, reasoning, calls)
        completion = wire.Completion(
            id=self._id,
            created=self._created,
            model=self._style.model,
            choices=[wire.Choice(message=message, finish_reason=choices[-1].finish_reason)],
            usage=chunks[-1].usage,
        )
        return Reply(200, dumps(completion))
