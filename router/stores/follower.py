"""Reads other routers' logs from the store into local buses. It writes no log.

One task and one read serve every remote subscriber and watcher of a router, so a thousand of them need no
more connections than one.
"""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import groupby
from weakref import WeakSet

import anyio

from thinkroute.actors.bus import Bus, Subscription
from thinkroute.actors.loop import Loop
from thinkroute.actors.relay import Relay
from thinkroute.router import watch
from thinkroute.router.retention import Log
from thinkroute.router.stores import StateName, Store
from thinkroute.router.stores.codec import UNKNOWN, known
from thinkroute.router.stores.discovery import Discovery
from thinkroute.schemas import (
    Event,
    Finished,
    StoreError,
    StreamNotFound,
    ThinkrouteError,
)

PATIENCE = 60.0
"""Seconds that a remote subscriber waits for a store that is away."""

_WAIT = 0.05
_PAUSE = 0.01
_RETRY = 0.25
_CHECK_EVERY = 0.25
_OWNER_GONE = "The process that ran this stream has gone, or can't write to the store."
_STORE_GONE = "The store that relayed this stream can't be reached."


class _RemoteSubscription(Subscription):
    """Passes over the events of types that only a later release knows. They still count as positions."""

    __slots__ = ()

    async def __anext__(self) -> Event:
        while (event := await super().__anext__()) is UNKNOWN:
            pass
        return event

    async def batches(self, *, keepalive: float | None = None) -> AsyncGenerator[list[Event], None]:
        async with aclosing(super().batches(keepalive=keepalive)) as batches:
            async for batch in batches:
                if not batch:
                    yield batch
                # Each run of known events is a batch of its own, so that it ends at `position`.
                self._position -= len(batch)
                for is_unknown, group in groupby(batch, lambda event: event is UNKNOWN):
                    run = list(group)
                    self._position += len(run)
                    if not is_unknown:
                        yield run

    def rewind_to_last_event(self) -> None:
        """A subscriber that resumed past the end of a log that was cut short must still hear its ending."""
        self._position = min(self._position, len(self._events) - 1)


@dataclass(slots=True)
class _Followed:
    bus: Bus
    subscribers: WeakSet[_RemoteSubscription] = field(default_factory=WeakSet)
    found: bool = False
    ownerless_since: float = math.inf
    unreachable_since: float = math.inf


class Follower:
    def __init__(self, store: Store, loop: Loop, owner: str) -> None:
        self._store = store
        self._loop = loop
        self._owner = owner
        self._logs: dict[str, _Followed] = {}
        self._discoveries: list[Discovery] = []
        self._added = loop.signal()
        self._checked = -math.inf

    def subscribe(self, id: str, after: int) -> Subscription:
        log = self._logs.get(id) or _Followed(Bus(self._loop))
        subscription = _RemoteSubscription(log.bus, after)
        log.subscribers.add(subscription)
        self._logs[id] = log
        self._added.wake()
        return subscription

    def add_watcher(self, watcher: watch.Watcher) -> None:
        self._discoveries.append(Discovery(self._store, self._loop, self._owner, watcher))
        self._added.wake()

    async def state(self, id: str, *, expected: bool = False) -> StateName:
        """The name of a log's state. An owner that seems to be gone first gets time to write again.

        It may be alive, if the store itself has just come back. So may that of an `expected` log that is
        missing.
        """
        doubtful = ("silent", "missing") if expected else ("silent",)
        deadline = self._loop.now() + self._store.lease / 2
        while (name := (await self._store.states([id]))[0].name) in doubtful and self._loop.now() < deadline:
            await anyio.sleep(_WAIT)
        return name

    async def events(self, id: str) -> list[Event]:
        """All that the store has of a log."""
        events: list[Event] = []
        while not has_ended(events) and (more := (await self._store.read({id: len(events)}, 0)).get(id)):
            if isinstance(more, StoreError):
                raise more
            events += more
        return known(events)

    async def snapshot(self, id: str) -> list[Event]:
        state = await self.state(id)
        events = [] if state == "missing" else await self.events(id)
        if state == "open" or has_ended(events):
            return events
        if state == "silent":
            return events + lost_ending(events)
        raise _not_found(id)  # The store may have evicted the events, and kept the note that they ended.

    async def run(self) -> None:
        while True:
            self._logs = {
                id: log for id, log in self._logs.items() if log.subscribers or log.bus.has_listeners
            }
            self._discoveries = [discovery for discovery in self._discoveries if discovery.is_active]
            if not (self._logs or self._discoveries):
                await self._added.wait()
                continue
            try:
                await self._discover()
                await self._check()
                await self._read()
            except Exception as error:
                self._wait_out(error)
                await anyio.sleep(_RETRY)
            else:
                await anyio.sleep(_PAUSE if self._logs else _WAIT)

    def close(self) -> None:
        for id in list(self._logs):
            self._abandon(id, "The router that relayed this stream has closed.")

    async def _discover(self) -> None:
        for discovery in self._discoveries:
            for stream in await discovery.new_streams():
                self._attach(discovery.watcher(), Log(stream.id, stream.labels, Bus(self._loop)))

    def _attach(self, watcher: watch.Watcher | None, log: Log) -> None:
        if watcher is not None and watch.wants(watcher, log.labels):
            followed = self._logs.setdefault(log.id, _Followed(log.bus))
            followed.found, log.bus = True, followed.bus
            watch.attach(watcher, log)

    async def _check(self) -> None:
        """Learn whether new logs exist and, now and then, whether the others still have an owner."""
        now = self._loop.now()
        everything = now - self._checked >= _CHECK_EVERY
        ids = [id for id, log in self._logs.items() if everything or not log.found]
        if not ids:
            return
        for id, (state, _) in zip(ids, await self._store.states(ids), strict=True):
            log = self._logs[id]
            if state == "missing" and not log.found:
                self._refuse(id, _not_found(id))
            else:
                log.found, log.unreachable_since = True, math.inf
                log.ownerless_since = math.inf if state == "open" else min(log.ownerless_since, now)
        if everything:
            self._checked = now

    async def _read(self) -> None:
        cursors = {id: len(log.bus.events) for id, log in self._logs.items() if log.found}
        if not cursors:
            return await anyio.sleep(_WAIT if self._logs else 0)
        read = await self._store.read(cursors, _WAIT)
        for id in cursors:
            log, events = self._logs[id], read.get(id)
            if isinstance(events, StoreError):
                self._refuse(id, events)
            elif events:
                log.ownerless_since = math.inf
                log.bus.publish(events)
                if has_ended(log.bus.events):
                    self._logs.pop(id).bus.close()
            # An owner whose event loop was held up looks dead until its next write. It gets time for that.
            elif self._checked - log.ownerless_since >= self._store.lease / 2:
                self._abandon(id, _OWNER_GONE)

    def _wait_out(self, error: Exception) -> None:
        """The store has failed. Only the subscribers of a log that was found in it wait for it."""
        now = self._loop.now()
        for id, log in list(self._logs.items()):
            log.ownerless_since, log.unreachable_since = math.inf, min(log.unreachable_since, now)
            if not log.found:
                self._refuse(id, error if isinstance(error, StoreError) else StoreError("The store failed."))
            elif now - log.unreachable_since >= PATIENCE:
                self._abandon(id, _STORE_GONE)

    def _refuse(self, id: str, error: ThinkrouteError) -> None:
        self._logs.pop(id).bus.close(error)

    def _abandon(self, id: str, why: str) -> None:
        log = self._logs.pop(id)
        log.bus.publish(lost_ending(log.bus.events, why))
        log.bus.close()
        # The owner's own subscribers may have seen more than it mirrored.
        for subscription in log.subscribers:
            subscription.rewind_to_last_event()


def has_ended(events: list[Event]) -> bool:
    return bool(events) and isinstance(events[-1], Finished)


def _not_found(id: str) -> StreamNotFound:
    return StreamNotFound(f"No stream has the id {id!r}, or it has expired.")


def lost_ending(events: list[Event], why: str = _OWNER_GONE) -> list[Event]:
    """The end of a log whose owner can't be heard any more. Each call that started is owed its `ToolCall`."""
    relay = Relay({})
    relay.forward(known(events))
    return [*relay.conclude(cut=True), Finished(reason="error", error=why, cause="owner_lost")]
