"""Turns a job into a request, and sends it until the upstream takes it or its refusal stands."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Literal, NamedTuple, cast

from msgspec.structs import replace

from thinkroute.actors.log import get_logger
from thinkroute.router.engines.upstream.amendments import Amendment, RememberedAmendments, amendment_for
from thinkroute.router.engines.upstream.chat_reply import ChatReplyReader
from thinkroute.router.engines.upstream.chat_request import chat_body, raw_chat_fields
from thinkroute.router.engines.upstream.completions import CompletionsReader, completions_body
from thinkroute.router.engines.upstream.connection import Connection
from thinkroute.router.engines.upstream.health import Health
from thinkroute.router.engines.upstream.llama import LlamaReader, llama_body
from thinkroute.router.engines.upstream.ollama import OllamaReader, ollama_body
from thinkroute.router.engines.upstream.refusals import Refusal
from thinkroute.router.engines.upstream.replies import ReplyReader
from thinkroute.router.engines.upstream.servers import LLAMA_SERVER, OLLAMA, ServerKind, sampling_fields
from thinkroute.router.engines.upstream.split_characters import with_held_tokens
from thinkroute.router.engines.upstream.streaming import UpstreamRefused, post_streamed
from thinkroute.router.models.engine import ChatJob, Job, ModelProfile, TokenJob
from thinkroute.router.prompts.images import has_new_images, without_images
from thinkroute.schemas import EngineLost, Ids, InvalidRequest, Item, OutputGrammar, Request
from thinkroute.schemas.wire.common import Json

MAX_TRIES = 5
"""For one job, each without something that the upstream has refused."""


class Target(NamedTuple):
    """What is known of the upstream when a job starts."""

    server: ServerKind
    model: str
    """The upstream's name for the job's model or adapter."""
    profile: ModelProfile | None
    vocabulary_size: int | None


class JobSender:
    """Sends the jobs of one upstream, and remembers what its replies have shown of how it wants them."""

    def __init__(
        self, connection: Connection, health: Health, protocol: Literal["completions", "chat"]
    ) -> None:
        self.amendments = RememberedAmendments()
        self._connection, self._health, self._protocol = connection, health, protocol
        self._reasoning_field: str | None = None

    @asynccontextmanager
    async def send(self, job: Job, target: Target) -> AsyncIterator[AsyncIterator[Item]]:
        """Give the job's items. Leaving aborts it.

        Raises:
            UpstreamRefused: no amendment overcomes the upstream's refusal.
            EngineError, InvalidRequest
        """
        async with AsyncExitStack() as request:
            items, reader = await self._start(job, target, request)
            if isinstance(reader, LlamaReader) and reader.job.token_field:
                likeliest = partial(self._likeliest, reader.job, target)
                whole = with_held_tokens(items, reader.held, reader.job, likeliest)
                items = await request.enter_async_context(aclosing(whole))
            try:
                yield items
            finally:
                self._reasoning_field = reader.reasoning_field or self._reasoning_field

    async def _start(
        self, job: Job, target: Target, request: AsyncExitStack
    ) -> tuple[AsyncIterator[Item], ReplyReader]:
        """Send the job, amended for as long as that may overcome a refusal. Closing `request` aborts it."""
        # A balancer such as vllm-router keeps a conversation on one engine by this header.
        headers = job.headers | ({"X-Session-ID": job.conversation} if job.conversation else {})
        # Making a grammar of a large schema would hold up the other streams.
        has_schemas = job.schema or job.calls or (isinstance(job, ChatJob) and job.request.tools)
        asked = await asyncio.to_thread(self._body, job, target) if has_schemas else self._body(job, target)
        body, caller = asked, job.sampling.cache_salt
        for remembered in self.amendments.recall(asked, caller):
            body = remembered.apply(body)
        tried: list[Amendment] = []
        while True:
            route, reader = _route(job, target, body)
            reader.hides_cache = job.sampling.cache_salt is not None and "cache_salt" not in body
            if reader.hides_cache and job.needs_salt:
                raise InvalidRequest("The upstream engine doesn't take cache_salt.", param="cache_salt")
            posting = post_streamed(self._connection, route, body, headers, reader, self._health)
            try:
                items = await request.enter_async_context(posting)
            except UpstreamRefused as refused:
                amendment = self._amendment_for(job, target, body, refused.refusal)
                if amendment is None or len(tried) + 1 == MAX_TRIES:
                    raise
            else:
                self.amendments.add(asked, caller, tried)
                return items, reader
            tried.append(amendment)
            refused_body, body = body, amendment.apply(body)
            if dropped := sorted(refused_body.keys() - body.keys() - {"max_tokens"}):
                logger = get_logger(upstream=self._connection.url)
                logger.warning("fields refused by the upstream", fields=dropped)

    def _body(self, job: Job, target: Target) -> Json:
        server, model = target.server, target.model
        limit = job.sampling.max_tokens if isinstance(job, ChatJob) else job.max_tokens
        sampling = sampling_fields(job.sampling, server, target.vocabulary_size, limit)
        if server.needs_defaults and target.profile:
            sampling = sampling_fields(target.profile.sampling, server, None, limit) | sampling
        if isinstance(job, ChatJob) and server is OLLAMA:
            return ollama_body(job, model, sampling)
        if isinstance(job, ChatJob):
            body = chat_body(job, server, model, sampling, self._reasoning_field or server.reasoning_field)
            return body if self._protocol == "chat" else body | raw_chat_fields(job, body, server)
        if server is LLAMA_SERVER:
            return llama_body(job, model, sampling)
        return completions_body(job, server, model, sampling)

    def _amendment_for(self, job: Job, target: Target, body: Json, refusal: Refusal) -> Amendment | None:
        if not (isinstance(job, ChatJob) and has_images(job.request) and refusal.is_about_images):
            return amendment_for(body, refusal)
        # Most upstreams don't say beforehand whether their model can see. Old images then become notes.
        noted = self._body(replace(job, request=without_images(job.request)), target)["messages"]
        if has_new_images(job.request) or body["messages"] == noted:
            return None
        return Amendment(lambda body: body | {"messages": noted}, is_lasting=False)

    async def _likeliest(
        self, job: TokenJob, target: Target, reply: list[int], count: int
    ) -> Mapping[int, float]:
        """Ask llama-server for the `count` likeliest tokens after the job's prompt and these ids."""
        question = TokenJob(
            ids=job.ids + reply,
            max_tokens=1,
            logprobs=count,
            # It reports only on a token that is a whole character. A grammar changes no log-probability.
            output_grammar=OutputGrammar(choice=("a",)),
            headers=job.headers,
            conversation=job.conversation,
        )
        try:
            async with self.send(question, target) as items:
                answer, *_ = [item async for item in items]
        except UpstreamRefused as refused:
            raise refused.refusal.failure() from None
        if not (isinstance(answer, Ids) and answer.top_logprobs):
            raise EngineLost("The upstream engine's stream ended before the reply did.")
        return cast(Mapping[int, float], answer.top_logprobs[0])


def _route(job: Job, target: Target, body: Json) -> tuple[str, ReplyReader]:
    if isinstance(job, ChatJob):
        if target.server is OLLAMA:
            return "/api/chat", OllamaReader(job.sampling.max_tokens)
        return "chat/completions", ChatReplyReader.for_body(body)
    reader: ReplyReader
    if target.server is LLAMA_SERVER:
        route, reader = "/completion", LlamaReader(job, target.profile.tokenizer if target.profile else None)
    else:
        route, reader = "completions", CompletionsReader(job)
    # Only the upstream's word that its context has no room lowers the limit.
    reader.length_cause = "context" if body["max_tokens"] < job.max_tokens else None
    return route, reader


def has_images(request: Request) -> bool:
    return any(message.images for message in request.messages)
