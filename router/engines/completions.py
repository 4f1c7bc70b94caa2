"""The /v1/completions wire format, as vLLM, SGLang and llama-server speak it. No I/O."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from thinkroute.router.engines.base import Job
from thinkroute.schemas import FinishReason, Usage

REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "repetition": "length",
    "abort": "cancelled",
}


class Choice(Struct, gc=False):
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class Cached(Struct):
    cached_tokens: int | None = None


class Counts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: Cached | None = None

    def as_usage(self) -> Usage:
        return Usage(
            input_tokens=self.prompt_tokens or 0,
            output_tokens=self.completion_tokens or 0,
            cached_tokens=(self.prompt_tokens_details or Cached()).cached_tokens or 0,
        )


class Chunk(Struct, gc=False):
    choices: tuple[Choice, ...] | None = None
    usage: Counts | None = None
    error: Any = None


class Meta(Struct):
    n_ctx: int | None = None


class Card(Struct):
    """One entry of /v1/models."""

    id: str = ""
    owned_by: str | None = None
    max_model_len: int | None = None
    meta: Meta | None = None

    @property
    def context_length(self) -> int | None:
        return self.max_model_len or (self.meta.n_ctx if self.meta else None)


class Cards(Struct):
    data: list[Card] = []


def request_body(job: Job, card: Card) -> dict[str, Any]:
    """One body suits all three servers, as each ignores the others' fields."""
    body = {name: value for name, value in msgspec.structs.asdict(job.sampling).items() if value is not None}
    if body.get("top_k") == 0:
        body["top_k"] = -1  # the one spelling of "off" that SGLang takes
    body |= {
        "model": card.id,
        "prompt": job.ids,
        "max_tokens": job.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        "stop_token_ids": sorted(job.stop_ids),
        "return_token_ids": True,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "preserved_tokens": job.markers,
    }
    if job.schema is not None:
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": job.schema},
        }
        # llama-server reads only this field here, and SGLang refuses it unless it is a string.
        if card.owned_by == "llamacpp":
            body["json_schema"] = job.schema
    return body


def complaint(body: bytes) -> tuple[str, int | None]:
    """An error body's message, and the context length if that is what the request went over."""
    try:
        error = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return "", None
    if isinstance(error, dict):
        error = error.get("error", error)
    fields = error if isinstance(error, dict) else {"message": error}
    # Later lines tend to be a traceback.
    message = str(fields.get("message") or fields.get("detail") or "").strip().partition("\n")[0]
    if isinstance(fields.get("n_ctx"), int):
        return message, fields["n_ctx"]
    found = re.search(r"(?:context|model) length\D{1,6}(\d{1,9})", message)
    return message, int(found[1]) if found else None
