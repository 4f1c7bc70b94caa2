"""A timer for silence, as used by idle timeouts and keep-alives. It needs only the event loop."""

from collections.abc import Callable

from thinkroute.actors.loop import Loop


class IdleTimer:
    """Calls `callback` after every `seconds` without a `touch`, until it is cancelled.

    Moving one of the loop's timers for each token would be slow. So `touch` only notes the time, and a
    timer that rings too early is set again for the time that is left.
    """

    __slots__ = ("_callback", "_last", "_loop", "_now", "_seconds", "_timer")

    def __init__(self, loop: Loop, seconds: float, callback: Callable[[], object]) -> None:
        self._loop = loop
        self._now = loop.now
        self._seconds = seconds
        self._callback = callback
        self._last = loop.now()
        self._timer = loop.call_later(seconds, self._ring)

    def touch(self) -> None:
        """Count the silence from now."""
        self._last = self._now()

    @property
    def silence(self) -> float:
        """The seconds since the last `touch`."""
        return self._now() - self._last

    def cancel(self) -> None:
        """Stop for good. The callback itself may call this."""
        self._timer.cancel()

    def _ring(self) -> None:
        left = self._last + self._seconds - self._now()
        self._timer = self._loop.call_later(left if left > 0 else self._seconds, self._ring)
        if left <= 0:
            self._callback()
