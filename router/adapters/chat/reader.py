"""Reads the body of a Chat Completions request into an `Exchange`.

Editors such as Cursor send the other APIs' fields to this route, up to a whole Responses body. Those are read
by the other APIs' readers, and the reply is still a chat completion.
"""

import re
from typing import Any

from thinkroute.router.adapters.body import load
from thinkroute.router.adapters.chat.tools import ChatToolbox
from thinkroute.router.adapters.content import UnreadAttachment, current_turn, newest_index
from thinkroute.router.adapters.exchange import Exchange, Style
from thinkroute.router.adapters.extensions import extend
from thinkroute.router.adapters.fields import REQUIRED, Unreadable, refuse_fields, typed, unsupported
from thinkroute.router.adapters.messages.reader import without_billing_header
from thinkroute.router.adapters.notes import note
from thinkroute.router.adapters.openai import chat_schema
from thinkroute.router.adapters.responses.reader import (
    INCLUDE_LOGPROBS,
    ItemReader,
    input_items,
    wrap_stray_items,
)
from thinkroute.router.adapters.tools import hosted
from thinkroute.schemas import Message, Request, Sampling
from thinkroute.schemas.wire import chat as wire
from thinkroute.schemas.wire.common import Json

MAX_CHOICES = 16
"""Each choice is a stream and a job of the engine, so one request mustn't ask for any number of them."""

_INPUT_OBJECT = re.compile(r'\s*\{\s*"input"\s*:')


def read_request(body: bytes) -> Exchange:
    fields = load(body)
    if fields.get("input"):
        wrap_stray_items(fields["input"])
        fields["model"] = fields.get("model") or ""  # It is optional in Responses.
    asked = typed(fields, wire.Body)
    _refuse_unsupported(asked, fields)
    reader = _ChatReader()
    reader.budget.spend(len(asked.messages or input_items(asked.input)))
    reader.toolbox.declare(asked.tools or [], "tools")
    messages = reader.conversation(asked)
    if asked.continue_final_message and messages[-1].role != "assistant":
        raise Unreadable("continue_final_message", "the last message must be the assistant's")
    offered = reader.toolbox.choose(asked.tool_choice or "auto")

    request = Request(
        model=asked.model,
        messages=messages,
        prefill=bool(asked.continue_final_message),
        tools=offered.tools,
        tool_choice=offered.mode,
        tool_name=offered.name,
        only_listed_tools=offered.only_listed,
        parallel_calls=asked.parallel_tool_calls is not False and reader.toolbox.parallel_calls,
        stop=(asked.stop,) if isinstance(asked.stop, str) else tuple(asked.stop or ()),
        output_schema=chat_schema(asked.response_format),
        sampling=Sampling(
            max_tokens=asked.max_completion_tokens or asked.max_tokens,
            temperature=asked.temperature,
            top_p=asked.top_p,
        ),
        stream=bool(asked.stream),
        logprobs=(asked.top_logprobs or 0) if asked.logprobs else None,
    )
    style = Style(
        model=asked.model,
        used_call_ids=frozenset(reader.turns.call_ids),
        include_usage=bool(asked.stream_options and asked.stream_options.include_usage),
        choices=asked.n or 1,
        callees=reader.toolbox.callees(),
    )
    return extend(Exchange(request=request, style=style), fields, asked)


class _ChatReader(ItemReader):
    toolbox: ChatToolbox

    def __init__(self) -> None:
        super().__init__()
        self.toolbox = ChatToolbox(self.budget)

    def conversation(self, asked: wire.Body) -> tuple[Message, ...]:
        self.message("system", without_billing_header(asked.system), "system")
        self.turns.add("system", asked.instructions or "")
        if asked.messages:
            self._entries(asked.messages, prefill=bool(asked.continue_final_message))
        elif asked.input:
            items = input_items(asked.input)
            self.read(items, "input", newest=newest_index(items))
        else:
            raise Unreadable(
                "messages", REQUIRED if asked.messages is None else "at least one message is required"
            )
        return self.turns.messages() or (Message(role="system"),)

    def call(self, id: str | None, name: str, arguments: Any) -> None:
        # A client that knows only function calls sends a custom tool's text back as their `arguments`.
        if self.toolbox.is_custom(name) and isinstance(arguments, str) and not _INPUT_OBJECT.match(arguments):
            arguments = {"input": arguments}
        super().call(id, name, arguments)

    def _entries(self, entries: list[Any], *, prefill: bool) -> None:
        """Each entry of `messages` is a whole turn already, so none merges with its neighbour."""
        newest, current = newest_index(entries), current_turn(entries, prefill=prefill)
        for index, entry in enumerate(entries):
            at = f"messages[{index}]"
            self.turns.next_message(merge=False)
            self.in_current_turn = index >= current
            try:
                self._entry(typed(entry, wire.Entry, at), at, newest=index == newest)
            except Unreadable as error:
                if index == newest or isinstance(error, UnreadAttachment):
                    raise
                self.turns.add("user", note(entry, self.budget))

    def _entry(self, entry: wire.Entry, at: str, *, newest: bool) -> None:
        if entry.role == "tool" or entry.role == "function":
            self.result(entry.tool_call_id, entry.content, f"{at}.tool_call_id")
        elif entry.role == "assistant":
            self._assistant(entry, at)
        elif entry.content is None and newest:
            raise Unreadable(f"{at}.content", REQUIRED)
        else:
            role = "system" if entry.role == "developer" else entry.role
            self.message(role, entry.content or "", f"{at}.content", newest=newest)

    def _assistant(self, entry: wire.Entry, at: str) -> None:
        calls = entry.tool_calls or ([{"function": entry.function_call}] if entry.function_call else [])
        self.budget.spend(len(calls))
        # Gateways repeat the reasoning in several of these fields, so only the first that has any counts.
        given = (entry.reasoning_content, entry.reasoning, entry.reasoning_details, entry.thinking_blocks)
        reasoning = next(filter(None, map(self._reasoning, given)), "")
        self.message("assistant", entry.content or entry.refusal or "", f"{at}.content")
        self.turns.reasoning(reasoning)
        for call in calls:
            try:
                self._call(typed(call, wire.PastCall))
            except Unreadable:
                self.turns.add("assistant", note(call, self.budget))

    def _reasoning(self, value: Any) -> str:
        if not value or isinstance(value, str):
            return value or ""
        blocks = value if isinstance(value, list) else [value]
        self.budget.spend(len(blocks))
        return "".join(self.reasoning_in(block) for block in blocks if isinstance(block, dict))

    def _call(self, call: wire.PastCall) -> None:
        if call.custom:
            self.call(call.id, call.custom.name, {"input": call.custom.input})
        elif call.function:
            self.call(call.id, call.function.name, call.function.arguments)
        else:
            raise Unreadable("function", REQUIRED)


def _refuse_unsupported(asked: wire.Body, fields: Json) -> None:
    if asked.input:
        if asked.messages:
            raise Unreadable("input", "the request has `messages` too. Give the conversation in only one")
        if fields.get("prompt"):
            raise Unreadable("prompt", "this server keeps no prompts. Leave it out")
        if isinstance(include := fields.get("include"), list) and INCLUDE_LOGPROBS in include:
            raise unsupported("include", INCLUDE_LOGPROBS, "on this route, set `logprobs` to true")
    refuse_fields(asked, "audio", "functions", "moderation")
    if asked.top_logprobs and not asked.logprobs:
        raise Unreadable("top_logprobs", "this field needs `logprobs` to be true")
    if asked.web_search_options is not None:
        raise hosted("web_search_options", "web search")
    if (asked.n or 1) > MAX_CHOICES:
        raise Unreadable("n", f"a request may ask for at most {MAX_CHOICES} choices. Send several requests")
    for modality in asked.modalities or ():
        if modality != "text":
            raise unsupported("modalities", modality, "the model writes only text")
