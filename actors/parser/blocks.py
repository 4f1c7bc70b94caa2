"""The machine for turns made of a think block, an answer and calls (rules 7, 8, 16 and 18)."""

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars import GRAMMARS
from thinkroute.actors.parser.machine import Machine, Start
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Dialect
from thinkroute.schemas.dialect import NO_MARKERS


class BlockMachine(Machine):
    def __init__(self, dialect: Dialect, reader: Reader, parts: Parts, calls: Calls) -> None:
        super().__init__(dialect, reader, parts, calls)
        self._think = dialect.think or NO_MARKERS
        self._wrappers = tuple(marker for pair in dialect.answer for marker in (pair.open, pair.close))
        spec = dialect.calls if calls.tools else None
        self._grammar = GRAMMARS[type(spec)](spec, reader, calls, (self._think.close,)) if spec else None
        self.has_drafts = self._grammar is not None

    def markers(self, *, line_start: bool) -> tuple[str, ...]:
        think, grammar = self._think, self._grammar
        markers = self._wrappers
        if self.phase == "reasoning":
            markers += (think.close,) if self.parts.running else (think.open, think.close)
        elif not self.parts.content_begun:
            markers += (think.open, think.close)
        if grammar:
            markers += (grammar.spec.block.open, grammar.bare if line_start else "")
            if grammar.inside:  # text has interrupted a block, whose markers still count
                markers += (grammar.bare, grammar.call_close, grammar.spec.block.close)
        return markers

    def run(self, start: Start) -> Reading[None]:
        think, grammar = self._think, self._grammar
        if start == "reasoning" and think.open:
            self._open_reasoning()
        elif start != "undecided":
            self.phase = "content"
        while marker := (yield from self.prose()):
            if marker == think.open:
                self._open_reasoning()
            elif marker == think.close:
                self._close_reasoning()
            elif grammar and marker in (grammar.spec.block.open, grammar.bare):
                yield from self._calls(marker)
            else:
                self.parts.marker("content")
                self.phase = "content"
                if grammar and marker == grammar.spec.block.close:
                    grammar.inside = False

    def _open_reasoning(self) -> None:
        self.phase = "reasoning"
        if self.dialect.inline_think:
            self.parts.lead = self._think.open
        else:
            self.parts.marker("reasoning", framed=True)

    def _close_reasoning(self) -> None:
        if self.dialect.inline_think and self.phase == "reasoning":
            self.say(self._think.close)
        else:
            self.parts.marker("content")
        self.phase = "content"

    def _calls(self, opener: str) -> Reading[None]:
        assert self._grammar
        self.reader.record(opener)
        phase = self.phase
        if not self.dialect.call_ends_reasoning if phase == "reasoning" else self.parts.lines.fenced:
            yield from self._drafts(opener)
        else:
            self.phase = "call"
            yield from self._grammar.block(opener)
            self.phase = "content" if self.reader.settled else phase
        self.give_back()

    def _drafts(self, opener: str) -> Reading[None]:
        """Rule 18: hold these calls until it is clear whether the turn stops on them."""
        reader, calls, grammar, phase = self.reader, self.calls, self._grammar, self.phase
        assert grammar
        held = calls.held = []
        start = reader.offset - len(opener)
        closer = self._think.close if phase == "reasoning" else ""
        closed: tuple[int, int] | None = None  # the mark where reasoning closed, and how many calls it held
        marker: str | None = opener
        while marker:
            if marker == closer:
                reader.settle()
            else:
                self.phase = "call"
                yield from grammar.block(marker)
                self.phase = "content" if closed else phase
                if reader.since(reader.settled).strip():
                    break
            yield from reader.spaces()
            before = reader.mark()
            marker = yield from reader.match(closer, grammar.spec.block.open, grammar.bare)
            if marker == closer and not closed:
                closed, self.phase = (before, len(held)), "content"

        self.phase = phase
        real = reader.exhausted and not reader.cut and held and not reader.since(reader.settled).strip()
        end, drafts = closed or (reader.settled, len(held))
        if not real:
            text = reader.since(0, end)
            self.say(text, start + len(text))
            grammar.inside &= len(held) > drafts
        if closed:
            self._close_reasoning()
        calls.release(0 if real else drafts)
