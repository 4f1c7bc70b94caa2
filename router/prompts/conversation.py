"""Fits a conversation to what one chat template takes, without losing any of it.

What the template has no place for, such as calls or a system prompt, is written into a message's text.
A client's text is passed on as it came, and only the markers that we add are marked.
"""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from sys import getsizeof
from typing import NoReturn

from msgspec.structs import astuple, replace

from thinkroute.actors.parser.calls import history_id
from thinkroute.actors.parser.json_text import MAX_DEPTH, too_deep
from thinkroute.actors.parser.writing import write_calls
from thinkroute.actors.templates.capabilities import Capabilities
from thinkroute.actors.templates.spelling import TemplateCall, TemplateMessage, define, spaced_json, spell
from thinkroute.router.prompts.cache import PromptCache
from thinkroute.router.prompts.marks import Marks
from thinkroute.schemas import Dialect, Message, Messages, PastCall, Tool
from thinkroute.schemas.wire.common import Json

_OPENING = TemplateMessage("user", "(The conversation begins.)")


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
        self, messages: Sequence[Message], tools: Sequence[Tool], note: str, *, shows_calls: bool
    ) -> Json:
        """The template's variables for these messages and tools. `note` joins the system prompt.

        `shows_calls` says whether the template itself tells the model how to write a call.
        """
        can = self._can
        turns = self._place_system(pair_results(messages))
        if not can.parallel:
            turns = _split_calls(turns)
        if can.preamble != "together":
            turns = self._move_preambles(turns)
        written = list(self._messages(turns))

        notes = [note]
        if tools and not (can.lists_tools and shows_calls):
            notes.insert(0, self._example())
        if tools and not can.lists_tools:
            notes.insert(0, "\n".join(["You can call these tools:", *map(spaced_json, map(define, tools))]))
        if any(notes):
            system = written.pop(0).content if written[0].role == "system" else ""
            written.insert(0, TemplateMessage("system", _join(system, *notes)))
        return spell(can, self._settle_roles(written), tools)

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
            or (turn.reasoning and self._can.past_reasoning != "dropped")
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

    def _messages(self, turns: list[Message]) -> Iterator[TemplateMessage]:
        """Every call has its result right after it, in order."""
        unanswered: Iterator[PastCall] = iter(())
        # An agent sends the same calls with every turn, so their text is cached.
        cached = {} if self._can.calls else self._cache.get(filter(None, (turn.tool_calls for turn in turns)))
        for turn in turns:
            if turn.role == "assistant":
                unanswered = iter(turn.tool_calls)
                yield self._assistant_message(turn, cached.get(turn.tool_calls))
            elif turn.role != "tool":
                yield TemplateMessage(turn.role, turn.content)
            elif self._can.results:
                call = next(unanswered)
                yield TemplateMessage("tool", turn.content, answers=(self._id_of(call), call.name))
            else:
                yield TemplateMessage("user", turn.content.join(self._result))

    def _assistant_message(self, turn: Message, cached_calls: str | None) -> TemplateMessage:
        can, calls = self._can, []
        reasoning, content = split_reasoning(self._dialect, turn)
        if can.calls:
            calls = [TemplateCall(self._id_of(call), call.name, _arguments(call)) for call in turn.tool_calls]
        elif turn.tool_calls:
            text = cached_calls or self._calls_as_text(turn.tool_calls)
            content = f"{content}\n{text}" if content else text
        if reasoning and can.past_reasoning == "inline" and self._think:
            content = reasoning.join(self._think) + content
        native_reasoning = reasoning if can.past_reasoning == "native" else None
        return TemplateMessage("assistant", content, native_reasoning, calls)

    def _id_of(self, call: PastCall) -> str:
        return history_id(self._dialect, call.id)

    def _calls_as_text(self, calls: tuple[PastCall, ...]) -> str:
        """Calls as the model wrote them."""
        dialect, escape = self._dialect, self._marks.escape
        # Such a call is a message, and can't stand inside another.
        if isinstance(dialect.calls, Messages):
            dialect = replace(dialect, calls=None)
        pairs = [(escape(call.name), escape(_arguments(call))) for call in calls]
        text = self._marks.mark(write_calls(dialect, pairs))
        held = [text, *calls, *(field for call in calls for field in astuple(call))]
        self._cache.put(calls, text, sum(map(getsizeof, held)))
        return text

    def _settle_roles(self, turns: list[TemplateMessage]) -> list[TemplateMessage]:
        """Join neighbours that the template would refuse, or drop, as two messages."""
        can = self._can
        must_open = not can.assistant_first or (can.needs_user and all(turn.role != "user" for turn in turns))
        groups: list[list[TemplateMessage]] = []
        last = "system"
        for turn in turns:
            if turn.role == "system" and not can.system:
                turn = replace(turn, role="user")
            role = turn.role
            if role == "assistant" and last == "system" and must_open:
                groups.append([_OPENING])
            repeated = role == last and role in ("user", "assistant") and not can.repeats
            if repeated or (role == "user" and last == "tool" and not can.user_after_result):
                groups[-1].append(turn)
            else:
                groups.append([turn])
                last = role
        return [group[0] if len(group) == 1 else _merge(group) for group in groups]


def split_reasoning(dialect: Dialect, message: Message) -> tuple[str | None, str]:
    """A message's reasoning and content. Some clients send reasoning back as a think block in the content."""
    think, content = dialect.think, message.content
    if message.reasoning is None and think and content.lstrip().startswith(think.open):
        reasoning, _, content = content.lstrip().removeprefix(think.open).partition(think.close)
        return reasoning.strip(), content.lstrip()
    return message.reasoning, content


def _merge(turns: list[TemplateMessage]) -> TemplateMessage:
    content = _join(*(turn.content for turn in turns))
    reasoning = _join(*(turn.reasoning or "" for turn in turns))
    # Results follow calls, so only the last of an assistant's messages in a row can have any.
    return replace(turns[0], content=content, reasoning=reasoning, calls=turns[-1].calls)


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} isn't JSON")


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
    paired: list[Message] = []
    # The places that wait for the latest calls' results, by id. An id can repeat, so each has a queue.
    waiting: dict[str | None, deque[int]] = {}
    for message in messages:
        if message.role != "tool":
            paired.append(message)
        elif places := waiting.get(message.tool_call_id):
            paired[places.popleft()] = message
        else:
            paired.append(_stray_result(message))
        if message.role == "assistant":
            waiting = {}
        for call in message.tool_calls:
            waiting.setdefault(call.id, deque()).append(len(paired))
            paired.append(Message(role="tool", content="(no result)", tool_call_id=call.id))
    return paired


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
