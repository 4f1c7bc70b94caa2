"""The routes about a response or a stream that exists already, here or on another replica.

What belongs to another key gets the same 404 as what doesn't exist.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial

import anyio
from anyio import to_thread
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
from thinkroute.router.server.storage.records import Record, unpack
from thinkroute.router.server.storage.responses import StoredResponses, belongs
from thinkroute.router.server.streams import HIDDEN_REASONING, TRANSIENT
from thinkroute.schemas import (
    Finished,
    InvalidRequest,
    ReasoningChunk,
    ReasoningRetracted,
    StreamNotFound,
    Tokens,
)

# How long a cancellation waits to hear that the replica that owns the stream has acted.
CANCEL_SECONDS = 15.0
# How long a stream that isn't known may yet turn up from another replica.
MIRROR_SECONDS = 2.0
_POLL_SECONDS = 0.05
# `Tokens` of every part count: one token can hold both the end of a thought and what follows it.
_SHOW_REASONING = (ReasoningChunk, ReasoningRetracted, Tokens)
_NO_STREAM = "No stream has that id. A finished stream is kept only for a while."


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
        labels = await self._labels(id, request.state.caller)
        if labels is None or not (
            request.state.admin or belongs(labels.get("key", ""), request.state.caller)
        ):
            raise HttpError(404, _NO_STREAM)
        if after and await self._router.status(id) == "finished":
            length, last = await self._ending(id)
            # A client may have heard more from an owner that was lost than was mirrored, but not the end.
            if after == length and last.cause != "owner_lost":
                return Response(status_code=204)  # the one answer that stops an EventSource from reconnecting
            after = min(after, length - 1)
        hides = _has(labels, HIDDEN_REASONING) and not request.state.admin
        send = partial(self._send_events, id, after, _SHOW_REASONING if hides else ())
        return StreamingReply(partial(self._follow, send), self._keep_alive)

    async def response(self, request: Request) -> Response:
        record = await self._record(request)
        if request.method == "DELETE":
            await self._stored.delete(record)
            return respond(RESPONSES.deleted(record.id))
        is_streamed = _flag("stream", request.query_params.get("stream"))
        after = _count("starting_after", request.query_params.get("starting_after"), least=-1)
        found = await self._stored.current(record)
        if not is_streamed:
            return respond(found.body())
        send = partial(self._send_response, found.record, record.writer(-1 if after is None else after))
        return StreamingReply(partial(self._follow, send), self._keep_alive)

    async def cancel(self, request: Request) -> Response:
        record = await self._record(request)
        if not record.background:
            raise InvalidRequest("Only a background response can be cancelled. Close any other's connection.")
        if not record.ended:
            with suppress(StreamNotFound):
                await self._router.cancel(record.id)
        with anyio.move_on_after(CANCEL_SECONDS):
            while not (found := await self._stored.current(await self._record(request))).record.ended:
                await anyio.sleep(_POLL_SECONDS)
            return respond(found.body())
        raise HttpError(
            503, "The replica that runs this response hasn't confirmed its cancellation. Try again."
        )

    async def input_items(self, request: Request) -> Response:
        record, query = await self._record(request), request.query_params
        limit = _count("limit", query.get("limit"))
        if (history := await self._stored.history(record)) is None:
            raise HttpError(404, "The earlier turns of that response are no longer stored.")
        lists = [*(link.items for link in history), record.items]
        page = partial(
            RESPONSES.input_items,
            id=record.id,
            after=query.get("after"),
            limit=20 if limit is None else limit,
            order=query.get("order", "desc"),
            referable=record.referable,
        )
        return respond(await to_thread.run_sync(lambda: page(unpack(*lists))))

    async def _record(self, request: Request) -> Record:
        return await self._stored.require(request.path_params["id"], request.state.caller)

    async def _labels(self, id: str, caller: str) -> Mapping[str, str] | None:
        """A stream's labels, if it exists. A log reaches the store only a moment after its stream opens."""
        deadline = anyio.current_time() + (MIRROR_SECONDS if self._router.store else 0)
        while True:
            labels = await self._router.labels(id)
            may_be_stored = id.startswith(RESPONSES.id_prefix) and not _has(labels, TRANSIENT)
            if may_be_stored and await self._stored.is_deleted(id):
                return None
            if labels is not None:
                return labels
            if anyio.current_time() >= deadline:
                break
            await anyio.sleep(_POLL_SECONDS)
        if may_be_stored and (record := await self._stored.find(id, caller)) and not record.ended:
            raise HttpError(503, "That stream's log hasn't reached Redis yet. Try again.")
        return None

    async def _ending(self, id: str) -> tuple[int, Finished]:
        """A finished stream's last event, and its position."""
        subscription = self._router.subscribe(id)
        with suppress(StreamNotFound):
            async for batch in subscription.batches():
                if isinstance(last := batch[-1], Finished):
                    return subscription.position, last
        raise HttpError(404, _NO_STREAM)

    async def _follow(self, send: Callable[[Client], Awaitable[bytes]], client: Client) -> None:
        """Run `send`, which returns the last frames, until it is done, fails or is dismissed."""
        await client.end(await self._subscribers.run(partial(send, client)))

    async def _send_response(self, record: Record, writer: Writer, client: Client) -> bytes:
        await client.begin(record.id, writer)
        finished = await client.relay(self._stored.follow(record, self._keep_alive), writer)
        return writer.feed(finished) if finished else b""

    async def _send_events(self, id: str, after: int, hidden: tuple[type, ...], client: Client) -> bytes:
        await client.start_events({STREAM_ID: id})
        subscription = self._router.subscribe(id, after=after)
        async with aclosing(subscription.batches(keepalive=self._keep_alive)) as batches:
            async for batch in batches:
                numbered = enumerate(batch, subscription.position - len(batch) + 1)
                frames = [frame(one.type, one, id=at) for at, one in numbered if not isinstance(one, hidden)]
                await client.write(b"".join(frames) or KEEP_ALIVE)
        return b""


def _has(labels: Mapping[str, str] | None, wanted: Mapping[str, str]) -> bool:
    return labels is not None and wanted.items() <= labels.items()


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
