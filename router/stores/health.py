"""Decides when the store's answers can be believed.

That the store lacks something proves nothing if it is full, or has just come back: the replica that has the
thing may not have written it yet. So each replica sends heartbeats, which say whether it is behind, and a
miss counts only while none is. The heartbeats are numbered, which also shows when the store has lost data.
"""

import math
import secrets
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

import anyio

from thinkroute.actors.loop import Loop
from thinkroute.router.stores import Store
from thinkroute.schemas import StoreError

T = TypeVar("T")

DOUBT_SECONDS = 2.5
"""How long a lookup waits for the replicas to catch up, before it fails."""

_LOOK_AGAIN = 0.1
# After an outage, the time that the other replicas get to notice its end and to say that they are behind.
_SETTLE_SECONDS = 1.0


class Replica(Protocol):
    """What a heartbeat's answer can ask of the replica that sent it."""

    def cancel(self, id: str, cause: str | None) -> None: ...

    def erase(self, id: str) -> None: ...

    def resend(self, id: str) -> None: ...

    def restore(self) -> None:
        """Write again everything that the replica holds."""


class Health:
    def __init__(self, store: Store, loop: Loop, replica: Replica) -> None:
        self._store = store
        self._loop = loop
        self._replica = replica
        self.owner = secrets.token_hex(8)
        """This replica's name in the store."""
        self.faults = 0
        """How often the store has failed, been slow or lost data since this replica last caught up."""
        self.in_use = False
        """Whether heartbeats are needed. A router that only reads, and misses nothing, writes none."""
        self.record_ttl = 0.0
        self.last_beat = -math.inf
        self._number = 0
        self._erased: list[str] = []
        self._settled_at = -math.inf

    async def beat(self, *, after_write: bool = False) -> bool:
        """Send a heartbeat, do what its answer asks, and say whether the store is complete."""
        self.in_use = True
        self.last_beat, number, erased = self._loop.now(), self._number, self._erased
        try:
            answer = await self._store.heartbeat(
                self.owner, behind=self.faults > 0, erased=erased, ttl=self.record_ttl
            )
        except Exception:
            self.faults += 1
            self._settled_at = math.inf
            # If the store comes back without this heartbeat, it may lack the write before it too.
            self._number += after_write
            raise
        self._number = answer.number
        if lost := answer.number <= number:
            self.faults += 1
            self._replica.restore()
        if lost or self._settled_at == math.inf:
            self._settled_at = self._loop.now() + _SETTLE_SECONDS
        for id, cause in answer.cancel.items():
            self._replica.cancel(id, cause)
        self._erased = list(answer.erase)
        for id in answer.erase:
            self._replica.erase(id)
        for id in answer.resend:
            self._replica.resend(id)
        return not (answer.incomplete or self.faults or self._unsettled)

    async def confirmed(self, look: Callable[[], Awaitable[T]], is_final: Callable[[T], bool]) -> T:
        """What `look` finds in the store. An answer that isn't final counts only from a complete store.

        Just after an outage none is final, since a deletion may be among what is still unwritten.

        Raises:
            StoreError: the store can't be reached, or stays incomplete.
        """
        deadline = self._loop.now() + DOUBT_SECONDS
        if not self.in_use and is_final(answer := await look()):
            return answer
        while True:
            complete = await self.beat()
            answer = await look()
            if complete or (is_final(answer) and not self._unsettled):
                return answer
            if self._loop.now() > deadline:
                raise incomplete()
            await anyio.sleep(_LOOK_AGAIN)

    @property
    def _unsettled(self) -> bool:
        return self._loop.now() < self._settled_at


def incomplete() -> StoreError:
    return StoreError("Redis is full or recovering, and lacks what another replica has. Try again.")
