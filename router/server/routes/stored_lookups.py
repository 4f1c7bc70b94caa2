"""The routes about a stream that exists already, here or on another replica."""

from contextlib import suppress
from functools import partial

import anyio
from anyio.lowlevel import checkpoint
from starlette.requests import Request
from starlette.responses import Response

from thinkroute.router import Router
from thinkroute.router.adapters import RESPONSES
from thinkroute.router.adapters.sse import event as sse_event
from thinkroute.router.adapters.sse import frame
from thinkroute.router.server.client import Attended, Client, Frames, respond
from thinkroute.router.server.errors import Refused
from thinkroute.router.server.storage.stored import Record, Stored
from thinkroute.schemas import Event, InvalidRequest, StoreError, StreamNotFound

# How long a cancellation waits to hear that the replica that owns the stream has acted.
CANCEL_SECONDS = 15.0
_REPLAY_BATCH = 1024


class EventFrames:
    """Our own events as SSE. A frame's id is the number of events up to it, so it resumes the stream."""

    def __init__(self, after: int) -> None:
        self._number = after

    def start(self) -> bytes:
        return b""

    def feed(self, event: Event) -> bytes:
        self._number += 1
        return frame(event.type, event, id=self._number)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"


class Lookups:
    def __init__(self, router: Router, stored: Stored, keep_alive: float) -> None:
        self._router, self._stored, self._keep_alive = router, stored, keep_alive
        self._following: set[anyio.CancelScope] = set()

    async def events(self, request: Request) -> Response:
        id = request.path_params["id"]
        # A browser's EventSource reconnects to the same URL, so the header must win.
        after = _count("Last-Event-ID", request.headers.get("last-event-id"))
        if after is None:
            after = _count("after", request.query_params.get("after")) or 0
        status = await self._router.status(id)
        if status is None:
            raise Refused(404, "No stream has that id. A finished stream is kept only for a while.")
        if status == "finished" and after and after >= len(events := await self._router.snapshot(id)):
            if after == len(events):
                return Response(status_code=204)  # the one answer that stops an EventSource from reconnecting
            # The client heard more from an owner that has died than was mirrored, but not the end.
            return Attended(partial(_replay, id, events[-1:], EventFrames(len(events) - 1)), self._keep_alive)
        return Attended(partial(self._follow, id, after, EventFrames(after)), self._keep_alive)

    async def response(self, request: Request) -> Response:
        record = await self._record(request)
        if request.method == "DELETE":
            self._stored.shelf.delete(record.id)
            if not record.ended:
                with suppress(StreamNotFound):
                    await self._router.cancel(record.id)
            await self._stored.shelf.mirrored(record.id)
            return respond(RESPONSES.deleted(record.id))
        if not _flag("stream", request.query_params.get("stream")):
            return respond(record.writer().whole(await self._stored.events(record)))
        after = _count("starting_after", request.query_params.get("starting_after"), least=-1)
        writer = record.writer(-1 if after is None else after)
        if record.ended or await self._router.status(record.id) is None:
            work = partial(_replay, record.id, await self._stored.events(record), writer)
        else:
            work = partial(self._follow, record.id, 0, writer)
        return Attended(work, self._keep_alive)

    async def cancel(self, request: Request) -> Response:
        record = await self._record(request)
        if not record.background:
            raise InvalidRequest("Only a background response can be cancelled. Close any other's connection.")
        if not record.ended:
            with suppress(StreamNotFound), anyio.move_on_after(CANCEL_SECONDS):
                await self._router.cancel(record.id)
                return respond(record.writer().whole([e async for e in self._router.subscribe(record.id)]))
        return respond(record.writer().whole(await self._stored.events(record)))

    async def input_items(self, request: Request) -> Response:
        record, query = await self._record(request), request.query_params
        limit = _count("limit", query.get("limit"))
        return respond(
            RESPONSES.input_items(
                record.input(),
                id=record.id,
                after=query.get("after"),
                limit=20 if limit is None else limit,
                order=query.get("order", "desc"),
            )
        )

    def dismiss(self) -> None:
        """On shutdown, end the responses that follow other replicas' streams. Those streams go on."""
        for scope in self._following:
            scope.cancel()

    async def _record(self, request: Request) -> Record:
        if record := await self._stored.find(request.path_params["id"]):
            return record
        raise Refused(404, "No response has that id. It has expired, was deleted or wasn't stored.")

    async def _follow(self, id: str, after: int, frames: Frames, client: Client) -> None:
        await client.begin(id, frames)
        ending = _interruption("This server is shutting down.")
        with anyio.CancelScope() as scope:
            self._following.add(scope)
            try:
                ending = await client.relay(self._router.subscribe(id, after=after), frames)
            except (StoreError, StreamNotFound) as error:
                ending = _interruption(str(error))
            finally:
                self._following.discard(scope)
        await client.end(ending)


def _interruption(cause: str) -> bytes:
    """The subscription ends, and not the stream, so there is no `Finished` to send."""
    return sse_event("error", code="server_error", message=f"{cause} Reconnect to resume.", param=None)


async def _replay(id: str, events: list[Event], frames: Frames, client: Client) -> None:
    await client.begin(id, frames)
    for start in range(0, len(events), _REPLAY_BATCH):
        await client.write(b"".join(map(frames.feed, events[start : start + _REPLAY_BATCH])))
        await checkpoint()
    await client.end()


def _count(name: str, text: str | None, least: int = 0) -> int | None:
    if not text:
        return None
    with suppress(ValueError):
        if least <= int(text) < 2**53:
            return int(text)
    raise InvalidRequest(f"{name} must be a whole number, {least} or more.", param=name)


def _flag(name: str, text: str | None) -> bool:
    if text and text.lower() not in ("true", "false", "1", "0"):
        raise InvalidRequest(f"{name} must be true or false.", param=name)
    return (text or "").lower() in ("true", "1")
