"""A dialect's markers, compiled into the tables that the reader searches. Each is built once."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import msgspec

from thinkroute.schemas import Dialect

Encode: TypeAlias = Callable[[str], str]


class Spelling(NamedTuple):
    """How a stretch of text is written, and how it becomes what we emit."""

    encode: Encode | None = None
    special: str = ""
    """The characters that `encode` changes."""
    escapes: str = ""
    """A pattern for escape sequences: text, though they begin like a marker."""


VERBATIM = Spelling()


class Run:
    """A stretch of text that goes on until one of some markers."""

    __slots__ = ("alerts", "clear", "encode", "halves", "markers", "safe", "search")

    def __init__(
        self, markers: tuple[str, ...], ends: tuple[str, ...], spelling: Spelling, alert: str
    ) -> None:
        every = [*filter(None, markers), *ends]
        firsts = "".join(sorted({marker[0] for marker in every}))
        begun = "|".join(map(_whole_or_half, every)) or "(?!)"
        other = f"[^{re.escape(firsts)}]+" if firsts else ".+"
        self.markers = markers
        self.encode = spelling.encode
        chars = sorted({*firsts, *spelling.special})
        self.clear = frozenset(chars).isdisjoint
        """Whether a piece of text passes as it is."""
        first, second, third = [*chars, *"\0\0\0"][:3] if len(chars) <= 3 else ("", "", "")
        self.alerts = first, second, third
        """A text with none of these in it is clear. Three `in` tests take half the time of `clear`."""
        self.safe: Callable[..., re.Match[str]] = re.compile(  # type: ignore[assignment]  # it always matches
            f"(?:{other}|{spelling.escapes or '(?!)'}|(?!{begun}).)*", re.DOTALL
        ).match
        """Matches as far as the text surely belongs to the run."""
        self.search = re.compile(f"{begun}|{alert}" if alert else begun).search
        """Finds the first marker, half marker at the end, or `alert`."""
        self.halves = frozenset(marker[:size] for marker in every for size in range(1, len(marker)))
        """What could still become a marker, or an escape sequence."""
        if spelling.escapes:
            self.halves |= {"\\"}


def _whole_or_half(marker: str) -> str:
    pattern = ""
    for char in reversed(marker[1:]):
        pattern = rf"(?:{re.escape(char)}{pattern}|\Z)"
    return re.escape(marker[0]) + pattern


class Lexicon:
    """The tables of one dialect. Every one includes the end-of-turn markers, which can come anywhere."""

    def __init__(self, ends: tuple[str, ...]) -> None:
        self.ends = ends
        self._tables: dict[tuple[str, ...], dict[str, list[str]]] = {}
        self._runs: dict[tuple[tuple[str, ...], Spelling, str], Run] = {}

    def table(self, markers: tuple[str, ...]) -> dict[str, list[str]]:
        """The markers by their first character, longest first."""
        table = self._tables.get(markers)
        if table is None:
            table = {}
            for marker in sorted({*markers, *self.ends} - {""}, key=len, reverse=True):
                table.setdefault(marker[0], []).append(marker)
            self._tables[markers] = table
        return table

    def run(self, markers: tuple[str, ...], spelling: Spelling = VERBATIM, alert: str = "") -> Run:
        key = (markers, spelling, alert)
        run = self._runs.get(key)
        if run is None:
            run = self._runs[key] = Run(markers, self.ends, spelling, alert)
        return run


@lru_cache(maxsize=256)
def lexicon_of(dialect: Dialect) -> Lexicon:
    return Lexicon(dialect.ends)


def markers_of(dialect: Dialect) -> tuple[str, ...]:
    """Every marker of a dialect that is more than a word or a bracket."""
    fields = (dialect.turn, dialect.ends, dialect.result_end, dialect.think, dialect.answer, dialect.calls)
    found = (text for text in _strings(fields) if len(text) > 2 and not text.isidentifier())
    return tuple(dict.fromkeys(found))


def _strings(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, msgspec.Struct):
            names = (name for name in value.__struct_fields__ if name not in ("layout", "other_blocks"))
            yield from _strings(getattr(value, name) for name in names)
        elif isinstance(value, tuple):
            yield from _strings(value)
