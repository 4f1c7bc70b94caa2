"""The `Store` on Redis. It is the only module that imports redis-py. `docs/redis.md` describes the keys."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from thinkroute.router.limits import check_times
from thinkroute.router.stores import Announced, Heartbeat, Put, State, Write, Written, scripts
from thinkroute.router.stores.codec import decode_events, encode_events
from thinkroute.schemas import Event, Finished, InvalidOptions, MissingExtra, StoreError

try:
    from redis import ReadOnlyError, RedisError
    from redis.asyncio import BlockingConnectionPool, Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
    from redis.exceptions import ConnectionError as Disconnected
except ImportError as error:
    raise MissingExtra("The Redis store needs redis-py. Install thinkroute's `redis` extra.") from error

__all__ = ["RedisStore"]

FORMAT = b"1"
TTL = 3600.0
LEASE = 6.0
_TIMEOUT = 2.0
_CONNECTIONS = 16
_ENTRIES_PER_READ = 256
# How long the store counts as incomplete after a replica said that it was behind. Every live replica
# retries several times within it.
_INCOMPLETE_SECONDS = 1.0
_ANNOUNCEMENT_SECONDS = 300.0


class RedisStore:
    """A `Store` on one Redis server, for asyncio. It connects on first use.

    A log expires `ttl` seconds after its last write. An unfinished one that
    isn't written for `lease` seconds has lost its owner.

    Raises:
        InvalidOptions: the URL isn't one of Redis's, or a time is out of range.
    """

    def __init__(
        self, url: str, *, prefix: str = "thinkroute", ttl: float = TTL, lease: float = LEASE
    ) -> None:
        check_times(zero=False, ttl=ttl, lease=lease)
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_CONNECTIONS,
                timeout=_TIMEOUT,
                socket_timeout=_TIMEOUT,
                socket_connect_timeout=_TIMEOUT,
                # Once, for a pooled connection that a restart has closed. Every command here can be repeated.
                retry=Retry(NoBackoff(), 1, supported_errors=(Disconnected,)),
                retry_on_error=[Disconnected],  # redis-py 5 retries only what is listed here too
                protocol=2,
            )
        except ValueError:
            # The URL may hold a password, so neither it nor the cause is quoted.
            raise InvalidOptions(
                "A Redis URL looks like redis://host:6379/0, rediss://host:6379/0 or unix:///path."
            ) from None
        self.lease = lease
        self._prefix = prefix
        # A silent stream is written only to renew its lease, and must not expire in between.
        self._ttl = _milliseconds(max(ttl, lease))
        self._redis: Any = Redis.from_pool(pool)
        self._scripts: dict[str, Any] = {}

    async def write(self, owner: str, writes: Sequence[Write]) -> Written:
        args: list[bytes | str | int] = [owner, self._ttl, _milliseconds(self.lease), FORMAT]
        args.append(_milliseconds(_ANNOUNCEMENT_SECONDS))
        for id, claim, start, events, labels, announce in writes:
            finished = bool(events) and isinstance(events[-1], Finished)
            args += (_bytes(id), claim, start, start + len(events), int(finished))
            args.append(encode_events(events) if events else "")
            args += (json.dumps(dict(labels)) if labels and start == 0 else "", int(announce))
        return Written([None if length < 0 else length for length in await self._run(scripts.WRITE, *args)])

    async def read(
        self, cursors: Mapping[str, int], wait: float
    ) -> Mapping[str, Sequence[Event] | StoreError]:
        ids = {self._key("log", id): id for id in cursors}
        async with self._reaching():
            logs = await self._redis.xread(
                {key: f"{cursors[id]}-0" for key, id in ids.items()},
                count=_ENTRIES_PER_READ,
                block=_milliseconds(wait) if wait else None,
            )
        return {ids[key]: _decode(entries, cursors[ids[key]]) for key, entries in logs}

    async def states(self, ids: Sequence[str]) -> Sequence[State]:
        return [state.decode() for state in await self._run(scripts.STATES, *map(_bytes, ids))]

    async def labels(self, id: str) -> Mapping[str, str] | None:
        async with self._reaching():
            claim, labels = await self._redis.hmget(self._key("meta", id), "claim", "labels")
        return None if claim is None else json.loads(labels or "{}")

    async def announcements(self, cursor: int | None, seconds: float) -> tuple[int, Sequence[Announced]]:
        now, found = await self._run(scripts.ANNOUNCEMENTS, cursor or "", _milliseconds(seconds))
        return now, [
            Announced(
                _text(id), owner.decode(), claim.decode(), json.loads(labels), bool(is_open), age / 1000
            )
            for id, owner, claim, labels, is_open, age in found
        ]

    async def cancel(self, id: str, cause: str | None = None) -> bool:
        causes = [] if cause is None else [_bytes(cause)]
        return bool(await self._run(scripts.CANCEL, _bytes(id), self._ttl, *causes))

    async def erase(self, ids: Sequence[str]) -> None:
        async with self._reaching():
            await self._redis.delete(*[self._key(kind, id) for id in ids for kind in ("log", "meta")])

    async def ask_to_erase(self, owner: str, id: str) -> None:
        await self._run(scripts.ASK, "erase", owner, _bytes(id), self._ttl)

    async def ask_to_resend(self, owner: str, id: str) -> None:
        await self._run(scripts.ASK, "resend", owner, _bytes(id), self._ttl)

    async def is_erasing(self, owner: str, id: str) -> bool:
        async with self._reaching():
            return bool(await self._redis.sismember(self._key("erase", owner), _bytes(id)))

    async def heartbeat(self, owner: str, *, behind: bool, erased: Sequence[str], ttl: float) -> Heartbeat:
        number, incomplete, cancels, erasures, resends = await self._run(
            scripts.HEARTBEAT,
            owner,
            max(self._ttl, _milliseconds(ttl)),
            _milliseconds(self.lease),
            int(behind),
            _milliseconds(_INCOMPLETE_SECONDS),
            *map(_bytes, erased),
        )
        causes = {_text(id): None if cause is None else _text(cause) for id, cause in cancels}
        return Heartbeat(number, bool(incomplete), causes, [*map(_text, erasures)], [*map(_text, resends)])

    async def is_alive(self, owner: str) -> bool:
        return bool(await self._run(scripts.IS_ALIVE, owner))

    async def leave(self, owner: str) -> None:
        async with self._reaching():
            await self._redis.delete(*[self._key(kind, owner) for kind in ("replica", "cancel", "erase")])

    async def put_many(self, puts: Sequence[Put]) -> None:
        async with self._reaching(), self._redis.pipeline(transaction=False) as pipeline:
            for key, value, ttl in puts:
                if value is None:
                    pipeline.delete(self._key("record", key))
                else:
                    pipeline.set(self._key("record", key), value, px=_milliseconds(ttl))
            await pipeline.execute()

    async def get_many(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        async with self._reaching():
            return list(await self._redis.mget([self._key("record", key) for key in keys]))

    async def renew(self, puts: Sequence[Put]) -> Sequence[bool]:
        args = [arg for put in puts for arg in (_bytes(put.key), _milliseconds(put.ttl))]
        return list(map(bool, await self._run(scripts.RENEW, *args)))

    async def aclose(self) -> None:
        async with self._reaching():
            await self._redis.aclose()

    def _key(self, kind: str, name: str) -> bytes:
        return _bytes(f"{self._prefix}:{kind}:{name}")

    async def _run(self, script: str, *args: object) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script)
        async with self._reaching():
            return await self._scripts[script](args=[self._prefix, *args])

    @asynccontextmanager
    async def _reaching(self) -> AsyncIterator[None]:
        """Turns redis-py's errors into `StoreError`."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise StoreError("RedisStore runs only on asyncio, as redis-py does.") from None
        try:
            yield
        except (RedisError, OSError) as error:
            if isinstance(error, ReadOnlyError):
                # A failover has demoted this server. Only a new connection finds the address's new primary.
                with suppress(RedisError, OSError):
                    await self._redis.connection_pool.disconnect(inuse_connections=False)
            kind = type(error).__name__
            raise StoreError(f"Redis can't be reached, or refused a command ({kind}).") from error


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _milliseconds(seconds: float) -> int:
    return max(1, math.ceil(seconds * 1000))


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
