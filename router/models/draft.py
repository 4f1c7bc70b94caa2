"""An answer that is held back until it is known to follow the output schema.

A grammar from the first token would leave no room for thinking or for a call. So the model runs freely,
and only an answer that turns out to break the schema is written again under the grammar.
"""

from typing import Any

from thinkroute.actors import Parser
from thinkroute.schemas import ContentChunk, Item, ReasoningChunk, Text, ToolCallStart


class Draft:
    """Reads ahead of the stream, with a parser of its own, and holds whatever might be the answer."""

    def __init__(self, parser: Parser, schema: dict[str, Any]) -> None:
        self.schema = schema
        self._parser = parser
        self._held: list[Item] = []
        self._answer: list[str] = []
        self.called = False

    @property
    def phase(self) -> str:
        return self._parser.phase

    def feed(self, item: str | Text | list[int]) -> list[Item]:
        """Take the engine's next item, and give those that the stream may have."""
        self._held.append(item)
        if self.called:
            return self.release()
        if isinstance(item, list):
            events = self._parser.feed_ids(item)
        else:
            events = self._parser.feed(item if isinstance(item, str) else item.text)
        self._answer += [event.text for event in events if isinstance(event, ContentChunk)]
        self.called = any(isinstance(event, ToolCallStart) for event in events)
        thinking = not self._answer and any(isinstance(event, ReasoningChunk) for event in events)
        return self.release() if self.called or thinking else []

    def release(self) -> list[Item]:
        held, self._held = self._held, []
        return held

    def finish(self) -> str | None:
        """The turn has stopped. Returns its answer, or `None` if it calls a tool and so needs none."""
        events = () if self.called else self._parser.finish("stop")
        if self.called or any(isinstance(event, ToolCallStart) for event in events):
            return None
        return "".join(self._answer + [event.text for event in events if isinstance(event, ContentChunk)])
