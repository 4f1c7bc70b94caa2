"""One streamed request to an upstream, from sending it to its last item. Both protocols go through here."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from thinkroute.router.engines.upstream.connection import Connection, read_at_most, salvage
from thinkroute.router.engines.upstream.health import Health, Wait
from thinkroute.router.engines.upstream.refusals import Refusal, parse_error_body
from thinkroute.router.engines.upstream.replies import ReplyReader
from thinkroute.router.engines.upstream.sse import EventReader, LineReader
from thinkroute.schemas import End, EngineError, EngineLost, Item

if TYPE_CHECKING:
    from aiohttp import ClientResponse

MAX_ERROR_BYTES = 1 << 20
# How long to wait, after the last event, for the end of the body. Only then can the connection be reused.
_END_SECONDS = 0.02


class UpstreamRefused(Exception):
    """The upstream refused a request before any output. It may take an amended one."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


@asynccontextmanager
async def post_streamed(
    connection: Connection,
    route: str,
    body: Any,
    headers: Mapping[str, str],
    reader: ReplyReader,
    health: Health,
) -> AsyncIterator[AsyncIterator[Item]]:
    """Send a request, and give its reply's items. Leaving aborts it.

    An upstream may answer 200 and then refuse inside the stream. So this is entered only once the first
    item has come. `health` ends the request if the upstream stalls, or is lost without closing it.

    Raises:
        UpstreamRefused, EngineError, InvalidRequest
    """
    with health.waiting() as wait:
        try:
            async with asyncio.timeout(None) as deadline:
                wait.interrupt = lambda: None if deadline.expired() else deadline.reschedule(0)
                response = await connection.send(route, body, headers)
                if response.status != 200:
                    async with response:
                        error = await read_at_most(response.content, MAX_ERROR_BYTES)
                    raise UpstreamRefused(parse_error_body(error, response.status, connection.redact))
        except TimeoutError as timeout:
            raise wait.failure or timeout from None
        reply = _StreamedReply(connection, response, reader, wait)
        wait.interrupt = reply.close
        try:
            async with aclosing(reply.items(await reply.first_items())) as items:
                yield items
        finally:
            reply.close()


class _StreamedReply:
    """The body of a 200, as it arrives."""

    def __init__(
        self, connection: Connection, response: "ClientResponse", reader: ReplyReader, wait: Wait
    ) -> None:
        self._connection, self._response, self._reader, self._wait = connection, response, reader, wait
        self._events = LineReader() if reader.json_lines else EventReader()
        self._first_bytes = b""
        self._is_over = False  # there is nothing more to read
        self._silence = wait.timer
        self._silence.touch()

    async def first_items(self) -> list[Item]:
        """Read up to the first items. There are none if the reply is empty, or broke off before them.

        Raises:
            UpstreamRefused, EngineError, InvalidRequest: the upstream didn't take the request.
        """
        while not self._is_over:
            if items := await self._read():
                self._wait.has_output = True
                return items
        if refusal := self._refusal():
            raise UpstreamRefused(refusal)
        try:
            self._ending()
        except EngineLost:
            # An engine that took the request and died over the prompt has refused nothing. If its reply
            # can be continued elsewhere, `items` reports the loss.
            if not self._reader.continuable:
                raise
        return []

    async def items(self, first: list[Item]) -> AsyncGenerator[Item, None]:
        for item in first:
            yield item
        while not self._is_over:
            for item in await self._read():
                yield item
        if self._reader.done and not self._response.content.is_eof():
            with suppress(Exception):
                async with asyncio.timeout(_END_SECONDS):
                    await self._response.content.wait_eof()
        self.close()
        for item in self._reader.flush():
            yield item
        if refusal := self._refusal():
            raise refusal.failure()
        yield self._ending()

    def close(self) -> None:
        # Closing the connection tells any server to stop. If the body has ended, the pool has it already.
        self._response.close()

    async def _read(self) -> list[Item]:
        """The items that the next piece of the body completes."""
        try:
            data = await self._response.content.readany()
        except Exception:
            data, self._is_over = salvage(self._response.content), True
        self._first_bytes = self._first_bytes or data
        if data:
            self._silence.touch()
        items = self._reader.read(self._events.feed(data))
        if self._reader.done or not data:
            self._is_over = True
        return items

    def _refusal(self) -> Refusal | None:
        # Some servers answer an error with a 200 and plain JSON, in place of events.
        is_plain = self._first_bytes.startswith(b"{") and not self._reader.json_lines
        error = self._first_bytes if is_plain else self._reader.error
        return parse_error_body(error, None, self._connection.redact) if error else None

    def _ending(self) -> End:
        try:
            return self._reader.ending()
        except EngineError:
            if self._wait.failure:
                raise self._wait.failure from None
            raise
