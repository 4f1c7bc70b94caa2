"""Reads a Responses request together with the stored responses that it names."""

from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec
from anyio import to_thread
from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from thinkroute.router.adapters import RESPONSES, Exchange
from thinkroute.router.adapters.body import MAX_VALUES, MAX_WIDE_BYTES, excess_in
from thinkroute.router.server.http.errors import HttpError
from thinkroute.router.server.storage.records import EMPTY, Found, Items, Link, pack, unpack
from thinkroute.router.server.storage.responses import StoredResponses
from thinkroute.router.stores import LINK_SPACE, PackedLink
from thinkroute.schemas import Event, Finished, RequestTooLarge

# An operator who allows only small bodies may still want long conversations.
_LEAST_CONVERSATION_BYTES = 32 * 2**20
# A body of this size or more is scanned on a thread.
_LARGE_BODY = 256 * 1024
_IDS_PER_LOOKUP = 64


class _StoredOutput(msgspec.Struct):
    output: Items


class RequestReader:
    """Reads a Responses request, with the stored responses that it names. Calling it blocks."""

    def __init__(
        self,
        body: bytes,
        previous: Found | None,
        history: list[Link],
        referenced: list[Found],
        inputs: dict[str, list[msgspec.Raw]],
        *,
        max_bytes: int,
    ) -> None:
        self._body = body
        self._previous = previous
        self._history = history
        self._referenced = referenced
        self._inputs = inputs
        self._max_bytes = max(max_bytes, _LEAST_CONVERSATION_BYTES)
        self._chain = [*(link.items for link in history), previous.record.items] if previous else []

    @property
    def size(self) -> int:
        """About how many bytes it will read."""
        events = (found.record.events for found in filter(None, [self._previous, *self._referenced]))
        return sum(map(len, chain([self._body], self._chain, events, *self._inputs.values())))

    def __call__(self, counting: bool = False) -> Exchange:
        if self._chain and not self._fits(self._chain):
            raise RequestTooLarge(
                f"With its earlier turns, this conversation holds more than {self._max_bytes} bytes, "
                f"{MAX_VALUES:,} JSON values or {MAX_WIDE_BYTES >> 20} MiB beyond ASCII. Start a new one.",
                param="previous_response_id",
            )
        inputs = {}
        if self._inputs and self._fits([*self._chain, *chain(*self._inputs.values())]):
            inputs = {id: unpack(*lists) for id, lists in self._inputs.items()}
        referenced = {found.record.id: found.body() for found in self._referenced}
        return RESPONSES.read(
            self._body, counting=counting, previous=self._earlier, referenced=referenced, inputs=inputs
        )

    def split(self, exchange: Exchange) -> tuple[list[PackedLink], Exchange]:
        """The links of an exchange's history, and the exchange with only the items that its request added."""
        if not (self._previous and self._earlier):
            return [], exchange
        record, (earlier, body) = self._previous.record, self._earlier
        output = msgspec.json.decode(body, type=_StoredOutput).output
        last = Link(id=record.id, previous=record.previous, items=pack(unpack(record.items) + output))
        # Links in a space that one replica had for itself are copied, since that replica may remove them.
        is_new = record.link_space != LINK_SPACE
        links = [PackedLink(link.id, msgspec.json.encode(link) if is_new else None) for link in self._history]
        links.append(PackedLink(last.id, msgspec.json.encode(last)))
        return links, replace(exchange, items=exchange.items[len(earlier) + len(output) :])

    @cached_property
    def _earlier(self) -> tuple[Items, bytes] | None:
        # The client of a response whose owner was lost may have got more of it than was stored. Told that the
        # response is gone, it sends its own copy.
        if not self._previous or any(map(_is_lost, self._previous.events()[-1:])):
            return None
        return unpack(*self._chain), self._previous.body()

    def _fits(self, stored: list[msgspec.Raw]) -> bool:
        """Whether the body and these stored items are within the limits of one body that held them all."""
        parts: list[Any] = [self._body, *stored]
        return sum(map(len, parts)) <= self._max_bytes and not excess_in(b"".join(parts))


async def reader_for(body: bytes, stored: StoredResponses, caller: str, max_bytes: int) -> RequestReader:
    """Fetch what a request's body names. `max_bytes` is the limit on a body."""
    is_large = len(body) >= _LARGE_BODY
    previous_id, ids, input_ids = await to_thread.run_sync(_named_in, body) if is_large else _named_in(body)
    previous, history = None, None
    if previous_id and (record := await stored.find(previous_id, caller)):
        with suppress(HttpError):
            history = await stored.history(record)
            previous = None if history is None else await stored.current(record)
    referenced = await _referenced(ids, stored, caller, max_bytes)
    inputs = await _inputs(input_ids, stored, caller, max_bytes)
    return RequestReader(body, previous, history or [], referenced, inputs, max_bytes=max_bytes)


async def _referenced(ids: list[str], stored: StoredResponses, caller: str, room: int) -> list[Found]:
    """As many of the responses as there is room for. Their inputs aren't needed."""
    referenced: list[Found] = []
    for start in range(0, len(ids), _IDS_PER_LOOKUP):
        for record in await stored.find_all(ids[start : start + _IDS_PER_LOOKUP], caller):
            if (room := room - len(record.events) - len(pack(record.style))) < 0:
                return referenced
            with suppress(HttpError):
                record, live = await stored.current(record)
                output = replace(record, items=EMPTY, prompt_ids=EMPTY, events=record.events.copy())
                referenced.append(Found(output, live))
        await checkpoint()
    return referenced


async def _inputs(
    ids: list[str], stored: StoredResponses, caller: str, room: int
) -> dict[str, list[msgspec.Raw]]:
    """The inputs of as many of the responses as there is room for, turn by turn."""
    inputs = {}
    for id in ids[:_IDS_PER_LOOKUP]:
        record = await stored.find(id, caller)
        if record and (history := await stored.history(record)) is not None:
            lists = [*(link.items for link in history), record.items]
            if (room := room - sum(map(len, lists))) < 0:
                break
            inputs[id] = lists
        await checkpoint()
    return inputs


def _is_lost(event: Event) -> bool:
    return isinstance(event, Finished) and event.cause == "owner_lost"


def _named_in(body: bytes) -> tuple[str | None, list[str], list[str]]:
    return RESPONSES.previous_id(body), RESPONSES.referenced_ids(body), RESPONSES.referenced_input_ids(body)
