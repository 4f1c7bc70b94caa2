"""Refuses a request that is far too large, before its calls are decoded or its template is run.

A request of a usual size costs only a look at its lengths. One that looks too large is counted, so what
fits isn't refused here, however many characters it has.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from thinkroute.actors.parser.json_text import too_deep
from thinkroute.actors.parser.validation import MAX_SCHEMA_DEPTH
from thinkroute.router.prompts.conversation import split_reasoning
from thinkroute.router.prompts.encoding import COUNTED_PAST_CONTEXT, Encoder, far_too_long
from thinkroute.router.prompts.floor import count_json_signs
from thinkroute.schemas import Dialect, Request, RequestTooLarge, Tool

# Templates build text from such a list by repeated joining, which takes quadratic time.
MAX_KWARG_ITEMS = 2048

# No template frames a message, a call or a tool's definition with fewer tokens than these.
_MESSAGE_TOKENS, _CALL_TOKENS, _TOOL_TOKENS = 2, 3, 6
# Prose and code have three to five.
_MANY_CHARACTERS_PER_TOKEN = 6
_ESCAPE = re.compile(r"\\(?:u....|.)")


def check_size(
    request: Request, tools: Sequence[Tool], dialect: Dialect, encoder: Encoder, context: int
) -> None:
    """`tools` are those that the prompt will list.

    Raises:
        PromptTooLong
    """
    calls = [call for message in request.messages for call in message.tool_calls]
    framing = _MESSAGE_TOKENS * len(request.messages) + _CALL_TOKENS * len(calls) + _TOOL_TOKENS * len(tools)
    room = context + COUNTED_PAST_CONTEXT - framing
    contents = [message.content for message in request.messages]
    descriptions = [text for tool in tools for text in (tool.name, tool.description)]
    structured = [call.arguments for call in calls]
    structured.append(json_text([[tool.parameters for tool in tools], request.output_schema]))

    # Decoding and rendering JSON cost by the value, not by the character.
    is_short = sum(map(len, contents + descriptions + structured)) <= _MANY_CHARACTERS_PER_TOKEN * room
    if is_short and count_json_signs("".join(structured)) <= room:
        return
    # A template may drop reasoning, and trim the rest. So neither reasoning nor padding is counted.
    contents = [split_reasoning(dialect, message)[1].strip() for message in request.messages]
    room -= encoder.fewest_tokens(contents + descriptions, room)
    if room < 0 or encoder.fewest_tokens(structured, room, _without_layout) > room:
        raise far_too_long(context)


def _without_layout(text: str) -> str:
    """A template writes JSON anew, maybe without its escapes and its indentation."""
    return " ".join(_ESCAPE.sub(" ", text).split())


def check_nesting(request: Request) -> None:
    """Raise `RequestTooLarge` for a schema or a template variable that no template could walk."""
    for tool in request.tools:
        _check_depth(tool.parameters, f"The schema of the tool {tool.name[:64]!r}", "tools")
    _check_depth(request.template_kwargs, "chat_template_kwargs", "chat_template_kwargs")
    if any(
        isinstance(value, list) and len(value) > MAX_KWARG_ITEMS for value in request.template_kwargs.values()
    ):
        raise RequestTooLarge(
            f"A list in chat_template_kwargs has more than {MAX_KWARG_ITEMS} items.",
            param="chat_template_kwargs",
        )


def _check_depth(value: Any, what: str, param: str) -> None:
    if too_deep(value, MAX_SCHEMA_DEPTH):
        raise RequestTooLarge(f"{what} is nested more than {MAX_SCHEMA_DEPTH} levels deep.", param=param)


def json_text(value: Any) -> str:
    """Compact JSON."""
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:  # half a surrogate pair, which the encoder replaces later
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
