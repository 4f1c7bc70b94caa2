"""Plainer forms of tools and histories, for a request that a chat template fails on or is too slow for.

A client sends its whole history and all its tools every turn, so one item that a template can't render
would end that conversation for good. Each form here keeps all of the original but earlier reasoning.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from thinkroute.router.prompts.capabilities import Capabilities
from thinkroute.router.prompts.size import json_text
from thinkroute.schemas import Message, Tool

_TYPES = ("string", "number", "integer", "boolean", "object", "array")
_RECENT = 32


def plainer_tools(tool: Tool) -> Iterator[Tool]:
    """The tool with its schema moved into its description: first with its bare keys left, then with none."""
    description = (
        f"{tool.description}\nThe arguments must follow this JSON Schema: {json_text(tool.parameters)}"
    )
    properties, required = tool.parameters.get("properties"), tool.parameters.get("required")
    keys = {key: _bare(schema) for key, schema in properties.items()} if isinstance(properties, dict) else {}
    for kept in (keys, {}):
        needed = (
            [key for key in required if isinstance(key, str) and key in kept]
            if type(required) is list
            else []
        )
        parameters = {"type": "object", "properties": kept, "required": needed}
        yield replace(tool, description=description.lstrip(), parameters=parameters)


def _bare(schema: Any) -> dict[str, Any]:
    """A property's type and description alone. Templates expect one type, named by a string."""
    schema = schema if isinstance(schema, dict) else {}
    stated, description = schema.get("type"), schema.get("description")
    kind = next(
        (kind for kind in (stated if isinstance(stated, list) else [stated]) if kind in _TYPES), "string"
    )
    return {"type": kind, "description": description if isinstance(description, str) else ""}


def plainer_histories(found: Capabilities) -> Iterator[Capabilities]:
    """Ever fewer capabilities, so that ever more of the history is written as text."""
    # Qwen3.5 and later, for one, want a user message somewhere, and a compacted history may have none.
    opened = replace(found, assistant_first=False)
    yield opened
    # Results go with their calls, since a template may drop a result that follows no call of its own.
    alternating = replace(opened, calls="text", results=False, repeats=False, late_system=False)
    yield replace(alternating, preamble="together", reasoning=None)
    yield replace(alternating, preamble="together", reasoning=None, system=False, tools="text")


def fewer_messages(messages: Sequence[Message]) -> list[Message] | None:
    """The history with all but its recent turns quoted in one message, or `None` if it is short already."""
    start = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    # The cut moves in steps, so that the next turns share a prefix. It parts no result from its call.
    end = (len(messages) // _RECENT - 1) * _RECENT
    while end > start and messages[end].role == "tool":
        end -= 1
    if end <= start:
        return None
    lines = ["The conversation so far:"]
    for message in messages[start:end]:
        if message.content or message.role == "tool":
            lines.append(f"{message.role}: {message.content}")
        for call in message.tool_calls:
            lines.append(f"assistant called {call.name}: {call.arguments}")
    return [*messages[:start], Message(role="user", content="\n\n".join(lines)), *messages[end:]]
