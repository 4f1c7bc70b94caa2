"""A router's side of its store: one task writes what this replica has, and one reads the others' logs.

The router and the server's storage reach the store only through `Replication`.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

import anyio

from thinkroute.actors.loop import Loop
from thinkroute.router.retention import Retention
from thinkroute.router.stores import Store
from thinkroute.router.stores.follower import Follower
from thinkroute.router.stores.health import Health
from thinkroute.router.stores.mirror import Mirror
from thinkroute.schemas import StoreError

LAST_FLUSH = 5.0
"""Seconds that a closing router spends on its last writes."""

_POLL_SECONDS = 0.02


class Replication:
    """Provisional, like `Store`. A host that keeps records adds its callbacks to the lists."""

    def __init__(
        self,
        store: Store,
        loop: Loop,
        retention: Retention,
        *,
        cancel: Callable[[str, str | None], None],
        erase: Callable[[str], None],
    ) -> None:
        self.store = store
        self.on_erase = [erase]
        """Called with an id that another replica wants erased here."""
        self.on_resend: list[Callable[[str], None]] = []
        """Called with an id that another replica has missed in the store."""
        self.on_loss: list[Callable[[], None]] = []
        """Called when the store has lost data, to put the records again."""
        self.health = Health(store, loop, self)
        self.mirror = Mirror(store, loop, self.health, retention.__contains__)
        self.follower = Follower(store, loop, self.health)
        self._retention = retention
        self._cancel = cancel
        self._scope = anyio.CancelScope()
        self._stopped = anyio.Event()
        self._task = loop.spawn(self._run, self._stopped.set)

    def cancel(self, id: str, cause: str | None) -> None:
        self._cancel(id, cause)

    def erase(self, id: str) -> None:
        for callback in self.on_erase:
            callback(id)

    def resend(self, id: str) -> None:
        for callback in self.on_resend:
            callback(id)

    def restore(self) -> None:
        if self.mirror.is_restoring:
            return
        self.mirror.restore([log for id in list(self._retention) if (log := self._retention.get(id))])
        for callback in self.on_loss:
            callback()

    async def labels(self, id: str) -> Mapping[str, str] | None:
        return await self.health.confirmed(lambda: self.store.labels(id), lambda labels: labels is not None)

    async def ask_to_cancel(self, id: str, cause: str | None) -> bool:
        return await self.health.confirmed(lambda: self.store.cancel(id, cause), bool)

    async def ask_to_erase(self, owner: str, id: str) -> None:
        """Return once the replica `owner` has erased what it holds under `id`, or is dead.

        Raises:
            StoreError: the store can't be reached, or the replica lives and doesn't answer.
        """
        await self.store.ask_to_erase(owner, id)
        with anyio.move_on_after(self.store.lease + 1):
            while await self.store.is_erasing(owner, id) and await self.store.is_alive(owner):
                await anyio.sleep(_POLL_SECONDS)
            return
        raise StoreError("The replica that holds this response hasn't confirmed its deletion. Try again.")

    async def aclose(self) -> None:
        self._scope.cancel()
        await self._stopped.wait()
        self.follower.close()
        with anyio.move_on_after(LAST_FLUSH), suppress(StoreError):
            await self.mirror.flush()
            if self.health.in_use and self.mirror.responsive:
                await self.store.leave(self.health.owner)
        with suppress(StoreError):
            await self.store.aclose()

    async def _run(self) -> None:
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.mirror.run)
                tasks.start_soon(self.follower.run)
