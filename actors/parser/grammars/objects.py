"""Calls that are one JSON object each: `{"name": "f", "arguments": {...}}`."""

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.grammars.base import MAX_NAME, Grammar, nameable
from thinkroute.actors.parser.grammars.json_scan import read_value
from thinkroute.actors.parser.grammars.writer import Pieces, Writer, number
from thinkroute.actors.parser.reader import Reading, discard
from thinkroute.schemas import JsonCalls, Markers

_BRACES = Markers("{", "}")
_LONGEST_ESCAPE = len(r"\u0000")


class ObjectGrammar(Grammar[JsonCalls]):
    inner = "{"

    def configure(self) -> None:
        self.array = self.spec.array
        self.bare = "{" * self.spec.bare
        self.closers = (self.spec.separator,)

    def call(self, *, bare: bool) -> Reading[bool]:
        reader = self.reader
        if self.spec.name_key is None:
            if not self.start((yield from self._name(bare)), bare=bare):
                return False
            ended = yield from self._arguments() if (yield from reader.skip(":")) else self._broken()
        else:
            early = yield from self._up_to_name(bare)
            if early is None or not self.start((yield from self._name(bare)), bare=bare):
                return False
            if early:
                self.calls.write("".join(early))
                self.end(closed=True)
            ended = False if early else (yield from self._after_name())
        if not ended:
            yield from self._rest()
        return True

    def _up_to_name(self, bare: bool) -> Reading[list[str] | None]:
        """Read the members before the name. Gives the arguments, if they are among them (rule 22)."""
        spec, reader = self.spec, self.reader
        # Without an opener this is most likely a JSON answer, which shouldn't be held back.
        known = (str(spec.name_key), *spec.argument_keys, "type") if bare else ()
        early: list[str] = []
        while (key := (yield from self._key(known))) != spec.name_key:
            pieces = early if key in spec.argument_keys and not early else []
            if key is None or not (yield from read_value(reader, pieces.append, self.stops)):
                return None
            if not (yield from reader.skip(",")):
                return None
        return early

    def _after_name(self) -> Reading[bool]:
        """Read on to the arguments, and end the call. True if the object has been read to its end."""
        reader = self.reader
        mark, strays = reader.mark(), False
        while (marker := (yield from reader.skip(",", "}"))) == ",":
            key = yield from self._key()
            if key in self.spec.argument_keys:
                return (yield from self._arguments())
            if key is None or not (yield from read_value(reader, discard, self.stops)):
                break
            strays |= key not in ("id", "type")
        if marker != "}":
            return (yield from self._broken(reader.since(mark) if strays or not reader.over else ""))
        # Other members in place of the arguments may be the arguments, and {} would lose them.
        self.calls.write(reader.since(mark) if strays else "{}")
        self.end(closed=not strays)
        return True

    def _arguments(self) -> Reading[bool]:
        yield from self.reader.spaces()
        self.end((yield from read_value(self.reader, self.calls.write, self.stops)))
        return False

    def _broken(self, read: str = "") -> Reading[bool]:
        yield from self.abandon(_BRACES, read)
        return True

    def _rest(self) -> Reading[None]:
        """Read what the object holds after the arguments, such as an id. It is framing."""
        reader = self.reader
        while marker := (yield from reader.skip(",", "}")):
            reader.settle()
            if marker == "}" or (yield from self._key()) is None:
                return
            if not (yield from read_value(reader, discard, self.stops)):
                return
            reader.settle()

    def _key(self, known: tuple[str, ...] = ()) -> Reading[str | None]:
        """Read `"key": `. If `known` is given, no other key will do."""
        reader = self.reader

        def allowed(word: str) -> bool:
            return any(key.startswith(word) for key in known) if known else word[-1] not in "\n<"

        if not (yield from reader.skip('"')):
            return None
        key = yield from reader.word(MAX_NAME, '"', allowed=allowed)
        if not (yield from reader.match('"')) or not (yield from reader.skip(":")):
            return None
        yield from reader.spaces()
        return key

    def _name(self, bare: bool) -> Reading[str]:
        """Read a name in quotes. Empty if it is none."""
        reader = self.reader
        if not (yield from reader.skip('"')):
            return ""
        written = yield from self.name('"', declared=bare)
        if "\\" in written:
            written += yield from self.name('"', limit=MAX_NAME * _LONGEST_ESCAPE)
        name = json_text.load(f'"{written}"') if (yield from reader.match('"')) else None
        return name if isinstance(name, str) and name.isprintable() and all(map(nameable, name)) else ""


class ObjectWriter(Writer[JsonCalls]):
    def __init__(self, spec: JsonCalls) -> None:
        super().__init__(spec)
        self.array, self.separator = spec.array, spec.separator
        self.opener = "" if spec.bare else spec.block.open
        self._space = "" if spec.layout.compact else " "

    def before_name(self, index: int) -> Pieces:
        spec, space = self.spec, self._space
        counter = [f'"{spec.index_key}":{space}"', number(index), f'",{space}'] if spec.index_key else []
        return ["{", *counter, f'"{spec.name_key}":{space}"' if spec.name_key else '"']

    def name(self, name: str) -> str:
        return json_text.escape(name)

    def after_name(self, index: int) -> Pieces:
        spec, space = self.spec, self._space
        return [f'",{space}"{spec.argument_keys[0]}":{space}' if spec.name_key else f'":{space}']

    def after_arguments(self) -> Pieces:
        return ["}"]
