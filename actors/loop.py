"""What streams need from the event loop and anyio doesn't offer, for asyncio and for trio.

That is: callbacks and timers that cost no task, a wake-up cheap enough for every token, and a task that is
cancelled once rather than at every await. It knows nothing of streams.
"""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeAlias

import anyio
import anyio.lowlevel

Work: TypeAlias = Callable[[], Coroutine[Any, Any, None]]


class Timer(Protocol):
    def cancel(self) -> object: ...


class Signal(Protocol):
    """Wakes the tasks that are waiting now, and remembers nothing."""

    def wait(self) -> Awaitable[object]: ...

    def wake(self) -> None: ...


class Task(Protocol):
    def cancel(self) -> object: ...


class Loop(Protocol):
    now: Callable[[], float]

    def checkpoint(self) -> Awaitable[None]: ...

    def signal(self) -> Signal: ...

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Safe from any thread. Does nothing once the loop has closed."""

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer: ...

    def spawn(self, work: Work, done: Callable[[], None]) -> Task:
        """Start a task outside the caller's cancel scopes. `done` is called however it ends."""

    def is_current(self, task: Task) -> bool: ...


def running_loop() -> Loop:
    native = anyio.lowlevel.current_token().native_token
    return AsyncioLoop(native) if isinstance(native, asyncio.AbstractEventLoop) else TrioLoop()


class _AsyncioSignal:
    __slots__ = ("_loop", "_prune_at", "_waiting")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: list[asyncio.Future[None]] = []
        self._prune_at = 64

    def wait(self) -> Awaitable[object]:
        if len(self._waiting) > self._prune_at:
            # Waiters that gave up would pile up for as long as nothing wakes them.
            self._waiting = [future for future in self._waiting if not future.done()]
            self._prune_at = 64 + 2 * len(self._waiting)
        future: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        self._waiting.append(future)
        return future

    def wake(self) -> None:
        for future in self._waiting:
            if not future.done():
                future.set_result(None)
        self._waiting.clear()


class AsyncioLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        # The standard loop's clock is this function behind a Python method, and is read for every token.
        is_standard = getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time
        self.now: Callable[[], float] = time.monotonic if is_standard else loop.time

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def signal(self) -> Signal:
        return _AsyncioSignal(self._loop)

    def call_soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        return self._loop.call_later(delay, callback)

    def spawn(self, work: Work, done: Callable[[], None]) -> Task:
        # Not create_task(): under an eager task factory the work would start inside this call.
        task = asyncio.Task(work(), loop=self._loop)
        task.add_done_callback(lambda _: done())
        return task

    def is_current(self, task: Task) -> bool:
        return asyncio.current_task(self._loop) is task


class _TrioSignal:
    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def wait(self) -> Awaitable[object]:
        if self._event is None:
            self._event = anyio.Event()
        return self._event.wait()

    def wake(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None


class _TrioTask:
    def __init__(self, work: Work, done: Callable[[], None]) -> None:
        import trio

        scope = trio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    await work()
            finally:
                done()

        self.cancel = scope.cancel
        self.native = trio.lowlevel.spawn_system_task(run, context=contextvars.copy_context())


class TrioLoop:
    def __init__(self) -> None:
        import trio

        self._trio = trio
        self._token = trio.lowlevel.current_trio_token()
        self.now: Callable[[], float] = trio.current_time

    def checkpoint(self) -> Awaitable[None]:
        return self._trio.lowlevel.checkpoint()

    def signal(self) -> Signal:
        return _TrioSignal()

    def call_soon(self, callback: Callable[[], None]) -> None:
        with suppress(self._trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def call_later(self, delay: float, callback: Callable[[], None]) -> Timer:
        scope = self._trio.CancelScope()

        async def wait() -> None:
            with scope:
                await self._trio.sleep(max(delay, 0))
            if not scope.cancel_called:
                callback()

        self._trio.lowlevel.spawn_system_task(wait)
        return scope

    def spawn(self, work: Work, done: Callable[[], None]) -> Task:
        return _TrioTask(work, done)

    def is_current(self, task: Task) -> bool:
        return isinstance(task, _TrioTask) and task.native is self._trio.lowlevel.current_task()
