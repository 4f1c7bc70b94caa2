"""A stream's log as the router knows it, and the finished logs that it keeps for late subscribers.

A subscriber holds its own reference to a log, so eviction never cuts it off.
"""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from thinkroute.actors.bus import Bus
from thinkroute.actors.loop import Loop
from thinkroute.router.cache import ExpiringCache
from thinkroute.schemas import Event, Tokens

# What CPython spends besides the text itself.
_EVENT_BYTES = 96
_LOG_BYTES = 768
_TOKENS_BYTES = 256
_ID_BYTES = 128


@dataclass(slots=True)
class Log:
    """All of a stream that outlives its actor."""

    id: str
    labels: Mapping[str, str]
    bus: Bus
    retention: float = math.inf
    """Seconds that it is kept once it has finished, here and in a store."""
    opened: float = field(default_factory=time.time)
    """When this process first saw the stream, in Unix seconds."""
    rescued: bool = False
    """Steering had to close the model's thinking, which no event says."""
    ended: float = math.inf
    """When it finished, on the event loop's clock."""
    claim: str = ""
    """Set by the mirror. It tells two streams apart that were opened under one id."""
    size: int = 0
    """The memory that it takes, once it has finished."""


def log_bytes(labels: Mapping[str, str], events: int, text_bytes: int) -> int:
    """An estimate of the memory that a log takes."""
    label_bytes = sum(len(name) + len(value) for name, value in labels.items())
    return _LOG_BYTES + label_bytes + _EVENT_BYTES * events + text_bytes


def tokens_bytes(events: Iterable[Event]) -> int:
    """An estimate of the memory that the lists in `Tokens` events take."""
    return sum(
        _TOKENS_BYTES + _ID_BYTES * (len(event.ids) + sum(map(len, event.top_logprobs or ())))
        for event in events
        if type(event) is Tokens
    )


class Retention(ExpiringCache[Log]):
    """Finished logs by id, bounded in number too."""

    def __init__(self, loop: Loop, seconds: float, max_streams: int, max_bytes: int) -> None:
        super().__init__(loop, seconds=seconds, max_bytes=max_bytes, size_of=lambda log: log.size)
        self._max_streams = max_streams

    def keep(self, log: Log, text_bytes: int) -> None:
        log.size = log_bytes(log.labels, len(log.bus.events), text_bytes)
        log.ended = self._loop.now()
        self.add(log.id, log)
        if log.retention < self.ttl:
            self._loop.call_later(log.retention, partial(self._drop, log.id, log.ended))
        if len(self) > self._max_streams:
            self.popitem()

    def _drop(self, id: str, ended: float) -> None:
        # The id may be another stream's by now.
        if (log := self.get(id)) and log.ended == ended:
            del self[id]
