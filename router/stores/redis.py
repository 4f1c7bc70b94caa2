"""The store on Redis. `docs/redis.md` describes the keys."""

import asyncio
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from thinkroute.router.limits import check_times
from thinkroute.router.stores import State, Write, Written
from thinkroute.schemas import Event, Finished, InvalidOptions, MissingExtra, StoreError

try:
    from redis import RedisError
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

# Leases run on Redis's clock, so the replicas' clocks needn't agree.
_NOW = """
local prefix, time = ARGV[1], redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
"""

# An entry's id is the log's length after it, so a cursor is an id to read from.
_WRITE = (
    _NOW
    + """
local owner, ttl, lease, format = ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local cancels, lengths = prefix .. ':cancel:' .. owner, {}
for i = 6, #ARGV, 6 do
  local id, claim, start, stop, finished, events = unpack(ARGV, i, i + 5)
  local log, meta = prefix .. ':log:' .. id, prefix .. ':meta:' .. id
  local held = redis.call('HMGET', meta, 'claim', 'length')
  local length = -1
  if not held[1] or held[1] == claim then
    if not held[1] then redis.call('DEL', log) end
    length = redis.call('EXISTS', log) == 1 and held[2] or '0'
    if start == length and stop ~= start then
      redis.call('XADD', log, stop .. '-0', 'v', format, 'events', events)
      length = stop
      if finished == '1' then
        redis.call('HSET', meta, 'finished', 1)
        redis.call('SREM', cancels, id)
      end
    end
    redis.call('HSET', meta, 'owner', owner, 'claim', claim, 'length', length, 'lease', now + lease)
    redis.call('PEXPIRE', meta, ttl)
    redis.call('PEXPIRE', log, ttl)
  end
  lengths[#lengths + 1] = tonumber(length)
end
return {lengths, redis.call('SMEMBERS', cancels)}
"""
)

_STATES = (
    _NOW
    + """
local states = {}
for i = 2, #ARGV do
  local meta = redis.call('HMGET', prefix .. ':meta:' .. ARGV[i], 'lease', 'finished')
  states[i - 1] = not meta[1] and 'missing' or meta[2] and 'finished'
    or tonumber(meta[1]) > now and 'open' or 'orphaned'
end
return states
"""
)

_CANCEL = """
local prefix, id, ttl = unpack(ARGV)
local meta = redis.call('HMGET', prefix .. ':meta:' .. id, 'owner', 'finished')
if meta[1] and not meta[2] then
  redis.call('SADD', prefix .. ':cancel:' .. meta[1], id)
  redis.call('PEXPIRE', prefix .. ':cancel:' .. meta[1], ttl)
end
return meta[1] and 1 or 0
"""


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
        self._write = self._redis.register_script(_WRITE)
        self._states = self._redis.register_script(_STATES)
        self._cancel = self._redis.register_script(_CANCEL)

    async def write(self, owner: str, writes: Sequence[Write]) -> Written:
        args: list[bytes | str | int] = [self._prefix, owner, self._ttl, _milliseconds(self.lease), FORMAT]
        for id, claim, start, events in writes:
            finished = bool(events) and isinstance(events[-1], Finished)
            args += (_bytes(id), claim, start, start + len(events), int(finished), _encode(events))
        with _reaching():
            lengths, cancelled = await self._write(args=args)
        return Written(
            [None if length < 0 else length for length in lengths],
            [id.decode("utf-8", "surrogatepass") for id in cancelled],
        )

    async def read(
        self, cursors: Mapping[str, int], wait: float
    ) -> Mapping[str, Sequence[Event] | StoreError]:
        ids = {self._key("log", id): id for id in cursors}
        with _reaching():
            logs = await self._redis.xread(
                {key: f"{cursors[id]}-0" for key, id in ids.items()},
                count=_ENTRIES_PER_READ,
                block=_milliseconds(wait) if wait else None,
            )
        return {ids[key]: _decode(entries, cursors[ids[key]]) for key, entries in logs}

    async def states(self, ids: Sequence[str]) -> Sequence[State]:
        with _reaching():
            return [state.decode() for state in await self._states(args=[self._prefix, *map(_bytes, ids)])]

    async def cancel(self, id: str) -> bool:
        with _reaching():
            return bool(await self._cancel(args=[self._prefix, _bytes(id), self._ttl]))

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        with _reaching():
            await self._redis.set(self._key("record", key), value, px=_milliseconds(ttl))

    async def get(self, key: str) -> bytes | None:
        with _reaching():
            value: bytes | None = await self._redis.get(self._key("record", key))
        return value

    async def delete(self, key: str) -> None:
        with _reaching():
            await self._redis.delete(self._key("record", key))

    async def ping(self) -> None:
        with _reaching():
            await self._redis.ping()

    async def aclose(self) -> None:
        with _reaching():
            await self._redis.aclose()

    def _key(self, kind: str, name: str) -> bytes:
        return _bytes(f"{self._prefix}:{kind}:{name}")


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise StoreError("RedisStore runs only on asyncio, as redis-py does.") from None
    try:
        yield
    except (RedisError, OSError) as error:
        raise StoreError(f"Redis can't be reached, or refused a command ({type(error).__name__}).") from error


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _milliseconds(seconds: float) -> int:
    return max(1, math.ceil(seconds * 1000))


def _encode(events: Sequence[Event]) -> str:
    # Not msgspec's encoder, which refuses the lone surrogates that a model's text can hold.
    return json.dumps(msgspec.to_builtins(events), separators=(",", ":")) if events else ""


def _decode(entries: list[tuple[bytes, dict[bytes, bytes]]], cursor: int) -> list[Event] | StoreError:
    events: list[Event] = []
    for entry_id, fields in entries:
        if fields.get(b"v") != FORMAT:
            return StoreError(
                f"The stream isn't stored in format {FORMAT.decode()}, which this version reads."
            )
        try:
            batch = msgspec.convert(json.loads(fields[b"events"]), list[Event])
        except (KeyError, ValueError):
            return StoreError("An entry of the stored stream is damaged.")
        # A log that was written again after Redis lost it is cut into other batches.
        new = int(entry_id.partition(b"-")[0]) - cursor - len(events)
        if new > len(batch):
            return StoreError("Entries are missing from the stored stream.")
        events += batch[len(batch) - new :]
    return events
