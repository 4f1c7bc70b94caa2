"""The logs of finished streams, kept for late subscribers."""

from collections import OrderedDict
from typing import NamedTuple

from thinkroute.actors.bus import Bus
from thinkroute.actors.loop import Loop, Timer

# What CPython spends besides the text itself.
_EVENT_BYTES = 96
_LOG_BYTES = 768


class _Kept(NamedTuple):
    bus: Bus
    size: int
    expires: float


class Retention:
    """The oldest go first. A subscriber holds its own reference to a log, so eviction never cuts it off."""

    def __init__(self, loop: Loop, seconds: float, max_streams: int, max_bytes: int) -> None:
        self._loop = loop
        self._seconds = seconds
        self._max_streams = max_streams
        self._max_bytes = max_bytes
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._bytes = 0
        self._timer: Timer | None = None

    def get(self, id: str) -> Bus | None:
        kept = self._kept.get(id)
        return kept.bus if kept is not None and kept.expires > self._loop.now() else None

    def add(self, id: str, bus: Bus, text_bytes: int) -> None:
        size = _LOG_BYTES + text_bytes + _EVENT_BYTES * len(bus.events)
        if size > self._max_bytes:
            return  # It would push out all the others, and then itself.
        self._evict()
        self._kept[id] = _Kept(bus, size, self._loop.now() + self._seconds)
        self._bytes += size
        self._evict()

    def close(self) -> None:
        """Stop the timer. What is kept can still be read, until it expires."""
        if self._timer is not None:
            self._timer.cancel()

    def _evict(self) -> None:
        now = self._loop.now()
        while self._kept:
            oldest = next(iter(self._kept.values()))
            if (
                oldest.expires > now
                and len(self._kept) <= self._max_streams
                and self._bytes <= self._max_bytes
            ):
                if self._timer is None:
                    self._timer = self._loop.call_later(oldest.expires - now, self._ring)
                return
            self._kept.popitem(last=False)
            self._bytes -= oldest.size

    def _ring(self) -> None:
        self._timer = None
        self._evict()
