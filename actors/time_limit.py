"""A limit on CPU time for work that a client or a stranger can make slow, such as a schema or a template."""

import gc
import math
from contextvars import ContextVar
from threading import get_ident
from time import thread_time


class TimeLimit:
    """CPU time that one or more pieces of work may use, each inside a `with`.

    Garbage collection isn't counted: in a large process, one full pass could use it all up.
    """

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._since = 0.0
        self._thread = 0

    def __enter__(self) -> None:
        self._since, self._thread = thread_time(), get_ident()
        self._token = _current_limit.set(self)
        gc.callbacks.append(self._skip_collection)

    def __exit__(self, *exc_info: object) -> None:
        gc.callbacks.remove(self._skip_collection)
        _current_limit.reset(self._token)
        self._left -= thread_time() - self._since

    def left(self) -> float:
        """The seconds that remain. Raises `TimeoutError` if there are none."""
        if (seconds := self._left - (thread_time() - self._since)) <= 0:
            raise TimeoutError
        return seconds

    def _skip_collection(self, phase: str, info: object) -> None:
        if get_ident() == self._thread:
            if phase == "start":
                self._left -= thread_time() - self._since
            self._since = thread_time()


_current_limit: ContextVar[TimeLimit | None] = ContextVar("time limit", default=None)


def time_left() -> float:
    """The seconds that remain of the innermost limit. Raises `TimeoutError` if there are none."""
    limit = _current_limit.get()
    return math.inf if limit is None else limit.left()
