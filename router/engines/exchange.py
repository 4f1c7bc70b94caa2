"""One streamed request to an upstream, from sending it to its last item. Both protocols go through here."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from thinkroute.actors.loop import running_loop
from thinkroute.actors.timer import IdleTimer
from thinkroute.router.engines.base import EngineLost, Offer
from thinkroute.router.engines.connection import Connection, read_at_most, salvage
from thinkroute.router.engines.refusals import Refusal, parse_error_body
from thinkroute.router.engines.replies import ReplyReader
from thinkroute.router.engines.sse import EventReader
from thinkroute.schemas import EngineError, Item

if TYPE_CHECKING:
    from aiohttp import ClientResponse

MAX_ERROR_BYTES = 1 << 20
_END_SECONDS = 0.02
_ACCEPTED = ""


class Refused(Exception):
    """The upstream refused a request before any output. It may take an amended one."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Exchange:
    """`timeout` is the longest silence, in seconds, after which the upstream counts as stalled."""

    def __init__(
        self, connection: Connection, reader: ReplyReader, timeout: float, offer: Offer | None
    ) -> None:
        self._connection = connection
        self._reader = reader
        self._timeout = timeout
        self._offer = offer
        self._is_stalled = False

    async def start(self, route: str, body: Any, headers: Mapping[str, str]) -> AsyncGenerator[Item, None]:
        """The reply's items, once the first has come. Until then, a refusal may still come in the stream.

        The caller must close the generator, which aborts the request.

        Raises:
            Refused, EngineError
        """
        items = self._items(await self._post(route, body, headers))
        await anext(items)
        return items

    async def _post(self, route: str, body: Any, headers: Mapping[str, str]) -> "ClientResponse":
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._connection.send(route, body, headers)
                if response.status == 200:
                    return response
                async with response:
                    error = await read_at_most(response.content, MAX_ERROR_BYTES)
        except TimeoutError:
            raise self._stall_error() from None
        raise Refused(parse_error_body(error, response.status, self._connection.redact))

    async def _items(self, response: "ClientResponse") -> AsyncGenerator[Item, None]:
        """The reply's items, after one empty item that `start` takes as the sign of acceptance."""
        from thinkroute.router.engines.shortcut import shortcut  # It needs aiohttp, which is an extra.

        reader, offer, content, events = self._reader, self._offer, response.content, EventReader()
        accepted = broken = False
        first = b""
        # Unlike aiohttp's read timeout, this sets no timer for each token.
        timer = IdleTimer(running_loop(), self._timeout, lambda: self._give_up(response))

        def take(piece: bytes) -> bool:
            timer.touch()
            if offer and (event := events.lone_event(piece)) and (token := reader.lone_id(event)) is not None:
                return offer(token)
            return False

        try:
            with shortcut(content, take) if offer else nullcontext():
                while not (reader.done or broken):
                    try:
                        data = await content.readany()
                    except Exception:
                        data, broken = salvage(content), True
                    if not data:
                        break
                    first = first or data
                    timer.touch()
                    for item in reader.read(events.feed(data)):
                        if not accepted:
                            accepted = True
                            yield _ACCEPTED
                        yield item
                if reader.done and not content.is_eof():
                    # The connection can serve another request only once the body has ended too.
                    with suppress(Exception):
                        async with asyncio.timeout(_END_SECONDS):
                            await content.wait_eof()
        finally:
            timer.cancel()
            # Closing the connection tells any server to stop. If the body has ended, the pool has it already.
            response.close()

        # Some servers answer an error with a 200 and plain JSON, in place of events.
        error = first if first.startswith(b"{") else reader.error
        refusal = parse_error_body(error, None, self._connection.redact) if error else None
        if refusal and not accepted:
            raise Refused(refusal)
        if accepted:
            for item in reader.flush():
                yield item
        if refusal:
            raise refusal.failure()
        try:
            end = reader.ending()
        except EngineError as failure:
            if self._is_stalled:
                raise self._stall_error() from None
            if not accepted and reader.continuable and isinstance(failure, EngineLost):
                yield _ACCEPTED  # It took the job and died over the prompt, which is no refusal.
            raise
        if not accepted:
            for item in (_ACCEPTED, *reader.flush()):
                yield item
        yield end

    def _give_up(self, response: "ClientResponse") -> None:
        self._is_stalled = True
        response.close()

    def _stall_error(self) -> EngineError:
        return EngineError(f"The upstream engine stalled: it sent nothing for {self._timeout:g} seconds.")
