"""Reads a Responses request together with the stored responses that it names. It does no I/O."""

from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from thinkroute.router.adapters import RESPONSES, Exchange
from thinkroute.router.adapters.body import MAX_VALUES, MAX_WIDE_BYTES, excess_in
from thinkroute.router.server.storage.records import Items, Link, Record, pack, unpack
from thinkroute.schemas import Event, RequestTooLarge

# An operator who allows only small bodies may still want long conversations.
_LEAST_CONVERSATION_BYTES = 32 * 2**20


class _StoredOutput(msgspec.Struct):
    output: Items


class Found(NamedTuple):
    """A record, with its stream's events if the record doesn't hold them yet."""

    record: Record
    live: list[Event] | None

    def events(self) -> list[Event]:
        return self.record.stored_events() if self.live is None else self.live

    def body(self) -> bytes:
        return self.record.writer().stored(self.events())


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

    def split(self, items: Items) -> tuple[list[Link], Items]:
        """An exchange's items as the links of its history, and the items that this request added."""
        if not (self._previous and self._earlier):
            return [], items
        record, (earlier, body) = self._previous.record, self._earlier
        output = msgspec.json.decode(body, type=_StoredOutput).output
        link = Link(id=record.id, previous=record.previous, items=pack(unpack(record.items) + output))
        return [*self._history, link], items[len(earlier) + len(output) :]

    @cached_property
    def _earlier(self) -> tuple[Items, bytes] | None:
        if not self._previous:
            return None
        return unpack(*self._chain), self._previous.body()

    def _fits(self, stored: list[msgspec.Raw]) -> bool:
        """Whether the body and these stored items are within the limits of one body that held them all."""
        parts: list[Any] = [self._body, *stored]
        return sum(map(len, parts)) <= self._max_bytes and not excess_in(b"".join(parts))
