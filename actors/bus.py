"""A stream's events as an append-only log, and subscribers as cursors in it.

The bus knows nothing of parsing or of other streams. All of it runs on the event loop's thread.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Self

from thinkroute.actors.loop import Loop, Signal
from thinkroute.actors.timer import IdleTimer
from thinkroute.schemas import Event, InvalidOptions, ThinkrouteError

# A subscriber that is far behind lets other tasks run after this many events.
BATCH = 1024


class Bus:
    """Publishing appends and wakes. It never waits, and holds no reference to a subscriber."""

    __slots__ = ("closed", "error", "events", "grown", "loop")

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.events: list[Event] = []
        self.grown: Signal = loop.signal()
        self.closed = False
        self.error: ThinkrouteError | None = None

    def publish(self, events: Sequence[Event]) -> None:
        self.events += events
        self.grown.wake()

    def close(self, error: ThinkrouteError | None = None) -> None:
        """Nothing more will come. Subscribers that reach the end get `error`, if there is one."""
        self.closed = True
        self.error = error
        self.grown.wake()

    def listen(self, listener: Callable[[], bool]) -> None:
        """Call `listener` whenever subscribers are woken, until it returns False."""
        if not isinstance(self.grown, _Listeners):
            self.grown = _Listeners(self)
        self.grown.listeners.append(listener)

    @property
    def has_listeners(self) -> bool:
        return isinstance(self.grown, _Listeners)

    def raise_error(self) -> None:
        if self.error is not None:
            # A copy each: a traceback that was kept here would keep its subscriber alive.
            raise type(self.error)(*self.error.args)


class _Listeners:
    """Stands in for a bus's signal while it has listeners, so that a bus without any pays nothing."""

    __slots__ = ("_bus", "_signal", "listeners")

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._signal = bus.grown
        self.listeners: list[Callable[[], bool]] = []

    def wait(self) -> Awaitable[object]:
        return self._signal.wait()

    def wake(self) -> None:
        self._signal.wake()
        self.listeners = [listener for listener in self.listeners if listener()]
        if not self.listeners:
            self._bus.grown = self._signal


class Subscription:
    """An async iterator over a stream's events, which ends after `Finished`.

    Leaving it, at any point, affects nobody else and needs no clean-up. A read
    that is cancelled loses nothing, so it is safe under a timeout.
    """

    __slots__ = ("__weakref__", "_bus", "_events", "_position")

    def __init__(self, bus: Bus, after: int) -> None:
        if not isinstance(after, int) or after < 0:
            raise InvalidOptions(f"after must be a count of events, not {after!r}.")
        self._bus = bus
        self._events = bus.events
        self._position = after

    @property
    def position(self) -> int:
        """How many of the stream's events lie behind this subscriber: the `after=` that resumes it."""
        return self._position

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        events = self._events
        if self._position < len(events) and self._position % BATCH == BATCH - 1:
            await self._bus.loop.checkpoint()
        while (position := self._position) >= len(events):
            bus = self._bus
            if bus.closed:
                bus.raise_error()
                raise StopAsyncIteration
            await bus.grown.wait()
        self._position = position + 1
        return events[position]

    async def batches(self, *, keepalive: float | None = None) -> AsyncGenerator[list[Event], None]:
        """All the events that are there at each wake-up, or `[]` after `keepalive` seconds of silence.

        A batch's events are consecutive, and the last is at `position`.
        """
        bus, events = self._bus, self._events
        silent = False

        def ring() -> None:
            nonlocal silent
            silent = True
            bus.grown.wake()

        timer = IdleTimer(bus.loop, keepalive, ring) if keepalive else None
        try:
            while True:
                if self._position < len(events):
                    if len(events) - self._position > BATCH:
                        await bus.loop.checkpoint()
                    batch = events[self._position : self._position + BATCH]
                    self._position += len(batch)
                elif bus.closed:
                    bus.raise_error()
                    return
                elif silent:
                    batch = []
                else:
                    await bus.grown.wait()
                    continue
                yield batch
                if timer is not None:
                    silent = False
                    timer.touch()
        finally:
            if timer is not None:
                timer.cancel()

    async def aclose(self) -> None:
        """Stop reading. For `contextlib.aclosing`; dropping the subscription does as well."""
        self._bus = Bus(self._bus.loop)
        self._bus.close()
        self._events = self._bus.events
