"""Calls that are a header with the name, then JSON: `f<sep>{...}`."""

from thinkroute.actors.parser.grammars.base import MAX_NAME, Grammar
from thinkroute.actors.parser.grammars.objects import ObjectGrammar
from thinkroute.actors.parser.grammars.shapes import ANY_KEY, series
from thinkroute.actors.parser.grammars.writer import Chosen, Pieces, Writer, number
from thinkroute.actors.parser.reader import Reading
from thinkroute.schemas import HeadedCalls
from thinkroute.schemas.constraint import Maybe

_MAX_HEADER = MAX_NAME + 64  # a name, with a prefix and a number


class HeadedGrammar(Grammar[HeadedCalls]):
    def configure(self) -> None:
        spec = self.spec
        self.inner = self.bare = spec.call.open
        self.call_close = spec.call.close
        self.repeats = bool(self.inner)
        self.closers = (spec.arguments.close, spec.call.close)
        self.stops += (*self.closers, self.inner)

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


class HeadedWriter(Writer[HeadedCalls]):
    def before_name(self, index: int) -> Pieces:
        spec = self.spec
        call_id = [Chosen(f"call{index:05}", ANY_KEY), spec.id_end] if spec.id_end else []
        return [spec.call.open, *spec.lead, *call_id, spec.numbered.open]

    def after_name(self, index: int) -> Pieces:
        spec = self.spec
        counter = [spec.numbered.close, number(index)] if spec.numbered.close else []
        name_end = "" if spec.arguments.open.startswith(spec.name_end) else spec.name_end
        call_id = [Chosen("", Maybe(series(spec.id_marker, ANY_KEY)))] if spec.id_marker else []
        return [*counter, name_end, *call_id, spec.arguments.open, self.layout.after_name]

    def after_arguments(self) -> Pieces:
        return [self.layout.after_name, self.spec.arguments.close, self.spec.call.close]

    def begin(self, name: str | None) -> str:
        if name is None or not self.spec.numbered.close:
            return super().begin(name)
        # Calls are numbered through the whole conversation, and the model knows which is next.
        return super().begin(None) + name + self.spec.numbered.close
