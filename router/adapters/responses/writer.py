"""Writes a stream's events as Responses events. The last of them holds the whole reply.

Frames are numbered, and a client resumes by that number. So the same events must always give the same frames.
"""

import json
from collections.abc import Iterable, Sequence

import msgspec

from thinkroute.router.adapters.exchange import Callee, Reply, Style
from thinkroute.router.adapters.openai import openai_error
from thinkroute.router.adapters.responses.stored import item_id
from thinkroute.router.adapters.round_trip import seal
from thinkroute.router.adapters.sse import dumps, event
from thinkroute.router.adapters.tokens import logprob_entries
from thinkroute.router.adapters.toolbox import free_text
from thinkroute.router.adapters.writer import Failure, Writer, ending_of, failure_of
from thinkroute.schemas import ContentChunk, Event, Finished, ReasoningChunk, ToolCall, ToolCallStart
from thinkroute.schemas.wire import responses as wire
from thinkroute.schemas.wire.common import Json, TokenLogprob

_TextPart = wire.ReasoningText | wire.SummaryText | wire.OutputText

# For each kind of part: the name of its own events, the name of its text's events, and its index field.
_PART_EVENTS = {
    wire.OutputText: ("content_part", "output_text", "content_index"),
    wire.ReasoningText: ("content_part", "reasoning_text", "content_index"),
    wire.SummaryText: ("reasoning_summary_part", "reasoning_summary_text", "summary_index"),
}
# For each ending: the last event, and the response's status.
_ENDINGS = {
    "stop": ("completed", "completed"),
    "length": ("incomplete", "incomplete"),
    "filtered": ("incomplete", "incomplete"),
    "cancelled": ("incomplete", "cancelled"),
    "error": ("failed", "failed"),
}
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "filtered": "content_filter"}


class ResponsesWriter(Writer):
    def __init__(
        self, style: Style, id: str, created: int, input_tokens: int, prompt_ids: Sequence[int], after: int
    ) -> None:
        super().__init__(style, id, created, input_tokens, prompt_ids)
        self._after = after
        self._number = -1
        self._output: list[wire.Item] = []
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._unsent = self._tokens.answer
        self._template = b""
        self._place: Json = {}
        self._failure: Failure | None = None

    def start(self) -> bytes:
        response = self._response("in_progress", [])
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def keep_alive(self) -> bytes:
        # Codex's idle timer ignores comments. The number repeats, so that a replay numbers alike.
        response = self._response("in_progress", [])
        return event("response.in_progress", sequence_number=self._number, response=response)

    def _open_part(self) -> bytes:
        item, part = self._part_item("in_progress", "")
        part_event, text_event, index_field = _PART_EVENTS[type(part)]
        frames = self._add(type(item)(id=item.id, status=item.status))
        self._place[index_field] = 0
        self._prepare(text_event, **_logprobs(part))
        return frames + self._event(f"{part_event}.added", **self._place, part=part)

    def _open_call(self, call: ToolCallStart) -> bytes:
        frames = self._add(self._function_call(call, "in_progress", ""))
        self._prepare("function_call_arguments")
        return frames

    def _prepare(self, name: str, **fields: object) -> None:
        name = f"response.{name}.delta"
        head = event(name, **self._place, **fields).removesuffix(b"}\n\n").replace(b"%", b"%%")
        self._template = head + b',"sequence_number":%d,"delta":%b}\n\n'

    def _delta(self, text: str) -> bytes:
        self._texts.append(text)
        if self._unsent and self._part is ContentChunk:
            entries = self._take_logprobs()
            self._logprobs += entries
            return self._event("output_text.delta", **self._place, logprobs=entries, delta=text)
        self._number = number = self._number + 1
        return self._template % (number, dumps(text)) if number > self._after else b""

    def _take_logprobs(self) -> list[TokenLogprob]:
        """The entries of the answer's tokens that have come since its last delta."""
        entries = logprob_entries(self._unsent, self._style.logprobs or 0)
        self._unsent.clear()
        return entries

    def _close_part(self, cut: bool) -> bytes:
        # Tokens that came after the part's last text get a delta of their own, so the deltas have them all.
        last_tokens = self._delta("") if self._unsent and self._part is ContentChunk else b""
        item, part = self._part_item("incomplete" if cut else "completed", "".join(self._texts))
        if isinstance(item, wire.ReasoningItem) and self._style.seal_reasoning:
            item.encrypted_content = seal(part.text)
        part_event, text_event, _ = _PART_EVENTS[type(part)]
        return (
            last_tokens
            + self._event(f"{text_event}.done", **self._place, text=part.text, **_logprobs(part))
            + self._event(f"{part_event}.done", **self._place, part=part)
            + self._done(item)
        )

    def _streams(self, call: ToolCallStart) -> bool:
        # Free text that was cut looks whole, and a search's arguments are sent as an object.
        return self._callee(call.name).kind == "function"

    def _close_call(self, call: ToolCall) -> bytes:
        callee = self._callee(call.name)
        if callee.kind == "custom":
            return self._custom_call(call, callee)
        if callee.kind == "search":
            return self._search_call(call)
        item = self._function_call(call, "completed" if call.status == "ok" else "incomplete", call.arguments)
        done = self._event(
            "function_call_arguments.done", **self._place, name=item.name, arguments=item.arguments
        )
        return done + self._done(item)

    def _custom_call(self, call: ToolCall, callee: Callee) -> bytes:
        text = free_text(call.arguments)
        item = wire.CustomToolCall(
            id=self._item_id("ctc"),
            call_id=call.id,
            name=callee.name,
            namespace=callee.namespace,
            status="completed",
            input=text,
        )
        return (
            self._add(msgspec.structs.replace(item, status="in_progress", input=""))
            + self._event("custom_tool_call_input.delta", **self._place, delta=text)
            + self._event("custom_tool_call_input.done", **self._place, input=text)
            + self._done(item)
        )

    def _search_call(self, call: ToolCall) -> bytes:
        arguments = json.loads(call.arguments)
        item = wire.ToolSearchCall(
            id=self._item_id("tsc"), call_id=call.id, arguments=arguments, status="completed"
        )
        return self._add(msgspec.structs.replace(item, status="in_progress")) + self._done(item)

    def _finish(self, finished: Finished) -> bytes:
        ending = ending_of(finished)
        name, status = _ENDINGS[ending]
        response = self._response(status, self._output) | self._all_ids()
        if self._style.token_ids and self._style.logprobs is not None:
            # A reply that is only a call has no `output_text` to hold them.
            response["logprobs"] = logprob_entries(self._tokens.all, self._style.logprobs)
        counts = self._usage(finished)
        response["usage"] = wire.Usage(
            input_tokens=counts.input_tokens,
            input_tokens_details=wire.InputDetails(counts.cached_tokens),
            output_tokens=counts.output_tokens,
            output_tokens_details=wire.OutputDetails(counts.reasoning_tokens),
            total_tokens=counts.input_tokens + counts.output_tokens,
            estimated=counts.estimated or msgspec.UNSET,
        )
        failure = self._failure = failure_of(finished)
        if ending in _INCOMPLETE_REASONS:
            response["incomplete_details"] = {"reason": _INCOMPLETE_REASONS[ending]}
        elif failure and ending == "error":
            response["error"] = {"code": failure.code, "message": failure.message}
        if finished.cause == "owner_lost":
            # The stream's process died, and its client may have seen more frames than were mirrored.
            self._number = max(self._number, self._after)
        return self._event(name, response=response)

    def whole(self, events: Iterable[Event]) -> Reply:
        """A foreground request that failed gets an error's status, since no SDK looks further at a 200."""
        body = self.stored(events)
        if self._failure is None or self._style.echo.get("background"):
            return Reply(200, body)
        return Reply(self._failure.status, dumps({"error": openai_error(*self._failure)}))

    def stored(self, events: Iterable[Event]) -> bytes:
        """The response as it stands after these events, for a request that retrieves it."""
        return self._assemble(self.whole_payloads(events)).body

    def _assemble(self, payloads: Iterable[bytes]) -> Reply:
        *_, last = payloads
        ending = msgspec.json.decode(last, type=dict[str, msgspec.Raw])
        if "response" in ending:
            return Reply(200, bytes(ending["response"]))
        # Still running: the items that are done, and the open one as far as it has come.
        output, text = list(self._output), "".join(self._texts)
        if self._part:
            output.append(self._part_item("in_progress", text)[0])
        elif self._call and self._is_open:
            output.append(self._function_call(self._call, "in_progress", text))
        return Reply(200, dumps(self._response("in_progress", output)))

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._number += 1
        if self._number <= self._after:
            return b""
        return event(f"response.{name}", sequence_number=self._number, **fields)

    def _add(self, item: wire.Item) -> bytes:
        self._place = {"item_id": item.id, "output_index": len(self._output)}
        return self._event("output_item.added", output_index=len(self._output), item=item)

    def _done(self, item: wire.Item) -> bytes:
        self._output.append(item)
        self._texts, self._logprobs = [], []
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _response(self, status: str, output: list[wire.Item]) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._style.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": output,
            "usage": None,
            **self._style.echo,
        }

    def _part_item(self, status: str, text: str) -> tuple[wire.ReasoningItem | wire.MessageItem, _TextPart]:
        if self._part is ReasoningChunk and self._style.reasoning_as_summary:
            # The text goes in one place only, since clients that read both would show it twice.
            summary = wire.SummaryText(text)
            return wire.ReasoningItem(id=self._item_id("rs"), summary=[summary], status=status), summary
        if self._part is ReasoningChunk:
            thought = wire.ReasoningText(text)
            return wire.ReasoningItem(id=self._item_id("rs"), content=[thought], status=status), thought
        answer = wire.OutputText(text, logprobs=self._logprobs)
        return wire.MessageItem(id=self._item_id("msg"), content=[answer], status=status), answer

    def _function_call(
        self, call: ToolCallStart | ToolCall, status: str, arguments: str
    ) -> wire.FunctionCall:
        callee = self._callee(call.name)
        return wire.FunctionCall(
            id=self._item_id("fc"),
            call_id=call.id,
            name=callee.name,
            namespace=callee.namespace,
            status=status,
            arguments=arguments,
        )

    def _item_id(self, prefix: str) -> str:
        return item_id(prefix, self._id, len(self._output))


def _logprobs(part: _TextPart) -> Json:
    return {"logprobs": part.logprobs} if isinstance(part, wire.OutputText) else {}
