"""The policies that make a chat upstream's events what our own parser's would have been.

They run inside the stream's actor, so its one ending flushes what they hold. They touch only events.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from thinkroute.actors import Parser, get_dialect
from thinkroute.actors.policies import Policy
from thinkroute.router.models.chat_dialect import ClosingMarkerWait, ContentReader, DialectSniffer
from thinkroute.schemas import (
    ContentChunk,
    Dialect,
    Event,
    Finished,
    FinishReason,
    Messages,
    Options,
    ReasoningChunk,
    ReasoningRetracted,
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
    """

    def __init__(
        self,
        dialect: str | Dialect | None = None,
        *,
        tools: Sequence[Tool | Mapping[str, Any]] | None = None,
        options: Options | None = None,
        id: str = "",
    ) -> None:
        self.dialect = None if dialect is None else get_dialect(dialect)
        self.tools, self.options, self.id = tools, options or Options(), id
        self._reader: ContentReader | None = None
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

    def _new_reader(self) -> ContentReader:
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
            return ClosingMarkerWait(dialect, self._new_parser)
        return self._new_parser(dialect, False)

    def _new_parser(self, dialect: Dialect, thinking: bool) -> Parser:
        # `ReasoningOptions` applies the others, to the upstream's reasoning and to this alike.
        options = replace(
            self.options,
            thinking=thinking,
            unclosed=self.options.unclosed or "reasoning",
            stream_reasoning=True,
            include_reasoning=True,
            force_nonempty_content=False,
        )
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


class ReasoningOptions(Policy):
    """Applies the options about reasoning to events, which unlike text reach the bus without a parser."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._thoughts: list[str] = []  # since the last event of another kind
        self._is_answered = False

    @staticmethod
    def needed(options: Options) -> bool:
        return options.force_nonempty_content or not (options.stream_reasoning and options.include_reasoning)

    def filter(self, events: Sequence[Event]) -> Sequence[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, ReasoningChunk):
                self._thoughts.append(event.text)
                passed += [event] if self._is_streamed else []
            elif isinstance(event, ReasoningRetracted):
                self._thoughts.clear()
                passed += [event] if self._is_streamed else []
            else:
                self._is_answered = True
                passed += [*self._release(), event]
        return passed

    def flush(self, reason: FinishReason) -> Sequence[Event]:
        text = "".join(self._thoughts)
        if text and self._options.force_nonempty_content and not self._is_answered:
            return [*([ReasoningRetracted()] if self._is_streamed else []), ContentChunk(text=text)]
        return self._release()

    @property
    def _is_streamed(self) -> bool:
        return self._options.stream_reasoning and self._options.include_reasoning

    def _release(self) -> list[Event]:
        text, self._thoughts = "".join(self._thoughts), []
        is_held = self._options.include_reasoning and not self._options.stream_reasoning
        return [ReasoningChunk(text=text)] if text and is_held else []
