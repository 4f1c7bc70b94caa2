"""Whether an upstream is up, and the end of waiting for one that isn't.

A reply may be silent for minutes while a healthy engine reads a long prompt. It is just as silent after the
engine has hung, or after SIGTERM, on which vLLM keeps its streams open. So silence only starts a health
probe, and the probe decides. An upstream that is up, and has no silent reply, is never probed.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from thinkroute.actors.log import get_logger
from thinkroute.actors.loop import running_loop
from thinkroute.actors.timer import IdleTimer
from thinkroute.router.engines.upstream.connection import Connection, NoAnswer
from thinkroute.schemas import EngineError, EngineLost

SILENCE_SECONDS = 1.5
"""A reply is silent after this long. It is also the time between two probes."""
FAILED_PROBES = 2
"""So many in a row mean that the upstream is down. A balancer may fail a single one."""
STALLED_SECONDS = 30.0
"""For this long, an upstream that has let a reply stall counts as down, although it passes its probes."""


class Wait:
    """One request's wait for its reply. After `timeout` seconds of silence, it has stalled."""

    def __init__(self, timeout: float) -> None:
        stalled = EngineError(f"The upstream engine stalled: it sent nothing for {timeout:g} seconds.")
        # Unlike aiohttp's read timeout, this sets no timer for each token.
        self.timer = IdleTimer(running_loop(), timeout, lambda: self.give_up(stalled))
        self.has_output = False
        self.interrupt: Callable[[], object] = lambda: None
        """Ends whatever the request is waiting for now."""
        self.failure: EngineError | None = None
        """Why it was interrupted."""

    @property
    def is_silent(self) -> bool:
        return self.timer.silence >= SILENCE_SECONDS

    def give_up(self, failure: EngineError) -> None:
        self.failure = failure
        self.interrupt()


class Health:
    """Watches one upstream's requests while `run` runs. `timeout` is the silence at which one stalls."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self.is_up = True
        self._connection, self._timeout = connection, timeout
        self._routes: tuple[str, ...] = ("models",)
        self._waits: set[Wait] = set()
        self._has_answered = False
        self._is_suspect = False
        self._failures = 0
        self._stalled_until = 0.0

    def answered(self, route: str | None) -> None:
        """The upstream has listed its models. `route` is its own health route, if it has one to rely on."""
        self._has_answered, self._routes = True, ("models", route) if route else ("models",)

    def suspect(self) -> None:
        """A request was lost, so probe the upstream soon."""
        self._is_suspect = True

    def failed(self, error: EngineLost) -> None:
        """A probe has failed, or another question that any upstream that is up would answer."""
        if isinstance(error, NoAnswer) and any(one.has_output and not one.is_silent for one in self._waits):
            return  # It is still writing replies, so it is only overloaded.
        self._failures += 1
        if not self._has_answered:
            # Its list of models may never work, although its replies do. So they are left alone.
            self._go_down(str(error))
        elif self._failures >= FAILED_PROBES:
            self._go_down(str(error))
            for wait in [wait for wait in self._waits if wait.is_silent]:
                wait.give_up(EngineLost("The upstream engine fell silent, and fails its health probe."))

    @contextmanager
    def waiting(self) -> Iterator[Wait]:
        """Watch a request for as long as this is entered."""
        self._waits.add(wait := Wait(self._timeout))
        try:
            yield wait
        finally:
            self._waits.discard(wait)
            wait.timer.cancel()
            # The stream has an idle timeout too, which is often as long, and starts a moment earlier.
            if wait.timer.silence > 0.9 * self._timeout:
                self._stalled_until = monotonic() + STALLED_SECONDS
                self._go_down("A reply stalled.")

    async def run(self) -> None:
        while True:
            # A failure is confirmed sooner, so that a hung upstream is known within ten seconds.
            await asyncio.sleep(SILENCE_SECONDS / 3 if self._failures == 1 else SILENCE_SECONDS)
            in_doubt = self._is_suspect or self._failures or not self.is_up
            if in_doubt or any(wait.is_silent for wait in self._waits):
                self._is_suspect = False
                await self._probe()

    async def _probe(self) -> None:
        try:
            for route in self._routes:
                await self._connection.ping(route)
        except EngineLost as error:
            self.failed(error)
        else:
            self._failures, self._has_answered = 0, True
            if not self.is_up and monotonic() >= self._stalled_until:
                self.is_up = True
                get_logger(upstream=self._connection.url).info("upstream is up")

    def _go_down(self, reason: str) -> None:
        if self.is_up:
            self.is_up = False
            get_logger(upstream=self._connection.url).warning("upstream is down", reason=reason)
