"""A stream's source, and the one task that iterates it and closes it.

The task hands items to the actor, and turns any failure of the source into the stream's ending.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable
from typing import TypeAlias

import anyio

from thinkroute.actors.actor import Actor
from thinkroute.actors.log import get_logger, log_failure
from thinkroute.actors.loop import Timer
from thinkroute.actors.summary import Summary
from thinkroute.schemas import End, EngineError, InvalidItem, Item, MissingTokenizer, StreamClosed

# A source that is always ready gives way to other tasks after this many items.
_ITEMS_PER_TURN = 64
_FATAL = (KeyboardInterrupt, SystemExit, GeneratorExit)
_SOURCE_FAILED = End("error", error="The token source failed.")


class SteeredSource(ABC):
    """A source that decides what comes next from how far its stream has come. Provisional."""

    @abstractmethod
    def items(self, actor: Actor) -> AsyncIterable[Item]:
        """The items. Each has been parsed by the time that the next is asked for."""


Source: TypeAlias = AsyncIterable[Item] | SteeredSource


class Pump:
    """Moves a source's items into an actor.

    `done` is called once, when the source is closed or its `grace` has run out.
    """

    def __init__(self, actor: Actor, source: Source, grace: float, done: Callable[["Pump"], None]) -> None:
        self._actor = actor
        self._source = source.items(actor) if isinstance(source, SteeredSource) else source
        self._grace = grace
        self._done: Callable[[Pump], None] | None = done
        self._pulling = False
        self._deadline: Timer | None = None
        self._task = actor.loop.spawn(self._run, self._exited)
        actor.on_end.append(self._stop)

    async def _run(self) -> None:
        actor, channel = self._actor, self._actor.channel
        iterator: object = self._source
        try:
            iterator = aiter(self._source)
            pull, turn = iterator.__anext__, _ITEMS_PER_TURN
            self._pulling = True
            while not channel.closed:
                actor.accept(await pull())
                if not (turn := turn - 1):
                    turn = _ITEMS_PER_TURN
                    await actor.loop.checkpoint()
        except StopAsyncIteration:
            actor.end(End("stop"))
        except _FATAL:
            raise
        except BaseException as error:
            # This catches CancelledError too. We cancel only after the stream has ended, so any other
            # cancellation is a failure of the source.
            self._fail(error)
        self._pulling = False
        actor.drain()
        await self._close(iterator)
        if iterator is not self._source:
            await self._close(self._source)

    def _fail(self, error: BaseException) -> None:
        actor = self._actor
        expected = isinstance(error, StreamClosed) or not isinstance(error, Exception)
        if not (actor.channel.closed and expected):
            log_failure("source failed", error, id=actor.id)
        safe = isinstance(error, EngineError | InvalidItem | MissingTokenizer)
        cause = error.cause if isinstance(error, EngineError) else None
        actor.end(End("error", error=str(error), cause=cause) if safe else _SOURCE_FAILED)

    async def _close(self, source: object) -> None:
        if (aclose := getattr(source, "aclose", None)) is None:
            return
        try:
            # On trio the task stays cancelled, and the source couldn't await without the shield.
            with anyio.move_on_after(self._grace, shield=True):
                await aclose()
        except _FATAL:
            raise
        except BaseException as error:
            log_failure("source failed to close", error, id=self._actor.id)

    def _stop(self, _: Summary) -> None:
        if self._done is None:
            return
        loop = self._actor.loop
        self._deadline = loop.call_later(self._grace, self._give_up)
        # Cancel only once: engines await their abort in `except CancelledError`, and a second
        # cancellation would interrupt that.
        if self._pulling and not loop.is_current(self._task):
            self._task.cancel()

    def _give_up(self) -> None:
        get_logger(id=self._actor.id).warning("source outlived its grace", grace=self._grace)
        self._task.cancel()
        self._release()

    def _exited(self) -> None:
        self._release()
        # Does nothing unless the task died, as when something else cancels it before its first step.
        self._actor.end(_SOURCE_FAILED)

    def _release(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        done, self._done, self._deadline = self._done, None, None
        if done is not None:
            done(self)
