"""The one write-behind loop: it copies this replica's logs and records to the store.

The mirror is one more cursor in each log, so a publisher never waits for it. The store answers every write
with the log's true length, and the cursor moves there. That one rule recovers from a lost reply, an outage
and an emptied store. Of a record, only the latest value is written.
"""

import math
import secrets
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

import anyio

from thinkroute.actors.log import get_logger
from thinkroute.actors.loop import Loop
from thinkroute.router.retention import Log
from thinkroute.router.stores import Put, Store, Write
from thinkroute.router.stores.health import Health
from thinkroute.schemas import StoreError, StreamExists

INTERVAL = 0.05
"""Seconds between two writes of a log."""

WAIT_SECONDS = 0.5
"""The longest that a request waits for a write. Once one has waited in vain, the next ones don't wait."""

_HEARTBEAT_SECONDS = 0.2
_RETRY_SECONDS = 0.25
# One call to the store is kept small, since encoding it holds up the event loop.
_CALL_WRITES = 256
_CALL_EVENTS = 2048
_CALL_BYTES = 4 * 2**20


@dataclass(slots=True)
class _Copy:
    """How much of a log the store has."""

    log: Log
    length: int = 0
    renewed: float = -math.inf
    announce: bool = True


class Mirror:
    def __init__(self, store: Store, loop: Loop, health: Health, is_retained: Callable[[str], bool]) -> None:
        self._store = store
        self._loop = loop
        self._health = health
        self._is_retained = is_retained
        self._copies: dict[str, _Copy] = {}
        # A record's key is in at most one of the first three queues.
        self._puts: dict[str, Put] = {}
        self._renewals: dict[str, Put] = {}
        self._removals: dict[str, Put] = {}
        self._erasures: dict[str, Put] = {}
        # Changes to records are counted, so that a request can wait for those made so far.
        self._changes = self._changes_written = 0
        self._work = loop.signal()
        self._progress = loop.signal()
        self._logs_written = -math.inf
        self._failing = False
        self.is_restoring = False
        """True from a `restore` until the next write succeeds. Another loss then needs no second one."""
        self.responsive = True
        """False while the store is failing or slow. No request waits for it then."""

    async def add(self, log: Log) -> None:
        """Mirror a log. Unless the store is in trouble, other routers can find it once this returns."""
        self._health.in_use = True
        log.claim = secrets.token_hex(8)
        copy = _Copy(log)
        if (self.responsive and not await self._claim(copy)) or log.id in self._copies:
            raise StreamExists(f"The store has a stream with the id {log.id!r} already.")
        self._copies[log.id] = copy
        if len(self._copies) == 1:
            self._work.wake()

    def restore(self, finished: Iterable[Log]) -> None:
        """After the store has lost data, check every open log against it, and these finished ones."""
        self.is_restoring = True
        for log in finished:
            self._copies.setdefault(log.id, _Copy(log, len(log.bus.events), announce=False))
        for copy in self._copies.values():
            copy.renewed = -math.inf

    def erase(self, id: str) -> None:
        """Stop mirroring a log, and remove it from the store."""
        self._copies.pop(id, None)
        self._erasures[id] = Put(id, None)
        self._changed()

    def put(self, key: str, value: bytes | None, ttl: float = 0) -> None:
        """Write a record or, with no value, remove it."""
        self._unqueue(key)
        (self._removals if value is None else self._puts)[key] = Put(key, value, ttl)
        self._health.record_ttl = max(self._health.record_ttl, ttl)
        self._changed()

    def renew(self, key: str, value: bytes, ttl: float) -> None:
        """Like `put` for a value that hasn't changed. It is sent only if the store has dropped it."""
        (self._puts if key in self._puts else self._renewals)[key] = Put(key, value, ttl)
        self._changed()

    def evict(self, key: str) -> None:
        """Remove a record that no longer fits in this replica's memory."""
        # What was both written and evicted during an outage is forgotten, so the backlog stays bounded.
        if self._failing and key in self._puts:
            del self._puts[key]
        else:
            self.put(key, None)

    async def written(self) -> None:
        """Wait until other replicas can see the changes to records so far, unless the store is in trouble."""
        changes = self._changes
        with anyio.move_on_after(WAIT_SECONDS) as waiting:
            while self.responsive and self._changes_written < changes:
                await self._progress.wait()
        if waiting.cancelled_caught:
            self.note_slowness()

    def note_slowness(self) -> None:
        """A request gave up waiting for the store."""
        self.responsive = False
        self._health.faults += 1

    async def run(self) -> None:
        while True:
            if self._failing:
                await anyio.sleep(_RETRY_SECONDS)
            elif self._changes == self._changes_written:
                with anyio.move_on_after(INTERVAL if self._copies else _HEARTBEAT_SECONDS):
                    await self._work.wait()
            await self.flush(logs=self._loop.now() - self._logs_written >= INTERVAL)

    async def flush(self, *, logs: bool = True) -> None:
        """Write what is due, and then send a heartbeat. A failure is logged, and tried again later."""
        health, failure = self._health, None
        faults = health.faults
        due = self._due_logs() if logs else []
        busy = bool(due) or self._changes > self._changes_written
        try:
            await self._write_records()
            await self._write_logs(due)
        except Exception as error:
            failure = error
            health.faults += 1
        try:
            # A heartbeat follows every write, so that the store can't lose a write and keep the count.
            if busy or health.faults or self._heartbeat_is_due():
                await health.beat(after_write=busy and failure is None)
        except Exception as error:
            failure = failure or error

        # A fault from before this round has been made good by it.
        if logs and health.faults == faults:
            health.faults = 0
        self._note_outcome(failure)

    def _unqueue(self, key: str) -> None:
        for queue in (self._puts, self._renewals, self._removals):
            queue.pop(key, None)

    def _changed(self) -> None:
        self._changes += 1
        self._work.wake()

    def _heartbeat_is_due(self) -> bool:
        return self._health.in_use and self._loop.now() - self._health.last_beat >= _HEARTBEAT_SECONDS

    def _note_outcome(self, failure: Exception | None) -> None:
        if failure is not None:
            if not self._failing:
                cause = str(failure) if isinstance(failure, StoreError) else type(failure).__name__
                get_logger().warning("store is away", cause=cause)
            for id, copy in list(self._copies.items()):
                copy.renewed = -math.inf
                # The limits on finished logs hold during an outage too.
                if copy.log.bus.closed and not self._is_retained(id):
                    del self._copies[id]
        elif self._failing:
            get_logger().warning("store is back")
        self._failing = failure is not None
        self.responsive = failure is None
        self._progress.wake()

    async def _claim(self, copy: _Copy) -> bool:
        """Reserve a log's id. If the store can't say whether it is free, the stream opens all the same."""
        log = copy.log
        try:
            with anyio.fail_after(WAIT_SECONDS):
                claim = Write(log.id, log.claim, 0, (), log.labels)
                written = await self._store.write(self._health.owner, [claim])
        except TimeoutError:
            self.note_slowness()
            return True
        except Exception:
            self._health.faults += 1
            return True
        copy.renewed, self.is_restoring = self._loop.now(), False
        return written.lengths[0] is not None

    async def _write_records(self) -> None:
        changes = self._changes
        # Erasures and removals go first, since a full store takes nothing else.
        await self._send(self._erasures, lambda batch: self._store.erase([put.key for put in batch]))
        await self._send(self._removals, self._store.put_many)
        await self._send(self._renewals, self._renew_batch)
        await self._send(self._puts, self._store.put_many)
        self._changes_written = changes
        self._progress.wake()

    async def _send(self, queue: dict[str, Put], send: Callable[[list[Put]], Awaitable[None]]) -> None:
        """Send what is in a queue now, in batches. An entry leaves it once it has been written."""
        waiting = iter(list(queue))
        while True:
            batch, size = [], 0
            for key in waiting:
                if put := queue.get(key):
                    batch.append(put)
                    size += len(put.value or b"")
                    if len(batch) >= _CALL_WRITES or size >= _CALL_BYTES:
                        break
            if not batch:
                return
            await send(batch)
            self.is_restoring = False
            for put in batch:
                if queue.get(put.key) is put:
                    del queue[put.key]
            await self._beat_if_due()

    async def _renew_batch(self, batch: list[Put]) -> None:
        for put, exists in zip(batch, await self._store.renew(batch), strict=True):
            if not exists and self._renewals.get(put.key) is put:
                self._puts[put.key] = put

    def _due_logs(self) -> list[tuple[_Copy, int]]:
        """The logs that have new events or need a new lease, each with the length to reach."""
        self._logs_written = now = self._loop.now()
        stale = now - self._store.lease / 3
        return [
            (copy, len(copy.log.bus.events))
            for copy in self._copies.values()
            if copy.length < len(copy.log.bus.events) or copy.renewed < stale
        ]

    async def _write_logs(self, due: list[tuple[_Copy, int]]) -> None:
        while due:
            batch, due = due[:_CALL_WRITES], due[_CALL_WRITES:]
            await self._append([copy for copy, _ in batch if self._is_mirrored(copy)])
            due += [(copy, goal) for copy, goal in batch if copy.length < goal and self._is_mirrored(copy)]
            # Requests wait for records, so those don't queue behind thousands of logs.
            await self._write_records()
            await self._beat_if_due()

    async def _append(self, copies: list[_Copy]) -> None:
        writes, room = [], _CALL_EVENTS
        for copy in copies:
            log = copy.log
            events = log.bus.events[copy.length : copy.length + room]
            room -= len(events)
            writes.append(Write(log.id, log.claim, copy.length, events, log.labels, copy.announce))
        now = self._loop.now()
        written = await self._store.write(self._health.owner, writes)
        self.is_restoring = False
        for copy, length in zip(copies, written.lengths, strict=True):
            log = copy.log
            if length is None:
                get_logger(id=log.id).warning("stream not mirrored: the store has another of this id")
            else:
                copy.length, copy.renewed = length, now
            is_done = length is None or (log.bus.closed and length >= len(log.bus.events))
            if is_done and self._is_mirrored(copy):
                del self._copies[log.id]

    def _is_mirrored(self, copy: _Copy) -> bool:
        return self._copies.get(copy.log.id) is copy

    async def _beat_if_due(self) -> None:
        """During a long catch-up, the others must go on hearing that this replica is alive and behind."""
        if self._heartbeat_is_due():
            await self._health.beat()
