"""Where logs are mirrored, so that other processes can read them. The protocol is provisional."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from thinkroute.schemas import Event, StoreError

__all__ = ["State", "Store", "Write", "Written"]

State: TypeAlias = Literal["open", "finished", "orphaned", "missing"]


class Write(NamedTuple):
    """Events for the log `id`, to follow its first `start`. With no events it only renews the lease."""

    id: str
    claim: str
    """Tells two streams apart that were opened under one id. The first to write keeps the log."""
    start: int
    events: Sequence[Event]


class Written(NamedTuple):
    lengths: Sequence[int | None]
    """For each write, how many events its log now has, or `None` if it belongs to another claim."""
    cancelled: Sequence[str]
    """The owner's unfinished streams that someone has asked to cancel."""


class Store(Protocol):
    """Each method raises `StoreError`, soon, when the store can't be reached."""

    @property
    def lease(self) -> float:
        """Seconds without a write after which an unfinished log is orphaned."""

    async def write(self, owner: str, writes: Sequence[Write]) -> Written:
        """Append each write whose `start` is its log's length. So repeating a write is harmless."""

    async def read(
        self, cursors: Mapping[str, int], wait: float
    ) -> Mapping[str, Sequence[Event] | StoreError]:
        """The next events of the logs that have any past their cursor, within `wait` seconds."""

    async def states(self, ids: Sequence[str]) -> Sequence[State]: ...

    async def cancel(self, id: str) -> bool:
        """Ask a log's owner to cancel it, and say whether the log exists."""

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        """Keep a record for `ttl` seconds. The router keeps none: they are for its host."""

    async def get(self, key: str) -> bytes | None: ...

    async def delete(self, key: str) -> None: ...

    async def ping(self) -> None: ...

    async def aclose(self) -> None: ...
