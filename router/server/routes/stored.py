"""The routes about a response or a stream that exists already, here or on another replica.

What belongs to another key gets the same 404 as what doesn't exist.
"""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

import anyio
from anyio import to_thread
from anyio.lowlevel import checkpoint
from starlette.requests import Request
from starlette.responses import Response

from thinkroute.router import Router
from thinkroute.router.adapters import RESPONSES, Writer
from thinkroute.router.adapters.sse import frame
from thinkroute.router.server.http.errors import HttpError
from thinkroute.router.server.http.responses import (
    KEEP_ALIVE,
    STREAM_ID,
    Client,
    StreamingReply,
    Subscribers,
    respond,
)
from thinkroute.router.server.storage.records import Record
from thinkroute.router.server.storage.responses import StoredResponses, belongs
from thinkroute.router.server.streams import HIDDEN_REASONING
from thinkroute.schemas import Event, InvalidRequest, ReasoningChunk, ReasoningRetracted, StreamNotFound

# How long a cancellation waits to hear that the replica that owns the stream has acted.
CANCEL_SECONDS = 15.0
_REPLAY_BATCH = 1024
_NO_STREAM = "No stream has that id. A finished stream is kept only for a while."
_NO_RESPONSE = "No response has that id. It has expired, was deleted or wasn't stored."


class StoredRoutes:
    def __init__(
        self, router: Router, stored: StoredResponses, keep_alive: float, subscribers: Subscribers
    ) -> None:
        self._router, self._stored, self._keep_alive = router, stored, keep_alive
        self._subscribers = subscribers

    async def events(self, request: Request) -> Response:
        """A stream's own events. A frame's id is its event's position, so it resumes the stream."""
        id = request.path_params["id"]
        # A browser's EventSource reconnects to the same URL, so the header must win.
        after = _count("Last-Event-ID", request.headers.get("last-event-id"))
        if after is None:
            after = _count("after", request.query_params.get("after")) or 0
        labels = None if await self._stored.is_deleted(id) else await self._router.labels(id)
        if labels is None or not (
            request.state.admin or belongs(labels.get("key", ""), request.state.caller)
        ):
            raise HttpError(404, _NO_STREAM)
        if after and await self._router.status(id) == "finished":
            length = await self._length(id)
            if after == length:
                return Response(status_code=204)  # the one answer that stops an EventSource from reconnecting
            # A client may have heard more from an owner that has died than was mirrored, but not the end.
            after = min(after, length - 1)
        hides = HIDDEN_REASONING.items() <= labels.items() and not request.state.admin
        send = partial(self._send_events, id, after, (ReasoningChunk, ReasoningRetracted) if hides else ())
        return StreamingReply(partial(self._follow, send), self._keep_alive)

    async def response(self, request: Request) -> Response:
        record = await self._record(request)
        if request.method == "DELETE":
            await self._stored.delete(record)
            return respond(RESPONSES.deleted(record.id))
        if not _flag("stream", request.query_params.get("stream")):
            return respond(record.writer().stored(await self._stored.events(record)))
        after = _count("starting_after", request.query_params.get("starting_after"), least=-1)
        writer = record.writer(-1 if after is None else after)
        if record.ended or await self._router.status(record.id) != "open":
            work = partial(_replay, record.id, await self._stored.events(record), writer)
        else:
            work = partial(self._follow, partial(self._send_response, record.id, writer))
        return StreamingReply(work, self._keep_alive)

    async def cancel(self, request: Request) -> Response:
        record = await self._record(request)
        if not record.background:
            raise InvalidRequest("Only a background response can be cancelled. Close any other's connection.")
        if not record.ended:
            with suppress(StreamNotFound), anyio.move_on_after(CANCEL_SECONDS):
                await self._router.cancel(record.id)
                return respond(record.writer().stored([e async for e in self._router.subscribe(record.id)]))
        return respond(record.writer().stored(await self._stored.events(record)))

    async def input_items(self, request: Request) -> Response:
        record, query = await self._record(request), request.query_params
        limit = _count("limit", query.get("limit"))
        if (items := await self._stored.input(record)) is None:
            raise HttpError(404, "The earlier turns of that response are no longer stored.")
        page = partial(
            RESPONSES.input_items,
            id=record.id,
            after=query.get("after"),
            limit=20 if limit is None else limit,
            order=query.get("order", "desc"),
            referable=record.referable,
        )
        return respond(await to_thread.run_sync(page, items))

    async def _record(self, request: Request) -> Record:
        if record := await self._stored.find(request.path_params["id"], request.state.caller):
            return record
        raise HttpError(404, _NO_RESPONSE)

    async def _length(self, id: str) -> int:
        """The position of a finished stream's last event."""
        subscription = self._router.subscribe(id)
        try:
            async for _ in subscription.batches():
                pass
        except StreamNotFound:
            raise HttpError(404, _NO_STREAM) from None
        return subscription.position

    async def _follow(self, send: Callable[[Client], Awaitable[bytes]], client: Client) -> None:
        """Run `send`, which returns the last frames, until it is done, fails or is dismissed."""
        await client.end(await self._subscribers.run(partial(send, client)))

    async def _send_response(self, id: str, writer: Writer, client: Client) -> bytes:
        await client.begin(id, writer)
        return await client.relay(self._router.subscribe(id), writer)

    async def _send_events(self, id: str, after: int, hidden: tuple[type, ...], client: Client) -> bytes:
        await client.start_events({STREAM_ID: id})
        subscription = self._router.subscribe(id, after=after)
        async with aclosing(subscription.batches(keepalive=self._keep_alive)) as batches:
            async for batch in batches:
                numbered = enumerate(batch, subscription.position - len(batch) + 1)
                frames = [frame(one.type, one, id=at) for at, one in numbered if not isinstance(one, hidden)]
                await client.write(b"".join(frames) or KEEP_ALIVE)
        return b""


async def _replay(id: str, events: list[Event], writer: Writer, client: Client) -> None:
    await client.begin(id, writer)
    for start in range(0, len(events), _REPLAY_BATCH):
        await client.write(b"".join(map(writer.feed, events[start : start + _REPLAY_BATCH])))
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
