"""Helps the grammars to describe a tool's arguments for constrained decoding.

Arguments in JSON need only their schema. Tags and literals are described member by member, and `Node` walks
the schema for them. A description may admit more than the schema does, never less: the router checks strict
calls again. Only a strict tool's constraints are passed on, because an engine may refuse a keyword.
"""

import string
from collections.abc import Callable
from typing import Any, NamedTuple

from thinkroute.actors.parser.tools import Schema, Types, resolve
from thinkroute.schemas import Tool
from thinkroute.schemas.constraint import Characters, Exact, JsonValue, Many, Maybe, OneOf, Series, Shape

ANY_KEY = Characters(string.ascii_letters + string.digits + "_-.", most=64)

_MAX_LEVELS = 3  # a schema can refer to itself, so members below this level are described loosely
_DEFINITIONS = ("$defs", "definitions")
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}


def series(*parts: str | Shape) -> Shape:
    """The parts in order. A string stands for itself."""
    shapes = tuple(Exact(part) if isinstance(part, str) else part for part in parts if part != "")
    return shapes[0] if len(shapes) == 1 else Series(shapes)


def repeated(part: Shape, separator: str) -> Shape:
    """The part any number of times, with the separator between."""
    return Maybe(series(part, Many(series(separator, part)))) if separator else Many(part)


class Node(NamedTuple):
    """A place in a tool's schema."""

    schema: dict[str, Any]
    root: dict[str, Any]
    strict: bool
    level: int = 0

    @classmethod
    def of(cls, tool: Tool) -> "Node":
        return cls(tool.parameters, tool.parameters, tool.strict)

    @property
    def types(self) -> Types:
        return Schema(self.root).types_of(self.schema)

    @property
    def choices(self) -> list[str]:
        """The strings that a strict value is limited to, if it is."""
        schema = self._resolved
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        usable = self.strict and isinstance(listed, list) and all(isinstance(item, str) for item in listed)
        return list(listed or ()) if usable else []

    @property
    def properties(self) -> dict[str, "Node"]:
        """An object's members. Empty unless one list of properties gives them all."""
        schema = self._resolved
        listed = schema.get("properties")
        if (
            not isinstance(listed, dict)
            or self.level > _MAX_LEVELS
            or set(listed) != Schema(self.root).keys_of(schema)
        ):
            return {}
        return {key: self._child(member) for key, member in listed.items()}

    @property
    def items(self) -> "Node | None":
        """An array's elements, if one schema gives them all."""
        schema = self._resolved
        uniform = isinstance(schema.get("items"), dict) and "prefixItems" not in schema
        return self._child(schema["items"]) if uniform and self.level <= _MAX_LEVELS else None

    def members(self, member: Callable[[str | Shape, "Node"], Shape], separator: str, *, sort: bool) -> Shape:
        """An object's members, each described by `member`, with the separator between them."""
        schema, properties = self._resolved, self.properties
        shapes = {key: member(key, properties[key]) for key in (sorted(properties) if sort else properties)}
        options = list(shapes.values())
        is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
        other = member(ANY_KEY, self._child({}))
        if not (self.strict and properties):
            is_unlisted = is_open or Schema(self.root).keys_of(schema)
            return repeated(OneOf((*options, other)), separator) if is_unlisted else series()
        required = Schema(self.root).required_of(schema)
        first = next((key for key in shapes if key in required), None)
        if first is None and separator:
            return repeated(OneOf((*options, other) if is_open else tuple(options)), separator)
        # The first required member is always there, so the separators are laid out from it.
        parts: list[Shape] = []
        before = True
        for key, shape in shapes.items():
            part = shape if key == first else series(shape, separator) if before else series(separator, shape)
            parts.append(part if key in required else Maybe(part))
            before = before and key != first
        return series(*parts, Many(series(separator, other)) if is_open else "")

    def literal(self, *, python: bool) -> Shape:
        """The value in JSON. With `python`, a boolean or null may have Python's spelling too."""
        value = JsonValue(self.standalone())
        words = [word for kind, spelt in _PYTHON_WORDS.items() if kind in self.types for word in spelt]
        return OneOf((value, *map(Exact, words))) if python and words else value

    def standalone(self) -> dict[str, Any]:
        """A schema for this place whose references all resolve within it."""
        if self.strict and self.schema is self.root:
            return self.schema
        if self.strict and not _references(self.schema):
            return self.schema
        if self.strict:
            schema = self.schema | {key: self.root[key] for key in _DEFINITIONS if key in self.root}
            if all(target.startswith(("#/$defs/", "#/definitions/")) for target in _references(schema)):
                return schema
        return {"type": sorted(self.types)}

    @property
    def _resolved(self) -> dict[str, Any]:
        target = resolve(self.root, self.schema)
        return target | self.schema if isinstance(target, dict) else self.schema

    def _child(self, schema: object) -> "Node":
        return Node(schema if isinstance(schema, dict) else {}, self.root, self.strict, self.level + 1)


def _references(schema: object) -> list[str]:
    found, nodes = [], [schema]
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict):
            found += [node["$ref"]] if isinstance(node.get("$ref"), str) else []
            nodes += node.values()
        elif isinstance(node, list):
            nodes += node
    return found
