"""A JSON Schema in GBNF, for llama-server.

Its own converter can't cover one call inside an output. Answers use this too, so that there is one grammar.
"""

import json
from collections.abc import Iterator
from typing import Any

from thinkroute.router.engines.constraints.loosening import loosened
from thinkroute.router.engines.constraints.patterns import plain_pieces
from thinkroute.router.engines.constraints.shapes import class_members

# Whitespace is one space at most, since a small model can otherwise write it until its limit.
JSON_RULES = r"""value ::= object | array | string | number | boolean | null
object ::= "{" (string colon value (comma string colon value)*)? "}"
array ::= "[" (value (comma value)*)? "]"
string ::= "\"" character* "\""
character ::= [^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4})
number ::= integer ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
integer ::= "-"? ("0" | [1-9] [0-9]*)
boolean ::= "true" | "false"
null ::= "null"
comma ::= "," " "?
colon ::= ":" " "?
"""
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-6]\d(\.\d+)?([Zz]|[+-]\d\d:\d\d)"
_FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[Tt]{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}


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
    schema = loosened(schema, lengths=True)
    definitions = {f"#/$defs/{name}": part for name, part in schema.get("$defs", {}).items()}
    converter = _Converter(rules, {target: rules.reserve() for target in definitions})
    for target, part in definitions.items():
        rules.define(converter.references[target], converter.convert(part))
    return converter.convert(schema)


class _Converter:
    """Converts the parts of a loosened schema. `references` has the rule for each `$ref`."""

    def __init__(self, rules: Rules, references: dict[str, str]) -> None:
        self._rules = rules
        self.references = references

    def convert(self, schema: dict[str, Any]) -> str:
        if "$ref" in schema:
            return self.references[schema["$ref"]]
        if "enum" in schema:
            options = list(map(_json_literal, schema["enum"]))
        elif "anyOf" in schema:
            options = list(map(self.convert, schema["anyOf"]))
        else:
            kinds = schema.get("type", "value")
            options = [self._typed(kind, schema) for kind in (kinds if isinstance(kinds, list) else [kinds])]
        return self._rules.add(" | ".join(options))

    def _typed(self, kind: str, schema: dict[str, Any]) -> str:
        if kind == "object" and "additionalProperties" in schema:
            return self._object(schema)
        if kind == "array" and "items" in schema:
            return self._array(schema)
        if kind == "string":
            return _string(schema)
        if kind == "integer":
            return _integer(schema.get("minimum"), schema.get("maximum"))
        return kind

    def _object(self, schema: dict[str, Any]) -> str:
        """The declared properties in their declared order, as the other engines' grammars have them."""
        # Built from the last member back: `first` matches the rest of an object that is still empty, and
        # `later` the rest of one that needs a comma before its next member.
        first = later = '""'
        if others := schema["additionalProperties"]:
            pair = f"string colon {'value' if others is True else self.convert(others)}"
            later = self._rules.add(f"(comma {pair})*")
            first = self._rules.add(f"({pair} {later})?")
        required = set(schema.get("required", ()))
        for key, member in reversed(schema.get("properties", {}).items()):
            pair = f"{_json_literal(key)} colon {self.convert(member)} {later}"
            first = self._rules.add(pair if key in required else f"{pair} | {first}")
            later = self._rules.add(f"comma {pair}" if key in required else f"comma {pair} | {later}")
        return f'"{{" {first} "}}"'

    def _array(self, schema: dict[str, Any]) -> str:
        item, least, most = self.convert(schema["items"]), schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[]"'
        later = self._rules.add(f"comma {item}")
        items = f"{item} {later}{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f'"[" {items} "]"' if least else f'"[" ({items})? "]"'


def _json_literal(value: Any) -> str:
    return literal(json.dumps(value, ensure_ascii=False))


def _string(schema: dict[str, Any]) -> str:
    if pieces := plain_pieces(schema.get("pattern") or _FORMAT_PATTERNS.get(schema.get("format", ""), "")):
        inside = " ".join(map(_pattern_piece, pieces))
    else:
        inside = f"character{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
    return rf'"\"" {inside} "\""'


def _pattern_piece(piece: str) -> str:
    if piece in ("(", "|"):
        return f'{piece} ""'  # An alternative may be empty.
    return piece if piece[0] in "[)?*+{" else literal(piece[-1])


def _integer(least: int | None, most: int | None) -> str:
    options: list[str] = []
    if most is None or most >= 0:
        options += _digits(max(least or 0, 0), most)
    if least is None or least < 0:
        sizes = _digits(1 if most is None else max(-most, 1), None if least is None else -least)
        options += [f'"-" {size}' for size in sizes]
    return " | ".join(options) or "integer"


def _digits(least: int, most: int | None) -> Iterator[str]:
    """The whole numbers in a range, as alternatives. From 8 to 120, they are 8-9, 10-99, 100-119 and 120."""
    if most is None:
        most = 10 ** len(str(least)) - 1
        yield f"[1-9] [0-9]{{{len(str(least))},}}"
    while least <= most:
        free = 0  # how many of the last digits may be anything
        while least and least % 10 ** (free + 1) == 0 and least + 10 ** (free + 1) - 1 <= most:
            free += 1
        lead, digit = divmod(least // 10**free, 10)
        count = min(10 - digit, (most - least + 1) // 10**free)
        yield f'"{lead or ""}" [{digit}-{digit + count - 1}]' + " [0-9]" * free
        least += count * 10**free
