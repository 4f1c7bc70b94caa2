"""Calls that are one JSON object each: `{"name": "f", "arguments": {...}}`. Their reader and their writer."""

import re
from collections.abc import Collection

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.grammars.base import MAX_NAME, NAME_CHAR, Grammar
from thinkroute.actors.parser.grammars.json_scan import read_value
from thinkroute.actors.parser.grammars.notation import Notation
from thinkroute.actors.parser.grammars.writer import CallWriter, Pieces, number
from thinkroute.actors.parser.reader import Reading, Sink, discard
from thinkroute.schemas import JsonCalls, Markers
from thinkroute.schemas.dialect import NO_MARKERS

_BRACES = Markers("{", "}")
_LONGEST_ESCAPE = len(r"\u0000")
_KEY_CHAR = r'[^\n"]'
_METADATA = ("id", "type")  # members that the APIs give a call, and that say nothing about its arguments
_NAME = re.compile(f"{NAME_CHAR}+")


class ObjectGrammar(Grammar[JsonCalls]):
    @staticmethod
    def around_call(spec: JsonCalls, *, repairs: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("{",), (spec.separator, "}" * repairs)

    def call(self) -> Reading[bool]:
        if not self.saw_final_opener:
            return False
        if self.spec.name_key is None:
            name = yield from self._name()
            if not self.start(name):
                return False
            ended = yield from self._arguments() if (yield from self.reader.skip(":")) else self._broken()
        else:
            early = yield from self._up_to_name()
            if early is None or not (name := (yield from self._name())):
                return False
            if self.unsure and not early and not (yield from self._arguments_follow()):
                return False
            if early:
                self.slip("misplaced_arguments", unsure=False)
            if not self.start(name):
                return False
            if early:
                self.calls.write("".join(early))
                self.end(closed=True)
            ended = False if early else (yield from self._after_name())
        if not ended:
            yield from self._rest()
        return True

    @property
    def _expected_keys(self) -> Collection[str]:
        """While unsure this is most likely a JSON answer, so a key that no call has must release it."""
        spec = self.spec
        return (spec.name_key or "", spec.index_key, *spec.argument_keys, *_METADATA) if self.unsure else ()

    def _up_to_name(self) -> Reading[list[str] | None]:
        """Read the members before the name. Gives the arguments, if they are among them (rule 22)."""
        spec = self.spec
        early: list[str] = []
        while (key := (yield from self._key(self._expected_keys))) != spec.name_key:
            pieces = early if key in spec.argument_keys and not early else []
            if key is None or not (yield from self._early_value(key, pieces.append)):
                return None
            if not (yield from self.reader.skip(",")):
                return None
        return early

    def _early_value(self, key: str, write: Sink) -> Reading[bool]:
        """Read a value that comes before the name. A guess gives up as soon as no call could have it."""
        calls = self.calls
        if not calls.guessing:
            return (yield from self._value(write))
        first = yield from self.reader.skip_to("{", '"')
        if first == "{" and key in self.spec.argument_keys:
            keys = {key for name in calls.tools for key in calls.schema_of(name).known_keys}
            return (yield from self._declared_members(keys, write))
        return first == '"' and (yield from self._value(write))

    def _arguments_follow(self) -> Reading[bool]:
        """Whether this is a call, and not a record that happens to have a tool's name for its name."""
        reader = self.reader
        mark = reader.offset
        marker = yield from reader.skip(",", "}")
        if marker == "}":
            is_call = not self.calls.guessing
        else:
            is_call = bool(marker and (yield from self._key(self._expected_keys)))
        if is_call:
            reader.seek(mark)
        return is_call

    def _after_name(self) -> Reading[bool]:
        """Read on to the arguments, and end the call. True if the object has been read to its end."""
        spec, reader, calls = self.spec, self.reader, self.calls
        mark, strays = reader.offset, False
        while (marker := (yield from reader.skip(",", "}"))) == ",":
            key = yield from self._key()
            if key in spec.argument_keys:
                if key != spec.argument_keys[0]:
                    calls.repair("misplaced_arguments")
                return (yield from self._arguments())
            if key is None or not (yield from self._value(discard)):
                break
            strays |= key not in (*_METADATA, spec.index_key)
        if marker != "}":
            return (yield from self._broken(reader.since(mark) if strays or not reader.over else ""))
        if strays or calls.guessing:
            # Other members in place of the arguments may be the arguments, and {} would lose them.
            calls.write(reader.since(mark))
            self.end(closed=False)
        else:
            calls.repair("missing_arguments")
            self.close()
        return True

    def _arguments(self) -> Reading[bool]:
        reader, calls = self.reader, self.calls
        first = yield from reader.skip_to("{")
        if first and self.spec.literals:
            if not (yield from Notation(reader, self.stops).value(calls.write)):
                return (yield from self._broken())
            self.end(closed=True)
        elif first and calls.guessing:
            self.end((yield from self._declared_members(calls.schema.known_keys, calls.write)))
        else:
            closed = yield from self.json_value()
            if closed and (yield from reader.next_char()) != "}":
                yield from self._doubt_if_closed_early()
            self.end(closed)
        return False

    def _doubt_if_closed_early(self) -> Reading[None]:
        """One of the tool's keys after the arguments shows that they closed too early."""
        reader = self.reader
        mark = reader.offset
        keys = self.calls.schema.keys - {*_METADATA}
        if keys and (yield from reader.skip(",")) and (yield from self._key(keys)):
            self.calls.doubt()
        reader.seek(mark)

    def _declared_members(self, keys: set[str], write: Sink) -> Reading[bool]:
        """Read arguments that may be an answer's text, and give up at the first undeclared key (rule 25)."""
        reader = self.reader
        write(reader.accept("{"))
        separator = ""
        while not (yield from reader.skip("}")):
            if separator and not (yield from reader.match(",")):
                return False
            if not (key := (yield from self._key({"", *keys}))):
                return False
            write(f"{separator}{json_text.dump(key)}: ")
            if not (yield from self._value(write)):
                return False
            separator = ", "
        write("}")
        return True

    def _broken(self, read: str = "") -> Reading[bool]:
        yield from self.abandon(_BRACES, read)
        return True

    def _rest(self) -> Reading[None]:
        """Read what the object holds after the arguments, such as an id. It is framing."""
        reader = self.reader
        while marker := (yield from reader.skip(",", "}")):
            if marker == ",":
                key = yield from self._key(_METADATA if self.calls.guessing else ())
                if key is None or not (yield from self._value(discard)):
                    return
            reader.settle()
            if marker == "}":
                return

    def _value(self, write: Sink) -> Reading[bool]:
        yield from self.reader.skip()
        return (yield from read_value(self.reader, write, self.stops, self.calls))

    def _key(self, expected: Collection[str] = ()) -> Reading[str | None]:
        """Read `"key":`. If some keys are `expected`, no other will do."""
        reader = self.reader
        if not (yield from reader.skip('"')):
            return None
        if expected:
            key = yield from reader.spell(expected)
        else:
            key = yield from reader.word(_KEY_CHAR, MAX_NAME, *self.stops, "=")
        if expected and key not in expected:
            return None
        closed = yield from reader.match('"')
        sign = yield from reader.skip(":", "=")
        # Rule 22: the call's own keys may be written like attributes, as in `{"name="read"`.
        if sign == "=" and key in (self.spec.name_key, *self.spec.argument_keys) and self.calls.repairs:
            self.slip("misspelt_key")
            self.calls.repair("misspelt_key")
            return key
        return key if closed and sign == ":" else None

    def _name(self) -> Reading[str]:
        """Read a name in quotes. Empty if it is none."""
        reader = self.reader
        if not (yield from reader.skip('"')):
            return ""
        name: object = yield from self.name()
        assert isinstance(name, str)
        if "\\" in name:
            name += yield from reader.word(NAME_CHAR, MAX_NAME * _LONGEST_ESCAPE)
            name = json_text.load(f'"{name}"')
        if not (isinstance(name, str) and name.isprintable() and _NAME.fullmatch(name)):
            return ""
        return name if (yield from reader.match('"')) else ""


class ObjectWriter(CallWriter[JsonCalls]):
    def __init__(self, spec: JsonCalls) -> None:
        super().__init__(spec)
        self.array, self.separator = spec.array, spec.separator
        self.block = NO_MARKERS if spec.bare else spec.block
        self._space = "" if spec.layout.compact else " "

    def before_name(self, index: int) -> Pieces:
        spec, space = self.spec, self._space
        counter: Pieces = (
            [f'"{spec.index_key}":{space}"', number(index), f'",{space}'] if spec.index_key else []
        )
        return ["{", *counter, f'"{spec.name_key}":{space}"' if spec.name_key else '"']

    def name(self, name: str) -> str:
        return json_text.escape(name)

    def after_name(self, index: int) -> Pieces:
        spec, space = self.spec, self._space
        return [f'",{space}"{spec.argument_keys[0]}":{space}' if spec.name_key else f'":{space}']

    def after_arguments(self) -> Pieces:
        return ["}"]
