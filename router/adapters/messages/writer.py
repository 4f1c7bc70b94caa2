"""Writes a stream's events as Messages events, and joins those events into a whole reply."""

import re
from collections.abc import Iterable

import msgspec

from thinkroute.actors.parser.lexicon import repeated
from thinkroute.router.adapters.exchange import Reply
from thinkroute.router.adapters.round_trip import seal
from thinkroute.router.adapters.sse import dumps, event
from thinkroute.router.adapters.writer import FAILURES, Writer, ending_of
from thinkroute.schemas import Finished, ReasoningChunk, ToolCall, ToolCallStart
from thinkroute.schemas.wire import messages as wire

_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%%b}}\n\n'
)
_STRING_OR_BRACKET = re.compile('"' + repeated(r'[^"\\]', r"\\.") + '"?|[][{}]', re.DOTALL)
_read_event = msgspec.json.Decoder(wire.StreamEvent).decode


class MessagesWriter(Writer):
    _index = -1
    _template = b""
    _hidden: list[str] | None = None
    _status = 200

    def start(self) -> bytes:
        usage = wire.Usage(input_tokens=self._input_tokens)
        return event("message_start", message=wire.Message(id=self._id, model=self._style.model, usage=usage))

    def keep_alive(self) -> bytes:
        # The SDKs swallow pings, so a client's own idle timer sees only deltas.
        return event("ping") + (self._template % b'""' if self._is_open else b"")

    def _open_part(self) -> bytes:
        if self._part is not ReasoningChunk:
            return self._open(wire.TextBlock(), b"text_delta", b"text")
        self._hidden = [] if self._style.seal_reasoning else None
        return self._open(wire.ThinkingBlock(), b"thinking_delta", b"thinking")

    def _open_call(self, call: ToolCallStart) -> bytes:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        return self._open(block, b"input_json_delta", b"partial_json")

    def _open(self, block: object, delta: bytes, field: bytes) -> bytes:
        self._index += 1
        self._template = _DELTA % (self._index, delta, field)
        return event("content_block_start", index=self._index, content_block=block)

    def _delta(self, text: str) -> bytes:
        if self._hidden is None:
            return self._template % dumps(text)
        self._hidden.append(text)
        return self._template % b'""'

    def _close_part(self, cut: bool) -> bytes:
        stop = event("content_block_stop", index=self._index)
        if self._part is not ReasoningChunk:
            return stop
        # Reasoning that the client doesn't see comes back to the template in the signature.
        signature = seal("".join(self._hidden or ()))
        self._hidden = None
        return _DELTA % (self._index, b"signature_delta", b"signature") % dumps(signature) + stop

    def _streams(self, call: ToolCallStart) -> bool:
        # The SDK makes an `input` of any arguments that it has seen, so a strict call waits for its check.
        return call.name not in self._style.strict_tools

    def _close_call(self, call: ToolCall) -> bytes:
        frames = b""
        if not self._is_open:
            start = ToolCallStart(index=call.index, id=call.id, name=call.name)
            frames = self._open_call(start) + self._delta(call.arguments)
        return frames + event("content_block_stop", index=self._index)

    def _withheld(self, call: ToolCall) -> bytes:
        # It is shown as a whole reply shows a bad call: as text if it is malformed, and not at all if cut.
        if call.status != "malformed" or not call.arguments.strip():
            return b""
        frames = self._open(wire.TextBlock(), b"text_delta", b"text") + self._delta(call.arguments)
        return frames + event("content_block_stop", index=self._index)

    def _finish(self, finished: Finished) -> bytes:
        if (ending := ending_of(finished)) in FAILURES:
            self._status, message = FAILURES[ending]
            return event("error", error=wire.Error("api_error", finished.error or message))
        counts = self._usage(finished)
        usage = wire.Usage(
            input_tokens=max(counts.input_tokens - counts.cached_tokens, 0),
            cache_read_input_tokens=counts.cached_tokens,
            output_tokens=counts.output_tokens,
            output_tokens_details=wire.OutputDetails(counts.reasoning_tokens),
            estimated=counts.estimated or msgspec.UNSET,
        )
        delta = {"stop_reason": self._stop_reason(finished), "stop_sequence": finished.stop_sequence}
        return event("message_delta", delta=delta, usage=usage) + event("message_stop")

    def _stop_reason(self, finished: Finished) -> str:
        if ending_of(finished) == "filtered":
            return "refusal"
        if finished.reason == "length":
            return "model_context_window_exceeded" if finished.cause == "context" else "max_tokens"
        if finished.stop_sequence is not None:
            return "stop_sequence"
        # The SDK completes arguments that never closed, and its users run calls on `tool_use`.
        risky = any(call.status != "ok" and not _closes(call.arguments) for call in self._sent_calls)
        return "tool_use" if self._sent_calls and not risky else "end_turn"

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
                message.usage = read.usage
            elif read.delta:
                blocks[-1][1].append(read.delta)

        statuses = (call.status for call in self._sent_calls)
        for block, deltas in blocks:
            text = "".join(delta.text + delta.thinking + delta.partial_json for delta in deltas)
            if isinstance(block, wire.ThinkingBlock):
                message.content.append(wire.ThinkingBlock(text, deltas[-1].signature))
            # `input` must be an object here, so a malformed call is text and a truncated one is left out.
            elif isinstance(block, wire.TextBlock) or (status := next(statuses, None)) == "malformed":
                message.content.append(wire.TextBlock(text))
            elif status == "ok":
                message.content.append(wire.ToolUseBlock(block.id, block.name, msgspec.Raw(text.encode())))
        if message.stop_reason in ("tool_use", "end_turn"):
            runnable = any(isinstance(block, wire.ToolUseBlock) for block in message.content)
            message.stop_reason = "tool_use" if runnable else "end_turn"
        return Reply(200, dumps(message))


def _closes(arguments: str) -> bool:
    """Whether the first bracket closes where the text ends. If so, the SDK has no prefix to complete."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(arguments):
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth == 0:
            return token[0] == "}" and not arguments[token.end() :].strip()
    return False
