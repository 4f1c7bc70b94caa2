"""This replica's stored responses, bounded in size and time, and the lookup of other replicas' in the store.

A replica holds in memory the responses that it ran and the links that they depend on. The store mirrors
that, evictions included. So the store never holds more than the replicas' bounds together, and its outage
loses nothing.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import anyio
import msgspec

from thinkroute.actors.loop import running_loop
from thinkroute.router.cache import ExpiringCache
from thinkroute.router.server.http.errors import HttpError
from thinkroute.router.server.storage.records import Link, Record, decode
from thinkroute.router.stores.health import DOUBT_SECONDS, incomplete
from thinkroute.router.stores.mirror import INTERVAL, WAIT_SECONDS
from thinkroute.router.stores.replication import Replication
from thinkroute.schemas import StoreError

# What an entry or a link costs in memory, beside its JSON.
_OVERHEAD = 400


class _HeldRecord(NamedTuple):
    data: bytes | None
    """The encoded record, or `None` as the mark of a deletion."""
    previous: str | None
    expires: float

    @property
    def size(self) -> int:
        return len(self.data or b"") + _OVERHEAD


@dataclass(slots=True)
class _Shared:
    """A link, and how many entries and later links point to it."""

    data: bytes
    link: Link
    users: int = 0

    @property
    def size(self) -> int:
        return len(self.data) + _OVERHEAD


class RecordCache:
    """Keeps ended responses for `seconds`, and drops the least recently used to stay within `max_bytes`.

    A running response is pinned: nothing evicts it. A link stays for as long as anything points to it.
    """

    def __init__(self, replication: Replication | None, *, max_bytes: int, seconds: float) -> None:
        self._replication, self._max_bytes, self._seconds = replication, max_bytes, seconds
        self._loop = running_loop()
        self._ended = ExpiringCache[_HeldRecord](
            self._loop,
            seconds=seconds,
            max_bytes=max_bytes,
            size_of=lambda entry: entry.size,
            on_evict=self._evicted,
        )
        self._running: dict[str, _HeldRecord] = {}
        self._links: dict[str, _Shared] = {}
        self._other_bytes = 0
        """The size of `_running` and `_links`."""
        self._pinned_bytes = 0
        """The size of `_running`, each with its whole chain."""
        self.replica = replication.health.owner if replication else ""
        if replication:
            replication.health.in_use = True
            replication.on_erase.append(self.delete)
            replication.on_resend.append(self._resend)
            replication.on_loss.append(self._restore)

    @property
    def size(self) -> int:
        return int(self._ended.currsize) + self._other_bytes

    def pin(self, record: Record, history: Sequence[Link]) -> None:
        """Keep a running response, and its links, which come oldest first.

        Raises:
            HttpError: there is no room, even without everything that could be evicted.
        """
        entry = self._entry(record)
        chain = [self._links.get(link.id) or _shared(link) for link in history]
        size = entry.size + sum(shared.size for shared in chain)
        if self._pinned_bytes + size > self._max_bytes:
            raise HttpError(
                413 if size > self._max_bytes else 429,
                f"There is no room to store this response within {self._max_bytes} bytes "
                "(--max-stored-bytes). Send store: false, or less input.",
            )
        for shared in chain:
            if shared.link.id not in self._links:
                self._links[shared.link.id] = shared
                self._other_bytes += shared.size
                self._hold(shared.link.previous)
                self._put(_link_key(self.replica, shared.link.id), shared.data)
        self._hold(entry.previous)
        self._running[record.id] = entry
        self._other_bytes += entry.size
        self._pinned_bytes += size
        self._put(_record_key(record.id), entry.data)
        self._make_room()

    def end(self, record: Record) -> None:
        """Replace a running response by its ended form, unless it has been deleted meanwhile."""
        if not (running := self._unpin(record.id)):
            return
        entry, chain = self._entry(record), self._chain(running.previous)
        # One that can't fit would push out all the others, and then itself.
        if self._pinned_bytes + entry.size + sum(shared.size for shared in chain) > self._max_bytes:
            return self._evicted(record.id, running)
        self._renew(chain)
        self._put(_record_key(record.id), entry.data)
        self._ended.add(record.id, entry)
        self._make_room()

    def discard(self, id: str) -> None:
        """Forget a response, as if it had never been kept."""
        if entry := self._unpin(id) or self._ended.pop(id, None):
            self._evicted(id, entry)

    def delete(self, id: str) -> None:
        """Forget a response, and leave a mark that hides any copy of it which the store may get back."""
        self.discard(id)
        mark = _HeldRecord(None, None, self._loop.now() + self._seconds)
        self._mirror(id, mark)
        self._ended.add(id, mark)
        self._make_room()

    async def is_deleted(self, id: str) -> bool:
        """Whether a response is known to be deleted. A store in trouble is neither asked nor waited for."""
        if (entry := self._local(id)) and entry.data is None:
            return True
        return id in await self._marked([id])

    async def find(self, ids: Sequence[str]) -> list[Record | None]:
        """Raises StoreError if only the store could know of one, and it can't say."""
        # A replica that was cut off may never hear that another deleted its response, but the mark says so.
        for id in await self._marked([id for id in ids if (entry := self._local(id)) and entry.data]):
            self.delete(id)
        found = {
            id: decode(entry.data, Record) if entry.data else None for id in ids if (entry := self._local(id))
        }
        if (others := [id for id in ids if id not in found]) and self._replication:
            found |= await self._fetch(self._replication, others)
        return [found.get(id) for id in ids]

    async def history(self, record: Record) -> list[Link] | None:
        """A response's links, oldest first, or `None` if the only replica that had one is gone.

        Raises:
            StoreError: the store is needed, and can't say.
        """
        links: list[Link] = []
        id = record.previous
        while id is not None:
            if id in self._links:
                return [shared.link for shared in self._chain(id)][::-1] + links[::-1]
            if not (self._replication and (link := await _fetch_link(self._replication, record.replica, id))):
                return None
            links.append(link)
            id = link.previous
        return links[::-1]

    def _entry(self, record: Record) -> _HeldRecord:
        return _HeldRecord(msgspec.json.encode(record), record.previous, self._loop.now() + self._seconds)

    def _local(self, id: str) -> _HeldRecord | None:
        return self._running.get(id) or self._ended.get(id)

    def _chain(self, id: str | None) -> list[_Shared]:
        """The links from `id` back to the first."""
        chain = []
        while id is not None:
            chain.append(self._links[id])
            id = chain[-1].link.previous
        return chain

    def _hold(self, id: str | None) -> None:
        if id is not None:
            self._links[id].users += 1

    def _release(self, id: str | None) -> None:
        while id is not None:
            shared = self._links[id]
            shared.users -= 1
            if shared.users:
                return
            del self._links[id]
            self._other_bytes -= shared.size
            if self._replication:
                self._replication.mirror.evict(_link_key(self.replica, id))
            id = shared.link.previous

    def _unpin(self, id: str) -> _HeldRecord | None:
        """Take a response out of `_running`. It still holds its link."""
        if entry := self._running.pop(id, None):
            self._other_bytes -= entry.size
            self._pinned_bytes -= entry.size + sum(shared.size for shared in self._chain(entry.previous))
        return entry

    def _make_room(self) -> None:
        while self.size > self._max_bytes and len(self._ended):
            self._ended.popitem()

    def _evicted(self, id: str, entry: _HeldRecord) -> None:
        # The mark of a deletion is small, and stays in the store until it expires.
        if entry.data is not None and self._replication:
            self._replication.mirror.evict(_record_key(id))
        self._release(entry.previous)

    def _put(self, key: str, data: bytes | None, ttl: float | None = None) -> None:
        if self._replication:
            self._replication.mirror.put(key, data, ttl or self._seconds)

    def _mirror(self, id: str, entry: _HeldRecord) -> None:
        ttl = self._seconds if id in self._running else max(entry.expires - self._loop.now(), 0.001)
        if entry.data is None and self._replication:
            self._put(_deleted_key(id), b"1", ttl)
            self._replication.mirror.erase(id)
        self._put(_record_key(id), entry.data, ttl)

    def _renew(self, chain: Sequence[_Shared]) -> None:
        """In the store too, links must last as long as the newest response that needs them."""
        if self._replication:
            for shared in chain:
                key = _link_key(self.replica, shared.link.id)
                self._replication.mirror.renew(key, shared.data, self._seconds)

    def _resend(self, link: str) -> None:
        if link in self._links:
            self._renew(self._chain(link))

    def _restore(self) -> None:
        self._renew(list(self._links.values()))
        for id in [*self._running, *self._ended]:
            if entry := self._local(id):
                self._mirror(id, entry)

    async def _marked(self, ids: Sequence[str]) -> list[str]:
        """Those of the ids that have a mark of deletion in the store, if it answers at once."""
        if ids and self._replication and self._replication.mirror.responsive:
            with suppress(StoreError), anyio.move_on_after(WAIT_SECONDS):
                marks = await self._replication.store.get_many(list(map(_deleted_key, ids)))
                return [id for id, mark in zip(ids, marks, strict=True) if mark]
            self._replication.mirror.note_slowness()
        return []

    async def _fetch(self, replication: Replication, ids: Sequence[str]) -> dict[str, Record | None]:
        """Records from the store, with `None` for a deleted one and no key for one that isn't there."""

        async def look() -> dict[str, Record | None]:
            values = await replication.store.get_many([*map(_deleted_key, ids), *map(_record_key, ids)])
            return {
                id: decode(data, Record) if data and not mark else None
                for id, mark, data in zip(ids, values, values[len(ids) :], strict=False)
                if mark or data
            }

        def is_final(found: dict[str, Record | None]) -> bool:
            # A record that says "running" may be followed by one that its replica couldn't write yet.
            return len(found) == len(ids) and all(record is None or record.ended for record in found.values())

        return await replication.health.confirmed(look, is_final)


async def _fetch_link(replication: Replication, replica: str, id: str) -> Link | None:
    async def look() -> bytes | None:
        return (await replication.store.get_many([_link_key(replica, id)]))[0]

    data = await replication.health.confirmed(look, bool)
    if data is None and await replication.store.is_alive(replica):
        # The store has evicted a link that its replica still holds.
        await replication.store.ask_to_resend(replica, id)
        with anyio.move_on_after(DOUBT_SECONDS):
            while (data := await look()) is None:
                await anyio.sleep(INTERVAL)
        if data is None:
            raise incomplete()
    return decode(data, Link) if data else None


def _shared(link: Link) -> _Shared:
    # Decoding makes the link's items a view of `data`, so that they are in memory only once.
    data = msgspec.json.encode(link)
    return _Shared(data, decode(data, Link))


def _record_key(id: str) -> str:
    return f"response:{id}"


def _deleted_key(id: str) -> str:
    return f"deleted:{id}"


def _link_key(replica: str, id: str) -> str:
    # Each replica mirrors its own copy, so that none can evict what another still needs.
    return f"link:{replica}:{id}"
