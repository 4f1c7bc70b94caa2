"""Makes an engine's copy of a JSON Schema, which has only what constrained decoding gets right. No I/O.

A keyword that an engine reads too narrowly changes what the model writes, and no check can notice, since the
result is still valid. One that is left out costs only a hint, because the actor checks the result against the
client's own schema. So this lists what is kept, and leaves out everything else.
"""

import json
import math
import re
from typing import Any

from thinkroute.actors.parser.tools import resolve, type_of
from thinkroute.actors.parser.validation import MAX_SCHEMA_DEPTH
from thinkroute.router.engines.constraints.patterns import plain_pieces
from thinkroute.schemas.wire.common import Json

# Engines spell a count out, one rule for each repeat, and refuse a grammar with too many.
MAX_COUNT = 1000
# Past this, an engine's numbers may be rounded.
MAX_INTEGER = 2**53
FORMATS = ("date", "time", "date-time", "uuid")

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_ANNOTATIONS = ("title", "description", "default", "examples")
# These are kept in another form, or say nothing about a value.
_RESTATED = {"oneOf", "allOf", "const", "$defs", "definitions", "$schema", "$id"}
_PLAIN_REFERENCE = re.compile(r"#/(?:\$defs|definitions)/(\w+)", re.ASCII)


def loosened(schema: Json, *, lengths: bool = False, noted: bool = False) -> Json:
    """A schema that admits every value which `schema` does. Each `$ref` in it is `#/$defs/NAME`.

    Args:
        lengths: keep `minLength` and `maxLength`. Under either, xgrammar forbids every escape in the string.
        noted: add what is left out to the descriptions, for a schema that the model is shown too.
    """
    return _Loosener(schema, lengths, noted).whole()


class _Loosener:
    def __init__(self, root: Json, lengths: bool, noted: bool) -> None:
        self._root = {key: value for key, value in root.items() if key != "$id"}
        self._lengths, self._noted = lengths, noted
        self._definitions: Json = {}
        self._names: dict[int, str] = {}  # by the identity of what is referred to, which has many spellings
        self._pending: list[tuple[str, object]] = []

    def whole(self) -> Json:
        copy = self._copy(self._root, 0)
        while self._pending:
            name, target = self._pending.pop()
            self._definitions[name] = self._copy(target, 0)
        return copy | ({"$defs": self._definitions} if self._definitions else {})

    def _copy(self, schema: Any, depth: int) -> Json:
        # Below an `$id`, references start from there.
        if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH or "$id" in schema:
            return {}
        copy = self._constraints(schema, depth + 1) | {
            key: schema[key] for key in _ANNOTATIONS if key in schema
        }
        left_out = {key: value for key, value in schema.items() if key not in copy and key not in _RESTATED}
        if self._noted and left_out:
            copy["description"] = (
                f"{copy.get('description', '')} {json.dumps(left_out, ensure_ascii=False)}".strip()
            )
        return copy

    def _constraints(self, schema: Json, depth: int) -> Json:
        """A value must meet all of a schema's keywords, so keeping only one group of them is always safe."""
        if isinstance(reference := schema.get("$ref"), str):
            return {"$ref": f"#/$defs/{self._name(reference)}"}
        stated = schema.get("type")
        types = [kind for kind in _TYPES if kind == stated or (isinstance(stated, list) and kind in stated)]
        typed = {"type": types if isinstance(stated, list) else stated} if types else {}
        if values := [schema["const"]] if "const" in schema else _list(schema, "enum"):
            return _choices(values, typed)
        if "properties" not in schema and "items" not in schema:
            if options := _list(schema, "anyOf") or _list(schema, "oneOf"):
                inheriting = (typed | option if isinstance(option, dict) else typed for option in options)
                return {"anyOf": [self._copy(option, depth) for option in inheriting]}
            if parts := _list(schema, "allOf"):
                return self._copy(parts[0], depth) or typed

        copy: Json = {}
        if "object" in types or (not types and ("properties" in schema or "required" in schema)):
            copy |= self._object(schema, depth)
        if "array" in types or (not types and "items" in schema):
            copy |= self._array(schema, depth)
        if "string" in types:
            copy |= self._string(schema)
        # A bounded number that may have a fraction gets only a few decimals, or no exponent.
        if "integer" in types and "number" not in types:
            copy |= _integer_bounds(schema)
        # From `properties` alone, engines infer that the value must be an object.
        return (typed or {"type": list(_TYPES)}) | copy if copy else typed

    def _name(self, reference: str) -> str:
        """The name under `$defs` of what a reference points to, which is copied once."""
        target = resolve(self._root, {"$ref": reference})
        if id(target) not in self._names:
            name = plain[1] if (plain := _PLAIN_REFERENCE.fullmatch(reference)) else ""
            if not name or name in self._definitions:
                name = f"part-{len(self._names)}"
            self._names[id(target)], self._definitions[name] = name, {}
            self._pending.append((name, target))
        return self._names[id(target)]

    def _object(self, schema: Json, depth: int) -> Json:
        listed = schema.get("properties")
        required = [key for key in _list(schema, "required") if isinstance(key, str)]
        members = listed if isinstance(listed, dict) else {}
        properties = {
            key: self._copy(members.get(key), depth) for key in dict.fromkeys([*members, *required])
        }
        others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        copy: Json = {"properties": properties} if properties or listed is not None else {}
        copy |= {"required": required} if required else {}
        # Engines take an object for closed unless it says otherwise, although the standard says the opposite.
        return copy | {"additionalProperties": others is not False and (self._copy(others, depth) or True)}

    def _array(self, schema: Json, depth: int) -> Json:
        """Engines disagree on what may follow a tuple's items, so any of its items may stand anywhere."""
        first, rest = _list(schema, "prefixItems"), schema.get("items")
        if isinstance(rest, list):  # a tuple, as draft 7 writes it
            first, rest = rest, schema.get("additionalItems")
        counts = _counts(schema, "minItems", "maxItems")
        if not first:
            return {"items": self._copy(rest, depth), **counts}
        has_more = rest is not False and counts.get("maxItems", math.inf) > len(first)
        options = [self._copy(item, depth) for item in ([*first, rest] if has_more else first)]
        return {"items": {"anyOf": options}, **({} if has_more else {"maxItems": len(first)}), **counts}

    def _string(self, schema: Json) -> Json:
        if isinstance(pattern := schema.get("pattern"), str) and (pieces := plain_pieces(pattern)):
            return {"pattern": f"^{''.join(pieces)}$"}
        if schema.get("format") in FORMATS:
            return {"format": schema["format"]}
        return _counts(schema, "minLength", "maxLength") if self._lengths else {}


def _choices(values: list[Any], typed: Json) -> Json:
    """An engine admits one spelling of each value. One that has several, as 1e30 has, stands for its type."""

    def has_one_spelling(value: Any) -> bool:
        if type(value) is float:
            return not value.is_integer() and "e" not in repr(value)
        return abs(value) <= MAX_INTEGER if type(value) is int else not isinstance(value, dict | list)

    exact = [value for value in values if has_one_spelling(value)]
    kinds = {type_of(value).replace("integer", "number") for value in values if not has_one_spelling(value)}
    if not kinds:
        return typed | {"enum": exact}
    return {"anyOf": [*([{"enum": exact}] if exact else []), *({"type": kind} for kind in sorted(kinds))]}


def _integer_bounds(schema: Json) -> Json:
    def bound(key: str) -> float | None:
        value: Any = schema.get(key)
        return value if type(value) in (int, float) and abs(value) < MAX_INTEGER else None

    bounds: Json = {}
    if (least := bound("minimum")) is not None:
        bounds["minimum"] = math.ceil(least)
    elif (below := bound("exclusiveMinimum")) is not None:
        bounds["minimum"] = math.floor(below) + 1
    if (most := bound("maximum")) is not None:
        bounds["maximum"] = math.floor(most)
    elif (above := bound("exclusiveMaximum")) is not None:
        bounds["maximum"] = math.ceil(above) - 1
    return bounds


def _counts(schema: Json, *keys: str) -> Json:
    return {key: count for key in keys if type(count := schema.get(key)) is int and 0 <= count <= MAX_COUNT}


def _list(schema: Json, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
