"""A conversation, in the form that one chat template takes without losing any of it."""

import json
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkroute.actors.dialects.steering import history_id
from thinkroute.router.models.schema import too_deep
from thinkroute.router.prompts.notation import split_thought, write_calls, write_thought, write_tools
from thinkroute.schemas import Dialect, Message, PastCall, Tool


class Habits(Struct, frozen=True, kw_only=True):
    """What a template can be given. Whatever it can't is written into a message's text instead."""

    parts: bool = False
    """Content is a list of typed parts, not a string."""
    system: bool = True
    late_system: bool = True
    """A system message may follow the first message."""
    repeats: bool = True
    """Two user messages, or two assistant messages, may follow each other."""
    assistant_first: bool = True
    tools: bool = True
    calls: Literal["object", "string", "text"] = "object"
    """How a call's arguments are passed, or `text` if the template writes no calls."""
    results: bool = True
    parallel: bool = True
    """One message may hold several calls."""
    reasoning: str | None = None
    """The key of a message's reasoning, or `content` if it goes there, inside think markers."""
    preamble: Literal["together", "apart", "result"] = "together"
    """Where the text before a call goes."""
    user_after_result: bool = True


class History:
    """Spells messages and tools for one template."""

    def __init__(self, dialect: Dialect, habits: Habits, escape: Any) -> None:
        self._dialect = dialect
        self._habits = habits
        self._escape = escape

    def spell(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), note: str = ""
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]] | None]:
        """The `conversation` and `tools` for `apply_chat_template`. `note` joins the system prompt."""
        habits = self._habits
        specs = self._escape([_spec(tool) for tool in tools])
        notes = [write_tools(self._dialect, specs) if specs and not habits.tools else "", self._escape(note)]
        turns = self._place_system(_pair_results(messages))
        if not habits.parallel:
            turns = _split_calls(turns)
        if habits.preamble != "together":
            turns = self._move_preambles(turns)
        names: dict[str | None, str] = {}
        spelled = [self._spell(turn, names) for turn in turns]
        # Escaping is over, so the markers in our own notes stay markers.
        if any(notes):
            if not spelled or spelled[0]["role"] != "system":
                spelled.insert(0, {"role": "system", "content": ""})
            spelled[0]["content"] = _join(spelled[0]["content"], *notes)
        spelled = self._settle_roles(spelled)
        if habits.parts:
            spelled = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in spelled]
        return spelled, specs if specs and habits.tools else None

    def _place_system(self, turns: list[Message]) -> list[Message]:
        lead = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
        first = _join(*(turn.content for turn in turns[:lead]))
        # A later one stays where it is, since moving it to the head would change every prompt's prefix.
        # An assistant's turn that was cut before it began says nothing, and some templates refuse it.
        rest = [
            replace(turn, role="user") if turn.role == "system" and not self._habits.late_system else turn
            for turn in turns[lead:]
            if turn.role != "assistant"
            or turn.content
            or turn.tool_calls
            or (turn.reasoning and self._habits.reasoning)
        ]
        if not rest:  # many templates write the system prompt only as a part of the first user message
            return [Message(role="user", content=first)]
        return [Message(role="system", content=first), *rest] if first else rest

    def _move_preambles(self, turns: list[Message]) -> list[Message]:
        moved: list[Message] = []
        said = ""
        for turn in turns:
            if turn.tool_calls and turn.content:
                if self._habits.preamble == "apart":
                    moved.append(Message(role="assistant", content=turn.content))
                else:
                    said = f"Before this call, you said: {turn.content}"
                turn = replace(turn, content="")
            elif said:
                turn, said = replace(turn, content=_join(turn.content, said)), ""
            moved.append(turn)
        return moved

    def _spell(self, turn: Message, names: dict[str | None, str]) -> dict[str, Any]:
        habits, escape = self._habits, self._escape
        if turn.role == "tool":
            if not habits.results:
                return {
                    "role": "user",
                    "content": f"<tool_response>\n{escape(turn.content)}\n</tool_response>",
                }
            id = history_id(self._dialect, turn.tool_call_id or "")
            name = names.get(turn.tool_call_id, "")
            return escape({"role": "tool", "content": turn.content, "tool_call_id": id, "name": name})  # type: ignore[no-any-return]
        if turn.role != "assistant":
            return {"role": turn.role, "content": escape(turn.content)}

        reasoning, content = escape(split_thought(self._dialect, turn.reasoning, turn.content))
        spelled: dict[str, Any] = {"role": "assistant", "content": content}
        names.update((call.id, call.name) for call in turn.tool_calls)
        calls = [escape((call.name, _arguments(call))) for call in turn.tool_calls]
        if calls and habits.calls == "text":
            spelled["content"] = _join(content, write_calls(self._dialect, calls), by="\n")
        elif calls:
            spelled["tool_calls"] = [
                {
                    "id": escape(history_id(self._dialect, call.id)),
                    "type": "function",
                    "function": {
                        "name": name,
                        "arguments": given
                        if habits.calls == "object"
                        else json.dumps(given, ensure_ascii=False),
                    },
                }
                for call, (name, given) in zip(turn.tool_calls, calls, strict=True)
            ]
        if reasoning and habits.reasoning == "content":
            spelled["content"] = write_thought(self._dialect, reasoning) + spelled["content"]
        elif reasoning and habits.reasoning:
            spelled[habits.reasoning] = reasoning
        return spelled

    def _settle_roles(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Join neighbours that the template would refuse, or drop, as two messages."""
        habits = self._habits
        groups: list[list[dict[str, Any]]] = []
        for turn in turns:
            role = "user" if turn["role"] == "system" and not habits.system else turn["role"]
            last = groups[-1][0]["role"] if groups else "system"
            if role == "assistant" and last == "system" and not habits.assistant_first:
                groups.append([{"role": "user", "content": "(The conversation begins.)"}])
            repeated = role == last and role in ("user", "assistant") and not habits.repeats
            if repeated or (role == "user" and last == "tool" and not habits.user_after_result):
                groups[-1].append(turn)
            else:
                groups.append([turn | {"role": role}])
        return [_merge(group, habits.reasoning) for group in groups]


def _spec(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _merge(turns: list[dict[str, Any]], reasoning: str | None) -> dict[str, Any]:
    merged = turns[-1] | turns[0]
    for key in ("content", reasoning or "content"):
        if text := _join(*(turn.get(key, "") for turn in turns)):
            merged[key] = text
    return merged


def _join(*texts: str, by: str = "\n\n") -> str:
    return by.join(text for text in texts if text)


def _arguments(call: PastCall) -> dict[str, Any]:
    """Templates need an object. A model's broken arguments become one that still shows what it wrote."""
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict) and not too_deep(arguments):
        return arguments
    return {"invalid_arguments": call.arguments}


def _pair_results(messages: Sequence[Message]) -> list[Message]:
    """Put one result for each call right after its message, in order: templates may match by position."""
    paired: list[Message] = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if message.role == "tool":  # its call is gone from the history
            message = Message(role="user", content=f"A tool returned:\n{message.content}")
        paired.append(message)
        if not message.tool_calls:
            continue
        slots: dict[str | None, list[int]] = {}
        for slot, call in reversed(list(enumerate(message.tool_calls, len(paired)))):
            slots.setdefault(call.id, []).append(slot)
        paired += [
            Message(role="tool", content="(no result)", tool_call_id=call.id) for call in message.tool_calls
        ]
        while index < len(messages) and (later := messages[index]).role != "assistant":
            index += 1
            if later.role != "tool":
                paired.append(later)
            elif slots.get(later.tool_call_id):
                paired[slots[later.tool_call_id].pop()] = later
            else:
                paired.append(Message(role="user", content=f"A tool returned:\n{later.content}"))
    return paired


def _split_calls(turns: list[Message]) -> list[Message]:
    """Make each of a message's calls a turn of its own, with its result."""
    split: list[Message] = []
    rest = iter(turns)
    for turn in rest:
        for position, call in enumerate(turn.tool_calls):
            head = turn if position == 0 else Message(role="assistant")
            split += [replace(head, tool_calls=(call,)), next(rest)]
        if not turn.tool_calls:
            split.append(turn)
    return split
