"""The machine for turns made of a think block, an answer and calls (rules 7, 8, 16 and 18)."""

import re
from functools import cache, lru_cache

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.forms import Forms, read_block
from thinkroute.actors.parser.lexicon import first_token, is_special, lexicon_of
from thinkroute.actors.parser.machine import Machine, Prose
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Dialect
from thinkroute.schemas.dialect import NO_MARKERS, Start

_MAX_TEXT_IN_BLOCK = 256  # characters, which are held back while they may be that
_MAX_TRAILING = 4  # markers in a row. A limit keeps the work linear.


class _BlockMarkers:
    """A dialect's markers, by what they do in prose. Streams share it."""

    def __init__(self, dialect: Dialect, forms: Forms, repairs: bool) -> None:
        think, own = dialect.think or NO_MARKERS, forms.own
        # Rule 7: the opener counts without its last newline or its label, and with its first token doubled.
        first = first_token(think.open)
        label = think.open.removeprefix(first)
        spellings = dict.fromkeys((think.open, think.open.removesuffix("\n"), *_unfinished(think.open)))
        doubled = (first + text for text in spellings if label)
        self.think_openers = (*spellings, *doubled, *[first] * label.strip().isalpha())
        self.think_closers = (think.close, *_unfinished(think.close))
        wrappers = [marker for pair in dialect.answer for marker in (pair.open, pair.close)]
        self.wrappers = (*wrappers, *_unfinished(*wrappers))
        self.trailing = (*self.think_closers, *_unfinished(*dialect.ends))
        """In the answer these are text, unless they end the turn (rule 8)."""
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
            markers += self.think_closers if begun else (*self.think_closers, *self.think_openers)
        else:
            markers += (*self.think_openers, *self._forms.tags_after_prose, *self.trailing)
        if in_block and self._forms.own:
            markers += (self._forms.own.call.open, *self.closers)
        elif after_call and self._repairs:
            markers += self.closers  # a doubled one
        return Prose(self._lexicon, markers, self.line_openers + (() if reasoning else self.line_guesses))


def _unfinished(*markers: str) -> list[str]:
    """Those that are a word between two special tokens, each without the second: `<|close|>think`."""
    found = (re.fullmatch(r"((\W)\S+(\W)\w+)\2\S+\3", marker) for marker in markers)
    return [match[1] for match in found if match]


_markers_of = lru_cache(maxsize=256)(_BlockMarkers)


class BlockMachine(Machine):
    def __init__(
        self, dialect: Dialect, reader: Reader, parts: Parts, calls: Calls, prompt_size: int
    ) -> None:
        Machine.__init__(self, dialect, reader, parts, calls, prompt_size)
        self._markers = _markers_of(dialect, self.forms, calls.repairs)

    @property
    def watches_examples(self) -> bool:
        return self.forms.own is not None and self.phase != "reasoning"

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
            in_answer = parts.content_begun and self.phase != "reasoning"
            if marker in known.think_openers and not in_answer:
                reader.accept(marker)
                self._open_reasoning()
            elif marker in known.think_closers and not in_answer:
                reader.accept(marker)
                self._close_reasoning()
            elif marker in known.think_openers or marker in known.trailing:
                yield from self._marker_in_answer(marker)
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
            self.say(self._markers.think_closers[0])
        else:
            self.parts.marker("content")
        self.phase = "content"

    def _marker_in_answer(self, marker: str) -> Reading[None]:
        """Rule 8: it is text, unless it ends the turn, or opens an empty think block that does."""
        reader, known = self.reader, self._markers
        reader.record()
        reader.accept(marker)
        mark = reader.offset
        if marker in known.trailing or (yield from reader.skip(*known.think_closers)):
            for _ in range(_MAX_TRAILING):
                if not (yield from reader.skip(*known.wrappers, *known.trailing)):
                    break
            if reader.stopped:
                reader.settle()
        if reader.settled < mark:
            reader.seek(mark)
            self.say(marker)
            reader.settle()
        self.give_back()

    def _calls(self, opener: str) -> Reading[None]:
        reader = self.reader
        reader.record()
        phase, start = self.phase, reader.offset
        if self._may_be_draft():
            yield from self._drafts(opener)
        else:
            self.phase = "call"
            yield from read_block(self.grammar, self.forms, opener)
            self.phase = "content" if reader.settled > start else phase
            if reader.settled == start and not reader.cut and opener in self.grammar.framing.openers:
                yield from self._text_in_block(start + len(opener))
        self.give_back()

    def _text_in_block(self, start: int) -> Reading[None]:
        """Rule 22: a sentence stands between the block's opener and a call that a closing marker confirms."""
        reader, calls, grammar = self.reader, self.calls, self.grammar
        framing, opener_at, furthest = grammar.framing, reader.settled, reader.offset
        in_reasoning = self.phase == "reasoning"
        if in_reasoning or not (calls.repairs and framing.bracket) or start < self._guessed_until:
            return
        reader.seek(start)
        # A sentence that only names the opener goes on with a space or a sign.
        first = yield from reader.next_char()
        if first.isalnum() or first == "\n":
            text = yield from reader.word("[^`]", _MAX_TEXT_IN_BLOCK, framing.bracket, *framing.stops)
            if (yield from reader.peek(framing.bracket)):
                calls.hold(guessing=True, must_end_turn=False)
                grammar.reset(inside=False)
                if (yield from grammar.block("text_in_block")) and calls.fit(0) and grammar.confirmed:
                    self.parts.marker("content")
                    self.say(text, start)
                    self.phase = "content"
                    calls.release()
                    return
                calls.release(calls.held)
                grammar.reset(inside=False)
                self._guessed_until = reader.offset
                reader.seek(opener_at)
                reader.settle()
        reader.seek(furthest)

    def _may_be_draft(self) -> bool:
        """Rule 18: whether a call that begins here may be only a draft or an example."""
        if self.phase == "reasoning":
            return not self.dialect.call_ends_reasoning
        lines = self.parts.lines
        # Where no marker opens a call, one that follows prose is as doubtful as an example.
        unmarked = self.parts.content_begun and not self.grammar.framing.openers
        return unmarked or lines.in_example or lines.after_backtick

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
        think_closers = known.think_closers if phase == "reasoning" else ()
        openers = (*known.openers, *known.line_openers, grammar.framing.call.open * calls.repairs)
        stray_closers = known.closers if calls.repairs else ()
        closed_at: int | None = None  # the mark where reasoning closed
        drafts = 0  # how many calls had come by then
        calls.hold(must_end_turn=True)
        marker: str | None = opener
        while marker:
            if marker in openers or marker == opener:
                self.phase = "call"
                yield from read_block(grammar, self.forms, marker)
                self.phase = phase if closed_at is None else "content"
                if reader.since(reader.settled).strip():
                    break
            else:
                if marker in think_closers and closed_at is None:
                    closed_at, drafts, self.phase = reader.offset, calls.held, "content"
                    calls.trust_the_rest()
                reader.accept(marker)
                reader.settle()
            marker = yield from reader.skip_to(*think_closers, *openers, *stray_closers)

        self.phase = phase
        real = self.are_real()
        if closed_at is None:
            drafts = calls.held
        if not real:
            end = reader.settled if closed_at is None else closed_at
            self.say(reader.since(start)[: end - start], start)
            grammar.reset(inside=grammar.inside and calls.held > drafts)
        if closed_at is not None:
            self._close_reasoning()
        calls.release(0 if real else drafts)
