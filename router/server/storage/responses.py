"""Stored responses as the routes see them: stored, found, continued, referred to and deleted."""

import time
from typing import NamedTuple

import msgspec
from anyio import to_thread
from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from thinkroute.router import Router
from thinkroute.router.adapters import RESPONSES, Exchange
from thinkroute.router.server.storage.cache import RecordCache
from thinkroute.router.server.storage.reader import Found, RequestReader
from thinkroute.router.server.storage.records import (
    EMPTY,
    Items,
    Link,
    Record,
    pack,
    unpack,
)
from thinkroute.router.stores.follower import lost_ending
from thinkroute.router.stores.health import incomplete
from thinkroute.schemas import Event, Finished, StreamNotFound, ToolCallStart

# A body of this size or more is scanned on a thread.
_LARGE_BODY = 256 * 1024
_IDS_PER_LOOKUP = 64


class NewRecord(NamedTuple):
    """A response that is about to run, and the links that it needs."""

    record: Record
    history: list[Link]

    @property
    def created(self) -> int:
        return self.record.created

    @property
    def background(self) -> bool:
        return self.record.background


class StoredResponses:
    """Make it inside `async with router`. What is unwritten when the router closes is written then.

    A `caller` is the name of a key. It finds only its own responses, and those made without a key.
    Each lookup raises `StoreError` if only the store could know the answer, and it can't say.
    """

    def __init__(self, router: Router, *, max_bytes: int, seconds: float, max_request_bytes: int) -> None:
        self._router = router
        self._replication = router.replication
        self._cache = RecordCache(self._replication, max_bytes=max_bytes, seconds=seconds)
        self._max_request_bytes = max_request_bytes

    async def reader(self, body: bytes, caller: str) -> tuple[RequestReader, int]:
        """What reads a request's body, and about how many bytes it will read."""
        is_large = len(body) >= _LARGE_BODY
        previous_id, ids, input_ids = (
            await to_thread.run_sync(_named_in, body) if is_large else _named_in(body)
        )
        previous, history = None, None
        if previous_id and (record := await self.find(previous_id, caller)):
            history = await self._cache.history(record)
            previous = None if history is None else await self._found(record)
        referenced = await self._referenced(ids, caller)
        inputs = await self._inputs(input_ids, caller)
        read = RequestReader(
            body, previous, history or [], referenced, inputs, max_bytes=self._max_request_bytes
        )
        return read, read.size

    def record(
        self, id: str, exchange: Exchange, input_tokens: int, caller: str, read: RequestReader
    ) -> NewRecord:
        """What to store of the exchange that `read` gave. This blocks, and may run on any thread."""
        history, items = read.split(exchange.items)
        record = Record(
            id=id,
            created=int(time.time()),
            input_tokens=input_tokens,
            background=exchange.background,
            style=exchange.style,
            items=pack(items),
            previous=history[-1].id if history else None,
            caller=caller,
            replica=self._cache.replica,
            referable=True,
        )
        return NewRecord(record, history)

    def begin(self, new: NewRecord) -> None:
        """Raises HttpError if there is no room for the response."""
        self._cache.pin(new.record, new.history)

    def abandon(self, new: NewRecord) -> None:
        """Forget a response whose stream didn't open."""
        self._cache.discard(new.record.id)

    def end(self, new: NewRecord, events: list[Event]) -> None:
        # The ids of all earlier calls would grow with each turn. A replay needs only those used again.
        style = new.record.style
        repeated = style.used_call_ids & {event.id for event in events if isinstance(event, ToolCallStart)}
        style = replace(style, used_call_ids=repeated)
        self._cache.end(replace(new.record, style=style, events=pack(events)))

    async def shared(self) -> None:
        """Wait until other replicas can see the changes so far. A store in trouble isn't waited for."""
        if self._replication:
            await self._replication.mirror.written()

    async def find(self, id: str, caller: str) -> Record | None:
        (record,) = await self._cache.find([id])
        return record if record and belongs(record.caller, caller) else None

    async def is_deleted(self, id: str) -> bool:
        return await self._cache.is_deleted(id)

    async def input(self, record: Record) -> Items | None:
        """A response's input with all its history, or `None` if the store has dropped a part of that."""
        if (history := await self._cache.history(record)) is None:
            return None
        return await to_thread.run_sync(lambda: unpack(*[link.items for link in history], record.items))

    async def events(self, record: Record) -> list[Event]:
        """A response's events so far."""
        return (await self._found(record)).events()

    async def delete(self, record: Record) -> None:
        """Erase a response and its stream. Once this returns, no replica that is alive serves either."""
        if self._replication and record.replica not in ("", self._cache.replica):
            await self._replication.ask_to_erase(record.replica, record.id)
        self._cache.delete(record.id)
        self._router.erase(record.id)
        await self.shared()

    async def _found(self, record: Record) -> Found:
        if record.ended:
            return Found(record, None)
        try:
            events = await self._router.snapshot(record.id)
        except StreamNotFound:
            events = lost_ending([])
        if not (events and isinstance(last := events[-1], Finished) and last.cause == "owner_lost"):
            return Found(record, events)
        # The log has no owner, or is gone. The response may have ended since its record was read.
        if (later := await self.find(record.id, record.caller)) and later.ended:
            return Found(later, None)
        if self._replication and await self._replication.store.is_alive(record.replica):
            raise incomplete()
        return Found(record, events)

    async def _referenced(self, ids: list[str], caller: str) -> list[Found]:
        """As many of the responses as a request's size limit has room for. Their inputs aren't needed."""
        referenced: list[Found] = []
        room = self._max_request_bytes
        for start in range(0, len(ids), _IDS_PER_LOOKUP):
            for record in await self._cache.find(ids[start : start + _IDS_PER_LOOKUP]):
                if record and belongs(record.caller, caller):
                    if (room := room - len(record.events) - len(pack(record.style))) < 0:
                        return referenced
                    output = replace(record, items=EMPTY, events=record.events.copy())
                    referenced.append(await self._found(output))
            await checkpoint()
        return referenced

    async def _inputs(self, ids: list[str], caller: str) -> dict[str, list[msgspec.Raw]]:
        """The inputs of as many of the responses as a request's size limit has room for, turn by turn."""
        inputs, room = {}, self._max_request_bytes
        for id in ids[:_IDS_PER_LOOKUP]:
            record = await self.find(id, caller)
            if record and (history := await self._cache.history(record)) is not None:
                lists = [*(link.items for link in history), record.items]
                if (room := room - sum(map(len, lists))) < 0:
                    break
                inputs[id] = lists
            await checkpoint()
        return inputs

    @property
    def bytes(self) -> int:
        """The memory that this replica's stored responses take."""
        return self._cache.size


def belongs(owner: str, caller: str) -> bool:
    """Whether the key `caller` may see what the key `owner` made. What no key made is everyone's."""
    return owner in ("", caller)


def _named_in(body: bytes) -> tuple[str | None, list[str], list[str]]:
    return RESPONSES.previous_id(body), RESPONSES.referenced_ids(body), RESPONSES.referenced_input_ids(body)
