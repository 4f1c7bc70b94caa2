"""The public handles on a stream: one for tasks, and one for an engine's own thread.

They keep no state of the stream's, and pass each call on to its actor or channel.
"""

import threading
from collections.abc import Mapping
from typing import Literal, Self

import anyio

from thinkroute.actors.actor import Actor
from thinkroute.actors.bus import Subscription
from thinkroute.actors.parser import fold
from thinkroute.schemas import Dialect, End, Finished, FinishReason, Item, StreamClosed, Turn, Usage


class Stream:
    """One model output on its way to subscribers. `Router.open` makes it.

    As an async context manager, it cancels the stream on the way out, unless it has ended.
    """

    __slots__ = ("__weakref__", "_actor", "_ended", "_loop_thread")

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._ended: anyio.Event | None = None
        self._loop_thread = threading.get_ident()

    @property
    def id(self) -> str:
        """The name by which its router, and any other replica, finds it."""
        return self._actor.id

    @property
    def dialect(self) -> Dialect:
        """The dialect in which its output is parsed."""
        return self._actor.dialect

    @property
    def labels(self) -> Mapping[str, str]:
        """The labels that it was opened with. They never change."""
        return self._actor.labels

    @property
    def closed(self) -> bool:
        """Whether the stream has stopped taking items."""
        return self._actor.channel.closed

    @property
    def phase(self) -> str:
        """Where the last parsed item left the parser: undecided, reasoning, content or call."""
        return self._actor.phase

    @property
    def output_tokens(self) -> int:
        """The tokens parsed so far."""
        return self._actor.output_tokens

    @property
    def reasoning_tokens(self) -> int:
        """Those of them that were reasoning, with its markers."""
        return self._actor.reasoning_tokens

    async def send(self, item: Item) -> None:
        """Send text, ids or an event, after whatever the channel holds. If cancelled, it has sent nothing.

        Raises:
            StreamClosed: the stream has ended.
            InvalidItem, MissingTokenizer: the item can't be parsed. The stream goes on.
        """
        await self._actor.loop.checkpoint()
        self._actor.accept(item)

    def send_nowait(self, item: Item) -> None:
        """Queue an item, to be parsed when the event loop next runs.

        Raises:
            ChannelFull: `channel_size` items are waiting. Otherwise as `send`.
        """
        _queue(self._actor, item, "raise")

    async def finish(
        self,
        reason: FinishReason = "stop",
        usage: Usage | None = None,
        *,
        error: str | None = None,
        stop_sequence: str | None = None,
        cause: str | None = None,
    ) -> None:
        """End the stream, unless it has ended. This never suspends, so it works in a cancelled task."""
        self._actor.end(End(reason, usage, error=error, stop_sequence=stop_sequence, cause=cause))

    async def cancel(self, *, cause: str | None = None) -> None:
        """End the stream as `cancelled`, unless it has ended. `cause` goes to `Finished`."""
        self._actor.end(End("cancelled", cause=cause))

    def events(self, *, after: int = 0) -> Subscription:
        """Subscribe from the first event, or skip the first `after`."""
        return Subscription(self._actor.bus, after)

    async def wait(self) -> Finished:
        """Wait for the stream's last event."""
        bus = self._actor.bus
        if not bus.closed:
            if self._ended is None:
                ended = self._ended = anyio.Event()
                self._actor.on_end.append(lambda _: ended.set())
            await self._ended.wait()
        finished = bus.events[-1]
        assert isinstance(finished, Finished)
        return finished

    async def result(self) -> Turn:
        """Wait for the end, and fold the events. A failed stream gives a turn too."""
        await self.wait()
        return fold(self._actor.bus.events)

    def threadsafe(self) -> "Sender":
        """A handle that any thread may use."""
        return Sender(self._actor, self._loop_thread)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cancel()


class Sender:
    """The sending side of a stream, for an engine's own thread."""

    __slots__ = ("_actor", "_loop_thread")

    def __init__(self, actor: Actor, loop_thread: int) -> None:
        self._actor = actor
        self._loop_thread = loop_thread

    @property
    def closed(self) -> bool:
        """Whether the stream has ended, so that the engine should stop."""
        return self._actor.channel.closed

    def send(self, item: Item) -> None:
        """Block while the channel is full. Raises what `Stream.send` does, also while blocked."""
        if threading.get_ident() == self._loop_thread:
            # To block here would stop the very thread that makes room.
            self._actor.accept(item)
        else:
            _queue(self._actor, item, "block")

    def finish(
        self,
        reason: FinishReason = "stop",
        usage: Usage | None = None,
        *,
        error: str | None = None,
        stop_sequence: str | None = None,
        cause: str | None = None,
    ) -> None:
        """End the stream, unless it has ended."""
        if self._actor.channel.close(
            End(reason, usage, error=error, stop_sequence=stop_sequence, cause=cause)
        ):
            self._actor.loop.call_soon(self._actor.drain)


def _queue(actor: Actor, item: Item, if_full: Literal["raise", "block"]) -> None:
    try:
        if actor.channel.put(item, if_full):
            actor.loop.call_soon(actor.drain)
    except StreamClosed:
        # This item may be the one that passed max_stream_bytes, and so queued the ending.
        if not actor.bus.closed:
            actor.loop.call_soon(actor.drain)
        raise
