"""Notes which stretches of the input became reasoning, content and calls, for a stream's `Tokens`.

Offsets are the reader's. Text outside every span is framing. Nothing here changes what the parser emits.
"""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from thinkroute.actors.parser.lexicon import Matcher
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader
from thinkroute.schemas import ContentChunk, Dialect, Event, Messages, Options
from thinkroute.schemas.dialect import NO_MARKERS


class Span(NamedTuple):
    start: int
    end: int
    part: Literal["reasoning", "content", "call"]


class TracedParts(Parts):
    """Its owner takes the spans out of `spans` as they come."""

    def __init__(self, events: list[Event], options: Options, dialect: Dialect, reader: Reader) -> None:
        super().__init__(events, options, dialect.unclosed)
        self.spans: list[Span] = []
        self.decided = 0
        """The end of the last word or call that has been emitted for good."""
        self.call_start: int | None = None
        """Where the latest block of calls begins. Its span comes when the block has ended."""
        self.content_size = 0
        """How many characters of content have been emitted."""
        self._reader = reader
        self._framing = _framing_of(dialect)
        self._in_calls = False
        self._doubtful: list[Span] = []  # reasoning that may yet turn out to be the answer
        self._part_start = self._text_end = self._last_end = 0

    def write_at(self, text: str, end: int) -> None:
        if self.trim and not self.running:
            self._part_start = end - len(text.lstrip())
        self._text_end = end - len(text) + len(text.rstrip()) if self.trim else end
        self.write(text)
        self._text_end = end  # of the whitespace that is held now

    def _emit(self, text: str) -> None:
        super()._emit(text)
        end = self._last_end = self._text_end
        # The newline that joins two stretches of one part isn't in the input.
        span = Span(max(end - len(text), self._part_start), end, self.part)
        if self.part == "reasoning" and self._reasoning.may_be_answer:
            return self._doubtful.append(span)
        self._add(span)
        if self.part == "content":
            self.content_size += len(text)
        if words := text.rstrip():
            self.decided = end - len(text) + len(words)

    def _add(self, *spans: Span) -> None:
        self.spans += (*self._doubtful, *spans)
        self._doubtful.clear()

    def call(self) -> None:
        super().call()
        self._add()
        if not self._in_calls:
            self._in_calls, self.call_start = True, max(self._reader.recorded_from, self._last_end)

    def end_calls(self) -> None:
        if not self._in_calls or self.call_start is None:
            return
        reader, self._in_calls = self._reader, False
        text = reader.since(self.call_start)[: max(0, reader.settled - self.call_start)]
        opening, closing = self._framing
        start = self.call_start + opening(text).end()
        self.decided = self._last_end = self.call_start + len(text)
        self._add(Span(start, max(start, self.decided - closing(text[::-1]).end()), "call"))

    def end(self, *, cut: bool) -> None:
        before = len(self._events)
        super().end(cut=cut)
        if any(type(event) is ContentChunk for event in self._events[before:]):
            self._doubtful = [span._replace(part="content") for span in self._doubtful]
        self._add()


@lru_cache(maxsize=256)
def _framing_of(dialect: Dialect) -> tuple[Matcher, Matcher]:
    """Patterns for the markers and whitespace before a block's calls and, read backwards, after them."""
    spec, markers = dialect.calls, [dialect.turn.open, (dialect.think or NO_MARKERS).close]
    if isinstance(spec, Messages):
        markers += spec.close
        spec = spec.envelope
    for pair in (spec.block, *spec.other_blocks) if spec else ():
        markers += pair.open, pair.close
    return _run_of(markers), _run_of([marker[::-1] for marker in markers])


def _run_of(markers: list[str]) -> Matcher:
    longest_first = sorted(filter(None, map(str.strip, markers)), key=len, reverse=True)
    any_one = "|".join([*map(re.escape, longest_first), r"\s+"])
    return re.compile(f"(?:{any_one})*").match  # type: ignore[return-value]  # it always matches
