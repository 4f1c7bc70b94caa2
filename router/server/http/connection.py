"""Limits on a connection that apply before the app sees a request, which uvicorn lacks.

uvicorn takes a protocol class as its `http` option. This one overrides only the callbacks that
`asyncio.Protocol` and httptools document, and leaves all of HTTP to uvicorn.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 * 1024
# The app answers a late body with 408. This is how much longer the connection then gets.
_BODY_MARGIN_SECONDS = 5


def limited_protocol(timeout: float, transports: set[asyncio.Transport]) -> type[asyncio.Protocol]:
    """A protocol that drops a client whose headers take over `timeout` seconds, or never end.

    It keeps the transports of all open connections in `transports`.
    """

    class LimitedProtocol(HttpToolsProtocol):
        _drop_timer: asyncio.TimerHandle | None = None
        _wants_headers = True
        _header_bytes = 0

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._client = transport
            transports.add(transport)
            self._drop_after(timeout)

        def connection_lost(self, exc: Exception | None) -> None:
            transports.discard(self._client)
            self._drop_after(None)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            if self._wants_headers:
                self._header_bytes += len(data)
                if self._drop_timer is None:
                    self._drop_after(timeout)
            super().data_received(data)
            # Had the headers ended in this data, the count would be back at 0.
            if self._header_bytes > MAX_HEADER_BYTES:
                self._client.abort()

        def on_headers_complete(self) -> None:
            self._wants_headers, self._header_bytes = False, 0
            # A request that is refused before its body is read has nobody else to time that body.
            self._drop_after(timeout + _BODY_MARGIN_SECONDS)
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._wants_headers = True
            self._drop_after(None)
            super().on_message_complete()

        def _drop_after(self, seconds: float | None) -> None:
            if self._drop_timer is not None:
                self._drop_timer.cancel()
            loop = asyncio.get_running_loop()
            self._drop_timer = None if seconds is None else loop.call_later(seconds, self._client.abort)

    return LimitedProtocol
