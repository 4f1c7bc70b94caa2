"""Taking a request in: its body within the limits, and its preparation off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
from anyio import to_thread
from starlette.datastructures import Headers
from starlette.requests import Request

from thinkroute.router.server.http.compression import ENCODINGS, expand
from thinkroute.router.server.http.errors import HttpError
from thinkroute.router.server.settings import Settings

T = TypeVar("T")

_LARGE_BYTES = 256 * 1024
_HUGE_BYTES = 4 << 20
# Some chat templates take many seconds for a long conversation. After this time, such a request stops
# holding up those that wait behind it, unless `_MAX_THREADS` are busy.
_TURN_SECONDS = 1.0
_MAX_THREADS = 8


class _Lane:
    """Runs blocking work in threads, two pieces at a time, not counting those that have had their turn."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(2)
        self._threads = anyio.CapacityLimiter(_MAX_THREADS)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._turns:
            running = asyncio.ensure_future(to_thread.run_sync(work, limiter=self._threads))
            try:
                await asyncio.wait([running], timeout=_TURN_SECONDS)
            except asyncio.CancelledError:
                running.cancel()
                raise
        return await running


class Intake:
    def __init__(self, settings: Settings) -> None:
        self._max_bytes = settings.max_request_bytes
        self._max_pending = max(settings.max_pending_bytes, settings.max_request_bytes)
        self._timeout = settings.client_timeout
        self._pending = 0
        # Each busy thread competes with the event loop for the GIL, so there are few. Large
        # requests have their own, so that a small one never waits behind them.
        self._small, self._large = _Lane(), _Lane()
        # Expanding has its own too, since its size is unknown until it is done.
        self._expanding = anyio.CapacityLimiter(2)

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """The request's body, expanded if it was compressed. It counts as pending until the block is left.

        Raises:
            HttpError: it is too large, stalled or badly compressed, or too many are pending.
        """
        encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
        if encoding != "identity" and encoding not in ENCODINGS:
            raise HttpError(415, "This server reads bodies compressed with one of gzip, deflate and zstd.")
        self._check_size(int(request.headers.get("content-length", 0)))
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._pending, held = self._pending + size - held, size
            self._check_size(size)
            self._check_pending()

        try:
            body = await self._join(await self._receive(request, hold))
            if not body and _offers_upgrade_with_body(request.headers):
                raise HttpError(
                    400,
                    "This app's host dropped the body because of the Upgrade header. "
                    "Set the client to HTTP/1.1, or run the host's uvicorn with --http h11.",
                )
            if encoding != "identity":
                limit = self._max_bytes + 1
                body = await to_thread.run_sync(expand, body, encoding, limit, limiter=self._expanding)
                hold(len(body))
            yield body
        finally:
            self._pending -= held

    async def run(self, work: Callable[[], T], size: int) -> T:
        """Run `work`, whose input has `size` bytes, in a thread."""
        return await (self._large if size > _LARGE_BYTES else self._small).run(work)

    async def _receive(self, request: Request, hold: Callable[[int], None]) -> list[bytes]:
        chunks, size = [], 0
        with anyio.move_on_after(self._timeout):
            async for chunk in request.stream():
                size += len(chunk)
                hold(size)
                chunks.append(chunk)
            return chunks
        raise HttpError(408, f"The body didn't arrive within {self._timeout:g} seconds (--client-timeout).")

    async def _join(self, chunks: list[bytes]) -> bytes:
        if sum(map(len, chunks)) < _HUGE_BYTES:
            return b"".join(chunks)
        # So large a copy would hold up the event loop. In a thread it doesn't, as it releases the GIL.
        return await to_thread.run_sync(b"".join, chunks, limiter=self._expanding)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HttpError(
                413, f"The request body is larger than {self._max_bytes} bytes (--max-request-bytes)."
            )

    def _check_pending(self) -> None:
        if self._pending > self._max_pending:
            raise HttpError(
                429,
                f"Requests of {self._max_pending} bytes are already waiting to be prepared "
                "(--max-pending-bytes). Try again shortly.",
            )


def _offers_upgrade_with_body(headers: Headers) -> bool:
    """uvicorn's default parser takes such a body for the new protocol. `serve` uses another parser."""
    return "upgrade" in headers and (
        "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0
    )
