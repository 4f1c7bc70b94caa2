"""The input, as the grammars see it: one long text that is sometimes late.

The machine and the grammars are generators. Each reading method here yields until it has seen
enough to answer, so no answer can depend on where chunks break (rule 1).

Invariant: whenever the machine waits, all that is left unread is half a marker, or an
end-of-turn marker that may be the output's last word. So nothing longer is ever read twice.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from thinkroute.actors.parser.lexicon import Lexicon, Run

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

SPELLED = "x"
"""In a mask: this character came from an ordinary token, so no one-token marker starts at it (rule 24)."""

# Templates and text editors put a newline after the end-of-turn marker.
_AFTER_END = re.compile(r"\s{0,16}\Z")
_SPACES = re.compile(r"\s*")


def discard(text: str) -> None:
    """The sink for text that nobody keeps."""


class Reader:
    __slots__ = (
        "_base",
        "_mask",
        "_pos",
        "_tape",
        "_taped",
        "_text",
        "counts",
        "cut",
        "ended",
        "fragment",
        "lexicon",
        "settled",
        "waiting",
    )

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.counts: Callable[[str, str, int], bool] | None = None
        """Given a marker, a mask and a position: whether the marker counts there."""
        self.ended = False
        self.cut = False
        """The stream has ended on a cut. At most one character, whitespace aside, is then left to read."""
        self.fragment = ""
        self.waiting: tuple[Run, Sink] | None = None
        """Set while all input is read and the machine only waits for more of this run."""
        self.settled = 0
        """The mark up to which the recording is known to be calls and their framing."""
        self._text = self._mask = ""
        self._pos = self._base = self._taped = 0
        self._tape: list[str] | None = None

    # Input

    def push(self, text: str, mask: str = "") -> None:
        if mask or self._mask:
            self._mask = self._mask.ljust(len(self._text)) + mask
        self._text += text

    def compact(self) -> None:
        """Forget what has been read."""
        if pos := self._pos:
            if self._tape is not None:
                self.mark()
            self._text, self._mask = self._text[pos:], self._mask[pos:]
            self._base += pos
            self._pos = self._taped = 0

    def drop_end_of_turn(self) -> bool:
        """Drop the end-of-turn marker that the input ends with, if it does (rule 3)."""
        if found := self._text.rstrip() in self.lexicon.ends:
            self._text = ""
        return found

    def end(self, *, cut: bool) -> None:
        self.ended, self.cut = True, cut
        # Rule 15: a lone "<" is more likely prose than the start of a marker, so a
        # cut keeps it. Anything longer would show the reader half a tag.
        half = self._text.lstrip()
        if cut and len(half) > 1:
            self.fragment, self._text = half, self._text[: -len(half)]

    @property
    def exhausted(self) -> bool:
        return self.ended and self._pos == len(self._text)

    @property
    def over(self) -> bool:
        """No marker can come any more."""
        return self.cut or self.exhausted

    @property
    def offset(self) -> int:
        """How many characters have been read. The parser's shortcuts go past this count."""
        return self._base + self._pos

    # Reading

    def take(self) -> str:
        """Read one character that has already arrived."""
        char = self._text[self._pos : self._pos + 1]
        self._pos += len(char)
        return char

    def next_char(self) -> Reading[str]:
        """The next character, left unread. Empty at the end."""
        while self._pos == len(self._text) and not self.ended:
            yield
        return self._text[self._pos : self._pos + 1]

    def peek(self, *markers: str) -> Reading[str | None]:
        """The longest of these markers that comes next, left unread."""
        table = self.lexicon.table(markers)
        while True:
            text, pos = self._text, self._pos
            if pos < len(text):
                for marker in table.get(text[pos], ()):
                    if self._mask and self.counts and not self.counts(marker, self._mask, pos):
                        continue
                    if text.startswith(marker, pos):
                        last = marker in self.lexicon.ends and _AFTER_END.match(text, pos + len(marker))
                        if last and not self.ended:
                            break
                        if marker in markers:
                            return marker
                    elif len(text) - pos < len(marker) and not self.ended and marker.startswith(text[pos:]):
                        break
                else:
                    return None
            elif self.ended:
                return None
            yield

    def match(self, *markers: str) -> Reading[str | None]:
        """Read the longest of these markers that comes next."""
        marker = yield from self.peek(*markers)
        self._pos += len(marker or "")
        return marker

    def spaces(self) -> Reading[str]:
        pieces = []
        while True:
            found = _SPACES.match(self._text, self._pos)
            assert found
            pieces.append(found.group())
            self._pos = found.end()
            if self._pos < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def skip(self, *markers: str) -> Reading[str | None]:
        """Read whitespace, then one of these markers."""
        yield from self.spaces()
        return (yield from self.match(*markers))

    def until(self, run: Run, sink: Sink) -> Reading[None]:
        """Pass text to `sink` up to where a marker may begin, or the end."""
        while True:
            start = self._pos
            self._pos = run.safe(self._text, start).end()
            if self._pos > start:
                text = self._text[start : self._pos]
                sink(run.encode(text) if run.encode else text)
            if self._pos < len(self._text) or self.ended:
                return
            self.waiting = run, sink
            yield
            self.waiting = None

    def find(self, run: Run, sink: Sink) -> Reading[str | None]:
        """Pass text to `sink` up to one of the run's markers, left unread. `None` at the end."""
        while True:
            yield from self.until(run, sink)
            marker = yield from self.peek(*run.markers)
            if marker or self.exhausted:
                return marker
            sink(run.encode(self.take()) if run.encode else self.take())

    def accept(self, marker: str) -> str:
        """Read the marker that `peek` or `find` has just found."""
        self._pos += len(marker)
        return marker

    def word(self, limit: int, *ends: str, allowed: Callable[[str], bool]) -> Reading[str]:
        """Read up to one of `ends`, while `allowed` holds of the word, and at most `limit` characters."""
        table = self.lexicon.table(ends)
        word = ""
        while len(word) < limit:
            char = self._text[self._pos : self._pos + 1] or (yield from self.next_char())
            if char in table and ((yield from self.peek(*ends)) or self.exhausted):
                break
            if not char or not allowed(word + char):
                break
            word += self.take()
        return word

    # Recording, for text that may turn out not to be a call (rules 17, 18 and 20)

    def record(self, read: str = "") -> None:
        """Keep what is read from now on, after `read`. Marks are valid until `stop_recording`."""
        self._tape, self._taped, self.settled = [read], self._pos, 0

    def stop_recording(self) -> None:
        self._tape = None

    def mark(self) -> int:
        assert self._tape is not None
        if self._taped < self._pos:
            self._tape.append(self._text[self._taped : self._pos])
            self._taped = self._pos
        return len(self._tape)

    def settle(self) -> None:
        self.settled = self.mark()

    def since(self, mark: int, until: int | None = None) -> str:
        assert self._tape is not None
        self.mark()
        return "".join(self._tape[mark:until])

    def unread(self) -> None:
        """Put back the last character recorded."""
        assert self._tape is not None
        self.mark()
        self._tape[-1], char = self._tape[-1][:-1], self._tape[-1][-1]
        if self._pos:
            self._pos = self._taped = self._pos - 1
        else:
            self._text, self._mask = char + self._text, self._mask and " " + self._mask
            self._base -= 1
