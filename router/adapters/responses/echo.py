"""The settings that a response repeats from its request.

The Open Responses schema requires every one of them, and their nested fields too, so each has a default.
"""

import msgspec

from thinkroute.router.adapters.thinking import thinking_of
from thinkroute.schemas.wire.common import Json

MAX_BYTES = 1024 * 1024
"""The settings go out in several frames and in every keep-alive, all written on the event loop."""

# The sampling values are the API's defaults. An engine that is given none may use the model's own.
_DEFAULTS: Json = {
    "background": False,
    "frequency_penalty": 0.0,
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "presence_penalty": 0.0,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": None,
    "safety_identifier": None,
    "store": True,
    "temperature": 1.0,
    "text": {},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}
# Apart from `top_logprobs`, these say what this server does, whatever was asked. A writer reads no clock, so
# it can't tell when a response was completed.
_FIXED: Json = {
    "completed_at": None,
    "max_tool_calls": None,
    "service_tier": "default",
    "top_logprobs": 0,
    "truncation": "disabled",
}
_NESTED_DEFAULTS: dict[str, Json] = {
    "function": {"description": None, "parameters": None, "strict": False},
    "json_schema": {"name": "response", "description": None, "strict": False},
}


def echo(fields: Json, tools: list[Json], ignored: tuple[str, ...]) -> Json:
    """The settings of a valid request whose JSON is `fields`, and whose model is offered `tools`."""
    given = {key: fields.get(key) for key in _DEFAULTS if key not in ignored} | {"tools": tools}
    settings = _DEFAULTS | _within_limit(_without_nulls(given))
    if (reasoning := settings["reasoning"]) is not None:
        thinking, effort = thinking_of(reasoning.get("effort"))
        settings["reasoning"] = {
            "summary": None,
            **reasoning,
            "effort": "none" if thinking is False else effort,
        }
    if isinstance(choice := settings["tool_choice"], dict):
        settings["tool_choice"] = {"mode": "auto", **choice} if "tools" in choice else choice
    text = _without_nulls(settings["text"])
    settings["text"] = text | {"format": _completed(text.get("format", {"type": "text"}))}
    tools = [_completed(tool) for tool in settings["tools"]]
    return settings | _FIXED | {"tools": tools, "top_logprobs": fields.get("top_logprobs") or 0}


def _within_limit(given: Json) -> Json:
    """As many of the settings as fit, smallest first."""
    sizes = {key: len(msgspec.json.encode(value)) for key, value in given.items()}
    kept, room = {}, MAX_BYTES
    for key in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[key]) >= 0:
            kept[key] = given[key]
    return kept


def _completed(entry: Json) -> Json:
    return _NESTED_DEFAULTS.get(entry["type"], {}) | _without_nulls(entry)


def _without_nulls(entry: Json) -> Json:
    return {key: value for key, value in entry.items() if value is not None}
