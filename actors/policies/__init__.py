"""What the actor does to events before it publishes them."""

from collections.abc import Sequence
from typing import Protocol

from thinkroute.schemas import End, Event


class Policy(Protocol):
    """A filter on a stream's events, which may hold some back or end the stream."""

    end: End | None

    def filter(self, events: Sequence[Event]) -> list[Event]: ...

    def flush(self) -> list[Event]: ...
