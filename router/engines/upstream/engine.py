"""`UpstreamEngine` keeps what is known of an upstream, and turns each job into a request."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from time import monotonic
from typing import Any, Literal, Self

from msgspec.structs import replace

from thinkroute.actors.log import get_logger
from thinkroute.router.engines.upstream.amendments import Amendment, RememberedAmendments, amendment_for
from thinkroute.router.engines.upstream.chat_reply import ChatReplyReader
from thinkroute.router.engines.upstream.chat_request import chat_body, raw_chat_fields, unsupported_in_chat
from thinkroute.router.engines.upstream.completions import CompletionsReader, completions_body
from thinkroute.router.engines.upstream.connection import Connection
from thinkroute.router.engines.upstream.discovery import (
    Card,
    Listing,
    SglangSettings,
    can_see,
    list_models,
    ollama_context,
    origin,
    sglang_settings,
    token_mismatch,
)
from thinkroute.router.engines.upstream.health import Health
from thinkroute.router.engines.upstream.ollama import OllamaReader, is_too_long, ollama_body, too_long
from thinkroute.router.engines.upstream.refusals import USE_CHAT, Refusal
from thinkroute.router.engines.upstream.replies import ReplyReader
from thinkroute.router.engines.upstream.servers import (
    OLLAMA,
    SGLANG,
    UNKNOWN,
    grammar_fields,
    sampling_fields,
)
from thinkroute.router.engines.upstream.streaming import UpstreamRefused, post_streamed
from thinkroute.router.models.engine import ChatJob, Engine, Job, ModelProfile
from thinkroute.router.prompts.images import has_new_images, without_images
from thinkroute.schemas import (
    EngineBusy,
    EngineError,
    EngineLost,
    InvalidOptions,
    InvalidRequest,
    Item,
    ModelNotFound,
    ModelNotLoaded,
    Request,
)

MAX_TRIES = 5
"""For one job, each without something that the upstream has refused."""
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
        self._amendments = RememberedAmendments()
        self._model = self.served_name = model
        self._profile: ModelProfile | None = None
        self._vocabulary_size: int | None = None
        self._listing = Listing()
        self._card = Card(model or "")
        self._sglang: SglangSettings | None = None
        self._stale = True  # the upstream must be asked about itself before the next job
        self._asking: asyncio.Task[None] | None = None
        self._mismatch: str | None = None  # why the upstream can't run our model
        self._first_source = ""  # of the first model that it was found to run for us
        self._jobs = 0
        self._last_heard = monotonic()
        self._reasoning_field: str | None = None  # as its chat replies have shown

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
        self._profile, self._stale = profile, True
        self._vocabulary_size = None if profile.tokenizer is None else len(profile.tokenizer)
        self.images = self.protocol == "chat" or profile.sees
        await self._refresh()
        if self._mismatch:
            raise ModelNotLoaded(self._mismatch)

    def upstream_states(self) -> dict[str, bool]:
        return {self.url: self._health.is_up}

    def unsupported(self, request: Request) -> tuple[str, ...]:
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
        if self.protocol == "chat" or (self.images and _has_images(request)):
            names += unsupported_in_chat(request, server)
        return tuple(names)

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        was_idle = not self._jobs and monotonic() - self._last_heard > RESTART_SECONDS
        if self._stale or (was_idle and self._may_change):
            await self._refresh()
        if self._mismatch:
            raise EngineError(self._mismatch)
        self._jobs += 1
        try:
            async with AsyncExitStack() as request:
                items, reader = await self._start(job, request)
                try:
                    yield items
                finally:
                    self._reasoning_field = reader.reasoning_field or self._reasoning_field
        except EngineLost:
            # It may come back with another model, or other settings.
            self._stale = True
            self._amendments.clear()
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
                self._amendments.clear()
            if listing.server is not SGLANG:
                self._sglang = None
            elif self._stale or card != before:
                self._sglang = await sglang_settings(self._connection) or self._sglang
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

    def _body(self, job: Job) -> dict[str, Any]:
        server, model = self._listing.server, self._name_for(job)
        limit = job.sampling.max_tokens if isinstance(job, ChatJob) else job.max_tokens
        sampling = sampling_fields(job.sampling, server, self._vocabulary_size, limit)
        if server.needs_defaults and self._profile:
            sampling = sampling_fields(self._profile.sampling, server, None, limit) | sampling
        if isinstance(job, ChatJob) and server is OLLAMA:
            return ollama_body(job, model, sampling)
        if isinstance(job, ChatJob):
            body = chat_body(job, server, model, sampling, self._reasoning_field or server.reasoning_field)
            return body if self.protocol == "chat" else body | raw_chat_fields(job, body, server)
        return completions_body(job, server, model, sampling)

    def _route(self, job: Job, body: dict[str, Any]) -> tuple[str, ReplyReader]:
        if not isinstance(job, ChatJob):
            reader = CompletionsReader()
            # Only the upstream's word that its context has no room lowers the limit.
            reader.length_cause = "context" if body["max_tokens"] < job.max_tokens else None
            return "completions", reader
        if self._listing.server is OLLAMA:
            return "/api/chat", OllamaReader(job.sampling.max_tokens)
        return "chat/completions", ChatReplyReader.for_body(body)

    async def _start(self, job: Job, request: AsyncExitStack) -> tuple[AsyncIterator[Item], ReplyReader]:
        """Send the job, amended for as long as that may overcome a refusal. Closing `request` aborts it."""
        # A balancer such as vllm-router keeps a conversation on one engine by this header.
        headers = job.headers | ({"X-Session-ID": job.conversation} if job.conversation else {})
        # Making a grammar of a large schema would hold up the other streams.
        has_schemas = job.schema or job.calls or (isinstance(job, ChatJob) and job.request.tools)
        body = asked = await asyncio.to_thread(self._body, job) if has_schemas else self._body(job)
        caller = job.sampling.cache_salt
        for remembered in self._amendments.recall(asked, caller):
            body = remembered.apply(body)
        tried: list[Amendment] = []
        while True:
            route, reader = self._route(job, body)
            reader.hides_cache = job.sampling.cache_salt is not None and "cache_salt" not in body
            if reader.hides_cache and job.needs_salt:
                raise InvalidRequest("The upstream engine doesn't take cache_salt.", param="cache_salt")
            posting = post_streamed(self._connection, route, body, headers, reader, self._health)
            try:
                items = await request.enter_async_context(posting)
            except UpstreamRefused as refused:
                refusal = refused.refusal
            else:
                self._amendments.add(asked, caller, tried)
                return items, reader
            amendment = self._amendment_for(job, body, refusal) if len(tried) + 1 < MAX_TRIES else None
            if amendment is None:
                raise await self._error(refusal, job, body["model"])
            tried.append(amendment)
            refused_body, body = body, amendment.apply(body)
            if dropped := sorted(refused_body.keys() - body.keys() - {"max_tokens"}):
                get_logger(upstream=self.url).warning("fields refused by the upstream", fields=dropped)

    def _amendment_for(self, job: Job, body: dict[str, Any], refusal: Refusal) -> Amendment | None:
        if not (isinstance(job, ChatJob) and _has_images(job.request) and refusal.is_about_images):
            return amendment_for(body, refusal)
        # Most upstreams don't say beforehand whether their model can see. Old images then become notes.
        noted = self._body(replace(job, request=without_images(job.request)))["messages"]
        if has_new_images(job.request) or body["messages"] == noted:
            return None
        return Amendment(lambda body: body | {"messages": noted}, is_lasting=False)

    async def _error(self, refusal: Refusal, job: Job, model: str) -> Exception:
        # The upstream may have restarted with another model or a smaller context. Only its list can say.
        if refusal.status in (404, 503) or refusal.context_length:
            self._stale = True
        if refusal.lacks_model and job.model in self.adapters:
            self._stale = True
            return _unloaded(job)
        if not isinstance(job, ChatJob):
            return refusal.of_completion(len(job.ids))
        if self._listing.server is OLLAMA and is_too_long(refusal):
            return too_long(job.request, await ollama_context(self._connection, model))
        return refusal.of_chat(images=_has_images(job.request))


def _has_images(request: Request) -> bool:
    return any(message.images for message in request.messages)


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
