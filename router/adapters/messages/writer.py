"""Writes a stream's events as Messages events, and joins those events into a whole reply."""

from collections.abc import Iterable

import msgspec

from thinkroute.router.adapters.exchange import Reply
from thinkroute.router.adapters.round_trip import seal
from thinkroute.router.adapters.sse import dumps, event
from thinkroute.router.adapters.writer import Writer, ending_of, failure_of
from thinkroute.schemas import Event, Finished, ReasoningChunk, ToolCall, ToolCallStart
from thinkroute.schemas.wire import messages as wire

_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%%b}}\n\n'
)
_read_event = msgspec.json.Decoder(wire.StreamEvent).decode
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def error_type(status: int) -> str:
    return _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")


class MessagesWriter(Writer):
    _index = -1
    _template = b""
    _hidden: list[str] | None = None
    _status = 200
    _is_whole = False
    _withheld_a_call = False
    _closing = b""
    """The last block's closing frames. They wait for what follows, so that a keep-alive has an open block."""

    def start(self) -> bytes:
        usage = wire.Usage(input_tokens=self._input_tokens)
        return event("message_start", message=wire.Message(id=self._id, model=self._style.model, usage=usage))

    def keep_alive(self) -> bytes:
        # The SDKs swallow pings, so a client's own idle timer sees only deltas.
        return event("ping") + (self._template % b'""' if self._is_open or self._closing else b"")

    def whole(self, events: Iterable[Event]) -> Reply:
        self._is_whole = True
        return self._assemble(self.whole_payloads(events))

    def _open_part(self) -> bytes:
        if self._part is not ReasoningChunk:
            return self._open(wire.TextBlock(), b"text_delta", b"text")
        self._hidden = [] if self._style.seal_reasoning else None
        return self._open(wire.ThinkingBlock(), b"thinking_delta", b"thinking")

    def _open_call(self, call: ToolCallStart | ToolCall) -> bytes:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        return self._open(block, b"input_json_delta", b"partial_json")

    def _open(self, block: object, delta: bytes, field: bytes) -> bytes:
        frames, self._closing = self._closing, b""
        self._index += 1
        self._template = _DELTA % (self._index, delta, field)
        return frames + event("content_block_start", index=self._index, content_block=block)

    def _delta(self, text: str) -> bytes:
        if self._hidden is None:
            return self._template % dumps(text)
        self._hidden.append(text)
        return self._template % b'""'

    def _close_part(self, cut: bool) -> bytes:
        if self._part is ReasoningChunk:
            # Reasoning that the client doesn't see comes back to the template in the signature.
            signature, self._hidden = seal("".join(self._hidden or ())), None
            self._closing = _DELTA % (self._index, b"signature_delta", b"signature") % dumps(signature)
        return self._close(b"")

    def _close(self, frames: bytes) -> bytes:
        self._closing += event("content_block_stop", index=self._index)
        return frames

    def _streams(self, call: ToolCallStart) -> bool:
        # The SDK makes an `input` of any beginning of arguments, and its tool runner can run that.
        return False

    def _sends_held(self, call: ToolCall) -> bool:
        # An agent tells the model when it can't parse a call, and the model tries again. But a whole reply's
        # `input` must be an object, and a strict tool's client expects only valid calls.
        can_show_fault = not (self._is_whole or call.name in self._style.strict_tools)
        return call.status == "ok" or (call.status == "malformed" and can_show_fault)

    def _close_call(self, call: ToolCall) -> bytes:
        return self._close(self._open_call(call) + self._delta(call.arguments))

    def _withheld(self, call: ToolCall) -> bytes:
        self._withheld_a_call = True
        if call.status != "malformed" or not call.arguments.strip():
            return b""
        return self._close(self._open(wire.TextBlock(), b"text_delta", b"text") + self._delta(call.arguments))

    def _finish(self, finished: Finished) -> bytes:
        # The stream let a call stand in for the answer, but the client would see only text.
        is_text = self._withheld_a_call and not self._sent_calls
        if self._style.has_schema and is_text and ending_of(finished) == "stop":
            error = "The model made a malformed call, and gave no answer that follows the output schema."
            finished = Finished(reason="error", error=error)
        if failure := failure_of(finished):
            self._status = failure.status
            # A cancelled stream isn't `overloaded_error`, on which clients would blame the server's load.
            kind = error_type(failure.status) if finished.reason == "error" else "api_error"
            return self._closing + event("error", error=wire.Error(kind, failure.message))
        counts = self._usage(finished)
        usage = wire.Usage(
            input_tokens=max(counts.input_tokens - counts.cached_tokens, 0),
            cache_read_input_tokens=counts.cached_tokens,
            output_tokens=counts.output_tokens,
            output_tokens_details=wire.OutputDetails(counts.reasoning_tokens),
            estimated=counts.estimated or msgspec.UNSET,
        )
        delta = {"stop_reason": self._stop_reason(finished), "stop_sequence": finished.stop_sequence}
        ending = event("message_delta", delta=delta, usage=usage, **self._all_ids())
        return self._closing + ending + event("message_stop")

    def _stop_reason(self, finished: Finished) -> str:
        if ending_of(finished) == "filtered":
            return "refusal"
        if finished.reason == "length":
            return "model_context_window_exceeded" if finished.cause == "context" else "max_tokens"
        if finished.stop_sequence is not None:
            return "stop_sequence"
        return "tool_use" if self._sent_calls else "end_turn"

    def _assemble(self, payloads: Iterable[bytes]) -> Reply:
        first, *rest = map(_read_event, payloads)
        message = first.message
        assert message is not None
        blocks: list[tuple[wire.Block, list[wire.Delta]]] = []
        for read in rest:
            if read.error:
                return Reply(self._status, dumps({"type": "error", "error": read.error}))
            if read.content_block:
                blocks.append((read.content_block, []))
            elif read.delta and read.usage:
                message.stop_reason, message.stop_sequence = read.delta.stop_reason, read.delta.stop_sequence
                message.usage, message.prompt_token_ids = read.usage, read.prompt_token_ids
                message.token_ids, message.sampled_mask = read.token_ids, read.sampled_mask
            elif read.delta:
                blocks[-1][1].append(read.delta)

        for block, deltas in blocks:
            text = "".join(delta.text + delta.thinking + delta.partial_json for delta in deltas)
            if isinstance(block, wire.ThinkingBlock):
                message.content.append(wire.ThinkingBlock(text, deltas[-1].signature))
            elif isinstance(block, wire.TextBlock):
                message.content.append(wire.TextBlock(text))
            else:
                message.content.append(wire.ToolUseBlock(block.id, block.name, msgspec.Raw(text.encode())))
        return Reply(200, dumps(message))
