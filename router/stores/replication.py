"""A router's side of its store: one task writes this replica's logs, and one reads the others'."""

from contextlib import suppress

import anyio

from thinkroute.actors.loop import Loop
from thinkroute.router.stores import Store
from thinkroute.router.stores.follower import Follower
from thinkroute.router.stores.mirror import Mirror
from thinkroute.schemas import StoreError

LAST_FLUSH = 5.0
"""Seconds that a closing router spends on its last writes."""


class Replication:
    """Provisional, like `Store`."""

    def __init__(self, store: Store, loop: Loop, mirror: Mirror) -> None:
        self.store = store
        self.mirror = mirror
        self.follower = Follower(store, loop, mirror.owner)
        self._scope = anyio.CancelScope()
        self._stopped = anyio.Event()
        self._task = loop.spawn(self._run, self._stopped.set)

    async def aclose(self) -> None:
        self._scope.cancel()
        await self._stopped.wait()
        self.follower.close()
        with anyio.move_on_after(LAST_FLUSH):
            await self.mirror.flush()
        with suppress(StoreError):
            await self.store.aclose()

    async def _run(self) -> None:
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.mirror.run)
                tasks.start_soon(self.follower.run)
