"""A JSON Schema in GBNF. llama-server converts a schema only when it covers the whole output, not one call.

It keeps types, properties, items, enums, alternatives and references. Other keywords, such as `pattern` and
`minimum`, are left to the check that the actor makes.
"""

import json
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from thinkroute.router.engines.constraints.shapes import class_members

# Whitespace is one space at most, since a small model can otherwise write it until its limit.
JSON_RULES = r"""value ::= object | array | string | number | boolean | null
object ::= "{" (string colon value (comma string colon value)*)? "}"
array ::= "[" (value (comma value)*)? "]"
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= integer ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
integer ::= "-"? ("0" | [1-9] [0-9]*)
boolean ::= "true" | "false"
null ::= "null"
comma ::= "," " "?
colon ::= ":" " "?
"""
_SCALARS = ("string", "number", "integer", "boolean", "null")


class Rules:
    """The rules of one grammar. A rule can be named before it is defined, so that it can refer to itself."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self.named: dict[str, str] = {}
        """The names of rules that are needed more than once, by whatever identifies each."""

    def reserve(self) -> str:
        name = f"rule{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body
        return name

    def add(self, body: str) -> str:
        if body not in self.named:
            self.named[body] = self.define(self.reserve(), body)
        return self.named[body]

    def lines(self) -> list[str]:
        return [f"{name} ::= {body}" for name, body in self._bodies.items()]


def literal(text: str) -> str:
    return f'"{class_members(text)}"'


def json_rule(schema: dict[str, Any], rules: Rules) -> str:
    """The name of a rule for the values that follow `schema`."""
    return _Converter(schema, rules).convert(schema)


class _Converter:
    def __init__(self, root: dict[str, Any], rules: Rules) -> None:
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        self._rules = rules
        self._references: dict[str, str] = {}

    def convert(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return "value"
        if isinstance(schema.get("$ref"), str):
            return self._reference(schema["$ref"])
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values and isinstance(values, list):
            return self._any_of([literal(json.dumps(value, ensure_ascii=False)) for value in values])
        options = schema.get("anyOf") or schema.get("oneOf")
        if options and isinstance(options, list) and "properties" not in schema:
            return self._any_of([self.convert(option) for option in options])
        kinds = schema.get("type") or ("object" if "properties" in schema else None)
        return self._any_of(
            [self._typed(kind, schema) for kind in (kinds if isinstance(kinds, list) else [kinds])]
        )

    def _any_of(self, options: list[str]) -> str:
        return self._rules.add(" | ".join(options))

    def _reference(self, target: str) -> str:
        if target not in self._references:
            name = self._references[target] = self._rules.reserve()
            try:
                found = self._resolver.lookup(target).contents
            except Unresolvable:
                found = True
            self._rules.define(name, self.convert(found))
        return self._references[target]

    def _typed(self, kind: Any, schema: dict[str, Any]) -> str:
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            item = self.convert(None if "prefixItems" in schema else schema.get("items"))
            return f'"[" ({item} (comma {item})*)? "]"'
        return str(kind) if kind in _SCALARS else "value"

    def _object(self, schema: dict[str, Any]) -> str:
        """The declared properties in their declared order, as the other engines' grammars have them."""
        properties, required = schema.get("properties"), schema.get("required")
        open_ended = schema.get("additionalProperties") or "patternProperties" in schema or "allOf" in schema
        if not isinstance(properties, dict) or open_ended:
            return "object"
        required = {key for key in required if isinstance(key, str)} if isinstance(required, list) else set()
        if not required <= properties.keys():
            return "object"
        # Built from the last property back: `first` matches the rest of an object that is still empty, and
        # `later` the rest of one that needs a comma before its next member.
        first = later = '""'
        for key, member in reversed(properties.items()):
            pair = f"{literal(json.dumps(key, ensure_ascii=False))} colon {self.convert(member)} {later}"
            first = self._rules.add(pair if key in required else f"{pair} | {first}")
            later = self._rules.add(f"comma {pair}" if key in required else f"comma {pair} | {later}")
        return f'"{{" {first} "}}"'
