"""What uvicorn's connections lack: a time limit on headers, and seeing a client that pipelines leave.

uvicorn takes a protocol class as its `http` option. This one overrides only the callbacks of
`asyncio.Protocol`, learns from ASGI messages how far a request has come, and leaves all of HTTP to uvicorn.

Its parser is h11. uvicorn's default, httptools, drops the body of a request that offers `Upgrade: h2c`,
as Java's `HttpClient` does.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any

import h11
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HEADER_BYTES = 64 * 1024
MAX_PIPELINED_BYTES = 1 << 20
"""Of all that one connection sends while it waits for replies. Past this it is closed after the reply, which
tells an HTTP client to send its unanswered requests again."""

# h11 takes time for each line, and a chunked body may have two for each of its bytes. So data with many lines
# is parsed a slice at a time, and other connections have their turns in between.
_MANY_LINES = 256
_SLICE_BYTES = 2048

_STATE_KEY = "thinkroute.connection"


class _ClientConnection(H11Protocol):
    """One client's connection. `limited_protocol` sets its limits, and the app must be `watched`."""

    _header_timeout: float
    _transports: set[asyncio.Transport]

    def __init__(self, *, app_state: dict[str, Any], **options: Any) -> None:
        # Each request's scope gets a copy of this state, which is how `watched` finds its connection.
        super().__init__(app_state={**app_state, _STATE_KEY: self}, **options)
        self._header_timer: asyncio.TimerHandle | None = None
        self._is_answering = False
        self._pipelined: list[bytes] | None = None
        """What has come since the request's last byte. `None` unless a whole request awaits its reply."""
        self._pipelined_bytes = 0
        self._unparsed = bytearray()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._client = transport
        self._transports.add(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transports.discard(self._client)
        self._stop_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._unparsed and data.count(b"\n") < _MANY_LINES:
            return self._parse(data)
        if not self._unparsed:
            asyncio.get_running_loop().call_soon(self._parse_slice)
        self._unparsed += data
        self._client.pause_reading()

    def _parse_slice(self) -> None:
        if self._client.is_closing():
            return
        data = bytes(self._unparsed[:_SLICE_BYTES])
        del self._unparsed[:_SLICE_BYTES]
        if self._unparsed:
            asyncio.get_running_loop().call_soon(self._parse_slice)
        else:
            self._client.resume_reading()
        self._parse(data)

    def _parse(self, data: bytes) -> None:
        if self._pipelined is not None:
            # Given the next request this early, uvicorn would stop reading, and so miss a disconnect.
            self._pipelined_bytes += len(data)
            if self._pipelined_bytes <= MAX_PIPELINED_BYTES:
                self._pipelined.append(data)
            return
        if not self._is_answering:
            # This also times the rest of a body whose request was refused before it was read.
            self._start_header_timer()
        try:
            super().data_received(data)
        except h11.LocalProtocolError:
            # uvicorn tried to answer broken HTTP with a 400, but the request's reply had already begun.
            self._client.close()

    async def answer(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Run `app` on a request whose headers have come."""

        async def watched_receive() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                self._pipelined = self._pipelined or []
            return message

        # This runs for every token, so it is a plain function and adds no coroutine.
        def watched_send(message: Message) -> Awaitable[None]:
            return send(message) if message.get("more_body") or "status" in message else send_last(message)

        async def send_last(message: Message) -> None:
            await send(message)
            self._reply_ended()

        self._is_answering = True
        self._stop_header_timer()
        await app(scope, watched_receive, watched_send)

    def _reply_ended(self) -> None:
        pipelined, self._pipelined, self._is_answering = self._pipelined, None, False
        if self._pipelined_bytes > MAX_PIPELINED_BYTES:
            self._client.close()
        elif pipelined and self._unparsed:
            self._unparsed[:0] = b"".join(pipelined)
        elif pipelined and not self._client.is_closing():
            self.data_received(b"".join(pipelined))

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            loop = asyncio.get_running_loop()
            self._header_timer = loop.call_later(self._header_timeout, self._client.abort)

    def _stop_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None


def limited_protocol(timeout: float, transports: set[asyncio.Transport]) -> type[asyncio.Protocol]:
    """A protocol that drops a client whose headers take over `timeout` seconds.

    It keeps the transports of all open connections in `transports`.
    """

    class LimitedProtocol(_ClientConnection):
        _header_timeout, _transports = timeout, transports

    return LimitedProtocol


def watched(app: ASGIApp) -> ASGIApp:
    """`app`, with each request run by its connection."""

    async def run(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        await scope["state"].pop(_STATE_KEY).answer(app, scope, receive, send)

    return run
