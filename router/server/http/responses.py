"""Writing a reply that takes time: its event stream, its keep-alives, and the client's disconnect."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from time import monotonic

import anyio
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from thinkroute.router.adapters import Reply, Writer, sse
from thinkroute.schemas import Event, Finished, ThinkrouteError

STREAM_ID = "x-stream-id"
IGNORED_FIELDS = "x-ignored-fields"
TEMPLATE_FALLBACKS = "x-template-fallbacks"
KEEP_ALIVE = b": keep-alive\n\n"

_SSE_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    # nginx would otherwise hold the frames back until its buffer fills.
    "x-accel-buffering": "no",
}


def respond(reply: Reply | bytes, headers: dict[str, str] | None = None) -> Response:
    status, body = (200, reply) if isinstance(reply, bytes) else reply
    return Response(body, status, headers, "application/json")


class Client:
    """Writes one response: a whole reply, or an event stream."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, keep_alive: float, headers: dict[str, str]
    ) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._keep_alive = keep_alive
        self._headers = headers

    async def reply(self, id: str, reply: Reply) -> None:
        await respond(reply, {**self._headers, STREAM_ID: id})(self._scope, self._receive, self._send)

    async def begin(self, id: str, *writers: Writer) -> None:
        """Begin the event stream of the reply `id`, which has one writer for each choice."""
        await self.start_events({STREAM_ID: id})
        await self.write(b"".join(writer.start() for writer in writers))

    async def start_events(self, headers: dict[str, str]) -> None:
        raw = Headers(_SSE_HEADERS | self._headers | headers).raw
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": data})

    async def relay(self, batches: AsyncGenerator[list[Event], None], writer: Writer) -> Finished | None:
        """Write a stream's frames as they come. Its `Finished` is returned, for the caller to write."""
        send, feed, wrote = self._send, writer.feed, monotonic()
        async with aclosing(batches):
            async for batch in batches:
                if batch and type(batch[-1]) is Finished:
                    await self.write(b"".join(map(feed, batch[:-1])))
                    return batch[-1]
                data = feed(batch[0]) if len(batch) == 1 else b"".join(map(feed, batch))
                if not data:
                    # Events that have no frame, such as omitted thinking, are silence to the client.
                    if batch and monotonic() - wrote < self._keep_alive:
                        continue
                    data = writer.keep_alive()
                await send({"type": "http.response.body", "body": data, "more_body": True})
                wrote = monotonic()
        return None


class StreamingReply(Response):
    """Runs `work` for as long as the client stays, and cancels it the moment that the client leaves."""

    def __init__(
        self,
        work: Callable[[Client], Awaitable[None]],
        keep_alive: float,
        headers: dict[str, str] | None = None,
    ) -> None:
        self._work = work
        self._keep_alive = keep_alive
        self._extra_headers = headers or {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = None

        async def work() -> None:
            nonlocal failure
            try:
                await self._work(Client(scope, receive, send, self._keep_alive, self._extra_headers))
            except Exception as error:
                # Raised inside the task group, it would come out wrapped in an ExceptionGroup.
                failure = error
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            # The work gets a task of its own. In this one, each token would wake it through every
            # frame of the ASGI stack.
            tasks.start_soon(work)
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()
        if failure:
            raise failure


class Subscribers:
    """The event streams that only listen, and so wouldn't end with this server's own streams."""

    def __init__(self) -> None:
        self._scopes: set[anyio.CancelScope] = set()

    async def run(self, relay: Callable[[], Awaitable[bytes]]) -> bytes:
        """The last frames that `relay` returns, or an `error` frame if it fails or is dismissed."""
        cause = "This server is shutting down."
        with anyio.CancelScope() as scope:
            self._scopes.add(scope)
            try:
                return await relay()
            except ThinkrouteError as error:
                cause = str(error)
            finally:
                self._scopes.discard(scope)
        # The subscription has ended and the stream may not have, so there is no `Finished` to send.
        return sse.event("error", code="server_error", message=f"{cause} Reconnect to resume.", param=None)

    def dismiss(self) -> None:
        """End them all, for a shutdown."""
        for scope in self._scopes:
            scope.cancel()
