"""What both kinds of turn share: prose, calls with no markers, and text that comes back from a false call.

A machine owns the stream's phase. It reads from the `Reader`, and reports to `Parts` and `Calls`.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal, TypeAlias

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.forms import NO_FORMS, forms_of, open_grammar
from thinkroute.actors.parser.grammars.base import Grammar
from thinkroute.actors.parser.lexicon import Lexicon
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.actors.parser.spans import TracedParts
from thinkroute.schemas import Dialect, Messages
from thinkroute.schemas.dialect import Start

Phase: TypeAlias = Literal["undecided", "reasoning", "content", "call"]


class Prose:
    """The markers that count in prose, in one state of a machine. Streams share it."""

    __slots__ = ("anywhere", "at_line_start", "every", "run", "spaced")

    def __init__(
        self, lexicon: Lexicon, anywhere: tuple[str, ...], at_line_start: tuple[str, ...] = ()
    ) -> None:
        self.anywhere = anywhere
        self.at_line_start = at_line_start
        """These count only at the start of a line or a part."""
        self.every = anywhere + at_line_start
        self.run = lexicon.run(self.every)
        self.spaced = any(map(str.isspace, self.run.table))
        """One of them begins with whitespace."""


class Machine(ABC):
    """Reads one turn. `run` is its whole life: it ends when the reader is exhausted."""

    def __init__(
        self, dialect: Dialect, reader: Reader, parts: Parts, calls: Calls, prompt_size: int
    ) -> None:
        self.dialect, self.reader, self.parts, self.calls = dialect, reader, parts, calls
        self.phase: Phase = "undecided"
        self.trace = parts if type(parts) is TracedParts else None
        # Rule 16: without tools, only a dialect made of messages has calls.
        has_calls = calls.tools or type(dialect.calls) is Messages
        self.forms = forms_of(dialect, calls.repairs) if has_calls else NO_FORMS
        self._prompt_size = prompt_size  # so many characters are the prompt's, and are never emitted (rule 4)
        self._grammar: Grammar[Any] | None = None
        self._guesses = bool(calls.tools and calls.repairs and dialect.calls)
        self._guessed_until = 0  # a guess has failed on the text before this offset

    @abstractmethod
    def run(self, start: Start) -> Reading[None]: ...

    @abstractmethod
    def markers(self) -> Prose:
        """The markers that count in prose right now."""

    @abstractmethod
    def answer_closers(self) -> tuple[str, ...]:
        """Framing that may stand between the answer and the end of the turn."""

    @property
    @abstractmethod
    def watches_examples(self) -> bool:
        """Whether Markdown could show, in the current part, that a call is only an example (rule 18)."""

    @property
    def grammar(self) -> Grammar[Any]:
        """The reader of the dialect's own calls. Many streams never need one."""
        if self._grammar is None:
            assert self.forms.own
            self._grammar = open_grammar(self.forms.own, self.reader, self.calls)
        return self._grammar

    @property
    def in_block(self) -> bool:
        """Text has interrupted a block of calls, whose markers still count."""
        return self._grammar is not None and self._grammar.inside

    def prose(self) -> Reading[str | None]:
        """Read text up to the next marker that counts, and leave that unread. `None` at the end."""
        reader, parts = self.reader, self.parts
        while True:
            markers, running = self.markers(), parts.running
            if not running and self._guesses and self.phase != "reasoning":
                # An answer may start with a call that has no opener, so its first character needs a look.
                if marker := (yield from self._start_of_part(markers)):
                    return marker
                if marker == "":
                    continue
            yield from reader.find(markers.run, self.say, look=False)
            if reader.exhausted:
                return None
            if not running:
                markers = self.markers()  # the text may have begun a part
            # Rule 9: between backticks, the closing think marker is only quoted.
            think = self.dialect.think
            quoted = think.close + "`" if self.phase == "reasoning" and think and parts.lines.quoting else ""
            at_start = parts.lines.at_start or not parts.running
            marker = yield from reader.peek(*(markers.every if at_start else markers.anywhere), quoted)
            if marker == quoted:
                self.say(reader.accept(marker))
            elif marker or reader.exhausted:
                return marker
            else:
                self.say(reader.take())

    def _start_of_part(self, markers: Prose) -> Reading[str | None]:
        """Read past whitespace, or calls with no opener. Gives a marker, "" to go on, or `None` at text."""
        reader = self.reader
        if not markers.spaced and (space := (yield from reader.spaces())):
            self.say(space)
        char = yield from reader.next_char()
        if char in markers.run.table and (marker := (yield from reader.peek(*markers.every))):
            return marker
        if char.isspace():
            self.say(reader.take())
            return ""
        if char and (char in self.forms.guess_starts or any(name[:1] == char for name in self.calls.tools)):
            return "" if (yield from self.guess()) else None
        return None

    def guess(self) -> Reading[bool]:
        """Rule 25: try each form that has no opener of the dialect's. If none is real, read nothing.

        The dialect's own form is real as soon as one of its closing markers confirms it (rule 22). Any other
        must be the whole answer, or one that may follow prose, and the turn must stop on it.
        """
        reader, calls, forms = self.reader, self.calls, self.forms
        start = furthest = reader.offset
        if start < self._guessed_until:
            return False
        whole = not (self.parts.answered or self.parts.running)
        reader.record()
        attempts = [self.grammar] if forms.own else []
        for framing, after_prose in forms.guesses:
            if (whole or after_prose) and (not framing.openers or (yield from reader.peek(*framing.openers))):
                attempts.append(open_grammar(framing, reader, calls))
            reader.seek(start)  # a cut may have taken half an opener
        for grammar in attempts:
            is_own, inside = grammar.framing is forms.own, grammar.inside
            calls.hold(guessing=True, must_end_turn=not is_own)
            if (yield from self._read_guessed_calls(grammar, is_own=is_own, may_stop=whole or not is_own)):
                calls.release()
                self.phase = "content"
                self.give_back()
                return True
            calls.release(calls.held)
            grammar.reset(inside=inside)
            furthest = max(furthest, reader.offset)
            reader.seek(start)
            reader.settle()
        reader.give_back()
        self._guessed_until = max(furthest, start + 1)
        return False

    def _read_guessed_calls(self, grammar: Grammar[Any], *, is_own: bool, may_stop: bool) -> Reading[bool]:
        """Read the blocks of a guess. True if they are real calls."""
        reader, calls = self.reader, self.calls
        checked = 0
        while (yield from grammar.block()) and calls.fit(checked):
            checked = calls.held
            if is_own and grammar.confirmed and not self.parts.lines.in_example:
                return True
            if not may_stop or reader.since(reader.settled).strip():
                break
            while (yield from reader.skip(*self.answer_closers())):
                pass
            if reader.stopped:
                reader.settle()
                return True
        return False

    def are_real(self) -> bool:
        """Rule 18: whether the drafts that have been read are calls, since the turn stops on them."""
        reader, calls = self.reader, self.calls
        if not (reader.stopped and calls.held) or reader.since(reader.settled).strip():
            return False
        # A call that is shown only in part has run on past the backtick that closes its code.
        return calls.all_ok or not (self.watches_examples and self.parts.lines.in_inline_code)

    def say(self, text: str, start: int | None = None) -> None:
        """Add text to the current part. It ends at the reader's offset, unless its `start` is given."""
        if not text:
            return
        if self._prompt_size:
            prefilled = self._prompt_size - (self.reader.offset - len(text) if start is None else start)
            if prefilled > 0:
                self.parts.prefill(text[:prefilled])
                text, start = text[prefilled:], self._prompt_size
        if text and self.trace:
            self.trace.write_at(text, self.reader.offset if start is None else start + len(text))
        elif text:
            self.parts.write(text)
        if self.phase == "undecided" and self.parts.running:
            self.phase = self.parts.part

    def give_back(self) -> None:
        """What was read as a call, but not settled, is text after all (rule 17)."""
        if self.trace:
            self.trace.end_calls()
        self.say(self.reader.give_back(), self.reader.settled)
