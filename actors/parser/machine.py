"""What both kinds of turn share: prose, and text that comes back from a call that wasn't one."""

from abc import ABC, abstractmethod
from typing import Literal, TypeAlias

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.lexicon import Run, Spelling
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Dialect

Start: TypeAlias = Literal["undecided", "reasoning", "content"]
Phase: TypeAlias = Literal["undecided", "reasoning", "content", "call"]

# The parser's shortcut goes past `Lines`, so it must leave the text that `Lines` needs to the machine.
_INLINE_CODE = Spelling(special="`"), "`"
_FENCES = Spelling(special="`~"), r"\n[^\S\n]*[`~]"
_NOTHING = Spelling(), ""


class Machine(ABC):
    """Reads one turn. `run` is its whole life: it ends when the reader is exhausted."""

    has_drafts = False
    """Whether a call in a fenced code block needs telling from a real one."""

    def __init__(self, dialect: Dialect, reader: Reader, parts: Parts, calls: Calls) -> None:
        self.dialect, self.reader, self.parts, self.calls = dialect, reader, parts, calls
        self.phase: Phase = "undecided"
        self.prompt_size = 0
        """So many characters of the input are the prompt's, and are never emitted (rule 4)."""

    @abstractmethod
    def run(self, start: Start) -> Reading[None]: ...

    @abstractmethod
    def markers(self, *, line_start: bool) -> tuple[str, ...]:
        """The markers that count in prose right now."""

    def prose(self) -> Reading[str | None]:
        """Read text up to and including the next marker that counts. `None` at the end."""
        reader, parts = self.reader, self.parts
        while True:
            yield from reader.until(reader.lexicon.run(self.markers(line_start=True)), self.say)
            line_start = parts.lines.at_start or not parts.running
            marker = yield from reader.match(*self.markers(line_start=line_start))
            if marker is None:
                if reader.exhausted:
                    return None
                self.say(reader.take())
            elif self.closes_reasoning(marker) and parts.lines.quoting and (yield from reader.peek("`")):
                self.say(marker)  # rule 9
            else:
                return marker

    def closes_reasoning(self, marker: str) -> bool:
        think = self.dialect.think
        return self.phase == "reasoning" and think is not None and marker == think.close

    def say(self, text: str, end: int | None = None) -> None:
        """Add text to the current part. It ends at the reader's offset, or at `end`."""
        prefilled = self.prompt_size - ((self.reader.offset if end is None else end) - len(text))
        if prefilled > 0 and text:
            self.parts.prefill(text[:prefilled])
            text = text[prefilled:]
        if text:
            self.parts.write(text)
        if self.phase == "undecided" and self.parts.running:
            self.phase = self.parts.part

    def give_back(self) -> None:
        """What was read as a call, but not settled, is text after all (rule 17)."""
        reader = self.reader
        while reader.cut and reader.take():
            pass  # the beginning of the marker that the call was waiting for
        text = reader.since(reader.settled)
        reader.stop_recording()
        held = text.lstrip()
        if reader.cut and len(held + reader.fragment) > 1:
            reader.fragment = held + reader.fragment  # rule 15
            self.say(text[: len(text) - len(held)], reader.offset - len(held))
        else:
            self.say(text)

    def shortcut(self) -> tuple[Run, frozenset[str]] | None:
        """If plain prose would now change nothing here: what ends that, and the half markers to wait on."""
        lines, lexicon = self.parts.lines, self.reader.lexicon
        if self.phase == "reasoning":
            steady, watch = lines.outside_code, _INLINE_CODE
        else:
            steady, watch = (lines.mid_line, _FENCES) if self.has_drafts else (True, _NOTHING)
        if not steady or lines.at_start:
            return None
        halves = lexicon.run(self.markers(line_start=False)).halves
        return lexicon.run(self.markers(line_start=True), *watch), halves
