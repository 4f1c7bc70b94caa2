"""The routes that run the model, or count or render a prompt for it. The three APIs share them."""

import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from urllib.parse import quote

from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from thinkroute.actors.log import get_logger
from thinkroute.router.adapters import RESPONSES, Adapter, Exchange
from thinkroute.router.adapters.sse import dumps
from thinkroute.router.recordings.requests import Asked
from thinkroute.router.server.catalog import Catalog, ServedModel
from thinkroute.router.server.http.intake import Intake
from thinkroute.router.server.http.paths import path_as_sent
from thinkroute.router.server.http.responses import (
    IGNORED_FIELDS,
    TEMPLATE_FALLBACKS,
    Client,
    StreamingReply,
    respond,
)
from thinkroute.router.server.routes.choices import Choices
from thinkroute.router.server.settings import Settings
from thinkroute.router.server.storage.reader import RequestReader, reader_for
from thinkroute.router.server.storage.responses import NewRecord, StoredResponses
from thinkroute.router.server.streams import Prepared, StreamOpener, labels_of
from thinkroute.schemas.recording import RecordedRequest

# Proxies refuse a reply whose headers pass a few kilobytes, and a client chooses these names.
_MAX_HEADER_CHARACTERS = 1024


class Replies:
    def __init__(
        self,
        intake: Intake,
        catalog: Catalog,
        stored: StoredResponses,
        opener: StreamOpener,
        settings: Settings,
    ) -> None:
        self._catalog, self._stored, self._opener = catalog, stored, opener
        self._intake, self._settings = intake, settings

    async def count(self, adapter: Adapter, request: Request) -> Response:
        def count() -> bytes:
            asked = replace(read(counting=True).request, caller=request.state.caller)
            tokens = self._catalog.find(asked.model).model.count(asked)
            is_exact, is_bound = tokens.accuracy == "exact", tokens.accuracy == "lower_bound"
            return adapter.count(tokens, estimated=not is_exact, lower_bound=is_bound)

        async with self._intake.body(request) as body:
            read, size = await self._reader(adapter, body, request.state.caller)
            return respond(await self._intake.run(count, size))

    async def render(self, adapter: Adapter, request: Request) -> Response:
        """The prompt that a body would give. Nothing runs, and nothing is stored."""

        def render() -> bytes:
            asked = replace(read(counting=True).request, caller=request.state.caller)
            served = self._catalog.find(asked.model)
            self._opener.refuse_leaking_prompt(asked, served)
            text, ids = served.model.render(asked)
            return dumps({"text": text, "token_ids": ids})

        async with self._intake.body(request) as body:
            read, size = await self._reader(adapter, body, request.state.caller)
            return respond(await self._intake.run(render, size))

    async def create(self, adapter: Adapter, request: Request) -> Response:
        prepared = await self._prepare(adapter, request)
        id = prepared.id
        headers = {}
        if ignored := sorted({*prepared.prompt.request.ignored, *prepared.prompt.ignored}):
            get_logger(id=id, request_id=request.state.request_id).info("fields ignored", fields=ignored)
            headers[IGNORED_FIELDS] = _header_list(ignored)
        if fallbacks := prepared.prompt.fallbacks:
            get_logger(id=id, request_id=request.state.request_id).info("template fell back", steps=fallbacks)
            headers[TEMPLATE_FALLBACKS] = _header_list(fallbacks)
        return StreamingReply(
            partial(self._answer, adapter, prepared, request), self._settings.keep_alive, headers
        )

    async def _prepare(self, adapter: Adapter, request: Request) -> Prepared:
        id, caller = adapter.id_prefix + secrets.token_hex(24), request.state.caller
        recordings = self._opener.recordings
        # A refusal's recording has as much of these as was known by then.
        http_request: RecordedRequest | None = None
        asked: Asked | None = None
        served: ServedModel | None = None

        def prepare() -> Prepared:
            nonlocal asked, served
            exchange = read()
            asked = Asked(exchange.request)
            served = self._catalog.find(exchange.request.model)
            self._opener.refuse_leaks(exchange.request, served)
            style = replace(exchange.style, model=served.answers_as(exchange.request.model))
            exchange = replace(exchange, style=style)
            prompt = served.model.prepare(replace(exchange.request, caller=caller))
            record = None
            if exchange.store and isinstance(read, RequestReader):
                chain, own = read.split(exchange)
                record = NewRecord.of(id, own, prompt, caller, chain)
            return Prepared(
                id=id,
                served=served,
                style=style,
                prompt=prompt,
                new=record,
                transient=exchange.transient,
                http_request=http_request,
            )

        try:
            async with self._intake.body(request) as body:
                http_request = recordings.request(path_as_sent(request.scope), body) if recordings else None
                read, size = await self._reader(adapter, body, caller)
                return await self._intake.run(prepare, size)
        except Exception as error:
            if recordings and not isinstance(error, ClientDisconnect):
                recorder = recordings.recorder(http_request)
                labels = labels_of(request.state.request_id, caller, served)
                recorder.describe(served.model.dialect if served else "plain", asked, id=id, labels=labels)
                await recordings.save_refusal(id, recorder, error)
            raise

    async def _reader(
        self, adapter: Adapter, body: bytes, caller: str
    ) -> tuple[Callable[..., Exchange], int]:
        """A blocking function that reads the request, and the size of what it will read."""
        if adapter is RESPONSES:
            read = await reader_for(body, self._stored, caller, self._settings.max_request_bytes)
            return read, read.size
        return partial(adapter.read, body), len(body)

    async def _answer(self, adapter: Adapter, prepared: Prepared, request: Request, client: Client) -> None:
        id, prompt = prepared.id, prepared.prompt
        created = prepared.new.record.created if prepared.new else int(time.time())
        writers = adapter.writers(
            prepared.style, id=id, created=created, input_tokens=prompt.tokens, prompt_ids=prompt.ids
        )
        choices = Choices(writers)
        open_stream = partial(self._opener.open, request_id=request.state.request_id, headers=request.headers)
        # Leaving this block, as a disconnect does, cancels the streams.
        async with AsyncExitStack() as owner:
            await choices.open(prepared, open_stream, owner)
            if prompt.request.stream:
                await choices.stream(client, id, self._settings.keep_alive)
            elif prepared.background:
                await client.reply(id, writers[0].whole([]))
            else:
                await client.reply(id, await choices.whole(adapter))


def _header_list(names: Iterable[str]) -> str:
    text = ", ".join(quote(name, safe="[]:/$@", errors="replace") for name in names)
    if len(text) > _MAX_HEADER_CHARACTERS:
        return text[:_MAX_HEADER_CHARACTERS].rpartition(", ")[0] + ", ..."
    return text
