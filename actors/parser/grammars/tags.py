"""Calls with one tag per argument: `<function=f><parameter=city>Oslo</parameter></function>`."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.grammars.base import MAX_NAME, Grammar
from thinkroute.actors.parser.grammars.shapes import Node, series
from thinkroute.actors.parser.grammars.values import typed
from thinkroute.actors.parser.grammars.writer import Pieces, Writer, number, text_of
from thinkroute.actors.parser.json_text import MAX_DEPTH, RAW, dump, escape
from thinkroute.actors.parser.lexicon import VERBATIM
from thinkroute.actors.parser.reader import Reading, Sink
from thinkroute.actors.parser.tools import STRING, Path, Types, type_of
from thinkroute.schemas import TagCalls
from thinkroute.schemas.constraint import Exact, Many, Maybe, OneOf, Raw, Shape


class Key(NamedTuple):
    name: str
    close: str
    """The marker that ended it, which may give the value's type."""


class Stop(Enum):
    CLOSED = auto()
    """The closer of the call, or of the element that we are in."""
    ENDED = auto()
    """The stream's end, after a complete value."""
    BROKEN = auto()


Next: TypeAlias = Key | Stop


class Scope(NamedTuple):
    """The call, or an element that holds others."""

    key: str
    path: Path
    seen: set[str]


class TagGrammar(Grammar[TagCalls]):
    def configure(self) -> None:
        spec = self.spec
        self.inner = self.bare = spec.call.open
        self.call_close = spec.call.close
        self.repeats = bool(self.inner)
        self.closers = (spec.call.close,)
        self.stops += (spec.call.open, spec.call.close)
        self._close = spec.call.close or spec.block.close
        self._stray: int | None = None  # the mark where text that fits nowhere begins
        self._valid = True

    def call(self, *, bare: bool) -> Reading[bool]:
        reader = self.reader
        if not self.start((yield from self._name(bare)), bare=bare):
            return False
        self._valid = True
        scope = Scope("", (), set())
        first = yield from self._next(scope)
        if first is Stop.BROKEN and (yield from self._stray_closer()):
            first = yield from self._next(scope)
        stop = yield from self._members(first, scope, self.calls.write, listed=False)
        if stop is Stop.CLOSED or (stop is Stop.ENDED and scope.seen and not reader.cut):
            self.calls.write("}" if scope.seen else "{}")
            self.end(closed=self._valid)
            return True
        stray = "" if self._stray is None else reader.since(self._stray)
        if reader.cut and stray:
            reader.fragment = stray.lstrip() + reader.take() + reader.fragment  # half a tag (rule 15)
            stray = ""
        yield from self.abandon(read=stray)
        return True

    def _name(self, bare: bool) -> Reading[str]:
        reader, end = self.reader, self.spec.name_end
        if self.inner:
            name = yield from self.name(end, declared=bare)
            return name if (yield from reader.match(end)) else ""
        # With no tag around the name, "<tool_call> tags" in prose must not become a call at the line's end.
        spaced = yield from reader.spaces()
        name = yield from self.name(end, "<")
        ends = (
            (self.spec.key.open, self._close)
            if spaced and name not in self.calls.tools
            else (end or "<", "<")
        )
        return name if (yield from self.name_ends(*ends)) else ""

    def _stray_closer(self) -> Reading[bool]:
        """Rule 22: a closing tag after the name that closes nothing."""
        spec, reader = self.spec, self.reader
        if self._stray != reader.mark():
            return False
        marker = yield from reader.peek("</", spec.value.close, *self.stops)
        if marker not in ("</", spec.value.close):
            return False
        if reader.accept(marker).endswith(">"):
            return True
        yield from self.name(">")
        return bool((yield from reader.match(">")))

    def _members(self, following: Next, scope: Scope, write: Sink, *, listed: bool) -> Reading[Stop]:
        """Read and write an object's members or an array's elements, all but the closing bracket."""
        count = 0
        while isinstance(following, Key):
            write(
                (", " if count else "[" if listed else "{") + ("" if listed else f"{dump(following.name)}: ")
            )
            following = yield from self._value(following, count if listed else following.name, scope, write)
            count += 1
        return following

    def _next(self, scope: Scope) -> Reading[Next]:
        """Read what comes between two values."""
        spec, reader = self.spec, self.reader
        yield from reader.spaces()
        self._stray = reader.mark()
        marker = yield from reader.peek(spec.key.open, spec.value.close, *self.stops)
        if marker is None:
            return Stop.ENDED if reader.over else Stop.BROKEN
        if marker == spec.key.open:
            reader.accept(marker)
            return (yield from self._key())
        if scope.path:
            if marker != spec.value.close:
                return Stop.BROKEN
            reader.accept(marker)
            return Stop.CLOSED if (yield from self._closes(scope.key)) else Stop.BROKEN
        if marker not in (self._close, spec.block.close):
            return Stop.BROKEN
        reader.accept(marker)
        if marker != self._close and not (yield from self._nothing_else_follows()):
            return Stop.BROKEN
        self.inside = marker != spec.block.close
        return Stop.CLOSED

    def _key(self) -> Reading[Next]:
        spec, reader = self.spec, self.reader
        ends = (spec.key.close, spec.string_key, spec.json_key)
        name = yield from reader.word(MAX_NAME, *ends, allowed=lambda word: word[-1] not in "\n<")
        close = yield from reader.match(*ends)
        return Key(name.strip(), close) if close and name.strip() else Stop.BROKEN

    def _closes(self, key: str) -> Reading[bool]:
        """Having read a value's closer: whether it is this key's. Only nested formats name the key."""
        if not self.spec.item:
            return True
        name = yield from self.reader.word(len(key), allowed=key.startswith)
        return name == key and bool((yield from self.reader.match(self.spec.key.close)))

    def _nothing_else_follows(self) -> Reading[bool]:
        """After a closer that is out of place: whether the call really is over."""
        reader = self.reader
        space = yield from reader.spaces()
        framing = yield from reader.peek(*self.stops)
        return bool(framing) or reader.exhausted or (not self.inner and "\n" in space)

    def _value(self, key: Key, step: str | int, scope: Scope, write: Sink) -> Reading[Next]:
        """Read a value and what follows it."""
        spec, reader = self.spec, self.reader
        scope.seen.add(key.name)
        self._stray = None
        if spec.value.open and not (yield from reader.skip(spec.value.open)):
            return Stop.BROKEN
        path = (*scope.path, step)
        is_json = key.close == spec.json_key
        types = STRING if key.close == spec.string_key else self.calls.call.schema.types(path)
        if types == STRING and not is_json:
            write('"')
            following = yield from self._text(key, scope, write, streamed=True)
            if following is not None:
                write('"')
            return following or Stop.BROKEN

        pieces: list[str] = []
        if spec.item:
            mark = reader.mark()
            yield from reader.spaces()
            if (yield from reader.peek(spec.key.open, spec.value.close, *self.stops)) == spec.key.open:
                element = Scope(key.name, path, set())
                if isinstance(child := (yield from self._next(element)), Key):
                    closed = yield from self._element(child, element, types, write)
                    return (yield from self._next(scope)) if closed else Stop.BROKEN
            pieces.append(reader.since(mark))
        following = yield from self._text(key, scope, pieces.append, streamed=False)
        text = "".join(pieces)
        if following is None:
            write('"' + escape(text))
        else:
            write(self._as_json(text) if is_json else self._typed(text, types))
        return following or Stop.BROKEN

    def _as_json(self, text: str) -> str:
        value = json_text.load(text)
        if value is json_text.INVALID:
            self._valid = False
            return dump(text)[:-1] + "\n"  # no client can mistake this for JSON
        return dump(value)

    def _typed(self, text: str, types: Types) -> str:
        if self.spec.item and not text.strip() and "string" not in types:
            text = "[]" if "array" in types else "{}" if "object" in types else text
        return typed(text, types)

    def _element(self, first: Key, scope: Scope, types: Types, write: Sink) -> Reading[bool]:
        """Read an element that holds others. True if it closed."""
        if len(scope.path) >= MAX_DEPTH:
            return False
        listed = first.name == self.spec.item and "array" in types
        if not (listed and "object" in types):
            stop = yield from self._members(first, scope, write, listed=listed)
            write(("]" if listed else "}") * (stop is Stop.CLOSED))
            return stop is Stop.CLOSED
        # It is an array only if every child is an item, so it is held until its end.
        children: list[tuple[str, list[str]]] = []
        following: Next = first
        while isinstance(following, Key):
            pieces: list[str] = []
            children.append((following.name, pieces))
            following = yield from self._value(following, len(children) - 1, scope, pieces.append)
        listed = scope.seen == {self.spec.item}
        members = (("" if listed else f"{dump(name)}: ") + "".join(pieces) for name, pieces in children)
        opener, closer = "[]" if listed else "{}"
        write(opener + ", ".join(members) + closer * (following is Stop.CLOSED))
        return following is Stop.CLOSED

    def _text(self, key: Key, scope: Scope, write: Sink, *, streamed: bool) -> Reading[Next | None]:
        """Read a raw value (rule 20), and what follows it. `None` if it never ends."""
        spec, reader = self.spec, self.reader
        closers = (spec.value.close, f"\n{spec.value.close}")
        line_key, line_close = f"\n{spec.key.open}", f"\n{self._close}"
        markers = closers if scope.path else (*closers, line_key, line_close)
        run = reader.lexicon.run(markers, RAW if streamed else VERBATIM)
        if spec.padded and (yield from reader.peek("\n", *markers)) == "\n":
            reader.take()
        while marker := (yield from reader.find(run, write)):
            if marker == closers[1] and not spec.padded:
                write(escape(reader.take()) if streamed else reader.take())
                continue
            mark = reader.mark()
            reader.accept(marker)
            following: Next = Stop.BROKEN
            if marker in closers:
                if (yield from self._closes(key.name)):
                    following = yield from self._next(scope)
                    if following is Stop.BROKEN and reader.over:
                        return following  # the stream ended inside the next key
            # Rule 22: the value's closer is missing.
            elif marker == line_key:
                following = yield from self._key()
                keys = self.calls.call.schema.keys
                if isinstance(following, Key) and (
                    following.name in scope.seen or following.name not in keys
                ):
                    following = Stop.BROKEN
            elif (yield from self._nothing_else_follows()):
                following, self.inside = Stop.CLOSED, bool(self.inner)
            if following is not Stop.BROKEN:
                return following
            if reader.cut:
                self._stray = mark
                return None
            if reader.since(mark).endswith("\n"):
                reader.unread()  # it may be the newline before the real closer
            write(escape(reader.since(mark)) if streamed else reader.since(mark))
        self._stray = None
        return None


class TagWriter(Writer[TagCalls]):
    def before_name(self, index: int) -> Pieces:
        return [self.spec.call.open]

    def after_name(self, index: int) -> Pieces:
        spec = self.spec
        counter = [number(index + 1), spec.index_end] if spec.index_end else []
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
        if isinstance(value, str):
            enclose = not {spec.key.open[0], "&", "\n"}.isdisjoint(value)
            return spec.verbatim.open + value + spec.verbatim.close if enclose else value
        if spec.item and isinstance(value, dict):
            return self._write_members(self.in_order(value))
        if spec.item and isinstance(value, list):
            return self._write_members((spec.item, element) for element in value)
        return self.spell(value)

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
            # A closer repeats its key, which no shape can say, so an undeclared key gets a leaf.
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
        elif raw or not node.strict or (spec.item and types & {"array", "object"}):
            return series(Raw(closer + named), gap)
        else:
            value = node.literal(python=self.layout.values != "json")
        return series(value, *after)


def _json_type(value: object) -> str:
    return type_of(value).replace("integer", "number")
