"""Shares logs and records between replicas, through a store such as Redis.

A replica's own memory is the truth, and the store is a copy that it writes in the background. This module
holds the `Store` protocol, which is provisional. Only `redis.py` talks to a real store.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from thinkroute.schemas import Event, StoreError

State: TypeAlias = Literal["open", "finished", "orphaned", "missing"]


class Write(NamedTuple):
    """Events for the log `id`, to follow its first `start`. With no events it only renews the lease."""

    id: str
    claim: str
    """Tells two streams apart that were opened under one id. The first to write keeps the log."""
    start: int
    events: Sequence[Event]
    labels: Mapping[str, str] = {}
    announce: bool = True
    """Whether watchers should hear of it. An old log that is only being restored is no news."""


class Written(NamedTuple):
    lengths: Sequence[int | None]
    """For each write, how many events its log now has, or `None` if it belongs to another claim."""


class Put(NamedTuple):
    """A record to keep for `ttl` seconds or, with no value, to remove."""

    key: str
    value: bytes | None
    ttl: float = 0


class Heartbeat(NamedTuple):
    """The store's answer to a replica's sign of life."""

    number: int
    """How many heartbeats of this replica the store remembers. If that fails to rise, it has lost data."""
    incomplete: bool
    """Some replica has lately said that it holds things which the store lacks."""
    cancel: Mapping[str, str | None]
    """The replica's unfinished streams that another has asked to cancel, each with the cause."""
    erase: Sequence[str]
    """The ids that another has asked this replica to erase."""
    resend: Sequence[str] = ()
    """The ids of what another has missed in the store, and has asked this replica to write again."""


class Announced(NamedTuple):
    """A log that has begun, is going on or has ended."""

    id: str
    owner: str
    claim: str
    labels: Mapping[str, str]
    open: bool
    age: float
    """Seconds since the announcement."""


class Store(Protocol):
    """Each method raises `StoreError`, soon, when the store can't be reached or refuses."""

    @property
    def lease(self) -> float:
        """Seconds of silence after which an unfinished log is orphaned, or a replica counts as dead."""

    async def write(self, owner: str, writes: Sequence[Write]) -> Written:
        """Append each write whose `start` is its log's length. So repeating a write is harmless."""

    async def read(
        self, cursors: Mapping[str, int], wait: float
    ) -> Mapping[str, Sequence[Event] | StoreError]:
        """The next events of the logs that have any past their cursor, within `wait` seconds."""

    async def states(self, ids: Sequence[str]) -> Sequence[State]: ...

    async def labels(self, id: str) -> Mapping[str, str] | None:
        """A log's labels, or `None` if there is no such log."""

    async def announcements(self, cursor: int | None, seconds: float) -> tuple[int, Sequence[Announced]]:
        """The next cursor, and the logs announced since `cursor` or, without one, in the last `seconds`.

        A log is announced when it begins, when it ends, and at least once a lease in between.
        """

    async def cancel(self, id: str, cause: str | None = None) -> bool:
        """Ask a log's owner to cancel it, and say whether the log exists."""

    async def erase(self, ids: Sequence[str]) -> None:
        """Remove logs."""

    async def ask_to_erase(self, owner: str, id: str) -> None:
        """Ask a replica to erase what it holds under an id."""

    async def ask_to_resend(self, owner: str, id: str) -> None:
        """Ask a replica to write again what it holds under an id, since the store has evicted it."""

    async def is_erasing(self, owner: str, id: str) -> bool:
        """Whether that request still waits for the replica's answer."""

    async def heartbeat(self, owner: str, *, behind: bool, erased: Sequence[str], ttl: float) -> Heartbeat:
        """Say that a replica is alive, whether it has unwritten things, and what it has erased as asked.

        This must work in a store that is full. `ttl` is the life of the replica's longest-lived record.
        """

    async def is_alive(self, owner: str) -> bool:
        """Whether a replica has sent a heartbeat within its lease."""

    async def leave(self, owner: str) -> None:
        """Say that a replica has stopped."""

    async def put_many(self, puts: Sequence[Put]) -> None:
        """Keep or remove records. The router has none of its own: they are for its host."""

    async def get_many(self, keys: Sequence[str]) -> Sequence[bytes | None]: ...

    async def renew(self, puts: Sequence[Put]) -> Sequence[bool]:
        """Give records a new `ttl` without sending their values, and say which of them exist."""

    async def aclose(self) -> None: ...
