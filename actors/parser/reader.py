"""The input, as the grammars see it: one long text that is sometimes late. Only this code knows of chunks.

The machine and the grammars are generators. Each reading method here yields until it has seen enough to
answer, so no answer can depend on where chunks break (rule 1).

Invariant: whenever the machine waits, all that is left unread is half a marker, or an end-of-turn marker
that may be the output's last word.

Recording. Text that has been read is normally soon forgotten. But what looks like a call may turn out
to be text, so the machine calls `record` first. Any `offset` from then on is a *mark*: `since` gives the text
after it, and `seek` goes back to it, to read that text in another way. A grammar calls `settle` when all that
it has read is surely calls and their framing, and `give_back` ends the recording and returns the rest.
Whoever seeks must see to it that no text is read more than a few times, which keeps the work linear.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeAlias, TypeVar

from thinkroute.actors.parser.lexicon import Lexicon, Matcher, Run, Table

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]
MarkerCheck: TypeAlias = Callable[[str, str, int], bool]
"""Given a marker, a mask and a position: whether the marker counts there."""

SPELLED = "x"
"""In a mask: this character came from an ordinary token, so no one-token marker starts at it (rule 24)."""

NO_HALVES: frozenset[str] = frozenset()

_MAX_KEPT = 512
# Templates and text editors put a newline after the end-of-turn marker.
_AFTER_END = re.compile(r"\s{0,16}\Z").match
_SPACES: Matcher = re.compile(r"\s*").match  # type: ignore[assignment]  # it always matches


def discard(text: str) -> None:
    """The sink for text that nobody keeps, except in the recording."""


class Reader:
    __slots__ = (
        "_base",
        "_counts",
        "_is_cut",
        "_mask",
        "_met_cut",
        "_past",
        "_pos",
        "_text",
        "ended",
        "fragment",
        "halves",
        "lexicon",
        "recorded_from",
        "settled",
        "waiting",
    )

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.ended = False
        self.fragment = ""
        """What a cut left of a marker (rule 15)."""
        self.waiting: tuple[Run, Sink] | None = None
        """Set while all input is read and the machine only waits for more of this run."""
        self.halves = NO_HALVES
        """While all is read and the machine only waits for a marker: the texts that would leave it so."""
        self.recorded_from = 0
        """The mark at which the latest recording began."""
        self.settled = 0
        """The mark up to which the recording is known to be calls and their framing."""
        self._text = self._mask = ""
        self._pos = 0  # in `_text`
        self._base = 0  # the offset at which `_text` begins
        self._past: list[tuple[str, str]] | None = None  # while recording: the text and masks before that
        self._counts: MarkerCheck | None = None
        self._is_cut = self._met_cut = False

    # Input

    def use_masks(self, counts: MarkerCheck) -> None:
        self._counts = counts

    def push(self, text: str, mask: str = "") -> None:
        """Add to the input. From time to time, forget what has been read unless it is being recorded."""
        if (pos := self._pos) > _MAX_KEPT:
            if self._past is not None:
                self._past.append((self._text[:pos], self._mask[:pos]))
            self._text, self._mask = self._text[pos:], self._mask[pos:]
            self._base += pos
            self._pos = 0
        if mask:
            self._mask = self._mask.ljust(len(self._text)) + mask
        self._text += text

    def pass_over(self, text: str) -> None:
        """For the fast path: add text that a grammar which is reading ahead would only discard."""
        self.push(text)
        self._pos = len(self._text)

    def drop_end_of_turn(self) -> bool:
        """Drop the end-of-turn marker that the input ends with, if it does (rule 3)."""
        if found := self._text[self._pos :].rstrip() in self.lexicon.ends:
            self._text = self._text[: self._pos]
        return found

    def end(self, *, cut: bool) -> None:
        self.ended, self._is_cut = True, cut

    @property
    def exhausted(self) -> bool:
        return self.ended and self._pos == len(self._text)

    @property
    def cut(self) -> bool:
        """Reading has run into a cut. At most one character, whitespace aside, is then left to read."""
        return self._is_cut and (self._met_cut or self._pos == len(self._text))

    @property
    def over(self) -> bool:
        """No marker can come any more."""
        return self._met_cut or (self.ended and self._pos == len(self._text))

    @property
    def stopped(self) -> bool:
        """All has been read, and the turn ended by itself."""
        return self.exhausted and not self._is_cut

    @property
    def offset(self) -> int:
        """How many characters have been read. Text that takes the fast path isn't counted or recorded."""
        return self._base + self._pos

    @property
    def size(self) -> int:
        """How many characters have been pushed, and not dropped at the end."""
        return self._base + len(self._text)

    # Reading

    def take(self) -> str:
        """Read one character that has already arrived."""
        char = self._text[self._pos : self._pos + 1]
        self._pos += len(char)
        return char

    def accept(self, marker: str) -> str:
        """Read the marker that `peek` or `find` has just found."""
        self._pos += len(marker)
        return marker

    def next_char(self) -> Reading[str]:
        """The next character, left unread. Empty at the end."""
        while self._pos == len(self._text) and not self.ended:
            yield
        return self._text[self._pos : self._pos + 1]

    def peek(self, *markers: str) -> Reading[str | None]:
        """The longest of these markers that comes next, left unread."""
        return self._look(self.lexicon[markers], False, False)

    def match(self, *markers: str) -> Reading[str | None]:
        """Read the longest of these markers that comes next."""
        return self._look(self.lexicon[markers], False, True)

    def skip(self, *markers: str) -> Reading[str | None]:
        """Read whitespace, then one of these markers."""
        return self._look(self.lexicon[markers], True, True)

    def skip_to(self, *markers: str) -> Reading[str | None]:
        """Read whitespace. Gives the marker that follows it, left unread."""
        return self._look(self.lexicon[markers], True, False)

    def after_spaces(self, *markers: str) -> Reading[str | None]:
        """Like `skip_to`, where a marker may itself begin with whitespace."""
        while not (marker := (yield from self.peek(*markers))):
            if not (yield from self.next_char()).isspace():
                break
            self.take()
        return marker

    def _look(self, table: Table, spaces: bool, consume: bool) -> Reading[str | None]:
        while True:
            text, pos = self._text, self._pos
            char = text[pos : pos + 1]
            if spaces and char.isspace():
                pos = self._pos = _SPACES(text, pos).end()
                char = text[pos : pos + 1]
            if char in table:
                ahead = text[pos : pos + len(table[char][0])]
                if not self._mask and (marker := table.certain.get(ahead)):
                    if consume:
                        self._pos = pos + len(marker)
                    return marker
                # If no marker begins with the first two characters, only one of a single character can fit.
                for marker in table.fitting.get(ahead) or table.fitting.get(ahead[:2]) or table[char][-1:]:
                    if not (ahead.startswith(marker) or marker.startswith(ahead)):
                        continue
                    if self._mask and self._counts and not self._counts(marker, self._mask, pos):
                        continue
                    if len(ahead) < len(marker):
                        # Half a marker may yet become a whole one, or would have but for a cut.
                        if not self.ended or (self._is_cut and not self._met_cut):
                            break
                    elif (
                        marker in self.lexicon.ends and not self.ended and _AFTER_END(text, pos + len(marker))
                    ):
                        break
                    elif marker in table.wanted:
                        if consume:
                            self._pos = pos + len(marker)
                        return marker
                else:
                    return None
            elif char or self.ended:
                return None
            if self.ended:
                self._meet_cut()
            else:
                self.halves = NO_HALVES if char else table.halves
                yield
                self.halves = NO_HALVES

    def _meet_cut(self) -> None:
        # Rule 15: a lone bracket is more likely prose than the start of a marker, so a
        # cut keeps it. Anything longer would show the reader half a tag.
        self._met_cut = True
        half = self._text[self._pos :].lstrip()
        if len(half) > 1:
            self.fragment, self._text = half, self._text[: -len(half)]

    def repeats(self, marker: str) -> Reading[bool]:
        """Read any repetitions of the marker that was just read. True if there were some."""
        start = self._base + self._pos
        while self._text[self._pos : self._pos + 1] in ("", marker[0]) and (yield from self.match(marker)):
            pass
        return self._base + self._pos > start

    def spaces(self) -> Reading[str]:
        pieces = []
        while True:
            if self._pos < len(self._text):
                found = _SPACES(self._text, self._pos)
                pieces.append(found[0])
                self._pos = found.end()
            if self._pos < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def find(self, run: Run, sink: Sink, *, look: bool = True) -> Reading[str | None]:
        """Pass text to `sink` up to one of the run's markers, left unread. `None` at the end.

        Without `look` it stops wherever a marker may begin, and gives `None`.
        """
        while True:
            text, start = self._text, self._pos
            if start < len(text):
                end = self._pos = run.safe(text, start).end()
                if end > start:
                    sink(run.encode(text[start:end]) if run.encode else text[start:end])
                if end < len(text):
                    if not look:
                        return None
                    if text[end] in run.signs:
                        return text[end]
                    marker = yield from self._look(run.table, False, False)
                    if marker or self.exhausted:
                        return marker
                    sink(run.encode(self.take()) if run.encode else self.take())
                    continue
            if self.ended:
                return None
            self.waiting = run, sink
            yield
            self.waiting = None

    def word(self, allowed: str, limit: int, *ends: str) -> Reading[str]:
        """Read up to one of `ends`: at most `limit` characters, each of which matches `allowed`."""
        plain, table = self.lexicon.word(allowed, ends)
        word = ""
        while True:
            text, pos = self._text, self._pos
            found = plain(text, pos, pos + limit - len(word))
            word += found[0]
            pos = self._pos = found.end()
            if len(word) >= limit:
                return word
            if pos == len(text):
                if self.ended:
                    return word
                yield
                continue
            char = text[pos]
            if char not in table or (yield from self._look(table, False, False)) or self.exhausted:
                return word
            if not re.match(allowed, char):
                return word
            word += self.take()

    def spell(self, words: Collection[str]) -> Reading[str]:
        """Read for as long as the text is the beginning of one of these words, and no further."""
        read = ""
        while words := [word for word in words if len(word) > len(read) and word.startswith(read)]:
            yield from self.peek()  # waits while this may be an end-of-turn marker
            char = self._text[self._pos : self._pos + 1]
            if not char or not any(word[len(read)] == char for word in words):
                break
            read += self.take()
        return read

    # Recording

    def record(self) -> None:
        """Keep what is read from now on."""
        self._past = []
        self.settled = self.recorded_from = self._base + self._pos

    def settle(self) -> None:
        self.settled = self._base + self._pos

    def since(self, mark: int) -> str:
        self._recall(mark)
        return self._text[mark - self._base : self._pos]

    def seek(self, mark: int) -> None:
        """Go on reading from a mark, as if the stream's end had not been seen yet."""
        self._recall(mark)
        self._pos = mark - self._base
        self._text += self.fragment
        self.fragment, self._met_cut = "", False

    def give_back(self) -> str:
        """Stop recording. Gives what was read but not settled, less what a cut makes a fragment (rule 17)."""
        text = self.drop_to_fragment(self.settled) if self.cut else self.since(self.settled)
        self._past = None
        return text

    def drop_to_fragment(self, mark: int) -> str:
        """At a cut, make all that follows the mark the fragment. Gives what rule 15 keeps of it as text."""
        self._pos = len(self._text)
        text = self.since(mark)
        half = text.lstrip()
        if len(half + self.fragment) < 2:
            return text
        self.fragment = half + self.fragment
        return text.removesuffix(half)

    def _recall(self, mark: int) -> None:
        """Bring the recording back into `_text`, as far back as the mark."""
        if mark >= self._base:
            return
        assert self._past is not None
        pieces = [(self._text, self._mask)]
        while mark < self._base:
            text, mask = self._past.pop()
            # Only what is needed comes back, or text that is often read twice would never be forgotten.
            if (unneeded := mark - self._base + len(text)) > 0:
                self._past.append((text[:unneeded], mask[:unneeded]))
                text, mask = text[unneeded:], mask[unneeded:]
            pieces.append((text, mask))
            self._base -= len(text)
            self._pos += len(text)
        pieces.reverse()
        self._text = "".join([text for text, _ in pieces])
        if self._counts:
            self._mask = "".join([mask.ljust(len(text)) for text, mask in pieces])
