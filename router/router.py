"""The supervisor: it opens, finds, watches and cancels streams.

It holds the actors of open streams and the logs of finished ones, and asks its store about any other. It
parses nothing, and knows no engine or API.
"""

import inspect
import math
import secrets
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from types import EllipsisType
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakSet

import anyio

from thinkroute.actors.actor import Actor
from thinkroute.actors.bus import Bus, Subscription
from thinkroute.actors.channel import Channel
from thinkroute.actors.log import get_logger, log_failure
from thinkroute.actors.loop import Loop, Signal, Task, running_loop
from thinkroute.actors.parser import Parser
from thinkroute.actors.policies import Policy
from thinkroute.actors.source import Pump, Source, SteeredSource
from thinkroute.actors.stream import Stream
from thinkroute.actors.summary import Summary, log_fields
from thinkroute.router import limits
from thinkroute.router.retention import Log, Retention, tokens_bytes
from thinkroute.router.stores import Store
from thinkroute.router.stores.mirror import Mirror
from thinkroute.router.stores.replication import Replication
from thinkroute.router.watch import Watcher, attach, end_watch
from thinkroute.schemas import (
    Dialect,
    End,
    Event,
    InvalidOptions,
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


class _Open(NamedTuple):
    actor: Actor
    stream: Stream
    log: Log


class Router:
    """Runs streams for as long as its `async with` lasts. `docs/limits.md` explains each limit.

    On the way out it cancels the streams that are open and ends its watchers. It waits for sources to close,
    for `on_end` callbacks to return and for the store to be written, and then closes the store.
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
        max_watch_bytes: int = limits.MAX_WATCH_BYTES,
        on_end: Callable[[Summary], object] | None = None,
    ) -> None:
        limits.check_counts(
            1,
            max_streams=max_streams,
            max_stream_bytes=max_stream_bytes,
            channel_size=channel_size,
            max_watch_bytes=max_watch_bytes,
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
        self._max_watch_bytes = max_watch_bytes
        self._on_end = on_end
        self._state: Literal["new", "running", "draining", "closed"] = "new"
        self._open: dict[str, _Open] = {}
        self._watchers: WeakSet[Watcher] = WeakSet()
        self._callbacks: set[Task] = set()
        self._pumps: set[Pump] = set()
        self._replication: Replication | None = None
        self._opens = 0

    @property
    def store(self) -> Store | None:
        """The store that it shares with other replicas, if it was given one."""
        return self._store

    @property
    def replication(self) -> Replication | None:
        """With a store, this router's side of it. Provisional."""
        return self._replication

    @property
    def retention(self) -> float:
        """Seconds that a finished stream's log is kept."""
        return self._retain[0]

    @property
    def accepting(self) -> bool:
        """Whether the router is running and not draining."""
        return self._state == "running"

    @property
    def open_streams(self) -> int:
        """How many of this router's streams haven't ended."""
        return len(self._open)

    async def __aenter__(self) -> Self:
        if self._state != "new":
            raise RouterClosed("A Router can be entered only once. Make a new one.")
        self._loop = running_loop()
        self._retention = Retention(self._loop, *self._retain)
        self._quiet = self._loop.signal()
        if self._store is not None:
            mirror = Mirror(
                self._store,
                self._loop,
                is_retained=self._retention.__contains__,
                cancel=self._cancel_local,
                erase=self.erase,
            )
            self._replication = Replication(self._store, self._loop, mirror)
        self._state = "running"
        return self

    async def __aexit__(self, *_: object) -> None:
        self._state = "closed"
        await self.cancel_all()
        for watcher in self._watchers:
            end_watch(watcher)
        self._retention.close()
        with anyio.CancelScope(shield=True):
            try:
                with anyio.move_on_after(self._source_grace):
                    while self._callbacks:
                        await self._quiet.wait()
                for callback in self._callbacks:
                    get_logger().warning("on_end outlived its grace", grace=self._source_grace)
                    callback.cancel()
                while self._pumps:
                    await self._quiet.wait()
            finally:
                if self._replication is not None:
                    await self._replication.aclose()

    async def open(
        self,
        dialect: str | Dialect,
        *,
        id: str | None = None,
        source: Source | None = None,
        prompt: str | Sequence[int] | None = None,
        tools: Sequence[Any] | None = None,
        options: Options | None = None,
        tokenizer: Any = None,
        max_tokens: int | None = None,
        stop: Sequence[str] | None = None,
        max_calls: int | None = None,
        input_tokens: int | None = None,
        idle_timeout: float | EllipsisType | None = ...,
        record: bool = False,
        on_end: Callable[[Summary], object] | None = None,
        labels: Mapping[str, str] | None = None,
        policies: Sequence[Policy] = (),
        retention: float = math.inf,
        wait_for_store: bool = True,
    ) -> Stream:
        """Open a stream that pulls from `source` or, without one, waits for `send`.

        The source is first read after this returns. If this raises, the caller still owns it.
        `retention` shortens the router's for this stream. Without `wait_for_store`, the store isn't asked
        whether the id is free, and other routers find the stream only a moment later.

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
        limits.check_times(zero=True, retention=retention)
        labels = limits.checked_labels(labels)
        if source is not None and not isinstance(source, AsyncIterable | SteeredSource):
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
        new_parser = partial(Parser, dialect, tools=tools, tokenizer=tokenizer, id=id)
        parser = new_parser(prompt=prompt, options=options)
        actor = Actor(
            id,
            parser,
            Channel(
                size=self._channel_size,
                max_tokens=max_tokens,
                max_bytes=self._max_stream_bytes,
                takes_ids=tokenizer is not None,
                describes_ids=parser.trace is not None,
            ),
            self._loop,
            labels=labels,
            stop=stop or (),
            max_calls=max_calls,
            policies=policies,
            input_tokens=input_tokens,
            record=record,
            new_parser=new_parser,
        )
        log = Log(id, labels, actor.bus, min(retention, self.retention))
        if self._replication is not None:
            await self._mirror(self._replication, actor, log, wait=wait_for_store)

        stream = Stream(actor)
        self._open[id] = _Open(actor, stream, log)
        if self._watchers:  # Iterating even an empty WeakSet is slow.
            for watcher in self._watchers:
                attach(watcher, log)
        actor.on_end.append(self._ended)
        actor.on_end += [partial(self._call, callback) for callback in (self._on_end, on_end) if callback]
        if source is not None:
            self._pumps.add(Pump(actor, source, self._source_grace, self._pump_done))
        if idle_timeout is not None and idle_timeout < math.inf:
            actor.end_when_idle(idle_timeout)
        if max_tokens == 0:
            actor.end(End("length"))
        return stream

    def streams(self) -> list[Stream]:
        """This router's streams that haven't ended, oldest first."""
        return [entry.stream for entry in self._open.values()]

    def local_log(self, id: str) -> Log | None:
        """The log of a stream that this router runs or retains. Provisional."""
        if self._state == "new":
            raise _not_entered()
        entry = self._open.get(id)
        return self._retention.get(id) if entry is None else entry.log

    def retained_logs(self) -> list[Log]:
        """The logs of this router's finished streams. Provisional."""
        return [log for id in list(self._retention) if (log := self._retention.get(id))]

    def watch(
        self, *, types: Iterable[type] | type | None = None, labels: Mapping[str, str] | None = None
    ) -> Watcher:
        """The events of every open and later stream, each from its first. With a store, of every replica.

        `types` keeps only events of these classes, and `labels` only streams that have all of these labels.
        The watcher is subscribed when this returns, and ends when the router closes.

        Raises:
            RouterClosed: the router hasn't been entered.
            InvalidOptions: a filter can't be used.
            WatcherBehind: from the watcher, when it is read.
        """
        if self._state == "new":
            raise _not_entered()
        watcher = Watcher(self._loop, types, limits.checked_labels(labels), self._max_watch_bytes)
        if self._state == "closed":
            end_watch(watcher)
            return watcher
        self._watchers.add(watcher)
        for entry in self._open.values():
            attach(watcher, entry.log)
        if self._replication is not None:
            self._replication.follower.add_watcher(watcher)
        return watcher

    def subscribe(self, id: str, *, after: int = 0) -> Subscription:
        """A stream's events, less the first `after`. With a store, the stream may be any router's.

        Raises:
            RouterClosed: the router hasn't been entered.
            StreamNotFound, StoreError: from the subscription, when it is read.
        """
        if log := self.local_log(id):
            return Subscription(log.bus, after)
        if remote := self._remote():
            return remote.follower.subscribe(id, after)
        bus = Bus(self._loop)
        bus.close(_not_found(id))
        return Subscription(bus, after)

    async def snapshot(self, id: str) -> list[Event]:
        """A stream's events so far, without waiting for more.

        Raises:
            StreamNotFound, StoreError
        """
        if log := self.local_log(id):
            return list(log.bus.events)
        if remote := self._remote():
            return await remote.follower.snapshot(id)
        raise _not_found(id)

    async def status(self, id: str) -> Literal["open", "finished"] | None:
        """Whether a stream has ended, or `None` if there is none to subscribe to. May raise `StoreError`."""
        if log := self.local_log(id):
            return "finished" if log.bus.closed else "open"
        if (remote := self._remote()) and (state := await remote.follower.state(id)) != "missing":
            return "open" if state == "open" else "finished"
        return None

    async def labels(self, id: str) -> Mapping[str, str] | None:
        """A stream's labels, or `None` if there is none to subscribe to. May raise `StoreError`."""
        if log := self.local_log(id):
            return log.labels
        return await remote.store.labels(id) if (remote := self._remote()) else None

    async def cancel(self, id: str, *, cause: str | None = None) -> None:
        """Cancel a stream, unless it has ended. Another router's ends a moment after this returns.

        Raises:
            StreamNotFound, StoreError
        """
        if self.local_log(id):
            self._cancel_local(id, cause)
        elif not ((remote := self._remote()) and await remote.store.cancel(id, cause)):
            raise _not_found(id)

    def erase(self, id: str) -> None:
        """Cancel a stream of this router, and drop its log here and in the store. Subscribers read on."""
        if self.local_log(id):
            self._cancel_local(id, None)
            self._retention.pop(id, None)
        if remote := self._remote():
            remote.mirror.erase(id)

    async def cancel_all(self) -> None:
        """Cancel this router's open streams. Like `Stream.cancel`, this never suspends."""
        for entry in list(self._open.values()):
            entry.actor.end(_CANCELLED)

    async def drain(self, grace: float) -> None:
        """Refuse new streams, give the open ones `grace` seconds to end, and cancel the rest."""
        if self._state == "running":
            self._state = "draining"
        try:
            with anyio.move_on_after(grace):
                while self._open:
                    await self._quiet.wait()
        finally:
            await self.cancel_all()

    def _admit(self, id: str) -> None:
        if self._state == "new":
            raise _not_entered()
        if not self.accepting:
            raise RouterClosed("The router is shutting down, and opens no more streams.")
        if self.local_log(id):
            raise StreamExists(f"A stream has the id {id!r} already.")
        if len(self._open) >= self._max_streams:
            raise TooManyStreams(f"The router is at max_streams ({self._max_streams}). Try again later.")

    async def _mirror(self, replication: Replication, actor: Actor, log: Log, *, wait: bool) -> None:
        await replication.mirror.add(log, wait=wait)
        try:
            # Other tasks ran while the store was asked.
            self._admit(actor.id)
        except Exception:
            actor.end(_CANCELLED)
            raise

    def _remote(self) -> Replication | None:
        return None if self._state == "closed" else self._replication

    def _cancel_local(self, id: str, cause: str | None) -> None:
        if entry := self._open.get(id):
            entry.actor.end(End("cancelled", cause=cause))

    def _call(self, on_end: Callable[[Summary], object], summary: Summary) -> None:
        """Call an `on_end`. An async one goes on in a task of its own, since an ending never waits."""
        if inspect.isawaitable(result := on_end(summary)):
            task: Task = self._loop.spawn(
                partial(_await_on_end, result, summary.id), lambda: self._callback_done(task)
            )
            self._callbacks.add(task)

    def _callback_done(self, task: Task) -> None:
        self._callbacks.remove(task)
        if not self._callbacks:
            self._quiet.wake()

    def _ended(self, summary: Summary) -> None:
        actor, _, log = self._open.pop(summary.id)
        log.rescued = summary.rescued is not None
        tokens = tokens_bytes(log.bus.events) if actor.channel.describes_ids else 0
        self._retention.keep(log, actor.channel.bytes + tokens)
        if not self._open:
            self._quiet.wake()
        get_logger(id=summary.id).info("stream ended", **log_fields(summary))

    def _pump_done(self, pump: Pump) -> None:
        self._pumps.remove(pump)
        if not self._pumps:
            self._quiet.wake()


async def _await_on_end(result: Awaitable[object], id: str) -> None:
    try:
        await result
    except Exception as error:
        log_failure("on_end failed", error, id=id)


def _not_entered() -> RouterClosed:
    return RouterClosed("The router isn't running. Use it inside `async with Router() as router`.")


def _not_found(id: str) -> StreamNotFound:
    return StreamNotFound(f"No stream has the id {id!r}, or it has been evicted.")
