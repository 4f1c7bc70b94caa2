"""Calls written like a function call, with values that type themselves: `f(city='Oslo', days=3)`."""

from thinkroute.actors.parser.grammars.base import Grammar
from thinkroute.actors.parser.grammars.notation import Notation
from thinkroute.actors.parser.reader import Reading
from thinkroute.schemas import LiteralCalls
from thinkroute.schemas.dialect import NO_MARKERS


class LiteralGrammar(Grammar[LiteralCalls]):
    def configure(self) -> None:
        self.inner = self.spec.lead
        self.array = self.spec.array
        self.closers = (",",)

    @staticmethod
    def opening(spec: LiteralCalls, name: str | None) -> str:
        return spec.block.open + "[" * spec.array + spec.lead + (name + spec.arguments.open if name else "")

    def call(self, *, bare: bool) -> Reading[bool]:
        spec, reader = self.spec, self.reader
        yield from reader.spaces()
        name = yield from self.name(spec.arguments.open, *self.stops)
        if not (yield from reader.match(spec.arguments.open)) or not self.start(name):
            return False
        notation = Notation(reader, self.calls.write, self.stops, spec.delimiter)
        if (yield from notation.members(spec.arguments.close, spec.assign, bare_keys=True)):
            self.end(closed=True)
        else:
            # Braces also enclose values, so their count says nothing about where the call ends.
            yield from self.abandon(NO_MARKERS if spec.arguments.open == "{" else spec.arguments)
        return True
