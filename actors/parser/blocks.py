"""The machine for turns made of a think block, an answer and calls (rules 7, 8, 16 and 18)."""

from functools import cache, lru_cache

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.forms import Forms, read_block
from thinkroute.actors.parser.lexicon import first_token, is_special, lexicon_of
from thinkroute.actors.parser.machine import Machine, Prose
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Dialect
from thinkroute.schemas.dialect import NO_MARKERS, Start


class _BlockMarkers:
    """A dialect's markers, by what they do in prose. Streams share it."""

    def __init__(self, dialect: Dialect, forms: Forms, repairs: bool) -> None:
        think, own = dialect.think or NO_MARKERS, forms.own
        # Rule 7: the opener counts without its last newline, and with its first token doubled.
        spellings = dict.fromkeys((think.open, think.open.removesuffix("\n")))
        first = first_token(think.open)
        self.think_openers = (*spellings, *(first + text for text in spellings if first not in spellings))
        self.think_close = think.close
        self.wrappers = tuple(marker for pair in dialect.answer for marker in (pair.open, pair.close))
        self.openers = own.openers if own else ()
        """These begin calls wherever they stand."""
        self.line_openers: tuple[str, ...] = ()
        """These begin calls at the start of a line."""
        self.line_guesses: tuple[str, ...] = ()
        """At the start of a line, these begin calls only if the block's closer confirms it."""
        self.closers = (own.call.close, *own.closers) if own else ()
        if own and not own.openers:
            self.openers = (own.bracket,)
        elif own and own.optional_opener:
            self.line_openers = (own.bracket,)
        elif own and repairs and is_special(own.call.open):
            self.openers += (own.call.open,)
        elif own and repairs and own.call.open:
            self.line_openers = (own.call.open,)
        elif own and repairs and own.bracket:
            self.line_guesses = (own.bracket,)
        self._lexicon, self._forms, self._repairs = lexicon_of(dialect), forms, repairs
        self.in_prose = cache(self._in_prose)

    def _in_prose(self, reasoning: bool, begun: bool, in_block: bool, after_call: bool) -> Prose:
        """Those that count in one state. `begun` says whether the part has had text."""
        markers = (*self.wrappers, *self.openers)
        if reasoning:
            markers += (self.think_close,) if begun else (self.think_close, *self.think_openers)
        else:
            markers += (*self.think_openers, *self._forms.tags_after_prose, "" if begun else self.think_close)
        if in_block and self._forms.own:
            markers += (self._forms.own.call.open, *self.closers)
        elif after_call and self._repairs:
            markers += self.closers  # a doubled one
        return Prose(self._lexicon, markers, self.line_openers + (() if reasoning else self.line_guesses))


_markers_of = lru_cache(maxsize=256)(_BlockMarkers)


class BlockMachine(Machine):
    def __init__(
        self, dialect: Dialect, reader: Reader, parts: Parts, calls: Calls, prompt_size: int
    ) -> None:
        Machine.__init__(self, dialect, reader, parts, calls, prompt_size)
        self._markers = _markers_of(dialect, self.forms, calls.repairs)
        self.watches_fences = self.forms.own is not None

    def markers(self) -> Prose:
        parts, reasoning = self.parts, self.phase == "reasoning"
        begun = parts.running if reasoning else parts.content_begun
        in_block = self._grammar is not None and self._grammar.inside
        return self._markers.in_prose(reasoning, begun, in_block, parts.after_call)

    def answer_closers(self) -> tuple[str, ...]:
        return self._markers.wrappers

    def run(self, start: Start) -> Reading[None]:
        known, reader, parts = self._markers, self.reader, self.parts
        if start == "reasoning" and self.dialect.think:
            self._open_reasoning()
        elif start != "undecided":
            self.phase = "content"
        while marker := (yield from self.prose()):
            if marker in known.think_openers and parts.content_begun and self.phase != "reasoning":
                yield from self._think_marker_in_answer(marker)
            elif marker in known.think_openers:
                reader.accept(marker)
                self._open_reasoning()
            elif marker == known.think_close:
                reader.accept(marker)
                self._close_reasoning()
            elif marker in known.wrappers or marker in known.closers:
                reader.accept(marker)
                parts.marker("content")
                self.phase = "content"
                if self.in_block and marker in self.grammar.framing.closers:
                    self.grammar.reset(inside=False)
            elif marker in known.line_guesses or marker in self.forms.tags_after_prose:
                if parts.lines.fenced or not (yield from self.guess()):
                    self.say(reader.accept(marker))
            else:
                yield from self._calls(marker)

    def _open_reasoning(self) -> None:
        assert self.dialect.think
        self.phase = "reasoning"
        if self.dialect.inline_think:
            self.parts.lead_with(self.dialect.think.open)
        else:
            self.parts.marker("reasoning", framed=True)

    def _close_reasoning(self) -> None:
        if self.dialect.inline_think and self.phase == "reasoning":
            self.say(self._markers.think_close)
        else:
            self.parts.marker("content")
        self.phase = "content"

    def _think_marker_in_answer(self, opener: str) -> Reading[None]:
        """Rule 8: it is text, unless it opens an empty block that ends the turn."""
        reader = self.reader
        reader.record()
        reader.accept(opener)
        mark = reader.offset
        if (yield from reader.skip(self._markers.think_close)):
            while (yield from reader.skip(*self.answer_closers())):
                pass
            if reader.stopped:
                reader.settle()
        if reader.settled < mark:
            reader.seek(mark)
            self.say(opener)
            reader.settle()
        self.give_back()

    def _calls(self, opener: str) -> Reading[None]:
        self.reader.record()
        phase = self.phase
        if self._may_be_draft():
            yield from self._drafts(opener)
        else:
            self.phase, before = "call", self.reader.settled
            yield from read_block(self.grammar, self.forms, opener)
            self.phase = "content" if self.reader.settled > before else phase
        self.give_back()

    def _may_be_draft(self) -> bool:
        """Rule 18: whether a call that begins here may be only a draft or an example."""
        if self.phase == "reasoning":
            return not self.dialect.call_ends_reasoning
        # Where no marker opens a call, one that follows prose is as doubtful as one in a fence.
        return self.parts.lines.fenced or (self.parts.content_begun and not self.grammar.framing.openers)

    def _drafts(self, opener: str) -> Reading[None]:
        """Hold calls until it is clear whether the turn stops on them.

        The loop reads calls for as long as nothing but whitespace and the closing think marker stands
        between them. If that takes it to a natural end of the turn, they are all real. If not, those before
        the closing think marker, or all if there was none, go back to their part as the text that they were
        written in. Calls after that marker are real either way.
        """
        reader, calls, grammar, known, phase = (
            self.reader,
            self.calls,
            self.grammar,
            self._markers,
            self.phase,
        )
        start = reader.offset
        think_close = known.think_close if phase == "reasoning" else ""
        openers = (*known.openers, *known.line_openers, grammar.framing.call.open * calls.repairs)
        stray_closers = known.closers if calls.repairs else ()
        closed_at: int | None = None  # the mark where reasoning closed
        drafts = 0  # how many calls had come by then
        calls.hold()
        marker: str | None = opener
        while marker:
            if marker in openers or marker == opener:
                self.phase = "call"
                yield from read_block(grammar, self.forms, marker)
                self.phase = phase if closed_at is None else "content"
                if reader.since(reader.settled).strip():
                    break
            else:
                if marker == think_close and closed_at is None:
                    closed_at, drafts, self.phase = reader.offset, calls.held, "content"
                reader.accept(marker)
                reader.settle()
            marker = yield from reader.skip_to(think_close, *openers, *stray_closers)

        self.phase = phase
        real = reader.stopped and calls.held and not reader.since(reader.settled).strip()
        if closed_at is None:
            drafts = calls.held
        if not real:
            end = reader.settled if closed_at is None else closed_at
            self.say(reader.since(start)[: end - start], start)
            grammar.reset(inside=grammar.inside and calls.held > drafts)
        if closed_at is not None:
            self._close_reasoning()
        calls.release(0 if real else drafts)
