"""Accounts for each token id of one stream, and gives them out as `Tokens` events.

An id waits here until the text that it holds has been published, or a later text has. Only then is its part
known, and only then is it sure that steering won't go back to before it. These events pass no policy.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from thinkroute.actors.parser import Parser
from thinkroute.actors.parser.spans import Span
from thinkroute.actors.parser.vocabulary import Vocabulary
from thinkroute.schemas import ContentChunk, Event, Ids, TokenPart, Tokens, ToolCallStart, TopLogprob


class _Noted(NamedTuple):
    """One id. `start` and `end` are offsets of its text, which run on from one parser to the next."""

    id: int
    start: int
    end: int
    sampled: bool
    logprob: float | None
    top: list[TopLogprob] | None


class Ledger:
    """`parser` is the stream's first. Each of its parsers must have been made with `Options.tokens`."""

    def __init__(self, parser: Parser, vocabulary: Vocabulary) -> None:
        self.published = 0
        """How many ids have been given out."""
        self._vocabulary = vocabulary
        self._entries: deque[_Noted] = deque()
        self._spans: deque[Span] = deque()
        self._base = 0  # the offset at which the parser's own offsets begin
        self._withheld = 0  # characters of content that the parser has emitted and the policies haven't
        self._has_call = False  # in what has been published
        self._use(parser)

    def _use(self, parser: Parser) -> None:
        assert parser.trace
        self._parser, self._parts, self._content_seen = parser, parser.trace, 0

    def add(self, item: Ids, index: int, start: int) -> None:
        """Note an id that the parser has just read. `start` is what it had `received` before."""
        parser = self._parser
        self._note(item, index, start, parser.received + parser.in_character)

    def add_read_as(self, item: Ids, start: int) -> None:
        """Note ids of which the parser has just read only the end."""
        vocabulary, end = self._vocabulary, self._parser.received
        ends = []
        for id in reversed(item.ids):
            ends.append(end)
            end = max(start, end - len(vocabulary.utf8(id).decode(errors="ignore")))
        for index, own_end in enumerate(reversed(ends)):
            self._note(item, index, start, own_end)
            start = own_end

    def _note(self, item: Ids, index: int, start: int, end: int) -> None:
        logprob = None if item.logprobs is None else item.logprobs[index]
        top = None if item.top_logprobs is None else self._ranked(item.top_logprobs[index])
        base = self._base
        self._entries.append(
            _Noted(
                item.ids[index], base + start, base + end, item.sampled, logprob if item.sampled else 0.0, top
            )
        )

    def _ranked(self, likeliest: Mapping[int, float] | Mapping[str, float]) -> list[TopLogprob]:
        utf8 = self._vocabulary.utf8
        ranked = [
            TopLogprob(None, token.encode(errors="replace"), logprob)
            if isinstance(token, str)
            else TopLogprob(token, utf8(token), logprob)
            for token, logprob in likeliest.items()
        ]
        return sorted(ranked, key=lambda one: -one.logprob)

    def release(self, published: Sequence[Event]) -> list[Tokens]:
        """The ids that are settled, now that the policies have passed these events."""
        self._count(published)
        parts, entries = self._parts, self._entries
        has_called = parts.call_start is not None
        if self._withheld > 0 or not (self._has_call if has_called else parts.decided):
            return []
        decided, call_start = self._base + parts.decided, self._base + (parts.call_start or 0)
        settled = []
        # An id with no text, such as a stop token, waits for the text after it.
        while entries and (
            max(entries[0].end, entries[0].start + 1) <= decided or entries[0].start < call_start
        ):
            settled.append(entries.popleft())
        self._take_spans()
        return self._as_events(settled)

    def restart(self, parser: Parser, kept: int | None) -> None:
        """The parser has finished, and `parser` follows it. All but the reply's first `kept` ids are void."""
        self._count(())
        self._take_spans()
        self._base = max(self._base + self._parser.received, self._entries[-1].end if self._entries else 0)
        self._use(parser)
        if kept is not None:
            while self._entries and self.published + len(self._entries) > kept:
                self._entries.pop()
            self._drop_withheld()
            self._spans = deque(span for span in self._spans if span.part != "call")

    def flush(self, published: Sequence[Event], *, at_stop_sequence: bool) -> list[Tokens]:
        """All the ids that are left. The parser has finished, and the policies have passed their last."""
        self._count(published)
        self._take_spans()
        if at_stop_sequence:
            self._drop_withheld()
        entries, self._entries = self._entries, deque()
        return self._as_events(entries)

    def _count(self, published: Sequence[Event]) -> None:
        self._withheld += self._parts.content_size - self._content_seen
        self._content_seen = self._parts.content_size
        for event in published:
            if type(event) is ContentChunk:
                self._withheld = max(0, self._withheld - len(event.text))
            elif type(event) is ToolCallStart:
                self._withheld, self._has_call = 0, True

    def _take_spans(self) -> None:
        spans, base = self._parts.spans, self._base
        self._spans += [Span(base + start, base + end, part) for start, end, part in spans] if base else spans
        spans.clear()

    def _drop_withheld(self) -> None:
        """The content that the policies still hold will never be published, so it is framing."""
        later: list[Span] = []
        while self._withheld > 0 and self._spans:
            span = self._spans.pop()
            if span.part == "content":
                size = min(self._withheld, span.end - span.start)
                span, self._withheld = span._replace(end=span.end - size), self._withheld - size
            if span.start < span.end:
                later.append(span)
        self._spans += reversed(later)
        self._withheld = 0

    def _as_events(self, entries: Iterable[_Noted]) -> list[Tokens]:
        """One event for each run of ids that are alike."""
        events: list[Tokens] = []
        last = None
        for entry in entries:
            id, _, _, sampled, logprob, top = entry
            if (kind := (part := self._part_of(entry), sampled, logprob is None, top is None)) != last:
                logprobs: list[float] | None = None if logprob is None else []
                tops: list[list[TopLogprob]] | None = None if top is None else []
                event = Tokens(ids=[], part=part, sampled=sampled, logprobs=logprobs, top_logprobs=tops)
                events.append(event)
                last = kind
            event.ids.append(id)
            event.pieces.append(self._vocabulary.utf8(id))
            if logprobs is not None and logprob is not None:
                logprobs.append(logprob)
            if tops is not None and top is not None:
                tops.append(top)
            self.published += 1
        return events

    def _part_of(self, entry: _Noted) -> TokenPart:
        """That of the first span in which the id has a character. Ids must come in order."""
        spans = self._spans
        while spans and spans[0].end <= entry.start:
            spans.popleft()
        if not spans or spans[0].start >= entry.end or entry.start == entry.end:
            return "framing"
        if spans[0].part == "call" and self._vocabulary.is_marker(entry.id):
            return "framing"
        return spans[0].part
