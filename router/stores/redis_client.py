"""The connection to Redis: its URL, its errors and its clock. It is the only module that imports redis-py."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any
from urllib.parse import unquote, urlsplit

from thinkroute.schemas import InvalidOptions, MissingExtra, StoreError

try:
    from redis import ReadOnlyError, RedisError
    from redis.asyncio import ConnectionPool, Redis, Sentinel
    from redis.asyncio.connection import parse_url
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
    from redis.exceptions import ConnectionError as Disconnected
except ImportError as error:
    raise MissingExtra("The Redis store needs redis-py. Install thinkroute's `redis` extra.") from error

_TIMEOUT = 2.0
_CONNECTIONS, _URGENT_CONNECTIONS = 64, 16
_SENTINEL_PORT = 26379


class RedisClient:
    """Connects on first use. It runs only so many commands at once, and the rest wait their turn.

    Raises:
        InvalidOptions: the URL isn't one of Redis's.
    """

    def __init__(self, url: str, prefix: str) -> None:
        self._prefix = prefix
        self._sentinels: list[Any] = []
        try:
            self._redis: Any = self._connect(url.strip())
        except (ValueError, TypeError):
            # The URL may hold a password, so neither it nor the cause is quoted.
            raise InvalidOptions(
                "A Redis URL looks like redis://host:6379/0, rediss://host:6379/0, unix:///path or "
                "redis+sentinel://host:26379,other:26379/service/0."
            ) from None
        self._turns = {False: asyncio.Semaphore(_CONNECTIONS), True: asyncio.Semaphore(_URGENT_CONNECTIONS)}
        self._scripts: dict[str, Any] = {}
        self._clock_offset: int | None = None  # Redis's clock less ours, in milliseconds, never too high

    def key(self, kind: str, name: str) -> bytes:
        return encoded(f"{self._prefix}:{kind}:{name}")

    async def run(self, script: str, *args: object, urgent: bool = False) -> Any:
        """Run one of `scripts.py`."""
        if script not in self._scripts:
            self._scripts[script] = self._redis.register_script(script)
        sent = "" if self._clock_offset is None else self._clock_offset + int(monotonic() * 1000)
        async with self.reaching(urgent=urgent):
            now, result = await self._scripts[script](args=[self._prefix, sent, *args])
        self._clock_offset = now - milliseconds(monotonic())
        return result

    @asynccontextmanager
    async def reaching(self, *, urgent: bool = False) -> AsyncIterator[Any]:
        """redis-py's client, whose errors become `StoreError`. An `urgent` command has a queue of its own."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise StoreError("RedisStore runs only on asyncio, as redis-py does.") from None
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self._turns[urgent].acquire()
            try:
                yield self._redis
            finally:
                self._turns[urgent].release()
        except (RedisError, OSError) as error:
            if isinstance(error, ReadOnlyError):
                # A failover has demoted this server. Only a new connection finds the address's new primary.
                with suppress(RedisError, OSError):
                    await self._redis.connection_pool.disconnect(inuse_connections=False)
            kind = type(error).__name__
            raise StoreError(f"Redis can't be reached, or refused a command ({kind}).") from error

    async def aclose(self) -> None:
        async with self.reaching():
            for client in (self._redis, *self._sentinels):
                await client.aclose()

    def _connect(self, url: str) -> Any:
        settings: dict[str, Any] = {
            "socket_timeout": _TIMEOUT,
            "socket_connect_timeout": _TIMEOUT,
            # Once, for a pooled connection that a restart has closed. Every command here can be repeated.
            "retry": Retry(NoBackoff(), 1, supported_errors=(Disconnected,)),
            "retry_on_error": [Disconnected],  # redis-py 5 retries only what is listed here too
            "protocol": 2,
        }
        scheme, _, rest = url.partition("://")
        if not scheme.endswith("+sentinel"):
            return Redis.from_pool(ConnectionPool.from_url(url, **settings))
        # redis-py reads no URL for Sentinel. So this takes out what is Sentinel's, and leaves it the rest.
        authority, _, rest = rest.partition("/")
        credentials, at, hosts = authority.rpartition("@")
        path, _, query = rest.partition("?")
        service, _, database = path.partition("/")
        own: dict[str, Any] = dict(
            parse_url(f"{scheme.removesuffix('+sentinel')}://{credentials}{at}/{database}?{query}")
        )
        addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
        if not (service and all(address.hostname for address in addresses)):
            raise ValueError
        own["ssl"] = own.pop("connection_class", None) is not None
        shared = {name: value for name, value in own.items() if name.startswith("ssl")}
        login = {name: own.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        sentinel: Any = Sentinel(
            [(address.hostname or "", address.port or _SENTINEL_PORT) for address in addresses],
            sentinel_kwargs=settings | shared | login,
        )
        self._sentinels = sentinel.sentinels
        return sentinel.master_for(unquote(service), **settings | own)


def decoded(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def milliseconds(seconds: float) -> int:
    return max(1, math.ceil(min(seconds, 1e10) * 1000))
