"""Finds the other replicas' streams for a watcher, among those that the store announces."""

import math
import weakref

from cachetools import TTLCache

from thinkroute.actors.loop import Loop
from thinkroute.router import watch
from thinkroute.router.stores import Announced, Store

# An open stream is announced again and again, and must be remembered across an outage.
_MEMORY_SECONDS = 600.0


class Discovery:
    """One watcher's place in the announcements. It doesn't keep the watcher alive."""

    def __init__(self, store: Store, loop: Loop, owner: str, watcher: watch.Watcher) -> None:
        self._store = store
        self._loop = loop
        self._owner = owner
        self.watcher = weakref.ref(watcher)
        self._began = loop.now()
        self._cursor: int | None = None
        self._seen: TTLCache[str, None] = TTLCache(math.inf, _MEMORY_SECONDS, loop.now)

    @property
    def is_active(self) -> bool:
        return (watcher := self.watcher()) is not None and watch.is_active(watcher)

    async def new_streams(self) -> list[Announced]:
        """The streams not given before that were open when the watch began, or have opened since."""
        # The first look reaches back far enough to find a silent stream that was open then.
        seconds = self._loop.now() - self._began + 2 * self._store.lease
        self._cursor, announced = await self._store.announcements(self._cursor, seconds)
        watched_for = self._loop.now() - self._began
        new = []
        for stream in announced:
            # One that isn't open may only have an owner that is late, so it stays unseen until it writes.
            if stream.owner != self._owner and (stream.open or stream.age <= watched_for):
                if stream.claim not in self._seen:
                    new.append(stream)
                self._seen[stream.claim] = None
        return new
