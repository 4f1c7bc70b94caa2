"""Declares a tool as a TypeScript function type, for a dialect whose models were trained on that notation.

    // Today's weather.
    type get_weather = (_: {
    // Where to look.
    city: string,
    unit?: "C" | "F", // default: C
    }) => any;

The reference is the `openai-harmony` library, and the tests hold this text equal to its own. Its oddities are
kept, since they are what the model has seen: no quote is escaped, and `anyOf` and `$ref` are `any`.
A keyword whose value has the wrong type is passed over, so every schema has a declaration.
"""

from collections.abc import Iterator
from typing import Any

from thinkroute.router.prompts.size import json_text
from thinkroute.schemas import Tool
from thinkroute.schemas.wire.common import Json

# The second is what the adapters give a tool that came without a schema.
_NO_PARAMETERS: tuple[Json, ...] = ({}, {"type": "object", "properties": {}})
_SIMPLE_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}
_FIELD_INDENT, _VARIANT_INDENT = " " * 4, " " * 3


def declare(tool: Tool) -> str:
    """The tool's description and its type, with no final newline."""
    if tool.parameters in _NO_PARAMETERS:
        argument = ""
    elif _as_object(tool.parameters.get("properties")):
        # The reference writes `any` if `type` is missing or there is a `oneOf` too. That would hide every
        # parameter from the model, and a call's arguments are always an object.
        argument = f"_: {_object(tool.parameters, '')}"
    else:
        argument = f"_: {_type(tool.parameters, '')}"
    lines = tool.description.replace("\r\n", "\n").removesuffix("\n").replace("\n", "\n// ")
    comment = f"// {lines}\n" if tool.description else ""
    return f"{comment}type {tool.name} = ({argument}) => any;"


def _type(schema: Json, indent: str) -> str:
    kind = schema.get("type")
    if isinstance(variants := schema.get("oneOf"), list):
        return "".join(
            _variant(variant, indent, _text(variant, "description"), _default(variant, enum_as_json=True))
            for variant in map(_as_object, variants)
        )
    if names := _strings(kind):
        return " | ".join("number" if name == "integer" else name for name in names)
    if kind == "object":
        return _object(schema, indent)
    if kind == "array":
        return f"{_type(_as_object(schema['items']), indent)}[]" if "items" in schema else "Array<any>"
    if kind == "string" and (choices := _strings(schema.get("enum"))):
        return " | ".join(f'"{choice}"' for choice in choices)
    return _SIMPLE_TYPES.get(kind, "any") if isinstance(kind, str) else "any"


def _nullable_type(schema: Json, indent: str) -> str:
    written = _type(schema, indent)
    return f"{written} | null" if schema.get("nullable") is True and "null" not in written else written


def _object(schema: Json, indent: str) -> str:
    required = set(_strings(schema.get("required")))
    lines = [*_comments(indent, _text(schema, "description")), "{"]
    for key, field in _as_object(schema.get("properties")).items():
        lines += _field(key if key in required else f"{key}?", _as_object(field), indent)
    return "\n".join([*lines, indent + "}"])


def _field(label: str, schema: Json, indent: str) -> Iterator[str]:
    """The lines of one property. `label` is its key, with a question mark if it is optional."""
    if (title := _text(schema, "title")) is not None:
        yield f"{indent}// {title}\n{indent}//"
    if "oneOf" not in schema:
        yield from _comments(indent, _text(schema, "description"))
    if _is_filled_list(examples := schema.get("examples")):
        yield from _comments(indent, "Examples:", *(f'- "{example}"' for example in _strings(examples)))
    if isinstance(schema.get("oneOf"), list):
        yield from _union_field(label, schema, indent)
    else:
        default = None if "oneOf" in schema else _default(schema)
        yield f"{indent}{label}: {_nullable_type(schema, indent + _FIELD_INDENT)},{_end_comment(default)}"


def _union_field(label: str, schema: Json, indent: str) -> Iterator[str]:
    """A property with `oneOf`. Its own comments stand above it, and each variant has a line."""
    variants = [*map(_as_object, schema["oneOf"])]
    own, described = _text(schema, "description"), [_text(variant, "description") for variant in variants]
    # The property's description displaces the first variant's. If the two are the same, both are left out.
    yield from _comments(indent, None if described[:1] == [own] else own, _default(schema))
    if own is not None:
        described = [None if index == 0 or text == own else text for index, text in enumerate(described)]
    union = (
        _variant(variant, indent, description, _default(variant))
        for variant, description in zip(variants, described, strict=True)
    )
    yield f"{indent}{label}:{''.join(union)}\n{indent},"


def _variant(schema: Json, indent: str, *remarks: str | None) -> str:
    return f"\n{indent} | {_nullable_type(schema, indent + _VARIANT_INDENT)}{_end_comment(*remarks)}"


def _default(schema: Json, *, enum_as_json: bool = False) -> str | None:
    """The remark that gives the default. A string is in quotes, unless it is one of an enum's."""
    if "default" not in schema:
        return None
    value = schema["default"]
    if isinstance(value, str) and not _is_filled_list(schema.get("enum")):
        return f'default: "{value}"'
    return f"default: {value if isinstance(value, str) and not enum_as_json else json_text(value)}"


def _comments(indent: str, *remarks: str | None) -> list[str]:
    return [f"{indent}// {remark}" for remark in remarks if remark is not None]


def _end_comment(*remarks: str | None) -> str:
    given = [remark for remark in remarks if remark is not None]
    return f" // {' '.join(given)}" if given else ""


def _as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _text(schema: Json, keyword: str) -> str | None:
    return value if isinstance(value := schema.get(keyword), str) else None


def _strings(value: Any) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)
