"""What an engine is: it takes a job, and gives a token source. This module holds no I/O of its own."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from itertools import takewhile
from typing import Any, Self, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from thinkroute.schemas import Item, OutputGrammar, Request, Sampling
from thinkroute.schemas.constraint import CallFormat

# How long, and how many, refusals are remembered. A balancer may hide that an engine has been replaced.
REFUSAL_SECONDS = 600.0
REFUSAL_ENTRIES = 4096


class _JobFields(Struct, frozen=True, kw_only=True):
    model: str = ""
    """One of the engine's `adapters`, or else the model's own name."""
    sampling: Sampling = Sampling()
    needs_salt: bool = False
    """The client set `cache_salt` itself, so the job must be refused rather than run without it."""
    schema: dict[str, Any] | None = None
    """A JSON Schema that the output must follow from its first token."""
    output_grammar: OutputGrammar | None = None
    """The client's own grammar, which applies from the first token."""
    calls: CallFormat | None = None
    """The shape that calls must have, for an engine that can enforce it."""
    headers: dict[str, str] = {}
    """HTTP headers for an upstream, such as `traceparent`."""
    conversation: str = ""
    """Names the conversation. It is the same on each turn, so that a pool can keep them on one engine."""


class TokenJob(_JobFields, frozen=True, kw_only=True, tag="tokens"):
    """Continue these token ids. The engine yields ids or, if it has none, text."""

    ids: list[int]
    max_tokens: int
    """The limit to obey. It replaces the one in `sampling`."""
    stop_ids: frozenset[int] = frozenset()
    """Tokens that end the turn."""
    markers: tuple[str, ...] = ()
    """Special tokens that an engine must not strip, if it gives text and not ids."""
    stream_interval: int = 1
    """How many ids the engine may gather into one item. It is a hint, and changes no result."""
    needs_ids: bool = False
    """Text won't do, so an engine that has no ids must refuse the job."""
    logprobs: int | None = None
    """Yield `Ids` with log-probabilities, and with this many `top_logprobs`, or else refuse the job."""

    @property
    def token_field(self) -> str | None:
        """The request's field to name in refusing the job for lack of ids. `None` if text will do."""
        if self.logprobs is not None:
            return "logprobs"
        return "return_token_ids" if self.needs_ids else None


class ChatJob(_JobFields, frozen=True, kw_only=True, tag="chat"):
    """Render this request and answer it. The engine may yield events as well as tokens."""

    request: Request


Job: TypeAlias = TokenJob | ChatJob
"""One run of the model. An engine gets a `ChatJob` only from a `ChatModel`, or if it sets `images`."""


class ModelProfile(Struct, frozen=True, kw_only=True):
    """What a model's files say, for an engine to compare with the model that it runs. Provisional."""

    name: str
    tokenizer: Any
    sampling: Sampling = Sampling()
    """The publisher's defaults, from generation_config.json."""
    sees: bool = False
    """The model has a vision tower."""


class Engine(ABC):
    """The base of every engine, which is used inside `async with`. Provisional."""

    context_length: int | None = None
    """The most tokens of prompt and output together, once the engine knows it."""
    grammars: bool = False
    """Whether the engine honours `Job.schema`."""
    images: bool = False
    """Whether a `ChatJob` may hold images."""
    served_name: str | None = None
    """The upstream's name for the model, once that is known for sure."""
    adapters: tuple[str, ...] = ()
    """The names of the adapters, such as LoRAs, that the engine serves on top of the model."""
    known_adapters: frozenset[str] = frozenset()
    """Those that it has ever served. The name of one that is gone must not reach the model under it."""

    @abstractmethod
    def generate(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Item]]:
        """Start a job. Entering means that it was accepted, and leaving aborts it.

        Raises:
            InvalidRequest: the job can't be run as it is.
            EngineBusy: the engine has no room, or is still loading.
            EngineLost: the engine can't be reached, or died.
            EngineError: the engine refused or stalled.
        """

    async def match(self, profile: ModelProfile) -> None:
        """Learn whose prompts are coming. `Model` calls this once the engine has been entered.

        Raises:
            ModelNotLoaded: the engine runs another model, or it isn't clear which of its models is meant.
        """
        return None

    def upstream_states(self) -> dict[str, bool]:
        """For each upstream behind this engine, by its URL, whether it is up."""
        return {}

    def unsupported(self, request: Request) -> tuple[str, ...]:
        """The names of the request's fields that this engine can't honour, and so leaves out."""
        return ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        return None


def salted(request: Request) -> Sampling:
    """The request's sampling, with a `cache_salt` that no other caller can have, whatever salt it sends."""
    if not request.caller:
        return request.sampling
    both = json.dumps([request.caller, request.sampling.cache_salt])
    return replace(request.sampling, cache_salt=hashlib.sha256(both.encode()).hexdigest())


def conversation_of(request: Request) -> str:
    """A digest of what opens a conversation: the user's messages before the first answer."""
    opening = takewhile(lambda message: message.role != "assistant", request.messages)
    texts = [request.caller, *(message.content for message in opening if message.role != "system")]
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()
