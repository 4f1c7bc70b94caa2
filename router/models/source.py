"""An engine's job as a stream's source, and the opening of a stream on it.

Every kind of model uses this, so that a refusal reaches the caller of `open` in the same way.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import anyio

from thinkroute.actors.actor import Actor
from thinkroute.actors.source import SteeredSource
from thinkroute.actors.stream import Stream
from thinkroute.router.models.engine import Engine, Job
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.schemas import Dialect, EngineError, InvalidRequest, Item

if TYPE_CHECKING:
    from thinkroute.router import Router


class JobSource(SteeredSource):
    """Runs one job, and yields what the engine gives. A subclass overrides `run` to do more."""

    def __init__(self, engine: Engine, job: Job, recorder: Recorder | None = None) -> None:
        self.job = job
        self._engine = engine
        self._recorder = recorder
        self._answered = anyio.Event()
        self._refusal: EngineError | InvalidRequest | None = None

    async def open(self, router: "Router", dialect: Dialect, *, wait: float, **settings: Any) -> Stream:
        """Open a stream on this source, and wait up to `wait` seconds for the engine to accept the job.

        `settings` go to `Router.open`. A later refusal ends the stream with `error`.

        Raises:
            InvalidRequest, EngineBusy, EngineError: the engine refused in that time.
        """
        stream = await router.open(dialect, source=self, **settings)
        try:
            if self._recorder:
                self._recorder.describe(dialect, **settings | {"id": stream.id, "model": self.job.model})
            with anyio.move_on_after(wait):
                await self._answered.wait()
        except BaseException:
            await stream.cancel()
            raise
        if self._refusal is not None and wait > 0:
            await stream.wait()
            raise self._refusal
        return stream

    def items(self, actor: Actor) -> AsyncGenerator[Item, None]:
        items = self.run(actor)
        return self._recorder.tap(items, actor.bus.events) if self._recorder else items

    async def run(self, actor: Actor) -> AsyncGenerator[Item, None]:
        """The stream's items."""
        async with self.start(self.job) as items:
            async for item in items:
                yield item

    @property
    def refused(self) -> bool:
        """Whether the engine turned down the stream's first job."""
        return self._refusal is not None

    @asynccontextmanager
    async def start(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        """`Engine.generate`, which also tells `open` how the first job was received."""
        try:
            async with self._engine.generate(job) as items:
                self._answered.set()
                yield items
        except (EngineError, InvalidRequest) as error:
            if not self._answered.is_set():
                self._refusal = error
            if isinstance(error, EngineError):
                raise
            # Only an EngineError's message is shown to the stream's subscribers.
            raise EngineError(str(error)) from error
        finally:
            self._answered.set()
