"""The list of streams as one page sees it: rows from the bus, and from the folder as files appear."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import anyio
from anyio import to_thread

from thinkroute.router import Router
from thinkroute.router.inspector.folder import Folder, ListedFile
from thinkroute.router.inspector.rows import live_row
from thinkroute.router.inspector.views import StreamRow, Update
from thinkroute.router.watch import Watcher
from thinkroute.schemas import Event, Finished, ToolCall

_TICK_SECONDS = 0.25


async def updates(router: Router | None, folder: Folder | None) -> AsyncGenerator[Update, None]:
    """An update at each tick, which may be empty. The first ones give what is there already.

    Raises:
        WatcherBehind: they weren't taken fast enough.
    """
    live = _LiveRows(router) if router else None
    sent: dict[str, ListedFile] = {}
    try:
        rows = await live.finished_earlier() if live and not folder else []
        while True:
            rows += await live.changed() if live else []
            removed: list[str] = []
            if folder:
                await folder.refresh()
                entries = folder.entries
                # A recording knows more than the bus, so its row stands.
                rows = [row for row in rows if row.key not in entries]
                if entries is not sent:
                    rows += [entry.row for key, entry in entries.items() if sent.get(key) is not entry]
                    removed, sent = list(sent.keys() - entries.keys()), entries
            unread, unlisted = (folder.unread, folder.unlisted) if folder else (0, 0)
            yield Update(rows=rows, removed=removed, unread=unread, unlisted=unlisted)
            rows = []
            await anyio.sleep(0 if unread else _TICK_SECONDS)
    finally:
        if live:
            await live.watcher.aclose()


class _LiveRows:
    """Follows every stream of the router and, with a store, of the other replicas."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self.watcher: Watcher = router.watch()
        self._open: dict[str, tuple[float, list[Event]]] = {}  # when each began, and its calls

    async def finished_earlier(self) -> list[StreamRow]:
        logs = self._router.retained_logs()
        return await to_thread.run_sync(
            lambda: [live_row(log.id, log.labels, log.bus.events, log, log.opened) for log in logs]
        )

    async def changed(self) -> list[StreamRow]:
        """The rows of streams that have begun, made a call or ended since this was last asked."""
        # A stream whose engine is still reading its prompt has no event yet.
        labels = {one.id: one.labels for one in self._router.streams() if one.id not in self._open}
        self._open |= {id: (time.time(), []) for id in labels}
        async with aclosing(self.watcher.batches(keepalive=0.01)) as batches:
            with anyio.move_on_after(_TICK_SECONDS):
                async for batch in batches:
                    if not batch:
                        break
                    for envelope in batch:
                        id, event = envelope.stream_id, envelope.event
                        if id not in self._open:
                            labels[id], self._open[id] = envelope.labels, (time.time(), [])
                        if type(event) in (ToolCall, Finished):
                            labels[id] = envelope.labels
                            self._open[id][1].append(event)
        rows = []
        for id in labels:
            seen, events = self._open[id]
            rows.append(live_row(id, labels[id], events, self._router.local_log(id), seen))
            if rows[-1].state != "streaming":
                del self._open[id]
        return rows
