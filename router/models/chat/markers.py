"""The policy that makes a chat upstream's events what our own parser's would have been.

It runs inside the stream's actor, so that one ending flushes what it holds. It touches only events.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from thinkroute.actors import Parser, get_dialect
from thinkroute.actors.policies import Policy
from thinkroute.actors.policies.reasoning import all_reasoning_streamed
from thinkroute.router.models.chat.sniffing import ClosingMarkerWait, ContentParser, DialectSniffer
from thinkroute.schemas import (
    ContentChunk,
    Dialect,
    Event,
    Finished,
    FinishReason,
    Messages,
    Options,
    ReasoningChunk,
    Tool,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
)


class LeakedMarkers(Policy):
    """Parses the markers that a chat upstream has left in the content. Use it on a `plain` stream.

    Args:
        dialect: the model's dialect. Without one, the markers themselves show it.
        tools: the request's tools. Without any, the markers of calls are text.
        options: as for a `Parser`. `thinking` says whether the model was asked to think.
        id: the stream's id, from which the ids of leaked calls derive.
        json: whether the upstream was told to constrain the answer to JSON.
    """

    def __init__(
        self,
        dialect: str | Dialect | None = None,
        *,
        tools: Sequence[Tool | Mapping[str, Any]] | None = None,
        options: Options | None = None,
        id: str = "",
        json: bool = False,
    ) -> None:
        self.dialect = None if dialect is None else get_dialect(dialect)
        self.tools, self.options, self.id = tools, options or Options(), id
        self._json = json
        self._reader: ContentParser | None = None
        self._readers = 0
        self._is_split = False  # the upstream has sent reasoning or a call of its own
        self._has_content = self._resumes = False
        self._calls = 0
        self._call_is_open = False

    def filter(self, events: Sequence[Event]) -> Sequence[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, ContentChunk):
                self._reader = self._reader or self._new_reader()
                passed += self._in_order(self._reader.feed(event.text))
                continue
            self._is_split = True
            # What the upstream has split may interrupt text, but a call of ours has to end first.
            waits = isinstance(self._reader, ClosingMarkerWait)
            if not isinstance(event, ReasoningChunk) or self._call_is_open or waits:
                passed += self.flush("stop")
            passed += self._in_order([event])
        return passed

    def flush(self, reason: FinishReason) -> Sequence[Event]:
        if self._reader is None:
            return ()
        events, self._reader = self._in_order(self._reader.finish(reason)), None
        self._resumes = self._has_content and self.options.whitespace == "trim"
        return events

    def _new_reader(self) -> ContentParser:
        dialect = self.dialect
        self._readers += 1
        if dialect is None:
            if self.options.constrained:
                return self._new_parser(get_dialect("plain"), False)
            return DialectSniffer(self._new_parser, calls=bool(self.tools))
        thinks = dialect.start == "reasoning" if self.options.thinking is None else self.options.thinking
        # In a turn made of messages, a header always shows the reasoning's start.
        has_block = dialect.think is not None and not isinstance(dialect.calls, Messages)
        if thinks and has_block and not (self._is_split or self.options.constrained):
            return ClosingMarkerWait(dialect, self._new_parser, self.options.unclosed, json=self._json)
        return self._new_parser(dialect, False)

    def _new_parser(self, dialect: Dialect, thinking: bool) -> Parser:
        options = replace(all_reasoning_streamed(self.options), thinking=thinking)
        if self._is_split:
            # To give an unclosed block as the answer would retract the upstream's own reasoning too.
            options = replace(options, unclosed="reasoning")
        return Parser(dialect, tools=self.tools, options=options, id=f"{self.id}:{self._readers}")

    def _in_order(self, events: Sequence[Event]) -> list[Event]:
        """Give the upstream's calls and the leaked ones one numbering, and join content that resumes."""
        passed: list[Event] = []
        for event in events:
            if isinstance(event, ContentChunk):
                if self._resumes:
                    event, self._resumes = ContentChunk(text="\n" + event.text), False
                self._has_content = True
            elif isinstance(event, ToolCallStart | ToolCallDelta | ToolCall):
                self._calls += isinstance(event, ToolCallStart)
                self._call_is_open = not isinstance(event, ToolCall)
                event = replace(event, index=self._calls - 1)
            elif isinstance(event, Finished):
                continue
            passed.append(event)
        return passed
