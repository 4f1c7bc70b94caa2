"""Reads one line of a recording. It skips what a later release may have added, and touches no file."""

from contextlib import suppress
from typing import Any, get_args

import msgspec

from thinkroute.schemas import Event, Options
from thinkroute.schemas.recording import FORMAT, KINDS, VERSION, Header, Step

_EVENT_TYPES = [event.__struct_config__.tag for event in get_args(Event)]
_decode_step = msgspec.json.Decoder(Step).decode


def read_header(line: str) -> Header:
    """The first line. Raises `ValueError` or `msgspec.MsgspecError` with the cause."""
    fields = msgspec.json.decode(line, type=dict[str, Any])
    if fields.get("format") != FORMAT:
        raise ValueError(f'this isn\'t a recording, whose first line has "format": "{FORMAT}"')
    if (version := fields.get("version")) not in range(1, VERSION + 1):
        raise ValueError(f"the recording is of version {version!r}, and this thinkroute reads 1 to {VERSION}")
    _drop_unknown_options(fields)
    return msgspec.convert(fields, Header)


def read_step(line: str) -> Step | None:
    """A later line, or `None` if it is of a kind that this release doesn't know. Raises as `read_header`."""
    with suppress(msgspec.ValidationError):
        return _decode_step(line)
    fields = msgspec.json.decode(line, type=dict[str, Any])
    if "format" in fields:
        raise ValueError("a second recording begins here. A file holds one stream")
    if fields.keys().isdisjoint(KINDS) and not fields.keys() <= set(Step.__struct_fields__):
        return None
    event = fields.get("event")
    if isinstance(event, dict) and "type" in event and event["type"] not in _EVENT_TYPES:
        return None
    _drop_unknown_options(fields.get("restart"))
    return msgspec.convert(fields, Step)


def _drop_unknown_options(holder: object) -> None:
    # `Options` refuses unknown fields, which is right for what a user types, but not for a stored file.
    if isinstance(holder, dict) and isinstance(options := holder.get("options"), dict):
        holder["options"] = {name: options[name] for name in Options.__struct_fields__ if name in options}
