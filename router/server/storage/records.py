"""The formats of a stored response, and of the conversation before it. `docs/storage.md` lists their keys.

A response stores only its own input. What came before is a chain of links, one for each earlier response,
which all its continuations share. A link is a copy, so the chain survives the responses that it was made of.
"""

from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgspec

from thinkroute.router.adapters import RESPONSES, Style
from thinkroute.router.adapters.responses.writer import ResponsesWriter
from thinkroute.router.stores.codec import decode_events, known
from thinkroute.schemas import Event, StoreError

Items: TypeAlias = list[dict[str, Any]]

VERSION = 2
"""Version 1 had no links, so its `items` are all of a response's input. It is read in the same way."""

EMPTY = msgspec.Raw(b"[]")


class _Versioned(msgspec.Struct):
    version: int


class Link(msgspec.Struct, frozen=True, kw_only=True):
    """The input and output of the response `id`, as the history of those that continue it."""

    version: int = VERSION
    id: str
    previous: str | None
    items: msgspec.Raw


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """All that any replica needs to retrieve, replay or continue a response.

    The large fields stay as JSON, since most readers need only one of them.
    """

    version: int = VERSION
    id: str
    created: int
    input_tokens: int
    background: bool
    style: Style
    items: msgspec.Raw
    events: msgspec.Raw = EMPTY
    """Empty while the response runs. Its events are then in the stream's log."""
    previous: str | None = None
    """The id of the last link before `items`."""
    caller: str = ""
    """The name of the key that made it. Without one, it belongs to every key."""
    link_space: str = msgspec.field(default="", name="replica")
    """Where its links are."""
    referable: bool = False
    """Its input items are listed with ids that lead back to it. An older record keeps the ids that it had."""
    prompt_ids: msgspec.Raw = EMPTY
    """Empty unless the request had `return_token_ids`."""

    @property
    def ended(self) -> bool:
        return self.events != EMPTY

    def stored_events(self) -> list[Event]:
        try:
            return known(decode_events(bytes(self.events)))
        except ValueError:
            raise _unreadable() from None

    def writer(self, after: int = -1) -> ResponsesWriter:
        return RESPONSES.writer(
            self.style,
            id=self.id,
            created=self.created,
            input_tokens=self.input_tokens,
            prompt_ids=msgspec.json.decode(self.prompt_ids),
            after=after,
        )


class Found(NamedTuple):
    """A record, with its stream's events if the record doesn't hold them yet."""

    record: Record
    live: list[Event] | None

    def events(self) -> list[Event]:
        return self.record.stored_events() if self.live is None else self.live

    def body(self) -> bytes:
        return self.record.writer().stored(self.events())


T = TypeVar("T", Link, Record)


def decode(data: bytes, kind: type[T]) -> T:
    """Raises StoreError if the data is damaged, or has a version that only a later release reads."""
    try:
        if msgspec.json.decode(data, type=_Versioned).version in (1, VERSION):
            return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        pass
    raise _unreadable()


def pack(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def unpack(*lists: msgspec.Raw) -> Items:
    """Lists of items, as one."""
    return [item for items in lists for item in msgspec.json.decode(items, type=Items)]


def _unreadable() -> StoreError:
    return StoreError("That response was stored in a format that this version of thinkroute can't read.")
