"""Copies this router's logs to the store, in the background.

The mirror is one more cursor in each log, so a publisher never waits for it.
The store answers every write with the log's true length, and the cursor moves
there. That one rule recovers from a lost reply, an outage and an emptied store.
"""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from thinkroute.actors.bus import Bus
from thinkroute.actors.log import get_logger
from thinkroute.actors.loop import Loop
from thinkroute.router.stores import Store, Write
from thinkroute.schemas import StoreError, StreamExists

INTERVAL = 0.05
_CANCEL_POLL = 0.2
_RETRY = 0.25
_CLAIM_TIMEOUT = 1.0
# One call to the store is kept small, since encoding it holds up the event loop.
_CALL_WRITES = 256
_CALL_EVENTS = 2048


@dataclass(slots=True)
class _Copy:
    id: str
    claim: str
    bus: Bus
    length: int = 0
    renewed: float = -math.inf


class Mirror:
    def __init__(
        self, store: Store, loop: Loop, *, cancel: Callable[[str], None], retained: Callable[[str], bool]
    ) -> None:
        self._store = store
        self._loop = loop
        self._cancel = cancel
        self._retained = retained
        self._owner = secrets.token_hex(8)
        self._copies: dict[str, _Copy] = {}
        self._added = loop.signal()
        self._reachable = True
        self._polled = -math.inf

    async def add(self, id: str, bus: Bus) -> None:
        """Mirror a log. Unless the store is away, other routers can find it once this returns."""
        copy = _Copy(id, secrets.token_hex(8), bus)
        if (self._reachable and not await self._claim(copy)) or id in self._copies:
            raise StreamExists(f"The store has a stream with the id {id!r} already.")
        self._copies[id] = copy
        self._added.wake()

    async def run(self) -> None:
        while True:
            while not self._copies:
                await self._added.wait()
            await anyio.sleep(INTERVAL if self._reachable else _RETRY)
            await self.flush()

    async def flush(self) -> None:
        """Write what the logs hold now, or note that the store is away."""
        stale = self._loop.now() - self._store.lease / 3
        due = [
            (copy, len(copy.bus.events))
            for copy in self._copies.values()
            if copy.length < len(copy.bus.events) or copy.renewed < stale
        ]
        try:
            if not due and self._copies and self._loop.now() - self._polled >= _CANCEL_POLL:
                await self._write([])
            while due:
                batch, due = due[:_CALL_WRITES], due[_CALL_WRITES:]
                await self._write([copy for copy, _ in batch])
                due += [
                    (copy, goal) for copy, goal in batch if copy.length < goal and copy.id in self._copies
                ]
        except Exception as error:
            self._lost(error)
            for copy in list(self._copies.values()):
                copy.renewed = -math.inf
                # The limits on finished logs hold during an outage too.
                if copy.bus.closed and not self._retained(copy.id):
                    del self._copies[copy.id]

    async def _claim(self, copy: _Copy) -> bool:
        try:
            with anyio.fail_after(_CLAIM_TIMEOUT):
                written = await self._store.write(self._owner, [Write(copy.id, copy.claim, 0, ())])
        except Exception as error:
            self._lost(error)
            return True
        copy.renewed = self._loop.now()
        return written.lengths[0] is not None

    async def _write(self, copies: list[_Copy]) -> None:
        writes, room = [], _CALL_EVENTS
        for copy in copies:
            events = copy.bus.events[copy.length : copy.length + room]
            room -= len(events)
            writes.append(Write(copy.id, copy.claim, copy.length, events))
        now = self._polled = self._loop.now()
        written = await self._store.write(self._owner, writes)
        if not self._reachable:
            self._reachable = True
            get_logger().warning("store is back")

        for copy, length in zip(copies, written.lengths, strict=True):
            if length is None:
                get_logger(id=copy.id).warning("stream not mirrored: the store has another of this id")
            else:
                copy.length, copy.renewed = length, now
            if length is None or (copy.bus.closed and length >= len(copy.bus.events)):
                del self._copies[copy.id]
        for id in written.cancelled:
            self._cancel(id)

    def _lost(self, error: Exception) -> None:
        if self._reachable:
            self._reachable = False
            cause = str(error) if isinstance(error, StoreError) else type(error).__name__
            get_logger().warning("store is away", cause=cause)
