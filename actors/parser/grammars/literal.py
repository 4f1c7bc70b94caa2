"""Calls written like a function call, with values that type themselves: `f(city='Oslo', days=3)`."""

from collections.abc import Mapping
from typing import Any

from thinkroute.actors.parser.grammars.base import Grammar
from thinkroute.actors.parser.grammars.notation import Notation
from thinkroute.actors.parser.grammars.shapes import Node, repeated, series
from thinkroute.actors.parser.grammars.writer import Pieces, Writer
from thinkroute.actors.parser.reader import Reading
from thinkroute.schemas import LiteralCalls
from thinkroute.schemas.constraint import Exact, OneOf, Raw, Shape
from thinkroute.schemas.dialect import NO_MARKERS


class LiteralGrammar(Grammar[LiteralCalls]):
    def configure(self) -> None:
        self.inner = self.spec.lead
        self.array = self.spec.array
        self.closers = (",",)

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


class LiteralWriter(Writer[LiteralCalls]):
    def __init__(self, spec: LiteralCalls) -> None:
        super().__init__(spec)
        self.array = spec.array
        self._comma = "," if spec.layout.compact else ", "

    def before_name(self, index: int) -> Pieces:
        return [self.spec.lead]

    def after_name(self, index: int) -> Pieces:
        return [self.spec.arguments.open]

    def after_arguments(self) -> Pieces:
        return [self.spec.arguments.close]

    def arguments(self, arguments: Mapping[str, Any]) -> str:
        return self._write_members(arguments, self.spec.assign)

    def _write_members(self, members: Mapping[str, Any], assign: str) -> str:
        return self._comma.join(
            key + assign + self._write_value(value) for key, value in self.in_order(members)
        )

    def _write_value(self, value: Any) -> str:
        if delimiter := self.spec.delimiter:
            if isinstance(value, str):
                return delimiter + value + delimiter
            if isinstance(value, dict):
                return "{" + self._write_members(value, ":") + "}"
            if isinstance(value, list):
                return "[" + self._comma.join(map(self._write_value, value)) + "]"
        return self.spell(value)

    def describe_arguments(self, parameters: Node) -> Shape:
        return self._describe_members(parameters, self.spec.assign)

    def _describe_members(self, node: Node, assign: str) -> Shape:
        def member(key: str | Shape, value: Node) -> Shape:
            return series(key, assign, self._describe_value(value))

        return node.members(member, self._comma, sort=self.layout.sorted_keys)

    def _describe_value(self, node: Node) -> Shape:
        """The model's own spelling where the schema is plain enough. Otherwise JSON, which we read too."""
        delimiter, types = self.spec.delimiter, node.types
        if node.choices:
            return OneOf(tuple(Exact(self._write_value(choice)) for choice in node.choices))
        literal = node.literal(python=self.layout.values != "json")
        if not delimiter:
            return literal
        if "string" in types:
            raw = series(delimiter, Raw(delimiter))
            return raw if len(types) == 1 else OneOf((raw, literal))
        if types == {"object"} and node.properties:
            return series("{", self._describe_members(node, ":"), "}")
        if types == {"array"} and (element := node.items):
            return series("[", repeated(self._describe_value(element), self._comma), "]")
        return literal
