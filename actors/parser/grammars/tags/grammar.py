"""Reads a tagged call step by step, and writes its arguments as JSON."""

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars.base import Framing, RawGrammar
from thinkroute.actors.parser.grammars.tags.lexer import Lexer
from thinkroute.actors.parser.grammars.tags.lookahead import read_signs
from thinkroute.actors.parser.grammars.tags.machine import TagStep, step
from thinkroute.actors.parser.grammars.tags.nested import read_element
from thinkroute.actors.parser.grammars.tags.place import Place
from thinkroute.actors.parser.grammars.tags.raw import Output, RawValue
from thinkroute.actors.parser.grammars.values import admitted, typed
from thinkroute.actors.parser.json_text import dump, escape
from thinkroute.actors.parser.outline import Sign
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.actors.parser.tools import ANY, STRING, Path, Types
from thinkroute.schemas import TagCalls


class TagGrammar(RawGrammar[TagCalls]):
    @staticmethod
    def around_call(spec: TagCalls, *, repairs: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return (spec.call.open,) * bool(spec.call.open), (spec.call.close,)

    def __init__(self, framing: Framing, reader: Reader, calls: Calls) -> None:
        super().__init__(framing, reader, calls)
        self._lexer = Lexer(framing, reader, calls)
        self._place: Place  # of the call that is being read

    def signs(self) -> Reading[list[tuple[int, Sign]]]:
        return read_signs(self._lexer, self.reader, self.calls)

    def call(self) -> Reading[bool]:
        spec, reader, calls, lexer = self.spec, self.reader, self.calls, self._lexer
        word = yield from self.name(*lexer.tags.name_ends)
        name, slip = yield from lexer.name(word, spaced=self.spaced)
        if slip:
            self.slip(slip, unsure=slip != "doubled_marker")
        if not self.start(name):
            return False
        if lexer.tags.name_is_tagged and (yield from reader.repeats(spec.index_end or spec.name_end)):
            calls.repair("doubled_marker")
        place = self._place = Place(self, lexer)
        mark = reader.offset
        token = yield from place.token("after_name")
        if token.kind == "text" and calls.repairs and not self.headless and (yield from reader.peek("{")):
            yield from self._json_body()
            return True
        on_lines = "\n" in spec.layout.after_value or (not spec.call.open and "\n" in reader.since(mark))
        place.newlines = spec.padded + on_lines
        last = yield from step("after_name", token, place)
        out = Output(calls.write, calls.written)
        while last.state == "after_key":
            key = last.token.name
            if key in place.scope.seen:
                calls.doubt()  # One of the two may be the text of a value.
            prefix = f"{', ' if out.pieces else '{'}{dump(key)}: "
            last, _ = yield from self._value(last, (key,), out, prefix)
        yield from self._end(last)
        return True

    def _json_body(self) -> Reading[None]:
        """Rule 22: JSON for tags. If a tag follows, it was only the value of a key whose tag is missing."""
        self.calls.repair("sibling_form")
        closed = yield from self.json_value()
        tags = (self.spec.key.open, self.spec.value.close)
        if closed and (yield from self.reader.skip_to(*tags, *self.stops)) in tags:
            yield from self.abandon()
        else:
            self.end(closed)

    def _end(self, last: TagStep) -> Reading[None]:
        reader, place, token = self.reader, self._place, last.token
        may_go_on = place.ends_in_example
        if last.state == "closed":
            self._commit(last)
            if place.has_two_readings():
                self.calls.doubt()
                may_go_on |= place.holds_tags or place.guessed_an_end
            if not may_go_on and not (place.has_text and (yield from self.was_cut_short())):
                self.inside, self.confirmed = bool(self.spec.call.close), token.kind == "call_close"
                self.close()
                return
        if token.kind != "cut":
            reader.seek(token.start)
        elif reader.offset > token.start and not self.calls.holding:
            reader.drop_to_fragment(token.start)  # half a tag (rule 15)
        yield from self.abandon_raw(may_go_on=may_go_on)

    def _commit(self, last: TagStep) -> None:
        """A step has turned out to be markup, so its repairs count."""
        for name in last.repairs:
            self._place.repairs.add(name)
            self.calls.repair(name)

    def _value(self, last: TagStep, path: Path, out: Output, prefix: str) -> Reading[tuple[TagStep, bool]]:
        """Read the value of the step's key, and write it after `prefix`.

        Gives the next step, and False if the value is left out.
        """
        spec, place = self.spec, self._place
        self._commit(last)
        key = place.key = last.token
        place.scope.seen.add(key.name)
        opened = yield from step("after_key", (yield from place.token("after_key")), place)
        if opened.state == "in_value":
            self._commit(opened)
        elif spec.value.open:
            out.write(prefix)
            return opened, True
        else:  # Where nothing opens a value, any tag may begin it.
            self.reader.seek(opened.token.start)

        types = place.schema.types(path)
        place.has_text |= "string" in types
        enclosed = bool(spec.verbatim.open and (yield from self.reader.match(spec.verbatim.open)))
        if "string" in types and (key.type == "string" or (types == STRING and key.type != "json")):
            out.write(prefix + '"')
            last = yield from RawValue(place, out, streamed=True, enclosed=enclosed).read()
            out.write('"' * (last.state != "in_value"))
            return last, True
        if spec.item and (after := (yield from read_element(place, path, types, out, prefix, self._value))):
            return after, True
        buffer = Output.buffer()
        raw = RawValue(place, buffer, streamed=False, enclosed=enclosed)
        last = yield from raw.read()
        text = "".join(buffer.pieces)
        value = '"' + escape(text) if last.state == "in_value" else self._typed(text, path, types, raw)
        if value is not None:
            out.write(prefix + value)
        return last, value is not None

    def _typed(self, text: str, path: Path, types: Types, raw: RawValue) -> str | None:
        """The JSON for a whole raw value (rule 21), or `None` to leave it out."""
        is_json = self._place.key.type == "json"
        if not text.strip() and "string" not in types:
            if self.spec.item and types & {"array", "object"}:
                return "[]" if "array" in types else "{}"
            if not self._place.schema.requires(path):
                return None
        if is_json and (value := json_text.load(text)) is not json_text.INVALID:
            if isinstance(value, str):
                return dump(value) if "string" in types else typed(value, types)
            return dump(value) if value is None else admitted(text, types) or dump(value)
        value = admitted(text, types)
        if value and not (is_json and types == ANY and value[0] == '"'):
            return value
        # It is of no admitted type, so we may have misread its end: likely, if it holds tags or is JSON.
        self._place.has_text = True
        if is_json or raw.holds_tags:
            self.calls.doubt()
        return dump(text)
