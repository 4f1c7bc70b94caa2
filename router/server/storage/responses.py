"""Stored responses as the routes see them: created, ended, found, followed and deleted.

The store is the truth, and no replica keeps a copy of a response. One is written before its id is given out,
and again before its last event. In between, its events are in its stream's log.

A replica that can't write the ending still owes its client the reply. It holds the last event until the log's
lease has run out, and from then on no other replica says that the response is running.
"""

import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple

import anyio
import msgspec
from anyio import to_thread
from msgspec.structs import replace

from thinkroute.actors.bus import BATCH
from thinkroute.actors.log import get_logger
from thinkroute.router import Router, Stream
from thinkroute.router.adapters import Exchange
from thinkroute.router.adapters.responses.stored import previous_not_found
from thinkroute.router.models.prompt import Prompt
from thinkroute.router.server.http.errors import HttpError
from thinkroute.router.server.storage.memory import MemoryResponses
from thinkroute.router.server.storage.records import EMPTY, Found, Link, Record, decode, pack
from thinkroute.router.stores import LINK_SPACE, PackedLink, ResponseStore
from thinkroute.router.stores.follower import has_ended, lost_ending
from thinkroute.schemas import Event, Finished, StoreError, StreamNotFound, ToolCall, ToolCallStart

RETRY_SECONDS = 300.0
"""For how long a replica tries to write a response's ending."""

_UNHEARD = "The replica that runs this response hasn't been heard lately. Try again."
_PAUSE_SECONDS = 0.25
# How long a resumed stream whose log has broken off waits to hear of its response.
_FOLLOW_SECONDS = 30.0
# After a lease has run out, how many more the owner gets before a reader begins to take it for dead.
_GRACE_LEASES = 1.5


class NewRecord(NamedTuple):
    """A response that is about to run, and the links before it."""

    record: Record
    data: bytes
    chain: list[PackedLink]

    @classmethod
    def of(
        cls, id: str, exchange: Exchange, prompt: Prompt, caller: str, chain: list[PackedLink]
    ) -> "NewRecord":
        """`exchange` has only the items that its own request added. This blocks."""
        record = Record(
            id=id,
            created=int(time.time()),
            input_tokens=prompt.tokens,
            prompt_ids=pack(prompt.ids) if exchange.style.token_ids else EMPTY,
            background=exchange.background,
            style=exchange.style,
            items=pack(exchange.items),
            previous=chain[-1].id if chain else None,
            caller=caller,
            link_space=LINK_SPACE,
            referable=True,
        )
        return cls(record, msgspec.json.encode(record), chain)


class StoredResponses:
    """Make it inside `async with router`. Any method that asks the store may raise `StoreError`.

    A `caller` is the name of a key. It finds only its own responses, and those made without a key.
    """

    def __init__(self, router: Router, *, max_bytes: int, seconds: float) -> None:
        self._router, self._seconds = router, seconds
        self._memory = MemoryResponses(max_bytes=max_bytes, seconds=seconds)
        self._store: ResponseStore = self._memory
        self._lease = math.inf
        if replication := router.replication:
            self._store = replication.store.responses(replication.mirror.owner)
            self._lease = replication.store.lease
        self._own: dict[str, tuple[Stream, anyio.Event]] = {}  # whose endings this replica has yet to write

    @property
    def memory_bytes(self) -> int:
        return self._memory.size

    async def create(self, new: NewRecord) -> None:
        """Raises HttpError if the memory has no room, and InvalidRequest if a link has just gone."""
        if not await self._store.create(new.record.id, new.data, new.chain, self._seconds):
            raise previous_not_found()

    async def abandon(self, record: Record) -> None:
        """Forget a response whose stream didn't open. Nobody has its id, so it may as well expire."""
        with suppress(StoreError):
            await self._store.delete(record.id, record.previous, min(self._seconds, self._lease))

    async def keep(self, new: NewRecord, stream: Stream, may_end: anyio.Event) -> None:
        """Write a response when its stream has ended. `may_end` is set once a client may see that ending."""
        id, chain = new.record.id, [link.id for link in new.chain]
        self._own[id] = stream, may_end
        try:
            while not stream.closed:
                with anyio.move_on_after(self._seconds / 2) as waiting:
                    await stream.wait()
                if waiting.cancelled_caught:
                    with suppress(StoreError):  # It would expire while it runs.
                        await self._store.update(id, new.data, chain, self._seconds, only_from=new.data)
            data = _ended(new.record, await events_of(stream))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_set_after, may_end, self._lease)
                await self._write_ending(id, data, chain)
                tasks.cancel_scope.cancel()
        finally:
            del self._own[id]
            may_end.set()

    async def find(self, id: str, caller: str) -> Record | None:
        return next(iter(await self.find_all([id], caller)), None)

    async def require(self, id: str, caller: str) -> Record:
        """`find`, but it raises HttpError if there is none."""
        if record := await self.find(id, caller):
            return record
        raise HttpError(404, "No response has that id. It has expired, was deleted or wasn't stored.")

    async def find_all(self, ids: Sequence[str], caller: str) -> list[Record]:
        records = (decode(data, Record) for data in await self._store.get(ids) if data)
        return [record for record in records if belongs(record.caller, caller)]

    async def history(self, record: Record) -> list[Link] | None:
        """A response's links, oldest first, or `None` if one of them is gone."""
        if record.previous is None:
            return []
        found = await self._store.links(record.previous, record.link_space)
        links = await to_thread.run_sync(lambda: [decode(data, Link) for data in reversed(found)])
        return links if links and links[0].previous is None else None

    async def delete(self, record: Record) -> None:
        """Erase a response and its log. Another replica that runs its stream stops it a moment later."""
        await self._store.delete(record.id, record.previous, max(self._seconds, self._router.retention))
        self._router.erase(record.id)

    async def is_deleted(self, id: str) -> bool:
        return await self._store.is_deleted(id)

    async def current(self, record: Record) -> Found:
        """A response that has just been found, with its events so far.

        Raises:
            StoreError: it isn't known whether the response is still running.
            HttpError: it has just been deleted.
        """
        if record.ended:
            return Found(record, None)
        if own := self._own.get(record.id):
            stream, may_end = own
            if not stream.closed:
                return Found(record, await self._router.snapshot(record.id))
            await may_end.wait()
        elif (events := await self._mirrored(record.id)) is not None:
            if not has_ended(events):
                return Found(record, events)
            # The log expires long before the response does, so whoever first sees this ending keeps it.
            running = (await self._store.get([record.id]))[0]
            if running and not decode(running, Record).ended:
                await self._store.update(
                    record.id, _ended(record, events), (), self._seconds, only_from=running
                )
        if not (later := await self.require(record.id, record.caller)).ended:
            raise StoreError(_UNHEARD)
        return Found(later, None)

    async def follow(self, record: Record, keepalive: float) -> AsyncGenerator[list[Event], None]:
        """A response's events from its first, in batches that may be empty. It ends in `Finished`, or raises.

        Only the stored response can say how it ended. A log that breaks off may have lost only its link.
        """
        sent = 0
        if not record.ended:
            with suppress(StoreError, StreamNotFound):
                async with aclosing(
                    self._router.subscribe(record.id).batches(keepalive=keepalive)
                ) as batches:
                    async for batch in batches:
                        if any(map(_is_ending, batch[-2:])):
                            break
                        sent += len(batch)
                        yield batch
        deadline = anyio.current_time() + _FOLLOW_SECONDS
        while True:
            try:
                record = record if record.ended else await self.require(record.id, record.caller)
                events = (await self.current(record)).events()
                deadline = anyio.current_time() + _FOLLOW_SECONDS
            except StoreError:
                if anyio.current_time() > deadline:
                    raise
                events = []
            # We may have sent more than the store kept of a response whose owner was lost.
            for start in range(min(sent, len(events) - has_ended(events)), len(events), BATCH):
                yield events[start : start + BATCH]
                await anyio.lowlevel.checkpoint()
            if has_ended(events):
                return
            sent = max(sent, len(events))
            await anyio.sleep(_PAUSE_SECONDS)
            yield []

    async def _write_ending(self, id: str, data: bytes, chain: Sequence[str]) -> None:
        with anyio.move_on_after(RETRY_SECONDS):
            while True:
                with suppress(StoreError):
                    return await self._store.update(id, data, chain, self._seconds)
                await anyio.sleep(_PAUSE_SECONDS)
        get_logger(id=id).warning("response not stored")

    async def _mirrored(self, id: str) -> list[Event] | None:
        """Another replica's events, with an ending if it counts as dead. `None` while that is in doubt."""
        if (replication := self._router.replication) is None:
            return None
        [(state, silence)] = await replication.store.states([id])
        if state == "silent" and silence < _GRACE_LEASES * self._lease:
            return None
        if state in ("silent", "missing"):
            state = await replication.follower.state(id, expected=True)
        events = await replication.follower.events(id)
        if state == "open" or has_ended(events):
            return events
        return None if state == "finished" else events + lost_ending(events)


def belongs(owner: str, caller: str) -> bool:
    """Whether the key `caller` may see what the key `owner` made. What no key made is everyone's."""
    return owner in ("", caller)


async def events_of(stream: Stream) -> list[Event]:
    """All of a stream's events, once it has ended."""
    return [event async for batch in stream.events().batches() for event in batch]


def _ended(record: Record, events: list[Event]) -> bytes:
    # The ids of all earlier calls would grow with each turn. A replay needs only those used again.
    repeated = record.style.used_call_ids & {event.id for event in events if isinstance(event, ToolCallStart)}
    style = replace(record.style, used_call_ids=repeated)
    return msgspec.json.encode(replace(record, style=style, events=pack(events)))


def _is_ending(event: Event) -> bool:
    return isinstance(event, Finished) or (isinstance(event, ToolCall) and event.status == "truncated")


async def _set_after(event: anyio.Event, seconds: float) -> None:
    await anyio.sleep(seconds)
    event.set()
