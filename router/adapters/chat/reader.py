"""Reads the body of a Chat Completions request into an `Exchange`."""

from typing import Any

from msgspec.structs import replace

from thinkroute.router.adapters.body import load
from thinkroute.router.adapters.content import ContentReader, UnreadAttachment, current_turn, newest_index
from thinkroute.router.adapters.exchange import Exchange, Style
from thinkroute.router.adapters.extensions import extend
from thinkroute.router.adapters.fields import REQUIRED, Unreadable, each, refuse_fields, typed, unsupported
from thinkroute.router.adapters.notes import note
from thinkroute.router.adapters.openai import chat_schema, thinking_of
from thinkroute.router.adapters.tools import OfferedTools, function_tool, hosted, offer, offer_only
from thinkroute.schemas import Message, Request, Sampling
from thinkroute.schemas.wire import chat as wire


def read_request(body: bytes) -> Exchange:
    fields = load(body)
    asked = typed(fields, wire.Body)
    _refuse_unsupported(asked)
    reader = _ChatReader()
    reader.budget.spend(len(asked.messages) + len(asked.tools or ()))
    messages = reader.read(asked.messages, prefill=bool(asked.continue_final_message))
    if asked.continue_final_message and messages[-1].role != "assistant":
        raise Unreadable("continue_final_message", "the last message must be the assistant's")
    offered = _offer(asked)

    thinking, effort = thinking_of(asked.reasoning_effort)
    request = Request(
        model=asked.model,
        messages=messages,
        prefill=bool(asked.continue_final_message),
        tools=offered.tools,
        tool_choice=offered.mode,
        tool_name=offered.name,
        only_listed_tools=offered.only_listed,
        parallel_calls=asked.parallel_tool_calls is not False,
        thinking=thinking,
        effort=effort,
        stop=(asked.stop,) if isinstance(asked.stop, str) else tuple(asked.stop or ()),
        output_schema=chat_schema(asked.response_format),
        sampling=Sampling(
            max_tokens=asked.max_completion_tokens or asked.max_tokens,
            temperature=asked.temperature,
            top_p=asked.top_p,
        ),
        stream=bool(asked.stream),
    )
    style = Style(
        model=asked.model,
        used_call_ids=frozenset(reader.turns.call_ids),
        include_usage=bool(asked.stream_options and asked.stream_options.include_usage),
    )
    return extend(Exchange(request=request, style=style), fields, asked)


class _ChatReader(ContentReader):
    """Each entry of `messages` is a whole turn already, so none merges with its neighbour."""

    def read(self, entries: list[Any], *, prefill: bool) -> tuple[Message, ...]:
        if not entries:
            raise Unreadable("messages", "at least one message is required")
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
        return self.turns.messages() or (Message(role="system"),)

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
        if call.function:
            self.call(call.id, call.function.name, call.function.arguments)
        elif call.custom:
            self.call(call.id, call.custom.name, {"input": call.custom.input})
        else:
            raise Unreadable("function", REQUIRED)


def _refuse_unsupported(asked: wire.Body) -> None:
    refuse_fields(asked, "logprobs", "top_logprobs", "audio", "functions", "moderation")
    if asked.web_search_options is not None:
        raise hosted("web_search_options", "web search")
    if asked.n not in (None, 1):
        raise Unreadable("n", "this server gives one choice for each request")
    for modality in asked.modalities or ():
        if modality != "text":
            raise unsupported("modalities", modality, "the model writes only text")


def _offer(asked: wire.Body) -> OfferedTools:
    tools = []
    for kind, entry, at in each(asked.tools or [], "tools", "function"):
        if kind != "function":
            raise unsupported(at, kind, "Chat Completions takes only function tools here")
        tool = function_tool(typed(entry, wire.FunctionTool, at).function)
        # Gateways that translate from Responses leave `strict` beside `function`.
        tools.append(replace(tool, strict=True) if entry.get("strict") is True else tool)

    choice = asked.tool_choice or "auto"
    if not isinstance(choice, wire.ToolChoice):
        return offer(tools, choice)
    if choice.type == "function" and choice.function:
        return offer(tools, "required", choice.function.name)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        return offer_only(tools, allowed.mode, [tool.function.name for tool in allowed.tools])
    raise Unreadable(f"tool_choice.{choice.type}", REQUIRED)
