"""The write-behind loop that copies this replica's logs to the store.

The mirror is one more cursor in each log, so a publisher never waits for it. The store answers every write
with the log's true length, and the cursor moves there. That one rule recovers from a lost reply, an outage
and an emptied store.
"""

import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import anyio

from thinkroute.actors.log import get_logger
from thinkroute.actors.loop import Loop
from thinkroute.router.retention import Log
from thinkroute.router.stores import Store, Write
from thinkroute.schemas import StoreError, StreamExists

INTERVAL = 0.05
"""Seconds between two writes of a log."""

WAIT_SECONDS = 0.5
"""The longest that opening a stream waits for the store. Once one has waited in vain, the next ones don't."""

# A write's answer brings the requests to cancel, so with streams that are silent, an empty one is sent.
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 0.25
# However short the retention, a log that ends gets this long to reach its remote subscribers.
_LEAST_RETENTION = 2.0
# One call to the store is kept small, since encoding it holds up the event loop.
_CALL_WRITES = 256
_CALL_EVENTS = 2048


@dataclass(slots=True)
class _Copy:
    """How much of a log the store has."""

    log: Log
    length: int = 0
    renewed: float = -math.inf


class Mirror:
    """`cancel` and `erase` act on one of this replica's streams when another replica asks."""

    def __init__(
        self,
        store: Store,
        loop: Loop,
        *,
        is_retained: Callable[[str], bool],
        cancel: Callable[[str, str | None], None],
        erase: Callable[[str], None],
    ) -> None:
        self.owner = secrets.token_hex(8)
        """This replica's name in the store."""
        self._store, self._loop = store, loop
        self._is_retained, self._cancel, self._erase = is_retained, cancel, erase
        self._copies: dict[str, _Copy] = {}
        self._erasures: set[str] = set()
        self._work = loop.signal()
        self._last_write = -math.inf
        self._failing = self._slow = False

    async def add(self, log: Log, *, wait: bool) -> None:
        """Mirror a log. With `wait`, other routers can find it on return, unless the store is in trouble."""
        log.claim = secrets.token_hex(8)
        copy = _Copy(log)
        is_free = await self._claim(copy) if wait and not (self._failing or self._slow) else True
        if not is_free or log.id in self._copies:
            raise StreamExists(f"The store has a stream with the id {log.id!r} already.")
        self._copies[log.id] = copy
        self._work.wake()

    def erase(self, id: str) -> None:
        """Stop mirroring a log, and remove it from the store."""
        self._copies.pop(id, None)
        self._erasures.add(id)
        self._work.wake()

    async def run(self) -> None:
        while True:
            if not (self._copies or self._erasures):
                await self._work.wait()
            await self.flush()
            await anyio.sleep(_RETRY_SECONDS if self._failing else INTERVAL)

    async def flush(self) -> None:
        """Write what is due. A failure is logged, and tried again later."""
        try:
            if erasures := list(self._erasures):
                await self._store.erase(erasures)
                self._erasures.difference_update(erasures)
            await self._write_logs()
        except Exception as error:
            if not self._failing:
                cause = str(error) if isinstance(error, StoreError) else type(error).__name__
                get_logger().warning("store is away", cause=cause)
            self._failing = True
            # The limits on finished logs hold during an outage too.
            for id, copy in list(self._copies.items()):
                if copy.log.bus.closed and not self._is_retained(id):
                    del self._copies[id]
        else:
            if self._failing:
                get_logger().warning("store is back")
            self._failing = self._slow = False

    async def _claim(self, copy: _Copy) -> bool:
        """Reserve a log's id. If the store can't say whether it is free, the stream opens all the same."""
        with suppress(Exception), anyio.move_on_after(WAIT_SECONDS):
            written = await self._store.write(self.owner, [self._write_of(copy, 0)])
            copy.renewed = self._loop.now()
            return isinstance(written.lengths[0], int)
        self._slow = True
        return True

    async def _write_logs(self) -> None:
        now, copies = self._loop.now(), list(self._copies.values())
        if self._failing:
            # A store that is full takes no events, but it can still hear that the streams are alive.
            for start in range(0, len(copies), _CALL_WRITES):
                await self._append(copies[start : start + _CALL_WRITES], room=0)
        stale = now - self._store.lease / 3
        due = [
            (copy, len(copy.log.bus.events))
            for copy in copies
            if copy.length < len(copy.log.bus.events) or copy.renewed < stale
        ]
        if copies and not due and now - self._last_write >= _POLL_SECONDS:
            await self._append([], room=0)
        while due:
            batch, due = due[:_CALL_WRITES], due[_CALL_WRITES:]
            await self._append([copy for copy, _ in batch], room=_CALL_EVENTS)
            due += [(copy, goal) for copy, goal in batch if copy.length < goal and self._is_mirrored(copy)]

    async def _append(self, copies: list[_Copy], room: int) -> None:
        """One call to the store, with at most `room` events."""
        copies, writes = list(filter(self._is_mirrored, copies)), []
        for copy in copies:
            writes.append(self._write_of(copy, room))
            room -= len(writes[-1].events)
        now = self._last_write = self._loop.now()
        written = await self._store.write(self.owner, writes)
        for copy, length in zip(copies, written.lengths, strict=True):
            log = copy.log
            if isinstance(length, int):
                copy.length, copy.renewed = length, now
                if not log.bus.closed or length < len(log.bus.events):
                    continue
            if self._is_mirrored(copy):
                del self._copies[log.id]
            if length == "deleted":
                self._erase(log.id)
            elif length == "taken":
                get_logger(id=log.id).warning("stream not mirrored: the store has another of this id")
        for id, cause in written.cancel.items():
            self._cancel(id, cause)

    def _write_of(self, copy: _Copy, room: int) -> Write:
        log = copy.log
        events = log.bus.events[copy.length : copy.length + room]
        retention = max(log.retention - max(0, self._loop.now() - log.ended), _LEAST_RETENTION)
        return Write(log.id, log.claim, copy.length, events, log.labels, not log.bus.closed, retention)

    def _is_mirrored(self, copy: _Copy) -> bool:
        return self._copies.get(copy.log.id) is copy
