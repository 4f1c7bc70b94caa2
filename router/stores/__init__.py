"""What replicas share through a store such as Redis: streams' logs, and stored responses.

A log belongs to the replica that runs its stream, and the store has a copy that is written in the background.
A stored response lives in the store alone. This module holds the protocols, which are provisional.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

from thinkroute.schemas import Event, StoreError

StateName: TypeAlias = Literal["open", "finished", "silent", "missing"]


class Write(NamedTuple):
    """Events for the log `id`, to follow its first `start`. With no events it only renews the lease."""

    id: str
    claim: str
    """Tells two streams apart that were opened under one id. The first to write keeps the log."""
    start: int
    events: Sequence[Event]
    labels: Mapping[str, str] = {}
    running: bool = True
    """The stream hasn't ended. Only then is its lease renewed."""
    retention: float = float("inf")
    """Seconds that the store may keep the log from now, if nothing more is written."""


class Written(NamedTuple):
    lengths: Sequence[int | Literal["taken", "deleted"]]
    """For each write, how many events its log now has, or why it has none of them."""
    cancel: Mapping[str, str | None]
    """The writer's streams that another replica has asked to cancel, each with the cause."""


class LogState(NamedTuple):
    name: StateName
    """A log is `silent` when its lease has run out. Its owner has died, or can't reach the store."""
    silence: float = 0.0
    """Seconds since then."""


class Announced(NamedTuple):
    """A log that has begun, is going on or has ended."""

    id: str
    owner: str
    claim: str
    labels: Mapping[str, str]
    open: bool
    age: float
    """Seconds since the announcement."""


class PackedLink(NamedTuple):
    """One earlier turn of a conversation, which all the responses that continue it share."""

    id: str
    data: bytes | None = None
    """`None` if the store should have it already."""


class ResponseStore(Protocol):
    """Keeps responses and their links as bytes. A method that returns has taken effect for every replica.

    A `chain` is the links before a response, oldest first. They are kept for as long as it is.
    """

    async def create(self, id: str, data: bytes, chain: Sequence[PackedLink], ttl: float) -> bool:
        """Keep a response that is about to run. If one of its links is gone, keep nothing and say False."""

    async def update(
        self, id: str, data: bytes, chain: Sequence[str], ttl: float, *, only_from: bytes | None = None
    ) -> None:
        """Replace a response, unless it is gone or, with `only_from`, is something else than that."""

    async def get(self, ids: Sequence[str]) -> Sequence[bytes | None]: ...

    async def links(self, id: str, space: str) -> Sequence[bytes]:
        """The link `id` and those before it, newest first, up to the first that is gone."""

    async def delete(self, id: str, previous: str | None, ttl: float) -> None:
        """Remove a response, its log, and the links that nothing else needs. `previous` is its last link."""

    async def is_deleted(self, id: str) -> bool: ...


LINK_SPACE = "shared"
"""Where links are written. In stored responses of release 0.2.0, each replica had a space of its own."""


class Store(Protocol):
    """Each method raises `StoreError`, soon, when the store can't be reached or refuses."""

    @property
    def lease(self) -> float:
        """Seconds for which one write shows that a log's owner is alive."""

    def responses(self, owner: str) -> ResponseStore:
        """The stored responses, for the replica `owner`. A response that it creates has its log's lease."""

    async def write(self, owner: str, writes: Sequence[Write]) -> Written:
        """Append each write whose `start` is its log's length. So repeating a write is harmless.

        Without any events, this must work in a store that is full.
        """

    async def read(
        self, cursors: Mapping[str, int], wait: float
    ) -> Mapping[str, Sequence[Event] | StoreError]:
        """The next events of the logs that have any past their cursor, within `wait` seconds."""

    async def states(self, ids: Sequence[str]) -> Sequence[LogState]: ...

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

    async def aclose(self) -> None: ...
