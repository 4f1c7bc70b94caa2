"""`UpstreamEngine` keeps what is known of an upstream, and hands each job to its `JobSender`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from time import monotonic
from typing import Literal, Self

from thinkroute.router.engines.upstream.chat_request import unsupported_in_chat
from thinkroute.router.engines.upstream.connection import Connection
from thinkroute.router.engines.upstream.discovery import (
    Card,
    Listing,
    SglangSettings,
    can_see,
    list_models,
    llama_drafts,
    ollama_context,
    origin,
    sglang_settings,
    token_mismatch,
)
from thinkroute.router.engines.upstream.health import Health
from thinkroute.router.engines.upstream.ollama import is_too_long, too_long
from thinkroute.router.engines.upstream.refusals import USE_CHAT, Refusal, cant_honour
from thinkroute.router.engines.upstream.sending import JobSender, Target, has_images
from thinkroute.router.engines.upstream.servers import (
    LLAMA_SERVER,
    OLLAMA,
    SGLANG,
    UNKNOWN,
    grammar_fields,
)
from thinkroute.router.engines.upstream.streaming import UpstreamRefused
from thinkroute.router.models.engine import ChatJob, Engine, Job, ModelProfile, TokenJob
from thinkroute.schemas import (
    EngineBusy,
    EngineError,
    EngineLost,
    InvalidOptions,
    Item,
    ModelNotFound,
    ModelNotLoaded,
    Request,
)

RELIST_SECONDS = 10.0
RESTART_SECONDS = 0.25
"""No server restarts faster. One that has been out of touch for longer may have another model by now."""


class UpstreamEngine(Engine):
    """Drives a server at a base URL such as `http://127.0.0.1:8001/v1`. Needs asyncio.

    With the protocol `completions`, the server is vLLM, SGLang or llama-server, and this is an engine for a
    `Model`. With `chat`, it is anything that has OpenAI's chat route, and this is one for a `ChatModel`.

    `model` is the name that the upstream serves, if it lists several. `timeout` is the longest silence, in
    seconds, after which the upstream counts as stalled.

    Raises:
        MissingExtra: aiohttp isn't installed.
        InvalidOptions: the URL, the timeout or the protocol can't be used.
    """

    grammars = True

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        timeout: float = 600.0,
        protocol: Literal["completions", "chat"] = "completions",
    ) -> None:
        if timeout <= 0:
            raise InvalidOptions(f"The upstream timeout must be above 0 seconds, not {timeout}.")
        if protocol not in ("completions", "chat"):
            raise InvalidOptions(f"The upstream protocol must be 'completions' or 'chat', not {protocol!r}.")
        self._connection = Connection(url, api_key)
        self.url = self._connection.url
        self.protocol = protocol
        self.images = protocol == "chat"
        self._health = Health(self._connection, timeout)
        self._sender = JobSender(self._connection, self._health, protocol)
        self._model = self.served_name = model
        self._profile: ModelProfile | None = None
        self._vocabulary_size: int | None = None
        self._listing = Listing()
        self._card = Card(model or "")
        self._sglang: SglangSettings | None = None
        self._drafts = False  # it is a llama-server with speculative decoding
        self._stale = True  # the upstream must be asked about itself before the next job
        self._asking: asyncio.Task[None] | None = None
        self._mismatch: str | None = None  # why the upstream can't run our model
        self._first_source = ""  # of the first model that it was found to run for us
        self._jobs = 0
        self._last_heard = monotonic()

    async def __aenter__(self) -> Self:
        self._connection.open()
        self._stale, self._asking = True, None
        self._tasks = [asyncio.create_task(self._keep_listing()), asyncio.create_task(self._health.run())]
        try:
            await self._refresh()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for task in filter(None, [*self._tasks, self._asking]):
            task.cancel()
        await self._connection.close()

    async def match(self, profile: ModelProfile) -> None:
        """Find the model among the upstream's, and raise `ModelNotLoaded` if it runs another one."""
        self._profile, self._stale = profile, True
        self._vocabulary_size = None if profile.tokenizer is None else len(profile.tokenizer)
        self.images = self.protocol == "chat" or profile.sees
        await self._refresh()
        if self._mismatch:
            raise ModelNotLoaded(self._mismatch)

    def upstream_states(self) -> dict[str, bool]:
        """Whether the upstream is up, by its URL."""
        return {self.url: self._health.is_up}

    def unsupported(self, request: Request) -> tuple[str, ...]:
        """The names of the request's fields that this kind of server lacks, or refuses at their values."""
        server = self._listing.server
        names = server.unusable(request.sampling, self._vocabulary_size)
        if (
            request.sampling.seed is not None
            and self._sglang
            and not self._sglang.enable_deterministic_inference
        ):
            names.append("seed")
        if request.output_grammar and not grammar_fields(request.output_grammar, server):
            names.append("structured_outputs")
        if self.protocol == "chat" or (self.images and has_images(request)):
            names += unsupported_in_chat(request, server)
        return tuple(names)

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        """Send the job, and give its reply's items. Leaving closes the connection, which aborts it."""
        was_idle = not self._jobs and monotonic() - self._last_heard > RESTART_SECONDS
        if self._stale or (was_idle and self._may_change):
            await self._refresh()
        if self._mismatch:
            raise EngineError(self._mismatch)
        if self._drafts and isinstance(job, TokenJob) and job.logprobs is not None:
            raise cant_honour(job, "is a llama-server with speculative decoding, which gives no logprobs")
        target = Target(self._listing.server, self._name_for(job), self._profile, self._vocabulary_size)
        self._jobs += 1
        try:
            async with AsyncExitStack() as request:
                try:
                    items = await request.enter_async_context(self._sender.send(job, target))
                except UpstreamRefused as refused:
                    raise await self._error(refused.refusal, job, target) from None
                yield items
        except EngineLost:
            # It may come back with another model, or other settings.
            self._stale = True
            self._sender.amendments.clear()
            self._health.suspect()
            raise
        finally:
            self._jobs -= 1
            self._last_heard = monotonic()

    @property
    def _may_change(self) -> bool:
        """A hosted chat API has a long list, and goes by the name in each request. So does Ollama."""
        return self.protocol == "completions" or self._listing.server not in (UNKNOWN, OLLAMA)

    async def _keep_listing(self) -> None:
        """Notice an upstream that has come up, and a change in its adapters or its context."""
        while True:
            await asyncio.sleep(RELIST_SECONDS)
            if self._stale or self._may_change:
                await self._refresh()

    async def _refresh(self) -> None:
        """Ask the upstream about itself. Jobs that come meanwhile wait for the same answer."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        await asyncio.shield(self._asking)

    async def _ask(self) -> None:
        try:
            listing = self._listing = await list_models(self._connection, self._listing)
        except (EngineLost, EngineBusy) as error:
            if isinstance(error, EngineLost):
                self._health.failed(error)
            self._stale = True
            return  # it is asked again later, and meanwhile its jobs get their own errors
        self._health.answered(listing.server.health_route)
        profile, before = self._profile, self._card
        card = listing.choose(self._model, profile.name if profile else "")
        if card is None and self._model and self.protocol == "chat" and listing.server is not OLLAMA:
            card = Card(self._model)  # A hosted API takes names that it doesn't list.
        mismatch = await self._why_not(card, profile) if profile else None
        if card and not mismatch:
            if card != before:
                self._sender.amendments.clear()
            if listing.server is not SGLANG:
                self._sglang = None
            elif self._stale or card != before:
                self._sglang = await sglang_settings(self._connection) or self._sglang
            if self._stale or card != before:
                self._drafts = listing.server is LLAMA_SERVER and await llama_drafts(self._connection)
            lengths = [card.context_length, self._sglang.context_length if self._sglang else None]
            self.context_length = min(filter(None, lengths), default=None)
            self._card, self.adapters = card, listing.adapters(card)
            self.known_adapters = self.known_adapters.union(self.adapters)
            self.served_name = card.id or None
            if profile and (self._stale or card != before):
                self._first_source = self._first_source or card.source
                sees = await can_see(self._connection, listing, card)
                self.images = self.images if sees is None else sees
        self._mismatch, self._stale, self._last_heard = mismatch, mismatch is not None, monotonic()

    async def _why_not(self, card: Card | None, profile: ModelProfile) -> str | None:
        """Why the upstream, with the model that was chosen from its list, can't answer for ours."""
        listing, name = self._listing, self._model or profile.name
        if listing.server is OLLAMA and profile.tokenizer is not None:
            return f"The upstream is Ollama, whose /v1/completions takes no token ids. {USE_CHAT}"
        if listing.cuts_prompts:
            return (
                "This Ollama cuts a prompt that is too long without saying so. Upgrade it to 0.12.6 or later."
            )
        if card is None:
            return f"{listing.summary} {name} is none of them. Name the right one with --upstream-model."
        # The only model is taken for ours whatever its name, but not a second one that replaces it.
        is_named = self._model or listing.like(name) or not listing.cards
        if not is_named and self._first_source not in ("", card.source, name):
            return f"{listing.summary} It served {self._first_source} before. To use the new model, restart."
        if profile.tokenizer is None:
            return None
        return await token_mismatch(self._connection, card, profile)

    def _name_for(self, job: Job) -> str:
        """The upstream's name for the model or the adapter that a job is for."""
        base = self._card.id
        if job.model in self.adapters:
            return self._listing.server.adapter_name.format(base=base, adapter=job.model)
        if job.model in self.known_adapters:
            raise _unloaded(job)
        if self._profile is None:
            return (self._listing.choose(self._model, job.model) or Card(self._model or job.model)).id
        return base or self._profile.name

    async def _error(self, refusal: Refusal, job: Job, target: Target) -> Exception:
        # The upstream may have restarted with another model or a smaller context. Only its list can say.
        if refusal.status in (404, 503) or refusal.context_length:
            self._stale = True
        if refusal.lacks_model and job.model in self.adapters:
            self._stale = True
            return _unloaded(job)
        if not isinstance(job, ChatJob):
            return refusal.of_completion(
                job, "/completion" if target.server is LLAMA_SERVER else "/v1/completions"
            )
        if target.server is OLLAMA and is_too_long(refusal):
            return too_long(job.request, await ollama_context(self._connection, target.model))
        return refusal.of_chat(images=has_images(job.request))


def _unloaded(job: Job) -> ModelNotFound:
    return ModelNotFound(f"The adapter {job.model!r} isn't loaded in the upstream engine.", param="model")


async def served_model(url: str, *, model: str | None = None, api_key: str | None = None) -> str:
    """The hub name or folder of the model that an upstream serves, as far as the upstream says.

    `model` is the upstream's name for it, if it serves several.

    Raises:
        ModelNotLoaded: the upstream isn't up, or doesn't serve exactly one model.
    """
    connection = Connection(url, api_key)
    connection.open()
    try:
        listing = await list_models(connection)
        card = listing.choose(model, "")
        if card is None or not card.id:
            raise ModelNotLoaded(f"Name the model with --model. {listing.summary}")
        return await origin(connection, listing, card)
    except EngineError as error:
        advice = f"Name the model with --model, or start the upstream at {connection.url} first."
        raise ModelNotLoaded(f"{advice} {error}") from error
    finally:
        await connection.close()
