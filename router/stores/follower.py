"""Reads other routers' logs from the store into local buses.

One task and one read serve every remote subscriber of a router, so a thousand
of them need no more connections than one.
"""

import math
from dataclasses import dataclass, field
from weakref import WeakSet

import anyio

from thinkroute.actors.bus import Bus, Subscription, owe_last_event
from thinkroute.actors.loop import Loop
from thinkroute.router.stores import Store
from thinkroute.schemas import (
    Event,
    Finished,
    StoreError,
    StreamNotFound,
    ThinkrouteError,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
)

PATIENCE = 60.0
"""Seconds that a remote subscriber waits for a store that has gone away."""

_WAIT = 0.05
_PAUSE = 0.01
_RETRY = 0.25
_CHECK_EVERY = 0.25
_OWNER_GONE = "The process that ran this stream has gone."


@dataclass(slots=True)
class _Followed:
    bus: Bus
    subscribers: WeakSet[Subscription] = field(default_factory=WeakSet)
    found: bool = False
    ownerless_since: float = math.inf


class Follower:
    def __init__(self, store: Store, loop: Loop) -> None:
        self._store = store
        self._loop = loop
        self._logs: dict[str, _Followed] = {}
        self._added = loop.signal()
        self._checked = -math.inf
        self._away_since = math.inf

    def subscribe(self, id: str, after: int) -> Subscription:
        log = self._logs.get(id) or _Followed(Bus(self._loop))
        subscription = Subscription(log.bus, after)
        log.subscribers.add(subscription)
        self._logs[id] = log
        self._added.wake()
        return subscription

    async def snapshot(self, id: str) -> list[Event]:
        (state,) = await self._store.states([id])
        if state == "missing":
            raise _not_found(id)
        events: list[Event] = []
        while more := (await self._store.read({id: len(events)}, 0)).get(id):
            if isinstance(more, StoreError):
                raise more
            events += more
            if isinstance(events[-1], Finished):
                return events
        return events if state == "open" else events + _ending(events, _OWNER_GONE)

    async def run(self) -> None:
        while True:
            self._logs = {id: log for id, log in self._logs.items() if log.subscribers}
            if not self._logs:
                self._away_since = math.inf
                await self._added.wait()
                continue
            try:
                await self._check()
                await self._read()
            except Exception as error:
                self._wait_out(error)
                await anyio.sleep(_RETRY)
            else:
                self._away_since = math.inf
                await anyio.sleep(_PAUSE)

    def close(self) -> None:
        for id in list(self._logs):
            self._abandon(id, "The router that relayed this stream has closed.")

    async def _check(self) -> None:
        now = self._loop.now()
        everything = now - self._checked >= _CHECK_EVERY
        ids = [id for id, log in self._logs.items() if everything or not log.found]
        if not ids:
            return
        for id, state in zip(ids, await self._store.states(ids), strict=True):
            log = self._logs[id]
            if state == "missing" and not log.found:
                self._refuse(id, _not_found(id))
                continue
            log.found = True
            log.ownerless_since = math.inf if state == "open" else min(log.ownerless_since, now)
        if everything:
            self._checked = now

    async def _read(self) -> None:
        cursors = {id: len(log.bus.events) for id, log in self._logs.items() if log.found}
        if not cursors:
            return
        read = await self._store.read(cursors, _WAIT)
        for id in cursors:
            log, events = self._logs[id], read.get(id)
            if isinstance(events, StoreError):
                self._refuse(id, events)
            elif events:
                log.ownerless_since = math.inf
                log.bus.publish(events)
                if isinstance(events[-1], Finished):
                    self._logs.pop(id).bus.close()
            # After an outage a live owner looks dead, until its next write. It gets time for that.
            elif self._checked - log.ownerless_since >= self._store.lease / 2:
                self._abandon(id, _OWNER_GONE)

    def _wait_out(self, error: Exception) -> None:
        now = self._loop.now()
        self._away_since = min(self._away_since, now)
        for id, log in list(self._logs.items()):
            log.ownerless_since = math.inf
            if not log.found:
                self._refuse(id, error if isinstance(error, StoreError) else StoreError("The store failed."))
            elif now - self._away_since >= PATIENCE:
                self._abandon(id, "The store that relayed this stream can't be reached.")

    def _refuse(self, id: str, error: ThinkrouteError) -> None:
        self._logs.pop(id).bus.close(error)

    def _abandon(self, id: str, why: str) -> None:
        log = self._logs.pop(id)
        log.bus.publish(_ending(log.bus.events, why))
        log.bus.close()
        # The owner's own subscribers may have seen more than it mirrored.
        for subscription in log.subscribers:
            owe_last_event(subscription)


def _not_found(id: str) -> StreamNotFound:
    return StreamNotFound(f"No stream has the id {id!r}, or it has expired.")


def _ending(events: list[Event], why: str) -> list[Event]:
    """The owner can't flush any more, but each call that started is still owed its `ToolCall`."""
    calls: dict[int, tuple[ToolCallStart, list[str]]] = {}
    for event in events:
        if isinstance(event, ToolCallStart):
            calls[event.index] = (event, [])
        elif isinstance(event, ToolCallDelta):
            calls[event.index][1].append(event.text)
        elif isinstance(event, ToolCall):
            del calls[event.index]
    cut = [
        ToolCall(index=start.index, id=start.id, name=start.name, arguments="".join(text), status="truncated")
        for start, text in calls.values()
    ]
    return [*cut, Finished(reason="error", error=why)]
