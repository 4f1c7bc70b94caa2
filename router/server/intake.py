"""Taking a request in: its body within the limits, and its preparation off the event loop."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
from anyio import to_thread
from starlette.requests import Request

from thinkroute.router.server.errors import Refused
from thinkroute.router.server.settings import Settings

T = TypeVar("T")

_LARGE_BYTES = 256 * 1024


class Intake:
    def __init__(self, settings: Settings) -> None:
        self._max_bytes = settings.max_request_bytes
        self._max_pending = max(settings.max_pending_bytes, settings.max_request_bytes)
        self._timeout = settings.client_timeout
        self._pending = 0
        # Each busy thread competes with the event loop for the GIL, so there are few. Large
        # requests have their own, so that a small one never waits behind them.
        self._small, self._large = anyio.CapacityLimiter(2), anyio.CapacityLimiter(2)

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """The request's body, which counts as pending until the block is left.

        Raises:
            Refused: it is too large, compressed or stalled, or too many are pending.
        """
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refused(415, "This server doesn't read compressed bodies. Leave Content-Encoding out.")
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            with anyio.move_on_after(self._timeout) as patience:
                async for chunk in request.stream():
                    size += len(chunk)
                    self._pending += len(chunk)
                    self._check_size(size)
                    if self._pending > self._max_pending:
                        raise Refused(
                            429,
                            f"Requests of {self._max_pending} bytes are already waiting to be prepared "
                            "(--max-pending-bytes). Try again shortly.",
                        )
                    chunks.append(chunk)
            if patience.cancelled_caught:
                raise Refused(
                    408, f"The body didn't arrive within {self._timeout:g} seconds (--client-timeout)."
                )
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._pending -= size

    async def run(self, work: Callable[[], T], size: int) -> T:
        """Run `work`, whose input has `size` bytes, in a thread."""
        return await to_thread.run_sync(work, limiter=self._large if size > _LARGE_BYTES else self._small)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise Refused(
                413, f"The request body is larger than {self._max_bytes} bytes (--max-request-bytes)."
            )
