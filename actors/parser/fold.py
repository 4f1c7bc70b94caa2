"""Whole replies. They come from the same events as streamed ones, so the two can't differ (rule 1)."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from thinkroute.actors.parser.parser import Parser
from thinkroute.actors.parser.tools import Tools
from thinkroute.schemas import (
    ContentChunk,
    Dialect,
    Event,
    Finished,
    FinishReason,
    Options,
    ReasoningChunk,
    ReasoningRetracted,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
    Turn,
)


def fold(events: Iterable[Event]) -> Turn:
    """Gather a stream's events into one `Turn`."""
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[ToolCall] = []
    finished = None
    # Nearly every event is of the same kind as the one before it, so they are taken in runs.
    runs: Iterator[tuple[type, Iterator[Any]]] = groupby(events, type)
    for kind, run in runs:
        if kind is ReasoningChunk:
            reasoning += [event.text for event in run]
        elif kind is ContentChunk:
            content += [event.text for event in run]
        elif kind is ToolCall:
            calls += run
        elif kind is ReasoningRetracted:
            reasoning.clear()
        elif kind is Finished:
            *_, finished = run
    return Turn(
        reasoning="".join(reasoning) or None,
        content="".join(content) or None,
        tool_calls=calls,
        finish=finished.reason if finished else None,
        fragment=finished.fragment if finished else None,
        usage=finished.usage if finished else None,
    )


def open_calls(events: Sequence[Event], turn: Turn) -> Iterator[tuple[str, str]]:
    """The name, and the arguments so far, of a call that has begun and isn't yet in the events' `turn`."""
    for start in [event for event in events if type(event) is ToolCallStart][len(turn.tool_calls) :]:
        deltas = (one.text for one in events if type(one) is ToolCallDelta and one.index == start.index)
        yield start.name, "".join(deltas)


def parse(
    dialect: str | Dialect,
    output: str | Sequence[int],
    *,
    finish: FinishReason = "stop",
    prompt: str | Sequence[int] | None = None,
    tools: Tools | None = None,
    options: Options | None = None,
    tokenizer: Any = None,
    id: str = "",
) -> Turn:
    """Parse a whole output, given as text or token ids: feed, finish, fold. See `Parser`."""
    parser = Parser(dialect, prompt=prompt, tools=tools, options=options, tokenizer=tokenizer, id=id)
    events = parser.feed(output) if isinstance(output, str) else parser.feed_ids(output)
    return fold([*events, *parser.finish(finish)])
