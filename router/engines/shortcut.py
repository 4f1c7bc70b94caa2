"""Hands an upstream's usual tokens on as aiohttp's parser finds them, without a buffer or a task's wake-up.

Nearly every piece of a reply is one event with one plain token. To buffer it, wake the stream's task and
pass it up through each generator costs more than to parse it. So while that task only waits for the next
piece, each piece is first offered to a function, and the task gets just those that the function declines.

aiohttp still reads all of the HTTP, but it has no hook for this. Its parser gives each piece of a body to
`StreamReader.feed_data`, so a response's reader becomes a subclass for a while. Were a later aiohttp to stop
calling that method, every piece would go to the task, with the same result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import StreamReader

# A subclass that takes an object's place can't add fields to it.
_takers: dict[StreamReader, Callable[[bytes], bool]] = {}


class _OfferingReader(StreamReader):
    __slots__ = ()

    def feed_data(self, data: bytes, size: int = 0) -> Any:
        # There is a waiter only while the buffer is empty and the task has dealt with all earlier pieces.
        if self._waiter is not None and _takers[self](data):
            return False
        return super().feed_data(data, size)

    # Nothing here reads by chunk, so their borders needn't be noted. `tuple` is the cheapest call that does
    # nothing, and the parser makes both for every token.
    begin_http_chunk_receiving = end_http_chunk_receiving = tuple  # type: ignore[assignment]


@contextmanager
def shortcut(content: StreamReader, take: Callable[[bytes], bool]) -> Iterator[None]:
    """Inside this block, reading `content` gives only the pieces for which `take` hasn't returned True."""
    if type(content) is not StreamReader:  # All empty bodies share one reader.
        yield
        return
    _takers[content], content.__class__ = take, _OfferingReader
    try:
        yield
    finally:
        content.__class__ = StreamReader
        del _takers[content]
