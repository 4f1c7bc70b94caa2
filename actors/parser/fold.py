"""Whole replies. They come from the same events as streamed ones, so the two can't differ (rule 1)."""

from collections.abc import Iterable, Sequence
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
    Turn,
)


def fold(events: Iterable[Event]) -> Turn:
    """Gather a stream's events into one `Turn`."""
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[ToolCall] = []
    finished = None
    event: Any
    for event in events:
        # This runs for every token, and `isinstance` is several times slower on a struct that it refuses.
        kind = type(event)
        if kind is ToolCallDelta:
            continue
        if kind is ReasoningChunk:
            reasoning.append(event.text)
        elif kind is ContentChunk:
            content.append(event.text)
        elif kind is ToolCall:
            calls.append(event)
        elif kind is ReasoningRetracted:
            reasoning.clear()
        elif kind is Finished:
            finished = event
    return Turn(
        reasoning="".join(reasoning) or None,
        content="".join(content) or None,
        tool_calls=calls,
        finish=finished.reason if finished else None,
        fragment=finished.fragment if finished else None,
        usage=finished.usage if finished else None,
    )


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
