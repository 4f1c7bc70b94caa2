"""A moderation step between two streams: python examples/moderation.py examples/*.jsonl

`moderate` is the part to copy. Give it to `Router.open` as below, or to the server with
`create_app(model, step=moderate)`.
"""

import re
import sys
from collections.abc import AsyncIterable, AsyncIterator

import anyio

from thinkroute import (
    ContentChunk,
    Event,
    Finished,
    ReasoningChunk,
    Router,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
)
from thinkroute.router.recordings import Recording

FORBIDDEN = re.compile(r"Nairobi|Rayleigh", re.IGNORECASE)
SENTENCE_END = re.compile(r"[.!?\n]\s*\Z")


async def is_allowed(text: str) -> bool:
    """The judge. A real one would await a classifier here."""
    return FORBIDDEN.search(text) is None


async def moderate(events: AsyncIterable[Event]) -> AsyncIterator[Event]:
    """Pass on each sentence and each call once the judge has seen all of it, and end at the first refusal."""
    held: list[Event] = []
    async for event in events:
        held.append(event)
        if isinstance(event, ToolCallStart | ToolCallDelta):
            continue
        if isinstance(event, ReasoningChunk | ContentChunk) and not SENTENCE_END.search(event.text):
            continue
        if not await is_allowed("".join(map(text_of, held))):
            yield Finished(reason="cancelled", cause="filtered")
            return
        for allowed in held:
            yield allowed
        held.clear()


def text_of(event: Event) -> str:
    if isinstance(event, ToolCall):
        return f"\n{event.name} {event.arguments}"
    return event.text if isinstance(event, ReasoningChunk | ContentChunk) else ""


async def main(paths: list[str]) -> None:
    async with Router() as router:
        for path in paths:
            # Leaving this block cancels the model's stream, if the step has ended the reply early.
            async with await Recording.read(path).open(router) as raw:
                checked = await router.open("plain", source=moderate(raw.events()))
                turn, finished = await checked.result(), await checked.wait()
            calls = [call.arguments for call in turn.tool_calls]
            print(f"{raw.id}: {finished.cause or finished.reason}: {turn.content or ''!r} {calls}")


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:])
