"""Writes the frames of all replies from one callback, without waking a task for each token.

To wake a reply's task costs more than to make the token's frame. So a reply that has new events only joins a
list, and after the event loop has read its sockets, one callback writes to every client on that list.

That calls ASGI's `send` outside any task, which uvicorn allows but a host's middleware might not. So only
`thinkroute serve` has an outbox. Without one, each reply's task writes the same frames.
"""

import asyncio
import types
from collections.abc import Awaitable, Generator
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from thinkroute.actors.bus import Bus
from thinkroute.actors.timer import IdleTimer
from thinkroute.router.adapters import Writer

OUTBOX = "thinkroute.outbox"
"""The key in a request's scope."""


class Outbox:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._loop = asyncio.get_running_loop()
        self._due: list[_Reply] = []

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """The app, with this outbox in each request's scope."""
        scope[OUTBOX] = self
        return self._app(scope, receive, send)

    async def relay(self, bus: Bus, writer: Writer, send: Send, keep_alive: float) -> int:
        """Write a stream's frames until it ends or the client lags. Returns how many events were written."""
        reply = _Reply(bus, writer, send, keep_alive)
        due, handed_back = self._due, reply.handed_back

        def notify() -> bool:
            if not due:
                self._loop.call_soon(self._flush)
            due.append(reply)
            return not (bus.closed or handed_back.done())

        if notify():
            bus.listen(notify)
        try:
            if unfinished := await handed_back:
                await unfinished
        finally:
            reply.silence.cancel()
        return reply.position

    def _flush(self) -> None:
        for reply in self._due:
            reply.write()
        self._due.clear()


class _Reply:
    """One reply, for as long as the outbox writes it."""

    __slots__ = ("_bus", "_send", "_writer", "handed_back", "position", "silence")

    def __init__(self, bus: Bus, writer: Writer, send: Send, keep_alive: float) -> None:
        self._bus, self._writer, self._send = bus, writer, send
        self.position = 0
        self.silence = IdleTimer(bus.loop, keep_alive, lambda: self.write(is_silent=True))
        self.handed_back: asyncio.Future[Awaitable[None] | None] = asyncio.Future()
        """Done once the reply's task must take over. Its result is a write that had to wait, if one did."""

    def write(self, is_silent: bool = False) -> None:
        """Send the frames of the new events. This never raises, as other replies are written next."""
        if self.handed_back.done():
            return
        if self._bus.closed:
            return self.handed_back.set_result(None)
        events, feed = self._bus.events[self.position :], self._writer.feed
        self.position += len(events)
        try:
            data = feed(events[0]) if len(events) == 1 else b"".join(map(feed, events))
            # Events that have no frame, such as omitted thinking, are silence to the client.
            if not data and not (is_silent and (data := self._writer.keep_alive())):
                return
            self.silence.touch()
            steps = self._send({"type": "http.response.body", "body": data, "more_body": True}).__await__()
            for awaited in steps:
                return self.handed_back.set_result(_resume(awaited, steps))
        except Exception as error:
            self.handed_back.set_exception(error)


@types.coroutine
def _resume(awaited: object, steps: Generator[Any, Any, None]) -> Generator[Any, Any, None]:
    """Continue a coroutine that has been run up to its first wait."""
    yield awaited
    yield from steps
