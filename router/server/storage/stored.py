"""Stored responses: all that any replica needs to retrieve, replay or continue one."""

from typing import Any

import msgspec

from thinkroute.router import Router
from thinkroute.router.adapters import RESPONSES, Style, Writer
from thinkroute.router.server.storage.shelf import Shelf
from thinkroute.schemas import Event, Finished, StoreError, StreamNotFound

VERSION = 1
LOST = Finished(
    reason="error", error="The server that ran this response stopped before it ended.", cause="owner_lost"
)

_NO_EVENTS = msgspec.Raw(b"[]")


class _Versioned(msgspec.Struct):
    version: int


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The two large fields stay as JSON, since most readers need only one of them."""

    version: int = VERSION
    id: str
    created: int
    input_tokens: int
    background: bool
    style: Style
    items: msgspec.Raw
    events: msgspec.Raw = _NO_EVENTS
    """Empty while the response runs. Its events are then in the stream's log."""

    @property
    def ended(self) -> bool:
        return self.events != _NO_EVENTS

    def input(self) -> list[dict[str, Any]]:
        return msgspec.json.decode(self.items, type=list[dict[str, Any]])

    def writer(self, after: int = -1) -> Writer:
        return RESPONSES.writer(
            self.style, id=self.id, created=self.created, input_tokens=self.input_tokens, after=after
        )


class Stored:
    def __init__(self, shelf: Shelf, router: Router) -> None:
        self.shelf = shelf
        self._router = router

    def begin(self, record: Record) -> None:
        self.shelf.pin(record.id, msgspec.json.encode(record))

    def end(self, record: Record, events: list[Event]) -> None:
        ended = msgspec.structs.replace(record, events=msgspec.Raw(msgspec.json.encode(events)))
        self.shelf.put(record.id, msgspec.json.encode(ended))

    async def find(self, id: str) -> Record | None:
        """Raises StoreError if the store is needed and is down, or holds another version's format."""
        if (data := await self.shelf.get(id)) is None:
            return None
        try:
            if msgspec.json.decode(data, type=_Versioned).version == VERSION:
                return msgspec.json.decode(data, type=Record)
        except msgspec.DecodeError:
            pass
        raise StoreError("That response was stored in a format that this version of thinkroute can't read.")

    async def events(self, record: Record) -> list[Event]:
        """A response's events so far."""
        if not record.ended:
            try:
                return await self._router.snapshot(record.id)
            except StreamNotFound:
                # Either it has ended since the record was read, or its owner died and its log has expired.
                record = await self.find(record.id) or record
        return msgspec.json.decode(record.events, type=list[Event]) or [LOST]
