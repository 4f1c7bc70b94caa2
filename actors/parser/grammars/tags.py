"""Calls with one tag per argument: `<function=f><parameter=city>Oslo</parameter></function>`.

A value is raw text with no escapes, so it may hold any of the format's own tags, and finding its end is the
hard part. The reader never decides on one marker alone. At each marker in a value it looks ahead, and goes
back if the marker turns out to be text:

- A value's closer ends it if the next key, the call's end or the stream's end follows (rule 20).
- A declared key that the call hasn't had ends it without a closer (rule 22).
- So does the call's closer, or the next call, unless the value's own closer is still to come.

That is why reading a value gives what comes after it, a `Next`. The writer is at the end of the file.
"""

import re
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars.base import MAX_NAME, NAME_CHAR, Framing, Grammar
from thinkroute.actors.parser.grammars.shapes import Node, series
from thinkroute.actors.parser.grammars.values import admitted, typed
from thinkroute.actors.parser.grammars.writer import CallWriter, Pieces, number, text_of
from thinkroute.actors.parser.json_text import MAX_DEPTH, RAW, dump, escape
from thinkroute.actors.parser.lexicon import VERBATIM, is_special
from thinkroute.actors.parser.reader import Reader, Reading, Sink, discard
from thinkroute.actors.parser.tools import ANY, STRING, Path, Types, type_of
from thinkroute.schemas import TagCalls
from thinkroute.schemas.constraint import Exact, Many, Maybe, OneOf, Raw, Shape

_USUAL_KEY = re.compile(r"[\w.-]+")


class Key(NamedTuple):
    name: str
    kind: str = ""
    """What its tag says of the value: `string`, `json` or nothing."""


class Stop(Enum):
    CLOSED = auto()
    """The end of the call, or of the element that we are in."""
    ENDED = auto()
    """The stream's end, after a complete value."""
    BROKEN = auto()


Next: TypeAlias = Key | Stop


class Scope:
    """The call, or an element that holds others, with the keys that it has had."""

    __slots__ = ("declared", "is_list", "key", "parent", "path", "restored", "seen")

    def __init__(
        self, declared: set[str], parent: "Scope | None" = None, key: str = "", path: Path = ()
    ) -> None:
        self.declared, self.parent, self.key, self.path = declared, parent, key, path
        self.seen: set[str] = set()
        self.restored: set[str] = set()
        """The keys that only a repair has found."""

    def awaits(self, key: str, item: str) -> bool:
        """Whether the schema has this key here, and it can still come."""
        return key in self.declared and (key == item or key not in self.seen)


class Output(NamedTuple):
    """Where a value's JSON goes: to the call, or to a buffer."""

    write: Sink
    pieces: list[str]
    """All that has been written."""

    @classmethod
    def buffer(cls) -> "Output":
        pieces: list[str] = []
        return cls(pieces.append, pieces)


class _ValueMarkers(NamedTuple):
    """What a raw value is searched for."""

    every: tuple[str, ...]
    bare: dict[str, str]
    """Each of them, without the newlines and indent that it begins with."""


@lru_cache(maxsize=256)
def _value_markers(framing: Framing, newlines: int) -> _ValueMarkers:
    spec = framing.spec
    assert isinstance(spec, TagCalls)
    tags = (
        spec.key.open,
        spec.value.close,
        *framing.openers,
        *framing.closers,
        spec.call.open,
        spec.call.close,
    )
    lines = {"\n" * count for count in range(max(newlines, 1) + 1)}
    indent = spec.layout.after_value.rpartition("\n")[2]
    starts = sorted(lines | {line + indent for line in lines if line})
    bare = {
        start + tag: tag
        for tag in filter(None, tags)
        for start in starts
        if tag != spec.value.close or start in lines
    }
    return _ValueMarkers(tuple(bare), bare)


class TagGrammar(Grammar[TagCalls]):
    @staticmethod
    def around_call(spec: TagCalls, *, repairs: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return (spec.call.open,) * bool(spec.call.open), (spec.call.close,)

    def __init__(self, framing: Framing, reader: Reader, calls: Calls) -> None:
        super().__init__(framing, reader, calls)
        spec = self.spec
        self._call_ends = (spec.call.close, *framing.closers)
        self._call_starts = (spec.call.open, *framing.openers)
        self._tags = (spec.key.open, spec.value.close, *framing.stops)
        self._name_is_tagged = bool(spec.name_end.strip()) and not spec.key.open.startswith(spec.name_end)
        # Plain XML is trusted only at a line's start, if that is where the format puts it.
        self._mid_line = is_special(spec.key.open) or bool(spec.value.open) or not spec.layout.after_value
        self._schema = calls.schema_of("")
        self._newlines = 0  # so many are framing between a value and the next tag
        self._stray: int | None = None  # the mark where text that fits nowhere begins
        self._no_closer_ahead = False
        # A closer that closes nothing may be what is left of an argument whose key's tag is missing.
        self._expected: set[str] = set()  # the keys that must then come, for the call to be beyond doubt

    # The call

    def call(self) -> Reading[bool]:
        spec, reader, calls = self.spec, self.reader, self.calls
        name, first_key = yield from self._name()
        if not self.start(name):
            return False
        self._schema = calls.schema
        scope, self._expected = Scope(self._schema.keys), set()
        if self._name_is_tagged and (yield from reader.repeats(spec.index_end or spec.name_end)):
            calls.repair()
        mark = reader.offset
        marker = yield from reader.skip_to("{", *self._tags)
        on_lines = "\n" in spec.layout.after_value or (not spec.call.open and "\n" in reader.since(mark))
        self._newlines = spec.padded + on_lines
        if marker == "{" and not self.headless and calls.repairs:
            yield from self._json_body()
            return True
        first = first_key or (
            yield from self._next(scope) if marker == spec.key.open else self._first(name, scope)
        )
        stop, _ = yield from self._members(first, scope, Output(calls.write, calls.written), listed=False)
        if stop is Stop.CLOSED or (stop is Stop.ENDED and scope.seen and not reader.cut):
            if self._expected - scope.seen:
                calls.doubt()
            self.close()
            return True
        mark = reader.offset if self._stray is None else self._stray
        if (stray := reader.since(mark)) and reader.cut and not calls.holding:
            stray = ""
            reader.drop_to_fragment(mark)  # half a tag (rule 15)
        yield from self.abandon(read=stray)
        return True

    def _json_body(self) -> Reading[None]:
        """Rule 22: JSON for tags. If a tag follows, it was only the value of a key whose tag is missing."""
        spec = self.spec
        self.calls.repair()
        closed = yield from self.json_value()
        if closed and (yield from self.reader.skip_to(*self._tags)) in (spec.key.open, spec.value.close):
            yield from self.abandon()
        else:
            self.end(closed)

    def _name(self) -> Reading[tuple[str, Key | None]]:
        """Read the name and its closing tag. Also gives the first key, if the name runs into it."""
        spec, reader = self.spec, self.reader
        name = yield from self.name(spec.name_end, spec.key.close, *self._tags)
        if not name:
            return "", None
        if self._name_is_tagged:
            return (yield from self._tagged_name(name)), None
        if name not in self.calls.tools and (yield from reader.peek(spec.key.close)):
            return (yield from self._name_and_key(name))
        # With no tag after the name, "<tool_call> tags" in prose must not become a call at the line's end.
        declared = name in self.calls.tools
        ends = (spec.key.open, *self._call_ends)
        if declared or not self.spaced:
            ends += (spec.name_end, *self._tags, spec.value.open, spec.value.close[:2], "{" * declared)
        mark = reader.offset
        found = yield from self.name_ends(*ends)
        if found:
            reader.seek(mark)
        return name if found else "", None

    def _tagged_name(self, name: str) -> Reading[str]:
        spec, reader = self.spec, self.reader
        if (yield from reader.match(spec.name_end)):
            if not spec.index_end:
                return name
            self.slipped |= yield from reader.repeats(spec.name_end)
            yield from reader.word(NAME_CHAR, MAX_NAME, spec.index_end, *self._tags)
            if (yield from reader.match(spec.index_end)):
                return name
        elif not reader.over and not (yield from reader.match(spec.index_end)):
            yield from reader.spell([spec.name_end])
        # Rule 22: the tag is missing or misspelt, so what follows must show that the name has ended.
        self.slip()
        ended = yield from reader.skip_to("{", spec.key.open, *self._call_ends)
        return name.removesuffix(spec.name_end[-1]) if ended else ""

    def _name_and_key(self, word: str) -> Reading[tuple[str, Key | None]]:
        """Rule 22: the first key has lost its opener, so the name runs into it."""
        calls = self.calls
        readings = [
            (name, Key(word[len(name) :]))
            for name in calls.tools
            if word.startswith(name) and word[len(name) :] in calls.schema_of(name).keys
        ]
        if len(readings) != 1:
            return "", None
        self.slip()
        yield from self.reader.match(self.spec.key.close)
        return readings[0]

    def _first(self, name: str, scope: Scope) -> Reading[Next]:
        """Read what follows the name, past a repeat of the call's tag or a stray closing tag."""
        spec, reader = self.spec, self.reader
        mark = reader.offset
        closing = spec.value.close[:2]
        marker = yield from reader.peek(closing, *self._tags)
        if marker == (spec.call.open or spec.block.open) and (yield from self._next_call()) == name:
            self.calls.repair()
        elif marker in (closing, spec.value.close):
            bracket = (spec.call.close or spec.block.close)[-1]
            if not reader.accept(marker).endswith(bracket):
                yield from reader.word(NAME_CHAR, MAX_NAME, bracket)
                if not (yield from reader.match(bracket)):
                    self._stray = mark
                    return Stop.BROKEN
            self.calls.repair()
            self._expected = self._schema.required
        elif reader.offset > mark:
            reader.seek(mark)
        return (yield from self._next(scope))

    def _next_call(self) -> Reading[str]:
        """Read the markers and the name of a call that may begin here. Gives the name, or nothing."""
        yield from self.head()
        self.unsure = False
        name, _ = yield from self._name()
        return name

    # Between values

    def _members(
        self, following: Next, scope: Scope, out: Output, *, listed: bool
    ) -> Reading[tuple[Stop, int]]:
        """Read and write an object's members or an array's elements, all but the closing bracket."""
        count = 0
        while isinstance(following, Key):
            separator = ", " if count else "[" if listed else "{"
            opening = separator if listed else f"{separator}{dump(following.name)}: "
            path = (*scope.path, count if listed else following.name)
            following, written = yield from self._value(
                following, path, scope, out, opening, self._schema.types(path)
            )
            count += written
        return following, count

    def _next(self, scope: Scope) -> Reading[Next]:
        """Read what comes between two values. It reports a repair only if it doesn't give `BROKEN`."""
        spec, reader = self.spec, self.reader
        start = reader.offset
        marker = yield from reader.skip_to(*self._tags)
        mark = self._stray = reader.offset
        if marker == spec.key.open:
            reader.accept(marker)
            key = yield from self._key(scope)
            if isinstance(key, Key) and self._belongs_to_parent(key, scope):
                reader.seek(mark)
                return self._close_for_the_model(scope)
            return key
        if marker is None:
            return Stop.ENDED if reader.over else (yield from self._tag_without_opener(scope))
        if scope.parent:
            return (yield from self._end_of_element(marker, scope))
        if marker in ((spec.call.close,) if spec.call.close else self._call_ends):
            reader.accept(marker)
        elif marker in self._call_ends:  # rule 22: the block closes, though the call hasn't
            reader.accept(marker)
            if not (yield from reader.skip_to(*self.stops)) and not reader.exhausted:
                return Stop.BROKEN
            reader.seek(mark + len(marker))
            self.calls.repair()
        elif marker in self._call_starts and (
            self._mid_line or not scope.seen or "\n" in reader.since(start)
        ):
            declared = (yield from self._next_call()) in self.calls.tools
            if not reader.cut:
                reader.seek(mark)
            if declared and not reader.cut:
                self.calls.repair()
                return Stop.CLOSED
            return Stop.BROKEN
        else:
            return Stop.BROKEN
        self.inside, self.confirmed = marker == spec.call.close, True
        return Stop.CLOSED

    def _belongs_to_parent(self, key: Key, scope: Scope) -> bool:
        """Rule 22: the element isn't closed, and only the one around it can have this key."""
        parent = scope.parent
        if not (parent and scope.declared) or key.name in scope.declared:
            return False
        return parent.awaits(key.name, self.spec.item) or self._belongs_to_parent(key, parent)

    def _end_of_element(self, marker: str, scope: Scope) -> Reading[Stop]:
        reader = self.reader
        if marker == self.spec.value.close:
            mark = reader.offset
            reader.accept(marker)
            if (yield from self._closes(scope.key)):
                return Stop.CLOSED
            if reader.over:
                return Stop.BROKEN
            reader.seek(mark + len(marker))
            assert scope.parent
            closes_parent = scope.parent.parent and (yield from self._closes(scope.parent.key))
            if not closes_parent:
                return Stop.BROKEN
            reader.seek(mark)
        elif marker not in self._call_ends:
            return Stop.BROKEN
        return self._close_for_the_model(scope)

    def _close_for_the_model(self, scope: Scope) -> Stop:
        """Rule 22: an element's closer is missing. An undeclared child may then be meant for its parent."""
        self.calls.repair()
        if not scope.seen <= scope.declared:
            self.calls.doubt()
        return Stop.CLOSED

    def _closes(self, key: str) -> Reading[bool]:
        """Having read a value's closer: whether it is this key's. Only nested formats name the key."""
        rest = key + self.spec.key.close
        return not self.spec.item or (yield from self.reader.spell([rest])) == rest

    # Keys

    def _key(self, scope: Scope, *, exact: bool = False) -> Reading[Next]:
        """Read a key from after its opener. Unless `exact`, a declared one may lack its closer (rule 22)."""
        spec, reader = self.spec, self.reader
        doubled = not exact and (yield from reader.repeats(spec.key.open))
        mark = reader.offset
        ends = (spec.key.close, spec.string_key, spec.json_key)
        name = (
            yield from reader.word(r"[^\n]", MAX_NAME, *ends, spec.value.open, spec.type_end, *self._tags)
        ).strip()
        close = yield from reader.match(*ends)
        usual = name in scope.declared or _USUAL_KEY.fullmatch(name)
        if close and name and (usual or not any(map(name.startswith, scope.declared))):
            return (yield from self._key_kind(name, close, slipped=doubled))
        readings = [key for key in scope.declared if key and name.startswith(key)]
        if exact or reader.over or not readings:
            return Stop.BROKEN
        # Where a value starts on a new line or in a tag of its own, it can't have run into the key.
        if spec.padded or spec.value.open:
            readings = [key for key in readings if name[len(key) :][:1] in ("", "=", spec.key.close[0])]
        if len(readings) != 1 or not scope.awaits(readings[0], spec.item):
            return Stop.BROKEN
        reader.seek(mark)
        yield from reader.skip()
        yield from reader.spell(readings)
        misspelt = {end[:-1] + sign: end for end in filter(None, ends) for sign in ("", "=")}
        found = yield from reader.match("=", spec.key.close[-1] * (len(spec.key.close) > 1), *misspelt)
        # A lone `=` where `</arg_key>` belongs may be a typo for the tag, or the value's first character.
        # We can't tell, so the call is malformed.
        long_closer = bool(spec.string_key) or (found == "=" and len(spec.key.close) > 1)
        if found and len(found) <= len('"=') and long_closer and not spec.value.open:
            self.calls.doubt()
        return (yield from self._key_kind(readings[0], misspelt.get(found or "=", ""), slipped=True))

    def _key_kind(self, name: str, close: str, *, slipped: bool) -> Reading[Key]:
        """Read the rest of a key's tag, from after `close`."""
        spec, reader = self.spec, self.reader
        kind = (
            "" if not close else "string" if close == spec.string_key else "json" * (close == spec.json_key)
        )
        # A lone bracket may be the value's first character, unless a newline or a tag begins the value.
        if close and (len(close) > 1 or spec.padded or spec.value.open):
            slipped |= yield from reader.repeats(close)
        if spec.type_end:
            type_name = yield from reader.spell(ANY)
            kind = type_name if type_name in ("", "string") else "json"
            ended = yield from reader.match(spec.type_end)
            slipped |= (yield from reader.repeats(spec.type_end)) if ended else not reader.over
        if slipped:
            self.calls.repair()
        return Key(name, kind)

    def _tag_without_opener(self, scope: Scope) -> Reading[Next]:
        """Rule 22: a declared key, or the closer of the element that we are in, that has lost its opener."""
        spec, reader = self.spec, self.reader
        keys = [key for key in scope.declared if scope.awaits(key, spec.item)]
        name = yield from reader.spell([*keys, scope.key])
        is_key, is_closer = name in keys, name == scope.key
        if not name or is_key == is_closer:
            return Stop.BROKEN
        if not (close := (yield from reader.match(spec.key.close, spec.string_key, spec.json_key))):
            return Stop.BROKEN
        if is_closer:
            self.calls.repair()
            return Stop.CLOSED
        scope.restored.add(name)
        return (yield from self._key_kind(name, close, slipped=True))

    # Values

    def _value(
        self, key: Key, path: Path, scope: Scope, out: Output, opening: str, types: Types
    ) -> Reading[tuple[Next, bool]]:
        """Read a value, and write it after `opening`. Gives what follows, and False if it is left out."""
        spec, reader = self.spec, self.reader
        if key.name in scope.seen and key.name in scope.restored and key.name != spec.item:
            self.calls.doubt()  # the repair has put a key where this value's text was
        scope.seen.add(key.name)
        self._stray = None
        if not (yield from self._value_opener(key, scope, path)):
            out.write(opening)
            return Stop.BROKEN, True
        enclosed = bool(spec.verbatim.open and (yield from reader.match(spec.verbatim.open)))
        if "string" in types and (key.kind == "string" or (types == STRING and key.kind != "json")):
            out.write(opening + '"')
            following = yield from self._text(key, scope, out, enclosed=enclosed, streamed=True)
            out.write('"' * (following is not None))
            return following or Stop.BROKEN, True

        if spec.item and (child := (yield from self._first_child(key, path, scope, types))):
            out.write(opening)
            closed = yield from self._element(*child, types, out)
            return (yield from self._next(scope)) if closed else Stop.BROKEN, True
        buffer = Output.buffer()
        following = yield from self._text(key, scope, buffer, enclosed=enclosed, streamed=False)
        text = "".join(buffer.pieces)
        value = '"' + escape(text) if following is None else self._typed(text, key, path, types)
        if value is not None:
            out.write(opening + value)
        return following or Stop.BROKEN, value is not None

    def _value_opener(self, key: Key, scope: Scope, path: Path) -> Reading[bool]:
        """Read what stands between a key and its value, and a repeat of the key's whole tag."""
        spec, reader = self.spec, self.reader
        mark = reader.offset
        marker = (
            yield from reader.skip(spec.key.open, spec.value.open)
            if spec.value.open
            else reader.match(spec.key.open)
        )
        if (
            marker == spec.key.open
            and not self._may_hold_itself(key, path)
            and (yield from self._key(scope, exact=True)) == key
        ):
            self.calls.repair()
            mark = reader.offset
            marker = yield from reader.skip(spec.value.open) if spec.value.open else reader.match()
        if marker == spec.value.open:
            return True
        if not spec.value.open:
            if marker:
                reader.seek(mark)
            return True
        if reader.over or key.name not in scope.declared:
            self._stray = mark
            return False
        reader.seek(mark)  # rule 22: the value's opener is missing
        if spec.layout.after_key:
            yield from reader.match(spec.layout.after_key)
        self.calls.repair()
        return True

    def _may_hold_itself(self, key: Key, path: Path) -> bool:
        """Whether the schema lets the value at this path have a child with the value's own key."""
        if not self.spec.item:
            return False
        types, keys = self._schema.types(path), self._schema.keys_at(path)
        is_list = "array" in types and key.name == self.spec.item
        return is_list or ("object" in types and (key.name in keys or not keys))

    def _typed(self, text: str, key: Key, path: Path, types: Types) -> str | None:
        """The JSON for a whole raw value (rule 21), or `None` to leave it out."""
        spec = self.spec
        if not text.strip() and "string" not in types:
            if spec.item and types & {"array", "object"}:
                return "[]" if "array" in types else "{}"
            if not self._schema.requires(path):
                return None
        if key.kind == "json" and (value := json_text.load(text)) is not json_text.INVALID:
            if isinstance(value, str):
                return dump(value) if "string" in types else typed(value, types)
            return dump(value) if value is None else admitted(text, types) or dump(value)
        value = admitted(text, types)
        if value and not (key.kind == "json" and types == ANY and value[0] == '"'):
            return value
        # No value of an admitted type holds the format's tags, so they are doubled, or others are missing.
        inner = text.removeprefix(spec.value.open).rstrip()
        for closer in (spec.value.close, spec.value.close + key.name + spec.key.close):
            inner = inner.removesuffix(closer)
        if inner != text and (value := admitted(inner, types - STRING)):
            self.calls.repair()
            return value
        if key.kind == "json" or spec.value.close in text or spec.key.open in text:
            self.calls.doubt()
        return dump(text)

    def _first_child(
        self, key: Key, path: Path, scope: Scope, types: Types
    ) -> Reading[tuple[Key, Scope] | None]:
        """If this value is an element that holds others, read its first child's key."""
        spec, reader = self.spec, self.reader
        mark = reader.offset
        marker = yield from reader.skip_to(*self._tags)
        if marker == spec.key.open or (marker is None and "string" not in types):
            declared = self._schema.keys_at(path) | (
                {spec.item} if "array" in types and types != ANY else set()
            )
            element = Scope(declared, scope, key.name, path)
            reader.accept(marker or "")
            child = yield from self._key(element) if marker else self._tag_without_opener(element)
            # A key that only the parent can have shows that this is an empty value that wasn't closed.
            if isinstance(child, Key) and not self._belongs_to_parent(child, element):
                return child, element
        reader.seek(mark)
        return None

    def _element(self, first: Key, scope: Scope, types: Types, out: Output) -> Reading[bool]:
        """Read an element that holds others. True if it closed."""
        if len(scope.path) >= MAX_DEPTH:
            return False
        item, schema = self.spec.item, self._schema
        listed = first.name == item and "array" in types
        known = (
            "object" not in types
            if listed
            else scope.declared
            and not any("array" in schema.types((*scope.path, key)) and key != item for key in scope.declared)
        )
        if known:
            stop, count = yield from self._members(first, scope, out, listed=listed)
            out.write((("]" if listed else "}") if count else "{}") * (stop is Stop.CLOSED))
            return stop is Stop.CLOSED
        # It is an array only if every child is an item, and a key that repeats makes a list (rule 21).
        # So it is held until its end.
        children: dict[str, list[str]] = {}
        following: Next = first
        while isinstance(following, Key):
            name, buffer = following.name, Output.buffer()
            path = (*scope.path, len(children.get(item, ())) if listed and name == item else name)
            following, written = yield from self._value(
                following, path, scope, buffer, "", schema.types(path)
            )
            if written:
                children.setdefault(name, []).append("".join(buffer.pieces))
        if listed and len(children) == 1:
            text, closer = "[" + ", ".join(children[item]), "]"
        else:
            values = {name: self._gathered(texts, (*scope.path, name)) for name, texts in children.items()}
            text, closer = "{" + ", ".join(f"{dump(name)}: {value}" for name, value in values.items()), "}"
        out.write(text + closer * (following is Stop.CLOSED))
        return following is Stop.CLOSED

    def _gathered(self, values: list[str], path: Path) -> str:
        """The JSON for all the values that one key had. They were typed as if each were the only one."""
        if len(values) == 1:
            return values[0]
        types, texts = self._schema.types((*path, 0)), map(json_text.load, values)
        items = (
            typed(text, types) if isinstance(text, str) else value
            for text, value in zip(texts, values, strict=True)
        )
        return f"[{', '.join(items)}]"

    def _text(
        self, key: Key, scope: Scope, out: Output, *, enclosed: bool, streamed: bool
    ) -> Reading[Next | None]:
        """Read a raw value, and what follows it. `None` if the value never ends."""
        spec, reader = self.spec, self.reader
        if enclosed:
            return (yield from self._enclosed_text(scope, out, streamed=streamed))
        markers = _value_markers(self.framing, self._newlines)
        run = reader.lexicon.run(markers.every, RAW if streamed else VERBATIM)
        encode = escape if streamed else str
        first = (yield from reader.peek("\n", *markers.every)) if spec.padded else None
        if first == "\n":
            reader.take()
        # If the value is empty, a marker has taken in the newline that opens it.
        opening = reader.offset if first and first != "\n" else None
        held_closer = False
        while marker := (yield from reader.find(run, out.write)):
            tag = markers.bare[marker]
            start, newlines = reader.offset, marker.removesuffix(tag).count("\n")
            reader.accept(marker)
            if tag == spec.value.close:
                following = yield from self._after_closer(key, scope, padded=spec.padded and newlines > 0)
                kept = "\n" * (newlines - spec.padded - (start == opening))
            else:
                following = yield from self._end_without_closer(tag, scope, on_own_line=bool(newlines))
                kept = "\n" * (newlines - self._newlines - (start == opening))
            if following is None:  # the marker is text, and so is all that has been read since
                if reader.cut:
                    self._stray = start
                    return None
                held_closer |= tag == spec.value.close
                out.write(encode(reader.since(start)))
                continue
            out.write(encode(kept))
            # This value holds a literal `</parameter>`, and its end was guessed too. Two guesses are
            # ambiguous, so the call is malformed.
            if held_closer and (tag != spec.value.close or key.name in scope.restored):
                self.calls.doubt()
            # With an indent other than the usual one, there is no telling where the value's text ended.
            if tag != spec.value.close and not newlines and spec.layout.after_value.strip("\n"):
                self.calls.doubt()
            # Where an element has its parent's key, the closer that we found may be the parent's.
            if self._ends_with_half_a_closer(
                key, out, closed=tag == spec.value.close and key.name != scope.key
            ):
                self.calls.doubt()
            return following
        self._stray = None
        return None

    def _ends_with_half_a_closer(self, key: Key, out: Output, *, closed: bool) -> bool:
        """Whether the value that has just been written ends in the rest of a marker that lost its start."""
        spec = self.spec
        rest = spec.verbatim.close or (key.name + spec.key.close if spec.item and not closed else "")
        if not rest:
            return False
        return "".join(out.pieces[-len(rest) - 1 :]).endswith(rest)

    def _enclosed_text(self, scope: Scope, out: Output, *, streamed: bool) -> Reading[Next | None]:
        """Read a value from after `verbatim.open`. Inside it, the format's tags are only text."""
        spec, reader = self.spec, self.reader
        run = reader.lexicon.run((spec.verbatim.open, spec.verbatim.close), RAW if streamed else VERBATIM)
        while marker := (yield from reader.find(run, out.write)):
            reader.accept(marker)
            mark = reader.offset
            if marker == spec.verbatim.open:
                self.calls.doubt()  # another value seems to begin here, so this one may lack its end
            else:
                closed = yield from reader.match(spec.value.close)
                doubled = closed and (yield from reader.repeats(closed))
                following = yield from self._next(scope)
                if following is not Stop.BROKEN or reader.over:
                    if doubled or not (closed or reader.over):
                        self.calls.repair()
                    return following
                reader.seek(mark)
            out.write(escape(marker) if streamed else marker)
        self._stray = None
        return None

    def _after_closer(self, key: Key, scope: Scope, *, padded: bool) -> Reading[Next | None]:
        """Rule 20: what follows a value's closer, or `None` if that shows the closer to be text."""
        reader = self.reader
        mark = reader.offset
        if (yield from self._closes(key.name)):
            # A padded value that ended in a closer would have a newline after it.
            doubled = padded and (yield from reader.repeats(self.spec.value.close))
            following = yield from self._next(scope)
            if following is not Stop.BROKEN or reader.over:
                if doubled:
                    self.calls.repair()
                return following
        if reader.cut:
            return None
        self._expected = self._expected or self._schema.required
        # With the framing of a new value right after it, even an optional key may be missing.
        reader.seek(mark)
        opening = self.spec.value.open or ("\n\n" if padded else "")
        if opening and (yield from reader.skip(opening) if self.spec.value.open else reader.match(opening)):
            self._expected = self._schema.keys
        if scope.parent:
            reader.seek(mark)
            if (yield from self._key(scope, exact=True)) is not Stop.BROKEN:
                return self._break_at_stray_tag(mark)
        reader.seek(mark)
        return None

    def _break_at_stray_tag(self, mark: int) -> Stop:
        """A nested value has met a whole tag that can't end it. To call that text would be a wild guess."""
        self._stray = mark
        return Stop.BROKEN

    def _end_without_closer(self, tag: str, scope: Scope, *, on_own_line: bool) -> Reading[Next | None]:
        """Rule 22: what follows a value that ends at this tag, or `None` if the tag is text."""
        spec, reader, calls = self.spec, self.reader, self.calls
        mark = reader.offset
        trusted = on_own_line or self._mid_line
        if tag == spec.key.open:
            key = (yield from self._key(scope, exact=True)) if trusted else None
            if isinstance(key, Key) and scope.awaits(key.name, spec.item):
                end = reader.offset
                if not spec.value.open or (yield from reader.skip(spec.value.open)):
                    reader.seek(end)
                    scope.restored.add(key.name)
                    calls.repair()
                    return key
            if isinstance(key, Key) and scope.parent:
                return self._break_at_stray_tag(mark)
        elif not scope.parent:
            if tag in self._call_starts:
                reader.seek(mark - len(tag))
                name = yield from self._next_call()
                ends, is_markup, resume = bool(name) and trusted, bool(name), mark - len(tag)
            else:
                ends = is_markup = on_own_line or (yield from self._nothing_but_calls_follow())
                name, resume = None, mark
            if reader.cut:
                return None
            reader.seek(mark)
            if is_markup and (yield from self._own_closer_ahead()):
                return None
            if ends:
                reader.seek(resume)
                if name is None:
                    self.inside, self.confirmed = tag == spec.call.close, True
                elif name not in calls.tools:
                    calls.doubt()
                calls.repair()
                return Stop.CLOSED
        if not reader.cut:
            reader.seek(mark)
        return None

    def _nothing_but_calls_follow(self) -> Reading[bool]:
        """After a call's closer in mid-line: whether the turn ends there, or a declared tool's call comes."""
        reader = self.reader
        if self.spec.call.close:
            yield from reader.skip(*self.framing.closers)
        mark = reader.offset
        if not (yield from reader.skip_to(*self._call_starts)):
            return reader.stopped
        trusted = self._mid_line or "\n" in reader.since(mark)
        return trusted and (yield from self._next_call()) in self.calls.tools

    def _own_closer_ahead(self) -> Reading[bool]:
        """Whether the open value has its closer further on, so that all up to there is its text.

        That is a closer that no key accounts for. If there is one, or if a cut leaves it open, the reader is
        left there. A search that fails has seen the whole turn, and is never repeated.
        """
        spec, reader = self.spec, self.reader
        if self._no_closer_ahead:
            return False
        run, open_keys = reader.lexicon.run(self._tags), 0
        while marker := (yield from reader.find(run, discard)):
            if marker == spec.value.close and not open_keys:
                if spec.padded and reader.since(reader.offset - 1) == "\n":
                    reader.seek(reader.offset - 1)
                return True
            reader.accept(marker)
            if marker == spec.value.close:
                open_keys -= 1
            elif marker == spec.key.open:
                open_keys = open_keys + 1 if spec.item else 1
        self._no_closer_ahead = not reader.cut
        return reader.cut


class TagWriter(CallWriter[TagCalls]):
    def before_name(self, index: int) -> Pieces:
        return [self.spec.call.open]

    def after_name(self, index: int) -> Pieces:
        spec = self.spec
        counter: Pieces = [number(index + 1), spec.index_end] if spec.index_end else []
        return [spec.name_end, *counter, self.layout.after_name]

    def after_arguments(self) -> Pieces:
        return [self.spec.call.close]

    def arguments(self, arguments: Mapping[str, Any]) -> str:
        return self._write_members(self.in_order(arguments)) or self.layout.no_arguments

    def _write_members(self, members: Iterable[tuple[str, Any]]) -> str:
        return "".join(
            text_of(
                [
                    *self._before_value(key, _json_type(value)),
                    self._write_value(value),
                    *self._after_value(key),
                ]
            )
            for key, value in members
        )

    def _write_value(self, value: Any) -> str:
        spec = self.spec
        if isinstance(value, str) and not self._all_json:
            enclose = not {spec.key.open[0], "&", "\n"}.isdisjoint(value)
            return spec.verbatim.open + value + spec.verbatim.close if enclose else value
        if spec.item and isinstance(value, dict):
            return self._write_members(self.in_order(value))
        if spec.item and isinstance(value, list):
            return self._write_members((spec.item, element) for element in value)
        return self.spell(value)

    @property
    def _all_json(self) -> bool:
        """Every value is JSON, strings too."""
        return self.spec.json_key == self.spec.key.close and not self.spec.string_key

    def _before_value(self, key: str, kind: str) -> list[str]:
        spec = self.spec
        close = (spec.string_key if kind == "string" else spec.json_key) or spec.key.close
        typed = [kind, spec.type_end] if spec.type_end else []
        return [spec.key.open, key, close, *typed, self.layout.after_key, spec.value.open, "\n" * spec.padded]

    def _after_value(self, key: str) -> list[str]:
        spec = self.spec
        named = key + spec.key.close if spec.item else ""
        return ["\n" * spec.padded, spec.value.close, named, self.layout.after_value]

    def describe_arguments(self, parameters: Node) -> Shape:
        members = parameters.members(self._describe_member, "", sort=self.layout.sorted_keys)
        return (
            series(members, Maybe(Exact(self.layout.no_arguments))) if self.layout.no_arguments else members
        )

    def _describe_member(self, key: str | Shape, node: Node) -> Shape:
        spec = self.spec
        if not isinstance(key, str) and spec.item:
            # A closer repeats its key, which no shape can say. So an undeclared key holds only text.
            return series(spec.key.open, key, spec.key.close, Raw(spec.value.close), key, spec.key.close)
        # The tag can differ with the value's type, so each way of writing it is an option.
        kinds = sorted({"number" if kind == "integer" else kind for kind in node.types})
        tags = {tuple(self._before_value("", kind)[2:]): kind for kind in kinds}
        name = key if isinstance(key, str) else ""
        options = (
            series(
                *tag,
                self._describe_value(
                    name, node, raw=kind == "string" or (len(tags) == 1 and "string" in kinds)
                ),
            )
            for tag, kind in tags.items()
        )
        return series(spec.key.open, key, OneOf(tuple(options)))

    def _describe_value(self, key: str, node: Node, *, raw: bool) -> Shape:
        """A value and its closer."""
        spec, types = self.spec, node.types
        after = self._after_value(key)
        _, closer, named, gap = after
        value: Shape
        if node.choices:
            value = OneOf(tuple(series(self._write_value(choice)) for choice in node.choices))
        elif spec.item and types == {"object"} and node.properties:
            value = node.members(self._describe_member, "", sort=self.layout.sorted_keys)
        elif spec.item and types == {"array"} and (element := node.items):
            value = Many(self._describe_member(spec.item, element))
        elif (raw and not self._all_json) or not node.strict or (spec.item and types & {"array", "object"}):
            return series(Raw(closer + named), gap)
        else:
            value = node.literal(python=self.layout.values != "json")
        return series(value, *after)


def _json_type(value: object) -> str:
    return type_of(value).replace("integer", "number")
