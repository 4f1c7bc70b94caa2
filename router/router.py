"""The supervisor: it opens, finds and cancels streams."""

import inspect
import math
import secrets
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Literal, Self

import anyio

from thinkroute.actors.actor import Actor
from thinkroute.actors.bus import Bus, Subscription
from thinkroute.actors.channel import Channel
from thinkroute.actors.log import get_logger
from thinkroute.actors.loop import Loop, Signal, running_loop
from thinkroute.actors.parser import Parser
from thinkroute.actors.policies import Policy
from thinkroute.actors.pump import Pump
from thinkroute.actors.stream import Stream
from thinkroute.actors.summary import Summary
from thinkroute.router import limits
from thinkroute.router.retention import Retention
from thinkroute.router.stores import Store
from thinkroute.router.stores.link import Link
from thinkroute.schemas import (
    Dialect,
    End,
    Event,
    InvalidOptions,
    Item,
    Options,
    RouterClosed,
    StreamExists,
    StreamNotFound,
    TooManyStreams,
)

_CANCELLED = End("cancelled")
# A task that opens streams in a loop gives way this often. Were it every time,
# opening n streams would cost n² steps of those that already run.
_OPENS_PER_TURN = 256


class Router:
    """Runs streams for as long as its `async with` lasts. `docs/embedding.md` explains each limit.

    On the way out it cancels the streams that are open, and waits for their
    sources to close and for the store to be written. It then closes the store.
    """

    _loop: Loop
    _retention: Retention
    _quiet: Signal

    def __init__(
        self,
        *,
        store: Store | None = None,
        max_streams: int = limits.MAX_STREAMS,
        max_stream_bytes: int = limits.MAX_STREAM_BYTES,
        channel_size: int = limits.CHANNEL_SIZE,
        idle_timeout: float | None = limits.IDLE_TIMEOUT,
        source_grace: float = limits.SOURCE_GRACE,
        retention: float = limits.RETENTION,
        max_retained_streams: int = limits.MAX_RETAINED_STREAMS,
        max_retained_bytes: int = limits.MAX_RETAINED_BYTES,
        on_end: Callable[[Summary], None] | None = None,
    ) -> None:
        limits.check_counts(
            1, max_streams=max_streams, max_stream_bytes=max_stream_bytes, channel_size=channel_size
        )
        limits.check_counts(
            0, max_retained_streams=max_retained_streams, max_retained_bytes=max_retained_bytes
        )
        limits.check_times(zero=False, idle_timeout=idle_timeout, source_grace=source_grace)
        limits.check_times(zero=True, retention=retention)
        self._store = store
        self._max_streams = max_streams
        self._max_stream_bytes = max_stream_bytes
        self._channel_size = channel_size
        self._idle_timeout = idle_timeout
        self._source_grace = source_grace
        self._retain = (retention, max_retained_streams, max_retained_bytes)
        self._on_end = on_end
        self._state: Literal["new", "running", "draining", "closed"] = "new"
        self._actors: dict[str, Actor] = {}
        self._pumps: set[Pump] = set()
        self._link: Link | None = None
        self._opens = 0

    @property
    def store(self) -> Store | None:
        return self._store

    @property
    def accepting(self) -> bool:
        """Whether the router is running and not draining."""
        return self._state == "running"

    @property
    def open_streams(self) -> int:
        """How many of this router's streams haven't ended."""
        return len(self._actors)

    async def __aenter__(self) -> Self:
        if self._state != "new":
            raise RouterClosed("A Router can be entered only once. Make a new one.")
        self._loop = running_loop()
        self._retention = Retention(self._loop, *self._retain)
        self._quiet = self._loop.signal()
        if self._store is not None:
            self._link = Link(self._store, self._loop, cancel=self._cancel_local, local=self._local)
        self._state = "running"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._state = "closed"
        await self.cancel_all()
        self._retention.close()
        with anyio.CancelScope(shield=True):
            try:
                while self._pumps:
                    await self._quiet.wait()
            finally:
                if self._link is not None:
                    await self._link.aclose()

    async def open(
        self,
        dialect: str | Dialect,
        *,
        id: str | None = None,
        source: AsyncIterable[Item] | None = None,
        prompt: str | Sequence[int] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Options | None = None,
        tokenizer: Any = None,
        max_tokens: int | None = None,
        stop: Sequence[str] | None = None,
        max_calls: int | None = None,
        input_tokens: int | None = None,
        idle_timeout: float | EllipsisType | None = ...,
        record: bool = False,
        on_end: Callable[[Summary], None] | None = None,
        labels: Mapping[str, str] | None = None,
        policies: Sequence[Policy] = (),
    ) -> Stream:
        """Open a stream that pulls from `source` or, without one, waits for `send`.

        The source is first read after this returns. If this raises, the caller still owns it.

        Raises:
            RouterClosed: the router isn't running, or is draining.
            TooManyStreams: `max_streams` are open.
            StreamExists: an open or retained stream has this id, here or in the store.
            InvalidOptions, UnknownDialect, InvalidTools: an argument can't be used.
        """
        if idle_timeout is ...:
            idle_timeout = self._idle_timeout
        limits.check_counts(0, max_tokens=max_tokens, input_tokens=input_tokens)
        limits.check_counts(1, max_calls=max_calls)
        limits.check_times(zero=False, idle_timeout=idle_timeout)
        if source is not None and not isinstance(source, AsyncIterable):
            hint = (
                "Call it first." if inspect.isasyncgenfunction(source) else "Or use send() or threadsafe()."
            )
            raise InvalidOptions(f"source must be an async iterable, not a {type(source).__name__}. {hint}")
        if id is None:
            id = secrets.token_hex(16)
        elif not (isinstance(id, str) and id):
            raise InvalidOptions("id must be a str that isn't empty.")

        self._opens += 1
        if self.accepting and self._opens % _OPENS_PER_TURN == 0:
            await self._loop.checkpoint()
        self._admit(id)
        actor = Actor(
            id,
            Parser(dialect, prompt=prompt, tools=tools, options=options, tokenizer=tokenizer, id=id),
            Channel(
                size=self._channel_size,
                max_tokens=max_tokens,
                max_bytes=self._max_stream_bytes,
                takes_ids=tokenizer is not None,
            ),
            self._loop,
            labels=dict(labels or {}),
            stop=stop or (),
            max_calls=max_calls,
            policies=policies,
            input_tokens=input_tokens,
            record=record,
        )
        if self._link is not None:
            await self._mirror(self._link, actor)

        self._actors[id] = actor
        actor.watchers += filter(None, (self._ended, self._on_end, on_end))
        if source is not None:
            self._pumps.add(Pump(actor, source, self._source_grace, self._pump_done))
        if idle_timeout is not None and idle_timeout < math.inf:
            actor.end_when_idle(idle_timeout)
        if max_tokens == 0:
            actor.end(End("length"))
        return Stream(actor)

    def subscribe(self, id: str, *, after: int = 0) -> Subscription:
        """A stream's events, less the first `after`. With a store, the stream may be any router's.

        Raises:
            RouterClosed: the router hasn't been entered.
            StreamNotFound, StoreError: from the subscription, when it is read.
        """
        bus = self._local(id)
        if bus is None:
            if link := self._remote():
                return link.follower.subscribe(id, after)
            bus = Bus(self._loop)
            bus.close(_not_found(id))
        return Subscription(bus, after)

    async def snapshot(self, id: str) -> list[Event]:
        """A stream's events so far, without waiting for more.

        Raises:
            StreamNotFound, StoreError
        """
        if bus := self._local(id):
            return list(bus.events)
        if link := self._remote():
            return await link.follower.snapshot(id)
        raise _not_found(id)

    async def status(self, id: str) -> Literal["open", "finished"] | None:
        """Whether a stream has ended, or `None` if there is none to subscribe to. May raise `StoreError`."""
        if bus := self._local(id):
            return "finished" if bus.closed else "open"
        if link := self._remote():
            (state,) = await link.store.states([id])
            if state != "missing":
                return "open" if state == "open" else "finished"
        return None

    async def cancel(self, id: str) -> None:
        """Cancel a stream, unless it has ended. Another router's ends a moment after this returns.

        Raises:
            StreamNotFound, StoreError
        """
        if self._local(id):
            self._cancel_local(id)
        elif not ((link := self._remote()) and await link.store.cancel(id)):
            raise _not_found(id)

    async def cancel_all(self) -> None:
        """Cancel this router's open streams. Like `Stream.cancel`, this never suspends."""
        for actor in list(self._actors.values()):
            actor.end(_CANCELLED)

    async def drain(self, grace: float) -> None:
        """Refuse new streams, give the open ones `grace` seconds to end, and cancel the rest."""
        if self._state == "running":
            self._state = "draining"
        try:
            with anyio.move_on_after(grace):
                while self._actors:
                    await self._quiet.wait()
        finally:
            await self.cancel_all()

    def _admit(self, id: str) -> None:
        if self._state == "new":
            raise _not_entered()
        if not self.accepting:
            raise RouterClosed("The router is shutting down, and opens no more streams.")
        if self._local(id):
            raise StreamExists(f"A stream has the id {id!r} already.")
        if len(self._actors) >= self._max_streams:
            raise TooManyStreams(f"The router is at max_streams ({self._max_streams}). Try again later.")

    async def _mirror(self, link: Link, actor: Actor) -> None:
        await link.mirror.add(actor.id, actor.bus)
        try:
            # Other tasks ran while the store was asked.
            self._admit(actor.id)
        except Exception:
            actor.end(_CANCELLED)
            raise

    def _local(self, id: str) -> Bus | None:
        if self._state == "new":
            raise _not_entered()
        actor = self._actors.get(id)
        return self._retention.get(id) if actor is None else actor.bus

    def _remote(self) -> Link | None:
        return None if self._state == "closed" else self._link

    def _cancel_local(self, id: str) -> None:
        if actor := self._actors.get(id):
            actor.end(_CANCELLED)

    def _ended(self, summary: Summary) -> None:
        actor = self._actors.pop(summary.id)
        self._retention.add(actor.id, actor.bus, actor.channel.bytes)
        if not self._actors:
            self._quiet.wake()
        get_logger(id=summary.id).info(
            "stream ended",
            dialect=summary.dialect,
            reason=summary.reason,
            input_tokens=summary.input_tokens,
            output_tokens=summary.output_tokens,
            reasoning_tokens=summary.reasoning_tokens,
            calls=len(summary.calls),
            first_event=None if summary.first_event is None else round(summary.first_event, 4),
            duration=round(summary.duration, 4),
        )

    def _pump_done(self, pump: Pump) -> None:
        self._pumps.remove(pump)
        if not self._pumps:
            self._quiet.wake()


def _not_entered() -> RouterClosed:
    return RouterClosed("The router isn't running. Use it inside `async with Router() as router`.")


def _not_found(id: str) -> StreamNotFound:
    return StreamNotFound(f"No stream has the id {id!r}, or it has been evicted.")
