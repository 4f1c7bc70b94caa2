"""Plainer forms of the tools and of the history, for a request that a chat template fails on.

A client sends its whole history and all its tools every turn, so one item that a template can't render
would end that conversation for good. There is one step for each, and a reply's header names those taken.
"""

from typing import Any, Literal, TypeAlias

from msgspec.structs import replace

from thinkroute.actors.templates.capabilities import Capabilities
from thinkroute.router.prompts.size import json_text
from thinkroute.schemas import Tool

Fallback: TypeAlias = Literal["tools", "history"]

_TYPES = ("string", "number", "integer", "boolean", "object", "array")


def plain_tool(tool: Tool) -> Tool:
    """The tool with only each key's type and description. If that loses anything, its schema is described."""
    properties, required = tool.parameters.get("properties"), tool.parameters.get("required")
    keys = {key: _bare(schema) for key, schema in properties.items()} if isinstance(properties, dict) else {}
    needed = (
        [key for key in required if isinstance(key, str) and key in keys] if type(required) is list else []
    )
    parameters = {"type": "object", "properties": keys, "required": needed}
    if _is_within(tool.parameters, parameters):
        return replace(tool, parameters=parameters)
    described = (
        f"{tool.description}\nThe arguments must follow this JSON Schema: {json_text(tool.parameters)}"
    )
    return replace(tool, description=described.lstrip(), parameters=parameters)


def plain_history(found: Capabilities) -> Capabilities:
    """The capabilities under which a history is only texts in turn. It keeps all but earlier reasoning."""
    return replace(
        found,
        calls=False,
        results=False,
        preamble="together",
        past_reasoning="dropped",
        repeats=False,
        late_system=False,
        assistant_first=False,
    )


def _bare(schema: Any) -> dict[str, Any]:
    """A property's type and description alone. Templates expect one type, named by a string."""
    schema = schema if isinstance(schema, dict) else {}
    stated, description = schema.get("type"), schema.get("description")
    kind = next(
        (kind for kind in (stated if isinstance(stated, list) else [stated]) if kind in _TYPES), "string"
    )
    bare = {"type": kind, "description": description if isinstance(description, str) else ""}
    # Some templates read the type of an object's values, so "any" has to be said.
    return {**bare, "additionalProperties": {}} if kind == "object" else bare


def _is_within(value: Any, other: Any) -> bool:
    """Whether `other` has all that `value` has."""
    if isinstance(value, dict) and isinstance(other, dict):
        return all(key in other and _is_within(member, other[key]) for key, member in value.items())
    return bool(value == other)
