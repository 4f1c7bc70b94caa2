"""Writes a conversation in the form that one chat template takes without losing any of it.

The result is the `messages` and `tools` of a Hugging Face template. What the template has no place for, such
as calls or a system prompt, is written into a message's text. A client's text is passed on as it came, and
only the markers that we add are marked.
"""

import json
from collections.abc import Iterator, Sequence
from sys import getsizeof
from typing import Any, NoReturn

from msgspec.structs import astuple, replace

from thinkroute.actors.parser.calls import history_id
from thinkroute.actors.parser.json_text import MAX_DEPTH, too_deep
from thinkroute.actors.parser.writing import write_calls
from thinkroute.router.prompts.cache import PromptCache
from thinkroute.router.prompts.capabilities import Capabilities
from thinkroute.router.prompts.marks import Marks
from thinkroute.schemas import Dialect, Message, Messages, PastCall, Tool

Json = dict[str, Any]

# The memory of a decoded value, and of the objects that hold a call and its result, both without their text.
_VALUE_BYTES, _CALL_BYTES = 120, 1000


class ConversationWriter:
    """Writes one request's conversation."""

    def __init__(
        self, dialect: Dialect, marks: Marks, capabilities: Capabilities, cache: PromptCache
    ) -> None:
        self._dialect = dialect
        self._marks = marks
        self._can = capabilities
        self._cache = cache
        result, think, padding = dialect.template.tool_result, dialect.think, dialect.think_padding
        self._result = marks.mark(result.open), marks.mark(result.close)
        self._think = think and (
            marks.mark(f"{think.open.rstrip()}\n"),
            marks.mark(padding.open + think.close + padding.close),
        )

    def write(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), note: str = ""
    ) -> tuple[list[Json], list[Json] | None]:
        """The template's `messages` and `tools`. `note` joins the system prompt."""
        can = self._can
        turns = self._place_system(pair_results(messages))
        if not can.parallel:
            turns = _split_calls(turns)
        if can.preamble != "together":
            turns = self._move_preambles(turns)
        written = self._messages(turns)

        definitions = [_definition(tool, flat=can.tools == "flat") for tool in tools]
        as_text = can.tools == "text"
        listing = (
            "\n".join(["You can call these tools:", *map(_json, definitions)]) if tools and as_text else ""
        )
        example = self._example() if tools and (as_text or not can.shows_calls) else ""
        if example or note or (tools and can.tools_need_system):
            if written[0]["role"] != "system":
                written.insert(0, {"role": "system", "content": ""})
            written[0]["content"] = _join(written[0]["content"], listing, example, note)
        written = self._settle_roles(written)
        if can.parts:
            written = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in written]
        if tools and not listing:
            return written, definitions
        return written, [] if can.empty_tools else None

    def _example(self) -> str:
        call = write_calls(self._dialect, [("tool_name", {"argument_name": "value"})])
        return f"To call a tool, write:\n{self._marks.mark(call)}"

    def _place_system(self, turns: list[Message]) -> list[Message]:
        """Join the leading system messages into one, and drop the assistant's empty turns."""
        lead = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
        first = _join(*(turn.content for turn in turns[:lead]))
        # A later system message stays where it is: moving it to the head would change every prompt's prefix.
        # An assistant's turn that was cut before it began says nothing, and some templates refuse it.
        rest = [
            replace(turn, role="user") if turn.role == "system" and not self._can.late_system else turn
            for turn in turns[lead:]
            if turn.role != "assistant"
            or turn.content
            or turn.tool_calls
            or (turn.reasoning and self._can.reasoning)
        ]
        if not rest:  # many templates write the system prompt only as a part of the first user message
            return [Message(role="user", content=first)]
        return [Message(role="system", content=first), *rest] if first else rest

    def _move_preambles(self, turns: list[Message]) -> list[Message]:
        """Find another place for the text before a call, which this template would drop."""
        moved: list[Message] = []
        said = ""
        for turn in turns:
            # Where neighbours get joined, an earlier message's text would end up before this call too.
            while turn.tool_calls and not self._can.repeats and moved and moved[-1].role == "assistant":
                turn = replace(turn, content=_join(moved.pop().content, turn.content))
            if turn.tool_calls and turn.content:
                if self._can.preamble == "apart":
                    moved.append(Message(role="assistant", content=turn.content))
                else:
                    said = f"Before this call, you said: {turn.content}"
                turn = replace(turn, content="")
            elif said:
                turn, said = replace(turn, content=_join(turn.content, said)), ""
            moved.append(turn)
        return moved

    def _messages(self, turns: list[Message]) -> list[Json]:
        """Each turn as the template's message. Every call has its result right after it, in order."""
        steps = iter(self._steps([turn for turn in turns if turn.tool_calls]))
        has_results = self._can.results
        return [
            next(steps)
            if turn.tool_calls
            else next(steps) | {"content": turn.content}
            if has_results and turn.role == "tool"
            else self._message(turn)
            for turn in turns
        ]

    def _steps(self, turns: list[Message]) -> list[Json]:
        """For each turn with calls, its message and then those of its results, still without their content.

        The cache has these from the conversation's last request. Requests share them, so none may change one.
        """
        key = (self._can, *turns[:1])
        steps: list[Json]
        earlier, steps, size = self._cache.get([key]).get(key, ([], [], 0))
        if turns[: len(earlier)] != earlier:
            earlier, steps, size = [], [], 0
        if new := turns[len(earlier) :]:
            steps = steps + [message for turn in new for message in self._step(turn)]
            size += sum(map(_step_bytes, new))
            self._cache.put(key, (earlier + new, steps, size), size + _step_bytes(turns[0]))
        return steps

    def _step(self, turn: Message) -> Iterator[Json]:
        yield self._message(turn)
        for call in turn.tool_calls if self._can.results else ():
            call_id = history_id(self._dialect, call.id)
            yield {"role": "tool", "content": "", "tool_call_id": call_id, "name": call.name}

    def _message(self, turn: Message) -> Json:
        if turn.role == "assistant":
            return self._assistant_message(turn)
        if turn.role == "tool":  # The template has no such role.
            return {"role": "user", "content": turn.content.join(self._result)}
        return {"role": turn.role, "content": turn.content}

    def _assistant_message(self, turn: Message) -> Json:
        can = self._can
        reasoning, content = split_reasoning(self._dialect, turn)
        message: Json = {"role": "assistant", "content": content}
        if turn.tool_calls and can.calls == "text":
            calls = self._calls_as_text(turn.tool_calls)
            message["content"] = f"{content}\n{calls}" if content else calls
        elif turn.tool_calls:
            message["tool_calls"] = [self._call(call) for call in turn.tool_calls]
        if reasoning and can.reasoning == "content" and self._think:
            message["content"] = reasoning.join(self._think) + message["content"]
        elif reasoning and can.reasoning not in (None, "content"):
            message[can.reasoning] = reasoning
        return message

    def _calls_as_text(self, calls: tuple[PastCall, ...]) -> str:
        """Calls as the model wrote them."""
        dialect, escape = self._dialect, self._marks.escape
        # Such a call is a message, and can't stand inside another.
        if isinstance(dialect.calls, Messages):
            dialect = replace(dialect, calls=None)
        pairs = [(escape(call.name), escape(_arguments(call))) for call in calls]
        return self._marks.mark(write_calls(dialect, pairs))

    def _call(self, call: PastCall) -> Json:
        arguments = _arguments(call)
        function = {
            "name": call.name,
            "arguments": arguments if self._can.calls == "object" else _json(arguments),
        }
        return {"id": history_id(self._dialect, call.id), "type": "function", "function": function}

    def _settle_roles(self, turns: list[Json]) -> list[Json]:
        """Join neighbours that the template would refuse, or drop, as two messages."""
        can = self._can
        if can.system and can.assistant_first and can.repeats and can.user_after_result:
            return turns
        groups: list[list[Json]] = []
        last = "system"
        for turn in turns:
            if turn["role"] == "system" and not can.system:
                turn["role"] = "user"
            role = turn["role"]
            if role == "assistant" and last == "system" and not can.assistant_first:
                groups.append([{"role": "user", "content": "(The conversation begins.)"}])
            repeated = role == last and role in ("user", "assistant") and not can.repeats
            if repeated or (role == "user" and last == "tool" and not can.user_after_result):
                groups[-1].append(turn)
            else:
                groups.append([turn])
                last = role
        return [group[0] if len(group) == 1 else _merge(group, can.reasoning) for group in groups]


def split_reasoning(dialect: Dialect, message: Message) -> tuple[str | None, str]:
    """A message's reasoning and content. Some clients send reasoning back as a think block in the content."""
    think, content = dialect.think, message.content
    if message.reasoning is None and think and content.lstrip().startswith(think.open):
        reasoning, _, content = content.lstrip().removeprefix(think.open).partition(think.close)
        return reasoning.strip(), content.lstrip()
    return message.reasoning, content


def _step_bytes(turn: Message) -> int:
    """About the memory of a turn with calls and of its messages, where the arguments may be decoded."""
    texts = [turn.content, turn.reasoning, *(text for call in turn.tool_calls for text in astuple(call))]
    values = sum(call.arguments.count(sign) for call in turn.tool_calls for sign in ",[{")
    return 2 * sum(map(getsizeof, texts)) + _VALUE_BYTES * values + _CALL_BYTES * len(turn.tool_calls)


def _definition(tool: Tool, *, flat: bool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return function if flat else {"type": "function", "function": function}


def _merge(turns: list[Json], reasoning: str | None) -> Json:
    merged = turns[-1] | turns[0]
    for key in ("content", reasoning or "content"):
        if text := _join(*(turn.get(key, "") for turn in turns)):
            merged[key] = text
    return merged


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} isn't JSON")


_json = json.JSONEncoder(ensure_ascii=False).encode
# Unlike msgspec, this takes the escape for half a surrogate pair, which the encoder replaces later.
_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


def _arguments(call: PastCall) -> Json:
    """Templates need an object. A model's broken arguments become one that still shows what it wrote."""
    try:
        arguments = _decode(call.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict) and (len(call.arguments) <= MAX_DEPTH or not too_deep(arguments)):
        return arguments
    return {"invalid_arguments": call.arguments}


def pair_results(messages: Sequence[Message]) -> list[Message]:
    """Put one result for each call right after its message, in order: templates may match by position."""
    if _is_paired(messages):
        return list(messages)
    paired: list[Message] = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if message.role == "tool":
            message = _stray_result(message)
        paired.append(message)
        if not message.tool_calls:
            continue
        # Ids can repeat, so each has a stack of the places that wait for its results.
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
                paired.append(_stray_result(later))
    return paired


def _is_paired(messages: Sequence[Message]) -> bool:
    """Whether each call has its result in place already, and no other result is there."""
    rest = iter(messages)
    for message in rest:
        if message.role == "tool":
            return False
        for call in message.tool_calls:
            result = next(rest, None)
            if result is None or result.role != "tool" or result.tool_call_id != call.id:
                return False
    return True


def _stray_result(result: Message) -> Message:
    """A result whose call is gone from the history, as a user's message."""
    images = tuple(replace(image, at=None) for image in result.images)
    return Message(role="user", content=f"A tool returned:\n{result.content}", images=images)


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
