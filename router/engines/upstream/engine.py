"""`UpstreamEngine` keeps what is known of an upstream, and turns each job into a request."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Literal, Self

from thinkroute.actors.log import get_logger
from thinkroute.router.engines.upstream.amendments import amend_chat, amend_completion
from thinkroute.router.engines.upstream.chat_reply import ChatReplyReader
from thinkroute.router.engines.upstream.chat_request import chat_body, raw_chat_fields, unsupported_in_chat
from thinkroute.router.engines.upstream.completions import CompletionsReader, completions_body
from thinkroute.router.engines.upstream.connection import Connection
from thinkroute.router.engines.upstream.discovery import (
    Card,
    Listing,
    can_see,
    list_models,
    origin,
    token_mismatch,
)
from thinkroute.router.engines.upstream.refusals import Refusal
from thinkroute.router.engines.upstream.replies import ReplyReader
from thinkroute.router.engines.upstream.servers import grammar_fields, sampling_fields
from thinkroute.router.engines.upstream.streaming import UpstreamRefused, post_streamed
from thinkroute.router.models.engine import ChatJob, Engine, Job, ModelProfile
from thinkroute.schemas import EngineError, EngineLost, InvalidOptions, Item, ModelNotLoaded, Request

MAX_TRIES = 5
"""For one job, each without something that the upstream has refused."""
RELIST_SECONDS = 10.0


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
        self._timeout = timeout
        self._model = self.served_name = model
        self._profile: ModelProfile | None = None
        self._vocabulary_size: int | None = None
        self._listing = Listing()
        self._card = Card(model or "")
        self._stale = True  # the upstream must be asked about itself before the next job
        self._asking: asyncio.Task[None] | None = None
        self._mismatch: str | None = None  # why the upstream can't take our ids
        self._doubt: str | None = None  # about the choice of its model, as last logged
        self._reasoning_field: str | None = None  # as its chat replies have shown

    async def __aenter__(self) -> Self:
        self._connection.open()
        self._stale, self._asking = True, None
        self._relisting = asyncio.create_task(self._keep_listing())
        try:
            await self._refresh()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._relisting.cancel()
        if self._asking is not None:
            self._asking.cancel()
        await self._connection.close()

    async def match(self, profile: ModelProfile) -> None:
        self._profile, self._stale = profile, True
        self._vocabulary_size = None if profile.tokenizer is None else len(profile.tokenizer)
        self.images = self.protocol == "chat" or profile.sees
        await self._refresh()
        if self._mismatch:
            raise ModelNotLoaded(self._mismatch)

    def unsupported(self, request: Request) -> tuple[str, ...]:
        server = self._listing.server
        names = server.unusable(request.sampling, self._vocabulary_size)
        if request.output_grammar and not grammar_fields(request.output_grammar, server):
            names.append("structured_outputs")
        if self.protocol == "chat" or (self.images and any(entry.images for entry in request.messages)):
            names += unsupported_in_chat(request, server)
        return tuple(names)

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        if self._stale:
            await self._refresh()
        if self._mismatch:
            raise EngineError(self._mismatch)
        try:
            async with AsyncExitStack() as request:
                items, reader = await self._start(job, request)
                try:
                    yield items
                finally:
                    self._reasoning_field = reader.reasoning_field or self._reasoning_field
        except EngineLost:
            self._stale = True  # it may come back with another model
            raise

    async def _keep_listing(self) -> None:
        """Notice an upstream that has come up, and adapters that it has loaded since."""
        while True:
            await asyncio.sleep(RELIST_SECONDS)
            if self._stale or self._listing.server.loads_adapters:
                await self._refresh()

    async def _refresh(self) -> None:
        """Ask the upstream about itself. Jobs that come meanwhile wait for the same answer."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        await asyncio.shield(self._asking)

    async def _ask(self) -> None:
        try:
            listing = self._listing = await list_models(self._connection)
        except EngineLost:
            return  # it is asked again later, and meanwhile its jobs get their own errors
        profile, before = self._profile, self._card
        card, doubt = self._choose(profile.name if profile else "")
        self._card, self.context_length, self.adapters = card, card.context_length, listing.adapters(card)
        self.served_name = self._model or (None if doubt else card.id or None)
        if profile is not None and (self._stale or card != before):
            if doubt and doubt != self._doubt:
                get_logger(upstream=self.url, using=card.id).warning("model uncertain", reason=doubt)
            self._doubt = doubt
            if (sees := await can_see(self._connection, listing, card)) is not None:
                self.images = sees
            if profile.tokenizer is not None:
                self._mismatch = await token_mismatch(self._connection, listing, card, profile)
        self._stale = self._mismatch is not None

    def _choose(self, name: str) -> tuple[Card, str | None]:
        return self._listing.choose(self._model, name, guess=self.protocol == "completions")

    def _body(self, job: Job) -> dict[str, Any]:
        server = self._listing.server
        model = (self._card if self._profile else self._choose(job.model)[0]).id
        if job.model in self.adapters:
            model = server.adapter_name.format(base=model, adapter=job.model)
        limit = job.sampling.max_tokens if isinstance(job, ChatJob) else job.max_tokens
        sampling = sampling_fields(job.sampling, server, self._vocabulary_size, limit)
        if isinstance(job, ChatJob):
            body = chat_body(job, server, model, sampling, self._reasoning_field or server.reasoning_field)
            return body if self.protocol == "chat" else body | raw_chat_fields(job, body, server)
        if server.needs_defaults and self._profile:
            sampling = sampling_fields(self._profile.sampling, server, None, limit) | sampling
        return completions_body(job, server, model, sampling)

    async def _start(self, job: Job, request: AsyncExitStack) -> tuple[AsyncIterator[Item], ReplyReader]:
        """Send the job, amended for as long as that may overcome a refusal. Closing `request` aborts it."""
        is_chat = isinstance(job, ChatJob)
        route, amend = ("chat/completions", amend_chat) if is_chat else ("completions", amend_completion)
        # A balancer such as vllm-router keeps a conversation on one engine by this header.
        headers = job.headers | ({"X-Session-ID": job.conversation} if job.conversation else {})
        body, tries = self._body(job), 1
        while True:
            reader = ChatReplyReader.for_body(body) if is_chat else CompletionsReader()
            posting = post_streamed(self._connection, route, body, headers, reader, self._timeout)
            try:
                return await request.enter_async_context(posting), reader
            except UpstreamRefused as refused:
                refusal = refused.refusal
            amended = amend(body, refusal) if refusal.status in (400, 422) and tries < MAX_TRIES else None
            if amended is None:
                raise self._error(refusal, job)
            if dropped := sorted(body.keys() - amended.keys() - {"max_tokens"}):
                get_logger(upstream=self.url).warning("fields refused by the upstream", fields=dropped)
            body, tries = amended, tries + 1

    def _error(self, refusal: Refusal, job: Job) -> Exception:
        # The upstream may have restarted with another model or a smaller context. Only its list can say.
        if refusal.status in (404, 503) or refusal.context_length:
            self._stale = True
        if isinstance(job, ChatJob):
            return refusal.of_chat(images=any(message.images for message in job.request.messages))
        return refusal.of_completion(len(job.ids))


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
        card, doubt = listing.choose(model, "", guess=False)
        if doubt or not card.id:
            raise ModelNotLoaded(f"Name the model with --model. {doubt or 'The upstream lists none.'}")
        return await origin(connection, listing, card)
    except EngineLost as error:
        raise ModelNotLoaded(f"Name the model with --model, or start the upstream first. {error}") from error
    finally:
        await connection.close()
