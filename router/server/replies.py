"""The routes that run the model, or count for it. The three APIs share them."""

import secrets
import time
from contextlib import AsyncExitStack
from functools import partial

import anyio
import msgspec
from anyio import to_thread
from anyio.abc import TaskGroup
from starlette.requests import Request
from starlette.responses import Response

from thinkroute.router import Router, Stream
from thinkroute.router.adapters import RESPONSES, Adapter, Exchange, Style
from thinkroute.router.engines import Model, Prompt, Recorder
from thinkroute.router.server.client import Attended, Client, respond
from thinkroute.router.server.intake import Intake
from thinkroute.router.server.logs import log
from thinkroute.router.server.settings import Settings
from thinkroute.router.server.storage.stored import Record, Stored
from thinkroute.schemas import Event, Options

# How long a reply waits for the engine to accept it. A refusal in that time has an HTTP status.
ACCEPT_SECONDS = 5.0


class Replies:
    def __init__(
        self, settings: Settings, router: Router, model: Model, stored: Stored, keepers: TaskGroup
    ) -> None:
        self._settings, self._router, self._model, self._stored = settings, router, model, stored
        self._keepers = keepers
        self._intake = Intake(settings)

    async def count(self, adapter: Adapter, request: Request) -> Response:
        async with self._intake.body(request) as body:
            read, size = await self._reader(adapter, body)
            tokens = await self._intake.run(lambda: self._model.count(read(counting=True).request), size)
        return respond(adapter.count(tokens))

    async def create(self, adapter: Adapter, request: Request) -> Response:
        id = adapter.id_prefix + secrets.token_hex(24)
        async with self._intake.body(request) as body:
            read, size = await self._reader(adapter, body)
            style, prompt, record = await self._intake.run(lambda: self._prepare(id, read()), size)
        return Attended(partial(self._answer, adapter, id, style, prompt, record), self._settings.keep_alive)

    async def _reader(self, adapter: Adapter, body: bytes) -> tuple[partial[Exchange], int]:
        """A blocking function that reads the request, and the size of what it will read."""
        if adapter is not RESPONSES or not (id := RESPONSES.previous_id(body)):
            return partial(adapter.read, body), len(body)
        if not (record := await self._stored.find(id)):
            return partial(adapter.read, body), len(body)
        events = await self._stored.events(record)

        def read(counting: bool = False) -> Exchange:
            previous = record.input(), record.writer().whole(events).body
            return RESPONSES.read(body, counting=counting, previous=previous)

        return partial(read), len(body) + len(record.items)

    def _prepare(self, id: str, exchange: Exchange) -> tuple[Style, Prompt, Record | None]:
        prompt = self._model.prepare(exchange.request)
        if not exchange.store:
            return exchange.style, prompt, None
        record = Record(
            id=id,
            created=int(time.time()),
            input_tokens=prompt.tokens,
            background=exchange.background,
            style=exchange.style,
            items=msgspec.Raw(msgspec.json.encode(exchange.items)),
        )
        return exchange.style, prompt, record

    async def _answer(
        self, adapter: Adapter, id: str, style: Style, prompt: Prompt, record: Record | None, client: Client
    ) -> None:
        background = record is not None and record.background
        created = record.created if record else int(time.time())
        writer = adapter.writer(style, id=id, created=created, input_tokens=prompt.tokens)
        stream, kept = await self._open(id, prompt, record, background)
        async with AsyncExitStack() as owner:
            if not background:
                await owner.enter_async_context(stream)
            # A client that has seen a response begin or end may ask any replica about it.
            await self._stored.shelf.mirrored(id)
            if prompt.request.stream:
                await client.begin(id, writer)
                ending = await client.relay(stream.events(), writer)
                await kept.wait()
                await client.end(ending)
            elif background:
                await client.reply(id, writer.whole([]))
            else:
                await stream.wait()
                await kept.wait()
                await client.reply(id, writer.whole(await _log_of(stream)))

    async def _open(
        self, id: str, prompt: Prompt, record: Record | None, background: bool
    ) -> tuple[Stream, anyio.Event]:
        """The stream, and an event that is set once it has ended and been stored and recorded."""
        recorder = Recorder() if self._settings.record else None
        if record:
            self._stored.begin(record)
        try:
            stream = await self._model.open(
                self._router,
                prompt,
                id=id,
                options=Options(stream_reasoning=prompt.request.stream or background),
                wait=0 if background else min(ACCEPT_SECONDS, self._settings.keep_alive),
                recorder=recorder,
            )
        except BaseException:
            if record:
                self._stored.shelf.drop(id)
            raise
        kept = anyio.Event()
        if record or recorder:
            self._keepers.start_soon(self._keep, stream, record, recorder, kept)
        else:
            kept.set()
        return stream, kept

    async def _keep(
        self, stream: Stream, record: Record | None, recorder: Recorder | None, kept: anyio.Event
    ) -> None:
        """This is no part of the request's task, which a disconnect cancels."""
        finished = await stream.wait()
        try:
            if record:
                self._stored.end(record, await _log_of(stream))
                await self._stored.shelf.mirrored(stream.id)
            if recorder and self._settings.record:
                await to_thread.run_sync(
                    recorder.save, self._settings.record / f"{stream.id}.jsonl", finished
                )
        except Exception as error:
            # A full disk must fail neither this reply nor, through the task group, the server.
            log.error("stream not kept", id=stream.id, exc_info=error)
        finally:
            kept.set()


async def _log_of(stream: Stream) -> list[Event]:
    return [event async for batch in stream.events().batches() for event in batch]
