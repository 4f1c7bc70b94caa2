"""A router's two tasks on its store: one writes its own logs, and one reads those of others."""

from collections.abc import Callable
from contextlib import suppress

import anyio

from thinkroute.actors.bus import Bus
from thinkroute.actors.loop import Loop
from thinkroute.router.stores import Store
from thinkroute.router.stores.follower import Follower
from thinkroute.router.stores.mirror import Mirror
from thinkroute.schemas import StoreError

LAST_FLUSH = 5.0


class Link:
    def __init__(
        self, store: Store, loop: Loop, *, cancel: Callable[[str], None], local: Callable[[str], Bus | None]
    ) -> None:
        self.store = store
        self.mirror = Mirror(store, loop, cancel=cancel, retained=lambda id: local(id) is not None)
        self.follower = Follower(store, loop)
        self._scope = anyio.CancelScope()
        self._stopped = anyio.Event()
        self._task = loop.spawn(self._run, self._stopped.set)

    async def _run(self) -> None:
        with self._scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.mirror.run)
                tasks.start_soon(self.follower.run)

    async def aclose(self) -> None:
        self._scope.cancel()
        await self._stopped.wait()
        self.follower.close()
        with anyio.move_on_after(LAST_FLUSH):
            await self.mirror.flush()
        with suppress(StoreError):
            await self.store.aclose()
