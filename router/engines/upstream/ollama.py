"""Ollama's own chat route, /api/chat: a request's body, and a reader for its reply. No I/O.

When a conversation outgrows the context, Ollama drops its older messages and says nothing. It also drops the
prompt's beginning to make room for a long reply. Only this route can forbid both, so its /v1 is never used.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct

from thinkroute.router.engines.upstream.chat_reply import (
    ChatCallPiece,
    ChatChoice,
    ChatChunk,
    ChatDelta,
    ChatReplyReader,
)
from thinkroute.router.engines.upstream.chat_request import tool_fields
from thinkroute.router.engines.upstream.refusals import Refusal
from thinkroute.router.engines.upstream.replies import ReportedUsage
from thinkroute.router.engines.upstream.servers import OLLAMA, schema_for
from thinkroute.router.models.chat.history import estimate_tokens
from thinkroute.router.models.engine import ChatJob
from thinkroute.schemas import Image, InvalidRequest, Message, PromptTooLong, Request
from thinkroute.schemas.wire.common import Json

_TOO_LONG = re.compile("input length exceeds the context length|exceeds the available context size")
_RAISE_IT = (
    "To raise Ollama's context, start it with OLLAMA_CONTEXT_LENGTH=32768, or set the model's num_ctx."
)
# Ollama knows three efforts, and thinks by default.
_EFFORTS = {
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


def ollama_body(job: ChatJob, model: str, sampling: Json) -> Json:
    """A request's body, given its sampling fields.

    Raises:
        InvalidRequest: an image is only a URL.
    """
    request, limit = job.request, job.sampling.max_tokens
    optional = {
        "tools": tool_fields(job, OLLAMA).get("tools"),
        "format": None if job.schema is None else schema_for(job, OLLAMA, job.schema),
        "think": False if request.thinking is False else _EFFORTS.get(request.effort or ""),
    }
    return {
        "model": model,
        "messages": list(_messages(request.messages)),
        "options": sampling | ({"num_predict": limit} if limit else {}),
        "truncate": False,
        "shift": False,
        **{name: value for name, value in optional.items() if value is not None},
    }


def _messages(messages: Sequence[Message]) -> Iterator[Json]:
    names: dict[str | None, str] = {}
    for message in messages:
        names |= {call.id: call.name for call in message.tool_calls}
        optional = {
            "thinking": message.reasoning,
            "images": [*map(_base64, message.images)],
            "tool_calls": [
                {"id": call.id, "function": {"name": call.name, "arguments": msgspec.Raw(call.arguments)}}
                for call in message.tool_calls
            ],
            "tool_call_id": message.tool_call_id,
            "tool_name": names.get(message.tool_call_id),
        }
        given = {name: value for name, value in optional.items() if value}
        yield {"role": message.role, "content": message.content, **given}


def _base64(image: Image) -> str:
    kind, _, data = image.url.partition(";base64,")
    if not (data and kind.lower().startswith("data:")):
        raise InvalidRequest("Ollama takes an image only as base64 data, and fetches no URL.", param="images")
    return data


def is_too_long(refusal: Refusal) -> bool:
    return bool(_TOO_LONG.search(refusal.message))


def too_long(request: Request, context: int | None) -> PromptTooLong:
    """Ollama's refusal names no number, so the prompt's length is our estimate, if that is high enough."""
    if context is None:
        return PromptTooLong(None, 0, advice=f"it doesn't fit in the model's context. {_RAISE_IT}")
    tokens = max(estimate_tokens(request), context)
    return PromptTooLong(tokens, context - 1, "estimate" if tokens > context else "lower_bound", _RAISE_IT)


class _OllamaMessage(Struct):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[ChatCallPiece] | None = None


class _OllamaLine(Struct):
    message: _OllamaMessage | None = None
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    error: Any = None


_decode_line = msgspec.json.Decoder(_OllamaLine).decode


class OllamaReader(ChatReplyReader):
    """Reads each line as the chunk that OpenAI's chat route would have sent."""

    json_lines = True

    def __init__(self, max_tokens: int | None) -> None:
        super().__init__(max_tokens)
        self._call_numbers = count()

    def _decode(self, data: bytes | str) -> ChatChunk:
        line = _decode_line(data)
        message, usage = line.message or _OllamaMessage(), None
        for call in message.tool_calls or ():
            call.index = next(self._call_numbers)  # Each call comes whole.
        if line.done_reason:
            self.done, usage = True, ReportedUsage(line.prompt_eval_count, line.eval_count)
            if (line.eval_count or 0) < (self._max_tokens or 0):
                self.length_cause = "context"
        delta = ChatDelta(content=message.content, reasoning=message.thinking, tool_calls=message.tool_calls)
        return ChatChunk([ChatChoice(delta=delta, finish_reason=line.done_reason)], usage, line.error)
