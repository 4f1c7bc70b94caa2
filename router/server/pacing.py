"""Handling a busy server's sockets in batches, which saves CPU for each token.

With many streams open, tokens come a fraction of a millisecond apart, and each would wake the event loop
by itself. A wake-up costs a system call, a context switch and cold caches, which together are dearer than
the token's own work. So a busy loop rests between batches. This blocks the whole loop, and is therefore
for a process that runs nothing but our server.
"""

import asyncio
import time

from thinkroute.router.server.app import App

BATCH_SECONDS = 0.004
"""From the start of one batch to the next, and so the most that a token waits."""
LEAST_STREAMS = 24
"""With fewer streams open, a batch would seldom hold two tokens."""
# A token takes up to three turns of the loop: the read, the task that parses it, and the task that writes it.
_TURNS = 3
_CHECK_SECONDS = 0.1


async def batch_wakeups(app: App) -> None:
    """Run until cancelled. A loop whose batches fill their time doesn't rest, and so loses no throughput."""
    while True:
        if app.router.open_streams < LEAST_STREAMS:
            await asyncio.sleep(_CHECK_SECONDS)
            continue
        if app.requests_queue_up:
            # A thread passes to the next request only on the loop, so resting would limit how many start.
            await asyncio.sleep(BATCH_SECONDS)
            continue
        began = time.monotonic()
        for _ in range(_TURNS):
            await asyncio.sleep(0)
        if (rest := began + BATCH_SECONDS - time.monotonic()) > 0:
            time.sleep(rest)
