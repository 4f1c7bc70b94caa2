"""Keeps what was computed for one prompt, for the next turn of the same conversation.

One bounded cache serves a model. Every entry belongs to a scope, which is one caller's, so that nobody can
learn from the time of a reply what another has sent.
"""

import copy
import threading
from collections.abc import Hashable, Iterable
from hashlib import blake2b
from typing import Any, NamedTuple, Self

from cachetools import LRUCache

CACHE_BYTES = 64 * 2**20

# What an entry takes besides its key's text and its value: three dictionary slots and two tuples.
_ENTRY_BYTES = 400


class _Entry(NamedTuple):
    value: Any
    size: int


class PromptCache:
    """Drops the least recently used entries to stay within about `max_bytes`. Threads can share it."""

    def __init__(self, max_bytes: int = CACHE_BYTES) -> None:
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(max_bytes, getsizeof=lambda entry: entry.size)
        self._lock = threading.Lock()
        self._scope = b""

    def scoped(self, *owner: str | None) -> Self:
        """A view with the same memory and limit, which sees only the entries of this owner."""
        view = copy.copy(self)
        # A client chooses its salt, so only a digest is kept with the entries.
        view._scope = blake2b(ascii(owner).encode(), digest_size=16).digest()
        return view

    def get(self, keys: Iterable[Hashable]) -> dict[Any, Any]:
        """The value of each of these keys that has one."""
        found, entries, scope = {}, self._entries, self._scope
        with self._lock:
            for key in keys:
                try:
                    found[key] = entries[scope, key].value
                except KeyError:
                    continue
        return found

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """`size` is the bytes of the key and the value together."""
        entry = _Entry(value, size + _ENTRY_BYTES)
        if entry.size <= self._entries.maxsize:
            with self._lock:
                self._entries[self._scope, key] = entry
