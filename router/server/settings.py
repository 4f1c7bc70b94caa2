"""The settings of the app, with their defaults and ranges. `config.py` adds those of the process."""

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from thinkroute.router import limits
from thinkroute.schemas import Event, InvalidOptions

MIB = 2**20

Count: TypeAlias = Annotated[int, Meta(ge=1)]
# The upper bound keeps infinity out.
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Period: TypeAlias = Annotated[float, Meta(gt=0, le=sys.float_info.max)]

ReplyStep: TypeAlias = Callable[[AsyncIterator[Event]], AsyncGenerator[Event, None]]
"""A generator that stands between the model's events and everyone who reads the reply."""


class Settings(Struct, frozen=True, kw_only=True):
    """Each field is the flag of `thinkroute serve` that has its name. Times are in seconds."""

    keep_alive: Period = 5
    stream_interval: Count = 1
    record: Path | None = None
    record_prompts: bool = False
    cors_origin: tuple[str, ...] = ()
    allowed_host: tuple[str, ...] = ()
    max_streams: Count = limits.MAX_STREAMS
    max_stream_bytes: Count = limits.MAX_STREAM_BYTES
    idle_timeout: Period = limits.IDLE_TIMEOUT
    retention: Seconds = limits.RETENTION
    max_retained_bytes: Count = limits.MAX_RETAINED_BYTES
    max_watch_bytes: Count = limits.MAX_WATCH_BYTES
    max_request_bytes: Count = 32 * MIB
    max_pending_bytes: Count = 512 * MIB
    client_timeout: Period = 300
    max_stored_bytes: Count = 512 * MIB
    stored_seconds: Period = 86400

    def __post_init__(self) -> None:
        if self.record_prompts and not self.record:
            raise InvalidOptions("--record-prompts needs --record, the folder to record in.")

    def checked(self) -> Self:
        """These settings, once each is known to have its type and to be in range.

        Raises:
            InvalidOptions: one isn't.
        """
        fields = msgspec.structs.fields(self)
        return type(self)(**{f.name: convert(getattr(self, f.name), f.type, f.name) for f in fields})


def convert(value: Any, kind: Any, name: str) -> Any:
    """A setting's value as its type. Where a list is wanted, one string counts as a list of one.

    Raises:
        InvalidOptions: it doesn't fit. The message begins with `name`, and doesn't quote a secret.
    """
    if isinstance(value, str) and kind == tuple[str, ...]:
        value = (value,)
    try:
        return msgspec.convert(value, kind, dec_hook=_path)
    except msgspec.ValidationError as error:
        choices = f" The choices are {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
        raise InvalidOptions(f"{name}: {error}.{choices}") from None


def _path(kind: type, value: Any) -> Path:
    if not isinstance(value, str | Path):
        raise TypeError("Expected a path")
    return Path(value)
