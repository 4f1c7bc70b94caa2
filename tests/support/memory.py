"""Memory that the code under test keeps."""

import tracemalloc
from contextlib import contextmanager

# A scripted upstream from an earlier test may still run in a thread, and takes 256 KiB for each read.
_NO_SERVERS = [tracemalloc.Filter(False, files) for files in ("*/asyncio/selector_events.py", "*/aiohttp/*")]


@contextmanager
def tracing():
    """Gives a function for the bytes that were allocated inside the block, and are still held."""
    tracemalloc.start()
    try:
        yield lambda: sum(one.size for one in tracemalloc.take_snapshot().filter_traces(_NO_SERVERS).traces)
    finally:
        tracemalloc.stop()
