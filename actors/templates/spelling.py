"""Spells a conversation as the variables of one chat template. It adds, drops and reorders no text."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from thinkroute.actors.templates.capabilities import Capabilities
from thinkroute.actors.templates.sandbox import Verbatim
from thinkroute.schemas import Tool
from thinkroute.schemas.request import function_fields
from thinkroute.schemas.wire.common import Json

# Templates differ in which of these they read, and ignore the others.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")


class TemplateCall(Struct, frozen=True):
    id: str
    name: str
    arguments: Json


class TemplateMessage(Struct, frozen=True):
    """A message that is ready for a template, in no template's spelling."""

    role: str
    content: str = ""
    reasoning: str | None = None
    calls: Sequence[TemplateCall] = ()
    answers: tuple[str, str] | None = None
    """For a tool's result, the id and the name of its call."""


def spell(can: Capabilities, messages: Sequence[TemplateMessage], tools: Sequence[Tool]) -> Json:
    """The variables that hold the messages and the tools."""
    if tools and can.tools_need_system and messages[0].role != "system":
        messages = [TemplateMessage("system"), *messages]
    variables: Json = {"tools": [] if can.empty_tools else None}
    if can.tools == "functions":
        variables |= {"functions": spaced_json([define(tool, flat=True) for tool in tools]), "datetime": ""}
    elif tools and can.tools != "none":
        variables["tools"] = [define(tool, flat=can.tools == "flat") for tool in tools]
    ids = _named_ids(messages) if can.named_ids else {}
    return variables | {"messages": [_message(can, message, ids) for message in messages]}


def define(tool: Tool, *, flat: bool = False) -> Json:
    function = function_fields(tool)
    return function if flat else {"type": "function", "function": function}


spaced_json = json.JSONEncoder(ensure_ascii=False).encode
"""JSON as templates write it."""


def _named_ids(messages: Sequence[TemplateMessage]) -> dict[str, str]:
    """For each call whose id lacks its tool's name, as one from another server does, an id that has it."""
    calls = enumerate(call for message in messages for call in message.calls)
    return {call.id: f"functions.{call.name}:{n}" for n, call in calls if call.name not in call.id}


def _message(can: Capabilities, message: TemplateMessage, ids: dict[str, str]) -> Json:
    spelled: Json = {"role": message.role, "content": _content(can, message)}
    if message.reasoning and can.reasoning == "field":
        spelled |= dict.fromkeys(_REASONING_FIELDS, message.reasoning)
    if message.calls:
        spelled["tool_calls"] = [_call(can, call, ids.get(call.id, call.id)) for call in message.calls]
    if message.answers:
        id, spelled["name"] = message.answers
        spelled["tool_call_id"] = ids.get(id, id)
    return spelled


def _content(can: Capabilities, message: TemplateMessage) -> Any:
    text, reasoning = message.content, message.reasoning
    if can.verbatim_results and message.role == "tool":
        text = Verbatim(text)
    if can.reasoning == "blocks" and message.role == "assistant":
        blocks = [("thoughts", reasoning), ("response", text)]
        return {"blocks": [{"type": kind, "text": block} for kind, block in blocks if block]}
    if can.reasoning == "part" and reasoning:
        return [{"type": "thinking", "thinking": reasoning}, *([{"type": "text", "text": text}] * bool(text))]
    if can.null_content and message.calls and not text:
        return None
    return [{"type": "text", "text": text}] if can.parts else text


def _call(can: Capabilities, call: TemplateCall, id: str) -> Json:
    arguments = spaced_json(call.arguments) if can.text_arguments else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": id, **function} if can.flat_calls else {"id": id, "type": "function", "function": function}
