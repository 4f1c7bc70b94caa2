"""A prompt's token ids, in the pieces that the token cache holds.

An agent's prompt has tens of thousands of ids, and nearly all are those of its last turn. An upstream needs
only their JSON, so each piece keeps that too, and a list is made only for those who ask for one.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, overload

import msgspec


class Tokens(NamedTuple):
    """The ids of one piece of a prompt."""

    ids: tuple[int, ...]
    json: bytes
    """The ids with commas between them."""


def count_ids(pieces: Iterable[Tokens]) -> int:
    return sum([len(piece.ids) for piece in pieces])


class SharedIds(Sequence[int]):
    """The ids of these pieces, one after another, without a copy of them."""

    def __init__(self, pieces: Iterable[Tokens]) -> None:
        self._pieces = [piece for piece in pieces if piece.ids]
        self._length = count_ids(self._pieces)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable([piece.ids for piece in self._pieces])

    @overload
    def __getitem__(self, at: int) -> int: ...
    @overload
    def __getitem__(self, at: slice) -> list[int]: ...
    def __getitem__(self, at: int | slice) -> int | list[int]:
        """This costs by the distance from the end, which is the part that a parser reads."""
        places = range(self._length)[at]
        if isinstance(places, int):
            return self[places:][0]
        if places.step != 1:
            return self.to_list()[at]
        start, tail = self._length, []
        for piece in reversed(self._pieces):
            if start <= places.start:
                break
            start -= len(piece.ids)
            tail.append(piece)
        return SharedIds(reversed(tail)).to_list()[places.start - start :][: len(places)]

    def to_list(self) -> list[int]:
        ids: list[int] = []
        for piece in self._pieces:
            ids += piece.ids
        return ids

    def joined(self) -> Tokens:
        """All the pieces as one."""
        return Tokens(tuple(self), self.json())

    def json(self) -> bytes:
        """The ids with commas between them."""
        return b",".join([piece.json for piece in self._pieces])


def ids_for_json(value: Any) -> Any:
    """What to encode in place of a value, which may be such ids."""
    return msgspec.Raw(b"[%b]" % value.json()) if isinstance(value, SharedIds) else value
