"""A cache that is bounded in size and time, for finished logs and stored responses.

cachetools does the bookkeeping. This adds a timer, so that an idle process frees what has expired, and a
callback for each entry that leaves. It must be used on the event loop's thread.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from cachetools import TTLCache

from thinkroute.actors.loop import Loop, Timer

V = TypeVar("V")

_SWEEP_SECONDS = 10.0


class ExpiringCache(TTLCache[str, V]):
    """Entries last `seconds`. To stay within `max_bytes`, the least recently used go first."""

    def __init__(
        self,
        loop: Loop,
        *,
        seconds: float,
        max_bytes: int,
        size_of: Callable[[V], int],
        on_evict: Callable[[str, V], None] = lambda key, value: None,
    ) -> None:
        super().__init__(max_bytes, seconds, loop.now, size_of)
        self._loop = loop
        self._on_evict = on_evict
        self._sweeper: Timer | None = None

    def add(self, key: str, value: V) -> None:
        """Keep a value, unless it alone is larger than the cache."""
        if self.getsizeof(value) <= self.maxsize:
            self[key] = value
            self._sweep_later()

    def close(self) -> None:
        """Stop the timer. What is kept can still be read, until it expires."""
        if self._sweeper is not None:
            self._sweeper.cancel()

    def popitem(self) -> tuple[str, V]:
        key, value = super().popitem()
        self._on_evict(key, value)
        return key, value

    def expire(self, time: Any = None) -> list[tuple[str, V]]:
        expired = list(super().expire(time))
        for key, value in expired:
            self._on_evict(key, value)
        return expired

    def _sweep_later(self) -> None:
        if self._sweeper is None:
            self._sweeper = self._loop.call_later(min(self.ttl, _SWEEP_SECONDS), self._sweep)

    def _sweep(self) -> None:
        self._sweeper = None
        self.expire()
        if len(self):
            self._sweep_later()
