"""A dialect's markers, compiled into the tables and patterns that the reader searches.

Everything here is immutable and cached, so streams share it.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import msgspec

from thinkroute.schemas import Dialect

Matcher: TypeAlias = Callable[..., re.Match[str]]
"""The `match` method of a pattern that always matches."""

_FIRST_TOKEN = re.compile(r"\W+\w+[^\w\s]+")
_XML_TAG = re.compile(r"</?[\w:.-]+(?:[ =>]|$)", re.ASCII)


class Table(dict[str, list[str]]):
    """Markers by their first character, longest first."""

    __slots__ = ("certain", "fitting", "halves", "wanted")

    def __init__(self, markers: tuple[str, ...], ends: tuple[str, ...]) -> None:
        self.wanted = markers
        every = sorted({*markers, *ends} - {""}, key=len, reverse=True)
        self.halves = halves_of(marker for marker in every if not marker[0].isspace())
        """The texts that leave a look for these markers waiting, even one that first skips whitespace."""
        for marker in every:
            self.setdefault(marker[0], []).append(marker)
        usual = {(marker + "\n")[:size] for marker in every for size in range(1, len(marker) + 2)}
        self.fitting = {
            text: [marker for marker in self[text[0]] if text.startswith(marker) or marker.startswith(text)]
            for text in usual
        }
        """The only markers worth trying on what is usually unread: a marker, or half of one."""
        self.certain = {
            text: longest
            for text, (longest, *_) in self.fitting.items()
            if text.startswith(longest) and longest not in ends
        }
        """Of those texts, the ones that begin with a marker whatever follows."""


class Spelling(NamedTuple):
    """How a stretch of text is written, and how it becomes what we emit."""

    encode: Callable[[str], str] | None = None
    special: str = ""
    """The characters that `encode` changes."""
    escapes: str = ""
    """A pattern for escape sequences, which are text although they begin like a marker."""


VERBATIM = Spelling()


class Run:
    """A stretch of text that goes on until one of some markers."""

    __slots__ = ("alerts", "encode", "halves", "safe", "signs", "table")

    def __init__(self, markers: tuple[str, ...], ends: tuple[str, ...], spelling: Spelling) -> None:
        every = [*filter(None, markers), *ends]
        self.table = Table(markers, ends)
        self.signs = frozenset(char for char, begun in self.table.items() if begun == [char]) - set(ends)
        """The markers that are one character, and begin no other, so that they are plain at a glance."""
        self.encode = spelling.encode
        firsts = "".join(sorted(self.table))
        self.alerts = frozenset(firsts + spelling.special)
        """A text with none of these characters belongs to the run just as it is."""
        other = f"[^{re.escape(firsts)}]+" if firsts else ".+"
        self.safe = _matcher(repeated(other, spelling.escapes or "(?!)", f"(?!{whole_or_half(every)})."))
        """Matches as far as the text surely belongs to the run."""
        self.halves = halves_of(every)
        """What could still become a marker, or an escape sequence."""
        if spelling.escapes:
            self.halves |= {"\\"}


def halves_of(markers: Iterable[str]) -> frozenset[str]:
    """Every text that begins one of the markers, and is less than the whole of it."""
    return frozenset(marker[:size] for marker in markers for size in range(1, len(marker)))


def whole_or_half(markers: Iterable[str]) -> str:
    """A pattern for any of the markers, or for the beginning of one at the end of the text."""

    def pattern(marker: str) -> str:
        rest = "".join(rf"(?:{re.escape(char)}|\Z)" for char in marker[1:])
        return re.escape(marker[0]) + rest

    return "|".join(map(pattern, sorted(set(markers), key=lambda marker: (-len(marker), marker)))) or "(?!)"


def repeated(*choices: str) -> str:
    """A pattern for any number of these patterns. It never backtracks, so a long match takes no memory."""
    # Before Python 3.11.5, `*+` also consumes the start of a repetition that fails (CPython issue 100061).
    # With an empty choice at the end, none fails.
    return f"(?:{'|'.join(choices)}|)*+"


def _matcher(pattern: str) -> Matcher:
    return re.compile(pattern, re.DOTALL).match  # type: ignore[return-value]  # it always matches


class Lexicon(dict[tuple[str, ...], Table]):
    """One dialect's table for each choice of markers. All include the end-of-turn markers.

    Only the dialect's own markers may be looked up, since the tables are kept for good. The markers of a
    run may come from a request, so runs have a bounded cache.
    """

    def __init__(self, ends: tuple[str, ...]) -> None:
        self.ends = tuple(end.strip() for end in ends)
        self.run = lru_cache(maxsize=512)(self._run)
        self.word = lru_cache(maxsize=512)(self._word)

    def __missing__(self, markers: tuple[str, ...]) -> Table:
        table = self[markers] = Table(markers, self.ends)
        return table

    def _run(self, markers: tuple[str, ...], spelling: Spelling = VERBATIM) -> Run:
        return Run(markers, self.ends, spelling)

    def _word(self, allowed: str, ends: tuple[str, ...]) -> tuple[Matcher, Table]:
        """Matches `allowed` characters, up to any that begins a marker."""
        table = self[ends]
        stop = f"(?![{re.escape(''.join(table))}])" if table else ""
        return _matcher(repeated(stop + allowed)), table


@lru_cache(maxsize=256)
def lexicon_of(dialect: Dialect) -> Lexicon:
    return Lexicon(dialect.ends)


def first_token(marker: str) -> str:
    """The bracketed word that a marker begins with, such as `<|start|>` in `<|start|>assistant`."""
    found = _FIRST_TOKEN.match(marker)
    return found[0] if found else marker


@lru_cache(maxsize=256)
def is_special(marker: str) -> bool:
    """Whether a marker is built on a special token. A file or an answer may well hold a word or plain XML."""
    return len(marker) > 2 and not marker[0].isalnum() and not _XML_TAG.match(marker)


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
