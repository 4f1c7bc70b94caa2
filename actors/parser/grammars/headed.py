"""Calls that are a header with the name, then JSON: `f<sep>{...}`."""

from thinkroute.actors.parser.grammars.base import MAX_NAME, Grammar
from thinkroute.actors.parser.grammars.objects import ObjectGrammar
from thinkroute.actors.parser.reader import Reading
from thinkroute.schemas import HeadedCalls

_MAX_HEADER = MAX_NAME + 64  # a name, with a prefix and a number


class HeadedGrammar(Grammar[HeadedCalls]):
    def configure(self) -> None:
        spec = self.spec
        self.inner = self.bare = spec.call.open
        self.call_close = spec.call.close
        self.repeats = bool(self.inner)
        self.closers = (spec.arguments.close, spec.call.close)
        self.stops += (*self.closers, self.inner)

    @staticmethod
    def opening(spec: HeadedCalls, name: str | None) -> str:
        text = spec.block.open + spec.call.open + "".join(spec.lead) + spec.numbered.open
        if name is None:
            return text
        if spec.numbered.close:
            return text + name + spec.numbered.close  # the model knows which number is next
        separate = not spec.arguments.open.startswith(spec.name_end)
        return text + name + spec.name_end * separate + spec.arguments.open

    def block(self, opener: str) -> Reading[None]:
        if self.spec.otherwise:
            yield from self.reader.spaces()
            if (yield from self.reader.peek("[", *self.stops)) == "[":
                yield from ObjectGrammar(self.spec.otherwise, self.reader, self.calls, self.stops).block(
                    opener
                )
                return
        yield from super().block(opener)

    def call(self, *, bare: bool) -> Reading[bool]:
        spec, reader = self.spec, self.reader
        for piece in spec.lead:
            if not (yield from reader.skip(piece)):
                return False
        yield from reader.spaces()
        ends = (spec.name_end, spec.call.close)
        numbered = bool(spec.numbered.close)
        header = yield from self.name(
            *ends, declared=bare and not numbered, limit=_MAX_HEADER if numbered else MAX_NAME
        )
        if not (yield from self.name_ends(*ends)):
            return False
        name, call_id = self._split(header) if numbered else (header, "")
        if spec.id_marker and name and (yield from reader.skip(spec.id_marker)):
            yield from reader.spaces()
            call_id = yield from self.name(*ends)
        if not self.start(name, call_id, bare=bare):
            return False
        yield from reader.skip(spec.arguments.open)
        yield from self.json_arguments()
        return True

    def _split(self, header: str) -> tuple[str, str]:
        """The name in a header that is also the call's id."""
        name = header.removeprefix(self.spec.numbered.open)
        stem, separator, number = name.rpartition(self.spec.numbered.close)
        return stem if separator and number.isdigit() else name, header
