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
# A token takes up to three turns of the loop: the read, the task that parses it, and the write.
_TURNS = 3
_CHECK_SECONDS = 0.1


def batch_wakeups(app: App) -> None:
    """Pace the running loop from now on. One whose batches fill their time doesn't rest, so it loses nothing.

    These are callbacks, since a task would be the only one that a usual batch runs, and so run cold.
    """
    loop = asyncio.get_running_loop()

    def begin_batch() -> None:
        if app.router.open_streams < LEAST_STREAMS:
            loop.call_later(_CHECK_SECONDS, begin_batch)
        elif app.requests_queue_up:
            # A thread passes to the next request only on the loop, so resting would limit how many start.
            loop.call_later(BATCH_SECONDS, begin_batch)
        else:
            loop.call_soon(turn, _TURNS, time.monotonic() + BATCH_SECONDS)

    def turn(turns: int, end: float) -> None:
        if turns > 1:
            loop.call_soon(turn, turns - 1, end)
            return
        if (rest := end - time.monotonic()) > 0:
            time.sleep(rest)
        begin_batch()

    begin_batch()
