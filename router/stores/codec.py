"""Events as the JSON arrays that logs and stored responses hold.

During a rolling upgrade a replica reads what a later release wrote. So fields that it doesn't know are
dropped, and an event of a type that it doesn't know becomes `UNKNOWN`, which keeps that event's position.
"""

import json
from collections.abc import Sequence
from typing import cast, get_args

import msgspec

from thinkroute.schemas import Event

UNKNOWN = cast(Event, object())
"""A placeholder. Whoever hands events to a user must leave it out."""

_TYPES = frozenset(kind.__struct_config__.tag for kind in get_args(Event))
_decode = msgspec.json.Decoder(list[Event]).decode


def encode_events(events: Sequence[Event]) -> str:
    # Not msgspec's encoder, which refuses the lone surrogates that a model's text can hold.
    return json.dumps(msgspec.to_builtins(events), separators=(",", ":"))


def decode_events(data: bytes) -> list[Event]:
    """Raises ValueError if the data is damaged."""
    try:
        return _decode(data)
    except msgspec.DecodeError:
        pass
    # The data has an unknown type or a lone surrogate, or it is damaged.
    try:
        entries = json.loads(data)
        return [msgspec.convert(entry, Event) if entry["type"] in _TYPES else UNKNOWN for entry in entries]
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise ValueError("not a list of events") from error


def known(events: Sequence[Event]) -> list[Event]:
    return [event for event in events if event is not UNKNOWN]
