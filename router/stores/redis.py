"""The `Store` on Redis. `docs/storage.md` describes the keys, and `scripts.py` has what Redis runs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import anyio

from thinkroute.router.limits import check_times
from thinkroute.router.stores import Announced, LogState, PackedLink, Write, Written, scripts
from thinkroute.router.stores.codec import decode_events, encode_events
from thinkroute.router.stores.redis_client import RedisClient, decoded, encoded, milliseconds
from thinkroute.schemas import Event, Finished, StoreError

__all__ = ["RedisStore"]

FORMAT = b"1"
TTL = 3600.0
LEASE = 6.0
_ENTRIES_PER_READ = 256
_ANNOUNCEMENT_SECONDS = 300.0
# In leases, how long a running stream's keys last at least. Its events outlast the wait for its owner to
# write again. What is known of it outlasts the wait before a stored response counts as failed.
_EVENTS_LEASES, _META_LEASES = 1.5, 4


class RedisStore:
    """A `Store` on one Redis server, for asyncio. It connects on first use.

    A log expires with its router's retention, and at the latest `ttl` seconds after its last write. An
    unfinished one that isn't written for `lease` seconds has lost its owner.

    Raises:
        InvalidOptions: the URL isn't one of Redis's, or a time is out of range.
    """

    def __init__(
        self, url: str, *, prefix: str = "thinkroute", ttl: float = TTL, lease: float = LEASE
    ) -> None:
        check_times(zero=False, ttl=ttl, lease=lease)
        self.lease = lease
        self._ttl = ttl
        self._client = RedisClient(url, prefix)

    def responses(self, owner: str) -> "RedisResponses":
        """The stored responses, as the replica `owner` reads and writes them."""
        return RedisResponses(self._client, owner, self.lease)

    async def write(self, owner: str, writes: Sequence[Write]) -> Written:
        """Append to the owner's logs and renew their leases, in one atomic step."""
        args: list[bytes | str | int] = [owner, milliseconds(self.lease), FORMAT]
        args += (milliseconds(_ANNOUNCEMENT_SECONDS), int(any(write.events for write in writes)))
        for id, claim, start, events, labels, running, retention in writes:
            finished = bool(events) and isinstance(events[-1], Finished)
            args += (encoded(id), claim, start, start + len(events), int(finished), int(running))
            args.append(encode_events(events) if events else "")
            args.append(json.dumps(dict(labels)) if labels and start == 0 else "")
            for leases in (_EVENTS_LEASES * running, _META_LEASES * (not finished)):
                args.append(milliseconds(max(min(retention, self._ttl), leases * self.lease)))
        # A crowd of requests must not keep the leases from being renewed.
        lengths, cancels = await self._client.run(scripts.WRITE, *args, urgent=True)
        return Written(
            [length if isinstance(length, int) else length.decode() for length in lengths],
            {decoded(id): None if cause is None else decoded(cause) for id, cause in cancels},
        )

    async def read(
        self, cursors: Mapping[str, int], wait: float
    ) -> Mapping[str, Sequence[Event] | StoreError]:
        """The events past each log's cursor, waiting up to `wait` seconds for any."""
        ids = {self._client.key("log", id): id for id in cursors}
        async with self._client.reaching() as redis:
            logs = await redis.xread(
                {key: f"{cursors[id]}-0" for key, id in ids.items()},
                count=_ENTRIES_PER_READ,
                block=milliseconds(wait) if wait else None,
            )
        return {ids[key]: _decode(entries, cursors[ids[key]]) for key, entries in logs}

    async def states(self, ids: Sequence[str]) -> Sequence[LogState]:
        """For each log, its state and how long its owner has been silent."""
        found = await self._client.run(scripts.STATES, *map(encoded, ids))
        return [LogState(name.decode(), silence / 1000) for name, silence in found]

    async def labels(self, id: str) -> Mapping[str, str] | None:
        """A log's labels, or `None` if Redis has no such log."""
        async with self._client.reaching() as redis:
            claim, labels = await redis.hmget(self._client.key("meta", id), "claim", "labels")
        return None if claim is None else json.loads(labels or "{}")

    async def announcements(self, cursor: int | None, seconds: float) -> tuple[int, Sequence[Announced]]:
        """The next cursor, and the logs announced since `cursor` or else in the last `seconds`."""
        now, found = await self._client.run(scripts.ANNOUNCEMENTS, cursor or "", milliseconds(seconds))
        return now, [
            Announced(
                decoded(id), owner.decode(), claim.decode(), json.loads(labels), bool(is_open), age / 1000
            )
            for id, owner, claim, labels, is_open, age in found
        ]

    async def cancel(self, id: str, cause: str | None = None) -> bool:
        """Ask a log's owner to cancel it, and say whether the log exists."""
        causes = [] if cause is None else [encoded(cause)]
        return bool(await self._client.run(scripts.CANCEL, encoded(id), *causes))

    async def erase(self, ids: Sequence[str]) -> None:
        """Remove these logs."""
        async with self._client.reaching() as redis:
            await redis.delete(*[self._client.key(kind, id) for id in ids for kind in ("log", "meta")])

    async def aclose(self) -> None:
        """Close the connections to Redis."""
        await self._client.aclose()


class RedisResponses:
    """The `ResponseStore` on Redis. Each method is one script, so it is atomic."""

    def __init__(self, client: RedisClient, owner: str, lease: float) -> None:
        self._client, self._owner, self._lease = client, owner, lease

    async def create(self, id: str, data: bytes, chain: Sequence[PackedLink], ttl: float) -> bool:
        lease = (self._owner, milliseconds(self._lease), milliseconds(_META_LEASES * self._lease))
        links = [part for link in chain for part in (link.id, link.data or "")]
        return bool(await self._run(scripts.CREATE, id, data, milliseconds(ttl), *lease, *links))

    async def update(
        self, id: str, data: bytes, chain: Sequence[str], ttl: float, *, only_from: bytes | None = None
    ) -> None:
        await self._run(scripts.UPDATE, id, data, milliseconds(ttl), only_from or "", *chain)

    async def get(self, ids: Sequence[str]) -> Sequence[bytes | None]:
        return list(await self._run(scripts.GET, *map(encoded, ids)))

    async def links(self, id: str, space: str) -> Sequence[bytes]:
        return list(await self._run(scripts.LINKS, id, space))

    async def delete(self, id: str, previous: str | None, ttl: float) -> None:
        await self._run(scripts.DELETE, id, previous or "", milliseconds(ttl))

    async def is_deleted(self, id: str) -> bool:
        return bool(await self._run(scripts.IS_DELETED, encoded(id)))

    async def _run(self, script: str, *args: object) -> Any:
        # A client that leaves mustn't cut a call off, or its clean-up could reach Redis before the call does.
        with anyio.CancelScope(shield=True):
            return await self._client.run(script, *args)


def _decode(entries: list[tuple[bytes, dict[bytes, bytes]]], cursor: int) -> list[Event] | StoreError:
    events: list[Event] = []
    for entry_id, fields in entries:
        if fields.get(b"v") != FORMAT:
            return StoreError(
                f"The stream isn't stored in format {FORMAT.decode()}, which this version reads."
            )
        try:
            batch = decode_events(fields[b"events"])
        except (KeyError, ValueError):
            return StoreError("An entry of the stored stream is damaged.")
        # A log that was written again after Redis lost it is cut into other batches.
        new = int(entry_id.partition(b"-")[0]) - cursor - len(events)
        if new > len(batch):
            return StoreError("Entries are missing from the stored stream.")
        events += batch[len(batch) - new :]
    return events
