"""Bytes by id, bounded in size and time, and shared between replicas through the store.

A replica holds in memory what it wrote itself, and the store mirrors that, evictions included. So
the store never holds more than the replicas' bounds together, and its outage loses nothing.
"""

import math
from collections import OrderedDict
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from thinkroute.router import Store
from thinkroute.router.server.errors import Refused
from thinkroute.schemas import StoreError

_MIRROR_WAIT = 2.0
_RETRY_SECONDS = 0.5
_WRITERS = 16
_ENTRY_BYTES = 300  # what an entry costs beside its value

# A deletion leaves this behind, or the response's owner would bring it back when it ends.
_DELETED = b""


class _Entry(NamedTuple):
    value: bytes
    expires: float

    @property
    def size(self) -> int:
        return len(self.value) + _ENTRY_BYTES


class Shelf:
    """Keeps values for `seconds`, and drops the oldest to stay within `max_bytes`."""

    def __init__(self, tasks: TaskGroup, store: Store | None, *, max_bytes: int, seconds: float) -> None:
        self._tasks, self._store, self._max_bytes, self._seconds = tasks, store, max_bytes, seconds
        self._pinned: dict[str, _Entry] = {}
        self._pinned_bytes = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._unmirrored: dict[str, anyio.Event] = {}
        self._writers = anyio.Semaphore(_WRITERS)
        self._store_is_down = False
        self.bytes = 0
        tasks.start_soon(self._expire)

    def pin(self, id: str, value: bytes) -> None:
        """Keep a value that nothing evicts until `put` replaces it.

        Raises:
            Refused: there is no room, even without every value that could be evicted.
        """
        entry = _Entry(value, math.inf)
        if self._pinned_bytes + entry.size > self._max_bytes:
            raise Refused(
                413 if entry.size > self._max_bytes else 429,
                f"There is no room to store this response within {self._max_bytes} bytes "
                "(--max-stored-bytes). Send store: false, or less input.",
            )
        self._pinned[id] = entry
        self._pinned_bytes += entry.size
        self.bytes += entry.size
        self._touch(id)
        self._evict()

    def put(self, id: str, value: bytes) -> None:
        if (old := self._entries.get(id)) and old.value == _DELETED:
            return
        self.drop(id)
        entry = _Entry(value, anyio.current_time() + self._seconds)
        # One that can't fit would push out all the others, and then itself.
        if self._pinned_bytes + entry.size <= self._max_bytes:
            self._entries[id] = entry
            self.bytes += entry.size
            self._evict()

    def delete(self, id: str) -> None:
        self.put(id, _DELETED)

    def drop(self, id: str) -> None:
        """Forget a value, as if it had never been kept."""
        if entry := self._pinned.pop(id, None):
            self._pinned_bytes -= entry.size
        if entry := entry or self._entries.pop(id, None):
            self.bytes -= entry.size
        self._touch(id)

    async def get(self, id: str) -> bytes | None:
        """Raises StoreError if only the store could know, and it can't be reached."""
        self._evict()
        if self._store:
            try:
                if await self._store.get(f"deleted:{id}"):
                    return None
                if not self._local(id):
                    return await self._store.get(f"response:{id}")
            except StoreError:
                if not self._local(id):
                    raise
        entry = self._local(id)
        return entry.value if entry and entry.value != _DELETED else None

    async def mirrored(self, *ids: str) -> None:
        """Wait until other replicas can see these values, or all. A store in trouble holds up no reply."""
        waits = [done for id in ids or self._unmirrored if (done := self._unmirrored.get(id))]
        if waits and not self._store_is_down:
            with anyio.move_on_after(_MIRROR_WAIT):
                for done in waits:
                    await done.wait()

    def _local(self, id: str) -> _Entry | None:
        return self._pinned.get(id) or self._entries.get(id)

    def _touch(self, id: str) -> None:
        if self._store and id not in self._unmirrored:
            self._unmirrored[id] = anyio.Event()
            self._tasks.start_soon(self._mirror, self._store, id)

    async def _mirror(self, store: Store, id: str) -> None:
        """The one task that writes this id, until the store holds its latest value."""
        async with self._writers:
            # An outage must not grow the backlog without end, so an eviction is left to the store's expiry.
            while (entry := self._local(id)) or not self._store_is_down:
                try:
                    await self._write(store, id, entry)
                except StoreError:
                    self._store_is_down = True
                    await anyio.sleep(_RETRY_SECONDS)
                else:
                    self._store_is_down = False
                    if self._local(id) is entry:
                        break
            self._unmirrored.pop(id).set()

    async def _write(self, store: Store, id: str, entry: _Entry | None) -> None:
        if entry:
            ttl = max(0.001, min(entry.expires - anyio.current_time(), self._seconds))
            if entry.value != _DELETED:
                return await store.put(f"response:{id}", entry.value, ttl)
            await store.put(f"deleted:{id}", b"1", ttl)
        await store.delete(f"response:{id}")

    async def _expire(self) -> None:
        while True:
            await anyio.sleep(min(self._seconds, 10))
            self._evict()

    def _evict(self) -> None:
        now = anyio.current_time()
        while self._entries:
            id, oldest = next(iter(self._entries.items()))
            if oldest.expires > now and self.bytes <= self._max_bytes:
                return
            self.drop(id)
