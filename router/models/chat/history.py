"""A request's messages as a chat upstream gets them, and a guess at their tokens. No I/O."""

from collections.abc import Sequence
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from thinkroute.router.prompts.conversation import pair_results
from thinkroute.router.prompts.size import json_text
from thinkroute.schemas import Message, PastCall, Request

# For estimates. Current tokenizers take about four bytes of English or code for a token.
BYTES_PER_TOKEN = 4
MESSAGE_TOKENS = 4
IMAGE_TOKENS = 1000


def estimate_tokens(request: Request) -> int:
    """A guess at the tokens of a request's prompt, from its size."""
    texts = [json_text([[tool.name, tool.description, tool.parameters] for tool in request.tools])]
    for message in request.messages:
        texts += [message.content, message.reasoning or ""]
        texts += [text for call in message.tool_calls for text in (call.name, call.arguments)]
    size = sum(len(text.encode(errors="replace")) for text in texts)
    return size // BYTES_PER_TOKEN + MESSAGE_TOKENS * len(request.messages) + image_tokens(request)


def image_tokens(request: Request) -> int:
    return IMAGE_TOKENS * sum(len(message.images) for message in request.messages)


def strict_history(messages: Sequence[Message], note: str) -> tuple[Message, ...]:
    """The conversation in a form that the strictest servers and templates take, with nothing lost.

    That is: one system message at most, at the start; a result for each call; arguments that are an object.
    `note` joins the system prompt.
    """
    leading = list(takewhile(lambda message: message.role == "system" and not message.images, messages))
    system = "\n\n".join(filter(None, [*(message.content for message in leading), note]))
    history = [Message(role="system", content=system)] if system else []
    for message in pair_results(messages[len(leading) :]):
        if message.role == "system":
            message = replace(message, role="user")
        elif message.tool_calls:
            message = replace(message, tool_calls=tuple(map(_with_object, message.tool_calls)))
        elif message.role == "assistant" and not (message.content or message.reasoning):
            continue
        history.append(message)
    return tuple(history)


def _with_object(call: PastCall) -> PastCall:
    arguments = call.arguments.strip() or "{}"
    try:
        # Decoding to Raw checks the syntax and builds no values, so even huge arguments cost little.
        msgspec.json.decode(arguments, type=msgspec.Raw)
    except (msgspec.DecodeError, ValueError, RecursionError):
        arguments = ""
    is_object = arguments.startswith("{")
    return replace(
        call, arguments=arguments if is_object else json_text({"invalid_arguments": call.arguments})
    )
