"""Calls that are a header with the name, then JSON: `f<sep>{...}`. Their reader and their writer."""

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars.base import MAX_NAME, NAME_CHAR, Framing, Grammar
from thinkroute.actors.parser.grammars.shapes import ANY_KEY, series
from thinkroute.actors.parser.grammars.writer import CallWriter, Chosen, Pieces, number
from thinkroute.actors.parser.lexicon import is_special
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import HeadedCalls
from thinkroute.schemas.constraint import Maybe

_MAX_HEADER = MAX_NAME + 64  # a name, with a prefix and a number


class HeadedGrammar(Grammar[HeadedCalls]):
    @staticmethod
    def around_call(spec: HeadedCalls, *, repairs: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return tuple(filter(None, (spec.call.open, *spec.lead))), (spec.arguments.close, spec.call.close)

    def __init__(self, framing: Framing, reader: Reader, calls: Calls) -> None:
        super().__init__(framing, reader, calls)
        self.stops += (self.spec.arguments.close,)

    def call(self) -> Reading[bool]:
        spec, reader = self.spec, self.reader
        if spec.id_end and not (yield from self._leading_id()):
            return False
        header = yield from self._header()
        # The name may run into the arguments, or have none, only where a marker has opened the call.
        ends = (spec.name_end,) if self.headless else (spec.name_end, "{", *self.framing.between)
        end = (yield from reader.after_spaces(*ends, *self.stops)) if header else None
        if end not in ends:
            return False
        name, call_id = self._split(header) if spec.numbered.close else (header, "")
        if spec.id_marker and (yield from reader.match(spec.id_marker)):
            yield from self.skip_repeats(spec.id_marker)
            yield from reader.skip()
            call_id = yield from reader.word(NAME_CHAR, MAX_NAME, *ends)
        separated = end == spec.name_end
        if separated and not spec.arguments.open.startswith(spec.name_end):
            reader.accept(spec.name_end)
            if spec.name_end.strip():
                yield from self.skip_repeats(spec.name_end)
        if self.headless and not (yield from reader.skip_to(spec.arguments.open or "{")):
            return False
        if end == "{":
            self.slip("missing_marker")
        if not self.start(
            name, call_id, is_id=name == header.removeprefix(spec.numbered.open) and bool(call_id)
        ):
            return False
        self.confirmed |= is_special(spec.arguments.open)
        if spec.arguments.open:
            opened = yield from reader.skip(spec.arguments.open)
            if (yield from reader.repeats(spec.arguments.open)) if opened else not reader.over:
                self.calls.repair("doubled_marker" if opened else "missing_marker")
        yield from self.json_arguments()
        return True

    def _leading_id(self) -> Reading[bool]:
        """Read an id that comes before the name. The template takes any id, so it isn't kept (rule 23)."""
        reader, end = self.reader, self.spec.id_end
        yield from reader.word(NAME_CHAR, MAX_NAME, end)
        if not (yield from reader.skip(end)):
            return False
        yield from self.skip_repeats(end)
        yield from reader.skip()
        return True

    def _header(self) -> Reading[str]:
        """Read the name, or the id that holds it."""
        spec, reader = self.spec, self.reader
        ends = (spec.name_end, *self.stops)
        if not spec.numbered.close:
            return (yield from self.name(*ends))
        header = ""
        if self.headless:
            prefixes = (spec.numbered.open, "")
            header = yield from reader.spell(
                [prefix + name for prefix in prefixes for name in self.calls.tools]
            )
            if header.removeprefix(spec.numbered.open) not in self.calls.tools:
                return ""
        return header + (yield from reader.word(NAME_CHAR, _MAX_HEADER, *ends))

    def _split(self, header: str) -> tuple[str, str]:
        """The name in a header that is also the call's id."""
        name = header.removeprefix(self.spec.numbered.open)
        stem, separator, count = name.rpartition(self.spec.numbered.close)
        return stem if separator and count.isdigit() else name, header


class HeadedWriter(CallWriter[HeadedCalls]):
    def before_name(self, index: int) -> Pieces:
        spec = self.spec
        call_id: Pieces = [Chosen(f"call{index:05}", ANY_KEY), spec.id_end] if spec.id_end else []
        return [spec.call.open, *spec.lead, *call_id, spec.numbered.open]

    def after_name(self, index: int) -> Pieces:
        spec = self.spec
        counter: Pieces = [spec.numbered.close, number(index)] if spec.numbered.close else []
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
