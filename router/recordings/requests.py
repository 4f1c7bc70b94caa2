"""What a recording keeps of its request: always the settings, and only when asked any of the text."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from thinkroute.actors.parser.vocabulary import vocabulary_of
from thinkroute.schemas import Dialect, PastCall, Request, ToolCall, Turn
from thinkroute.schemas.recording import RecordedPrompt, RecordedRequest

_TITLE_LENGTH = 100


class Asked(NamedTuple):
    request: Request
    conversation: str = ""
    """A digest of the messages that open it."""
    is_rendered: bool = False
    """The engine gets the prompt as it was rendered here. A chat upstream renders its own."""


def settings_of(request: Request) -> dict[str, Any]:
    """The fields that were set. A `cache_salt` is a secret, so it isn't among them."""
    settings = asdict(replace(request.sampling, cache_salt=None))
    settings |= {
        name: getattr(request, name) for name in ("thinking", "effort", "thinking_budget", "logprobs")
    }
    if request.tools:
        settings |= {"tool_choice": request.tool_name or request.tool_choice}
    return {name: value for name, value in settings.items() if value is not None} | {"stream": request.stream}


def title_of(request: Request) -> str | None:
    """How the user's last message begins."""
    asked = next((one.content for one in reversed(request.messages) if one.role == "user"), "")
    return " ".join(asked[: 4 * _TITLE_LENGTH].split())[:_TITLE_LENGTH] or None


def as_recorded(request: Request) -> RecordedRequest:
    """A request that came by no route."""
    unsalted = replace(request, sampling=replace(request.sampling, cache_salt=None))
    return RecordedRequest(body=msgspec.json.encode(unsalted).decode())


def recorded_prompt(
    ids: Sequence[int], tokenizer: Any, dialect: Dialect, asked: Asked, turn: Turn
) -> RecordedPrompt:
    """`ids` are the prompt of the request, and `turn` is its reply."""
    request, vocabulary = asked.request, vocabulary_of(tokenizer, dialect)
    pieces = vocabulary.pieces(ids)
    special = getattr(tokenizer, "backend_tokenizer", tokenizer).get_added_tokens_decoder()
    history = request.messages[:-1] if request.prefill else request.messages
    last = next((one for one in reversed(history) if one.role == "assistant"), None)
    return RecordedPrompt(
        text="".join(pieces),
        ids=list(ids),
        lengths=list(map(len, pieces)),
        markers=sorted(id for id in set(ids) if id in special or vocabulary.is_marker(id)),
        conversation=asked.conversation,
        follows=_digest(last.content, last.tool_calls) if last else "",
        turn=_digest(turn.content or "", turn.tool_calls),
    )


def _digest(content: str, calls: Sequence[PastCall | ToolCall]) -> str:
    """Names a turn by what clients are least likely to change: its first call's id, or else its answer."""
    known_by = calls[0].id if calls else content.strip()
    return blake2b(known_by.encode(errors="replace"), digest_size=12).hexdigest()
