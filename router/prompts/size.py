"""Refuses a request that is too large, before anything is decoded, rendered or tokenized.

These checks cost little whatever the request holds, and refuse only what surely can't fit. Whatever passes
them is within a small multiple of the context, so the later steps are bounded too.
"""

import json
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import replace

from thinkroute.actors.parser.json_text import too_deep
from thinkroute.router.prompts.encoding import Encoder, most_characters
from thinkroute.schemas import Message, PromptTooLong, Request, RequestTooLarge, Tool

# Levels of JSON, so about half as many of nested properties. Templates walk values by recursion.
MAX_DEPTH = 64
# Templates build text from such a list by repeated joining, which takes quadratic time.
MAX_KWARG_ITEMS = 2048

# No template frames a message, a call or a tool's definition with fewer tokens than these.
_MESSAGE_TOKENS, _CALL_TOKENS, _TOOL_TOKENS = 2, 3, 6


def check_size(request: Request, tools: Sequence[Tool], encoder: Encoder, context: int) -> None:
    """`tools` are those that the prompt will list. Reasoning isn't counted, since a template may drop it.

    Raises:
        PromptTooLong, RequestTooLarge
    """
    _check_shapes(request)
    calls = list(chain.from_iterable(map(attrgetter("tool_calls"), request.messages)))
    schemas = json_text([[tool.parameters for tool in tools], request.output_schema, request.template_kwargs])
    structured = [*map(attrgetter("arguments"), calls), schemas]
    texts = [*map(attrgetter("content"), request.messages), *map(attrgetter("name"), calls)]
    texts += [text for tool in tools for text in (tool.name, tool.description)]
    encoder.check_characters(texts + structured, context)

    # Decoding and rendering cost by the value, not by the character, and each value takes a token or more.
    framing = _MESSAGE_TOKENS * len(request.messages) + _CALL_TOKENS * len(calls) + _TOOL_TOKENS * len(tools)
    joined = "".join(structured)
    if framing + len(joined) >= context and framing + sum(map(joined.count, ",[{")) >= context:
        tokens = framing + encoder.estimate("".join([*texts, joined]))
        if tokens >= context:
            raise PromptTooLong(tokens, context - 1)


def without_excess_reasoning(messages: Sequence[Message], context: int) -> tuple[Sequence[Message], int]:
    """Cut any reasoning that is too long for the context by itself, so that rendering doesn't copy it all.

    That changes no outcome: either the template drops it, or the prompt is still too long. Returns the
    messages, and how many characters were cut.
    """
    most = most_characters(context)
    lengths = map(len, filter(None, map(attrgetter("reasoning"), messages)))
    if cut := sum([length - most - 1 for length in lengths if length > most]):
        messages = [
            replace(turn, reasoning=turn.reasoning and turn.reasoning[: most + 1]) for turn in messages
        ]
    return messages, cut


def _check_shapes(request: Request) -> None:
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
    if too_deep(value, MAX_DEPTH):
        raise RequestTooLarge(f"{what} is nested more than {MAX_DEPTH} levels deep.", param=param)


def json_text(value: Any) -> str:
    """Compact JSON."""
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:  # half a surrogate pair, which the encoder replaces later
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
