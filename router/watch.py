"""One subscription to every stream of a router.

A watcher copies no events. It has a cursor in each matching log, and a queue of the cursors that have
something to read. A publisher only puts a cursor in that queue, so it never waits.

Open logs are in memory anyway. What a slow watcher adds is the finished logs that it has yet to read, so
those are what its limit counts.
"""

import weakref
from collections import OrderedDict, deque
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Self, get_args

import anyio

from thinkroute.actors.bus import BATCH
from thinkroute.actors.loop import Loop
from thinkroute.router.retention import Log, log_bytes, tokens_bytes
from thinkroute.schemas import Envelope, Event, Finished, InvalidOptions
from thinkroute.schemas.errors import WatcherBehind

_EVENT_TYPES = frozenset(get_args(Event))


class _Cursor:
    """One watcher's place in one log. It doesn't keep the watcher alive."""

    __slots__ = ("end", "log", "position", "unread_bytes", "watcher")

    def __init__(self, watcher: "Watcher", log: Log) -> None:
        self.watcher = weakref.ref(watcher)
        self.log = log
        self.position = 0
        self.end = 0
        self.unread_bytes = 0

    def notify(self) -> bool:
        watcher = self.watcher()
        return watcher is not None and watcher._enqueue(self)


class Watcher:
    """An async iterator over the events of many streams. `Router.watch` makes it.

    Each stream's events come in order, and streams take turns. Leaving it needs no clean-up. A read that is
    cancelled loses nothing, so it is safe under a timeout.

    Raises:
        WatcherBehind: from a read, once more than `max_watch_bytes` of finished streams were unread.
    """

    def __init__(
        self, loop: Loop, types: Iterable[type] | type | None, labels: Mapping[str, str], max_bytes: int
    ) -> None:
        self._loop = loop
        self._types = _EVENT_TYPES if types is None else _checked_types(types)
        self._labels = labels
        self._max_bytes = max_bytes
        self._ready: OrderedDict[_Cursor, None] = OrderedDict()
        self._taken: deque[Envelope] = deque()
        self._changed = loop.signal()
        self._unread_bytes = 0
        self._read_since_pause = 0
        self._closed = False
        self._behind = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Envelope:
        if self._taken or await self._fill():
            return self._taken.popleft()
        raise StopAsyncIteration

    async def batches(self, *, keepalive: float | None = None) -> AsyncGenerator[list[Envelope], None]:
        """All the envelopes that are there at each wake-up, or `[]` after `keepalive` seconds of silence."""
        while True:
            with anyio.move_on_after(keepalive or None):
                if not await self._fill():
                    return
            batch = list(self._taken)
            self._taken.clear()
            yield batch

    async def aclose(self) -> None:
        """Stop watching. For `contextlib.aclosing`; dropping the watcher does as well."""
        self._drop_all()

    async def _fill(self) -> bool:
        """Wait until there are envelopes to hand out. False means that none will come."""
        while not self._taken:
            if self._behind:
                raise WatcherBehind(
                    f"This watcher left more than max_watch_bytes ({self._max_bytes}) of finished streams "
                    "unread, and has missed events. Read faster, or raise the limit, and watch again."
                )
            if self._read_since_pause >= BATCH:
                self._read_since_pause = 0
                await self._loop.checkpoint()
            elif self._ready:
                while self._ready and self._read_since_pause < BATCH:
                    self._take(self._ready.popitem(last=False)[0])
            elif self._closed:
                return False
            else:
                await self._changed.wait()
        return True

    def _take(self, cursor: _Cursor) -> None:
        log, start = cursor.log, cursor.position
        cursor.position = min(cursor.end, start + BATCH)
        events = log.bus.events[start : cursor.position]
        if cursor.position < cursor.end:
            self._ready[cursor] = None
        elif cursor.unread_bytes:
            self._unread_bytes -= cursor.unread_bytes
            if log.bus.error is not None:
                # Another replica's log that can't be read ends that stream here, and not the whole watch.
                events.append(Finished(reason="error", error=str(log.bus.error), cause="owner_lost"))
        self._read_since_pause += len(events)
        self._taken += [
            Envelope(stream_id=log.id, position=position, labels=log.labels, event=event)
            for position, event in enumerate(events, start + 1)
            if type(event) in self._types
        ]

    def _enqueue(self, cursor: _Cursor) -> bool:
        """Note that a log has grown or closed, and say whether to go on listening to it."""
        if self._closed:
            return False
        bus = cursor.log.bus
        cursor.end = len(bus.events)
        self._ready[cursor] = None
        self._changed.wake()
        if not bus.closed:
            return True
        unread = bus.events[cursor.position :]
        text_bytes = sum([len(getattr(event, "text", "")) for event in unread]) + tokens_bytes(unread)
        cursor.unread_bytes = log_bytes(cursor.log.labels, len(unread), text_bytes)
        self._unread_bytes += cursor.unread_bytes
        if self._unread_bytes > self._max_bytes:
            self._behind = True
            self._drop_all()
        return False

    def _drop_all(self) -> None:
        self._ready.clear()
        self._taken.clear()
        self._end()

    def _end(self) -> None:
        self._closed = True
        self._changed.wake()


def is_active(watcher: Watcher) -> bool:
    return not watcher._closed


def wants(watcher: Watcher, labels: Mapping[str, str]) -> bool:
    """Whether a stream with these labels is one for this watcher."""
    return not watcher._closed and watcher._labels.items() <= labels.items()


def attach(watcher: Watcher, log: Log) -> None:
    """Give a watcher a log from its first event, if the labels match."""
    if wants(watcher, log.labels) and (cursor := _Cursor(watcher, log)).notify():
        log.bus.listen(cursor.notify)


def end_watch(watcher: Watcher) -> None:
    """Let a watcher read what has been published so far, and then stop."""
    watcher._end()


def _checked_types(types: Iterable[type] | type) -> frozenset[type]:
    listed = list(types) if isinstance(types, Iterable) else [types]
    if not listed or not all(isinstance(kind, type) and kind in _EVENT_TYPES for kind in listed):
        raise InvalidOptions(f"types must be event classes, such as (ToolCall, Finished), not {types!r}.")
    return frozenset(listed)
