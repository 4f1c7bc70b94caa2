"""The machine for turns made of a think block, an answer and calls (rules 7, 8, 16 and 18)."""

from functools import lru_cache
from typing import NamedTuple

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.forms import Forms, read_block
from thinkroute.actors.parser.lexicon import first_token, is_special
from thinkroute.actors.parser.machine import Machine
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Dialect
from thinkroute.schemas.dialect import NO_MARKERS, Start


class _Markers(NamedTuple):
    """A dialect's markers, by what they do in prose."""

    think_openers: tuple[str, ...]
    think_close: str
    wrappers: tuple[str, ...]
    openers: tuple[str, ...] = ()
    """These begin calls wherever they stand."""
    line_openers: tuple[str, ...] = ()
    """These begin calls at the start of a line."""
    line_guesses: tuple[str, ...] = ()
    """At the start of a line, these begin calls only if the block's closer confirms it."""
    closers: tuple[str, ...] = ()


@lru_cache(maxsize=256)
def _markers_of(dialect: Dialect, forms: Forms, repairs: bool) -> _Markers:
    think = dialect.think or NO_MARKERS
    # Rule 7: the opener counts without its last newline, and with its first token doubled.
    spellings = dict.fromkeys((think.open, think.open.removesuffix("\n")))
    first = first_token(think.open)
    doubled = [first + spelling for spelling in spellings if first not in spellings]
    wrappers = tuple(marker for pair in dialect.answer for marker in (pair.open, pair.close))
    markers = _Markers((*spellings, *doubled), think.close, wrappers)
    if (own := forms.own) is None:
        return markers
    markers = markers._replace(openers=own.openers, closers=(own.call.close, *own.closers))
    if not own.openers:
        return markers._replace(openers=(own.bracket,))
    if own.optional_opener:
        return markers._replace(line_openers=(own.bracket,))
    if not (repairs and own.bracket):
        return markers
    if not own.call.open:
        return markers._replace(line_guesses=(own.bracket,))
    if is_special(own.call.open):
        return markers._replace(openers=(*own.openers, own.call.open))
    return markers._replace(line_openers=(own.call.open,))


class BlockMachine(Machine):
    def __init__(
        self, dialect: Dialect, reader: Reader, parts: Parts, calls: Calls, prompt_size: int
    ) -> None:
        super().__init__(dialect, reader, parts, calls, prompt_size)
        self._markers = _markers_of(dialect, self.forms, calls.repairs)
        self._in_block = False  # text has interrupted a block of calls, whose markers still count
        self.watches_fences = self.forms.own is not None

    def markers(self) -> tuple[str, ...]:
        known, parts = self._markers, self.parts
        markers = (*known.wrappers, *known.openers)
        if self.phase == "reasoning":
            markers += (known.think_close,) if parts.running else (known.think_close, *known.think_openers)
        else:
            markers += (*known.think_openers, *self.forms.tags_after_prose)
            if not parts.content_begun:
                markers += (known.think_close,)
        if self._in_block:
            markers += (self.grammar.framing.call.open, *known.closers)
        elif parts.after_call and self.calls.repairs:
            markers += known.closers  # a doubled one
        return markers

    def line_markers(self) -> tuple[str, ...]:
        known = self._markers
        return known.line_openers if self.phase == "reasoning" else known.line_openers + known.line_guesses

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
                if self._in_block and marker in self.grammar.framing.closers:
                    self.grammar.reset(inside=False)
            elif marker in known.line_guesses or marker in self.forms.tags_after_prose:
                if parts.lines.fenced or not (yield from self.guess()):
                    self.say(reader.accept(marker))
            else:
                yield from self._calls(marker)
            self._in_block = "grammar" in self.__dict__ and self.grammar.inside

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
        lines = self.parts.lines
        if self.phase == "reasoning":
            return not self.dialect.call_ends_reasoning
        # Where no marker opens a call, one in the middle of a sentence is as doubtful as one in a fence.
        mid_line = self.parts.running and not lines.at_start
        return lines.fenced or (mid_line and not self.grammar.framing.openers)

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
