"""The store of responses for a server without Redis. It is bounded in size and time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from thinkroute.actors.loop import running_loop
from thinkroute.router.cache import ExpiringCache
from thinkroute.router.server.http.errors import HttpError
from thinkroute.router.stores import PackedLink

# What a response or a link costs in memory, beside its JSON.
_OVERHEAD = 400


class _HeldResponse(NamedTuple):
    data: bytes
    previous: str | None


@dataclass(slots=True)
class _HeldLink:
    data: bytes
    previous: str | None
    users: int = 0
    """How many responses and later links point to it."""


class MemoryResponses:
    """A `ResponseStore` that keeps ended responses for `seconds`, and the most recently used in `max_bytes`.

    Nothing evicts a response that is running. A link stays for as long as anything points to it.
    """

    def __init__(self, *, max_bytes: int, seconds: float) -> None:
        self._max_bytes = max_bytes
        self._ended = ExpiringCache[_HeldResponse](
            running_loop(),
            seconds=seconds,
            max_bytes=max_bytes,
            size_of=lambda held: _size(held.data),
            on_evict=lambda id, held: self._release(held.previous),
        )
        self._running: dict[str, _HeldResponse] = {}
        self._links: dict[str, _HeldLink] = {}
        self._other_bytes = 0  # of `_running` and `_links`
        self._pinned_bytes = 0  # of `_running`, each with its whole chain

    @property
    def size(self) -> int:
        return int(self._ended.currsize) + self._other_bytes

    async def create(self, id: str, data: bytes, chain: Sequence[PackedLink], ttl: float) -> bool:
        """Raises HttpError if there is no room, even without everything that could be evicted."""
        links = [self._links[link.id].data if link.id in self._links else link.data for link in chain]
        if not all(links):
            return False
        size = _size(data, *filter(None, links))
        if self._pinned_bytes + size > self._max_bytes:
            raise HttpError(
                413 if size > self._max_bytes else 429,
                f"There is no room to store this response within {self._max_bytes} bytes "
                "(--max-stored-bytes). Send store: false, or less input.",
            )
        previous = None
        for link in chain:
            if link.data and link.id not in self._links:
                self._links[link.id] = _HeldLink(link.data, self._hold(previous))
                self._other_bytes += _size(link.data)
            previous = link.id
        self._running[id] = _HeldResponse(data, self._hold(previous))
        self._other_bytes += _size(data)
        self._pinned_bytes += size
        self._make_room()
        return True

    async def update(
        self, id: str, data: bytes, chain: Sequence[str], ttl: float, *, only_from: bytes | None = None
    ) -> None:
        """Here a running response never expires, so only its ending changes anything."""
        if id not in self._running or data == self._running[id].data:
            return
        previous = self._unpin(id).previous
        # One that can't fit would push out all the others, and then itself.
        if self._pinned_bytes + _size(data, *self._chain(previous)) > self._max_bytes:
            return self._release(previous)
        self._ended.add(id, _HeldResponse(data, previous))
        self._make_room()

    async def get(self, ids: Sequence[str]) -> Sequence[bytes | None]:
        return [held.data if (held := self._running.get(id) or self._ended.get(id)) else None for id in ids]

    async def links(self, id: str, space: str) -> Sequence[bytes]:
        return self._chain(id)

    async def delete(self, id: str, previous: str | None, ttl: float) -> None:
        if held := self._unpin(id) if id in self._running else self._ended.pop(id, None):
            self._release(held.previous)

    async def is_deleted(self, id: str) -> bool:
        """No mark is needed, since the only copy of a deleted response's log is erased with it."""
        return False

    def _chain(self, id: str | None) -> list[bytes]:
        chain = []
        while id and (link := self._links.get(id)):
            chain.append(link.data)
            id = link.previous
        return chain

    def _hold(self, id: str | None) -> str | None:
        if id is not None:
            self._links[id].users += 1
        return id

    def _release(self, id: str | None) -> None:
        while id is not None:
            link = self._links[id]
            link.users -= 1
            if link.users:
                return
            del self._links[id]
            self._other_bytes -= _size(link.data)
            id = link.previous

    def _unpin(self, id: str) -> _HeldResponse:
        """Take a response out of `_running`. It still holds its link."""
        held = self._running.pop(id)
        self._other_bytes -= _size(held.data)
        self._pinned_bytes -= _size(held.data, *self._chain(held.previous))
        return held

    def _make_room(self) -> None:
        while self.size > self._max_bytes and len(self._ended):
            self._ended.popitem()


def _size(*values: bytes) -> int:
    return sum(len(value) + _OVERHEAD for value in values)
