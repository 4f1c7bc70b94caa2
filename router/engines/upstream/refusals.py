"""Turns an upstream's error into ours, whether it came with an HTTP status or inside a stream. No I/O."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import (
    EngineBusy,
    EngineError,
    EngineLost,
    EngineUnavailable,
    InvalidRequest,
    PromptTooLong,
)
from thinkroute.schemas.errors import Accuracy

MAX_MESSAGE_LENGTH = 300
USE_CHAT = "To use its chat route instead, pass --upstream-protocol chat."

# How each server says that a request doesn't fit. An error may quote the request, so a sentence counts only
# at the start of the message.
_TOO_LONG = tuple(
    re.compile(pattern.replace("LIMIT", r"(?P<limit>\d{1,9})").replace("COUNT", r"(?P<count>\d{1,9})"))
    for pattern in (
        r"This (?:model|endpoint)'s maximum context length is LIMIT tokens"
        r"(?:\. However, [a-z ]{1,60}COUNT)?",
        r"The (?:decoder )?prompt \(length COUNT\) [a-z0-9 ()]{1,80} maximum model length of LIMIT",
        r"'max_tokens' or 'max_completion_tokens' is too large: \d+\. This model's maximum context length "
        r"is LIMIT",
        r"The input \(COUNT tokens\) is longer than the model's context length \(LIMIT tokens\)",
        r"Requested token count exceeds the model's maximum context length"
        r"(?: of|\. This model's maximum context length is) LIMIT tokens",
        r"Input length \(COUNT tokens\) exceeds the maximum allowed length \(LIMIT tokens\)",
        r"Trying to keep the first COUNT tokens when context [a-z ]{1,20}\. However, the model is loaded "
        r"with (?:a )?context length of only LIMIT",
        r"The number of tokens to keep from the initial prompt is greater than the context length "
        r"\(n_keep: COUNT ?>= n_ctx: LIMIT",
    )
)
_NO_SUCH_MODEL = re.compile(
    r"(model|adapter).{0,300}(does not exist|not found|(not|never) (been )?loaded)", re.IGNORECASE
)
_WANTS_TEXT = re.compile(r"prompt\b.{0,60}\b(type|be a) string")
# A name with a value after it is only a part of the request that the error quotes.
_ABOUT_TOKEN_FIELDS = re.compile(r"\b(logprobs|return_token_ids)\b(?!['\"]:)", re.IGNORECASE)
_ABOUT_IMAGES = re.compile(r"image|multimodal|\bvision", re.IGNORECASE)


class Refusal(Struct, frozen=True):
    """An upstream's error, as it reported it."""

    status: int | None
    """The HTTP status or, inside a stream, the one that the error states."""
    message: str
    """As the upstream wrote it, for matching. It may repeat our credentials."""
    shown: str
    """The message for a client, without them."""
    context_length: int | None = None
    """If the request didn't fit in the context: the limit that this error names."""
    prompt_tokens: int | None = None

    @property
    def lacks_model(self) -> bool:
        return self.status in (400, 404) and bool(_NO_SUCH_MODEL.search(self.message))

    @property
    def is_about_images(self) -> bool:
        # llama-server and Ollama answer 500 for these.
        return self.status in (400, 404, 415, 422, 500) and bool(_ABOUT_IMAGES.search(self.message))

    def of_completion(self, job: TokenJob, route: str) -> EngineError | InvalidRequest:
        """Our error for a job that was refused on this route before any output."""
        if self.status in (404, 405, 501) and not _NO_SUCH_MODEL.search(self.message):
            return EngineError(f"The upstream has no {route} (HTTP {self.status}). {USE_CHAT}")
        if self.status in (400, 422) and _WANTS_TEXT.search(self.message):
            return EngineError(f"The upstream's {route} takes no token ids. {USE_CHAT}")
        if job.token_field and self.status in (400, 422) and _ABOUT_TOKEN_FIELDS.search(self.message):
            return cant_honour(job, f"refused the request ({self.shown!r})")
        return self._exception(len(job.ids))

    def of_chat(self, *, images: bool) -> EngineError | InvalidRequest:
        """The same for a chat request. If its images are at fault, the error's `param` is `images`."""
        if images and self.is_about_images:
            return InvalidRequest(f"The upstream engine refused an image{self._cause}", param="images")
        # We never saw this prompt's tokens, and the upstream may not say how many there were.
        tokens = max(self.prompt_tokens or 0, self.context_length or 0)
        is_counted = tokens == self.prompt_tokens and "at least" not in self.message
        return self._exception(tokens, "exact" if is_counted else "lower_bound")

    def _exception(self, prompt_tokens: int, accuracy: Accuracy = "exact") -> EngineError | InvalidRequest:
        status = self.status
        if self.context_length:
            return PromptTooLong(prompt_tokens, self.context_length - 1, accuracy)
        if status is None:
            return self.failure()
        if status in (401, 403):
            return EngineError(f"The upstream engine refused this server's API key (HTTP {status}).")
        message = f"The upstream engine refused the request (HTTP {status}){self._cause}"
        if status in (400, 413, 422):
            return InvalidRequest(message)
        if status == 429 or (status == 503 and "queue" in self.message.lower()):
            return EngineBusy(message)
        if status == 503:
            return EngineUnavailable(message)
        # A balancer answers 502 or 504 for an engine that has died.
        return EngineLost(message) if status in (502, 504) else EngineError(message)

    def failure(self) -> EngineError:
        """Our error for a reply that broke off with this one."""
        kind = EngineLost if (self.status or 0) >= 500 else EngineError
        return kind(f"The upstream engine failed{self._cause}")

    @property
    def _cause(self) -> str:
        return f": {self.shown}" if self.shown else "."


def cant_honour(job: TokenJob, cause: str) -> InvalidRequest:
    """Our refusal of a job that has a `token_field`. `cause` says what the upstream did."""
    name = job.token_field
    return InvalidRequest(
        f"The upstream engine {cause}, so {name} can't be honoured. Leave it out, or use vLLM, "
        "SGLang, or a llama-server without speculative decoding.",
        param=name,
    )


def parse_error_body(body: bytes, status: int | None, redact: Callable[[str], str]) -> Refusal:
    """Read an error's JSON. `status` is `None` for one that came inside a stream."""
    try:
        error = msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return Refusal(status, "", "")
    if isinstance(error, dict):
        error = error.get("error") or error
    fields: dict[str, Any] = error if isinstance(error, dict) else {"message": error}
    if status is None and re.fullmatch(r"[45]\d\d", str(fields.get("code"))):
        status = int(fields["code"])
    # Later lines tend to be a traceback.
    message = str(fields.get("message") or fields.get("detail") or "").strip().partition("\n")[0]
    shown = redact(message)[:MAX_MESSAGE_LENGTH]
    if status in (None, 400, 413):
        if isinstance(limit := fields.get("n_ctx"), int):
            count = fields.get("n_prompt_tokens")
            return Refusal(400, message, shown, limit, count if isinstance(count, int) else None)
        for pattern in _TOO_LONG:
            if found := pattern.match(message):
                return Refusal(
                    400, message, shown, int(found["limit"]), int(found.groupdict().get("count") or 0)
                )
    return Refusal(status, message, shown)
