"""What the readers of all call grammars share: the block around the calls, names, and how a call ends.

The reader records throughout. Whatever a grammar reads but doesn't settle goes back to the machine as text,
which is how an opener stays provisional (rule 17).

Rule 22 works in two ways. A slip before the name makes the call provisional on naming a declared tool. A
slip after it is reported to `Calls.repair`, and one that leaves two readings to `Calls.doubt`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, Generic, TypeVar

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars.json_scan import read_value, swallow
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import dialect
from thinkroute.schemas.dialect import NO_MARKERS, Markers

MAX_NAME = 256
NAME_CHAR = r'[^\s<{"]'  # rule 17

Spec = TypeVar("Spec", bound=dialect.CallSpec)

_ID_PREFIX = re.compile(r"(?:functions?[._:-]*|:)*")
_ID_NUMBER = re.compile(r"[._:-]*\d+$")


def declared_name(written: str, tools: Collection[str], *, is_id: bool = False) -> str | None:
    """The one declared tool that a mangled id such as `functions_read_2` names, if there is one."""
    prefix = _ID_PREFIX.match(written)
    assert prefix
    rest = written[prefix.end() :]
    readings = {rest, rest.rstrip(".:?!")}
    # Without any other sign of an id, `read_2` may well be another tool than `read`.
    if is_id or prefix[0] or ":" in rest:
        readings.add(_ID_NUMBER.sub("", rest))
    found = [name for name in readings if name in tools]
    return found[0] if len(found) == 1 else None


class Framing:
    """The markers around a grammar's calls: `open [ head NAME ... tail , head NAME ... tail ] close`.

    It is worked out once for a dialect, and shared by its streams.
    """

    def __init__(
        self,
        grammar: "type[Grammar[Any]]",
        spec: dialect.CallSpec,
        stops: tuple[str, ...],
        *,
        repairs: bool,
        foreign: bool = False,
    ) -> None:
        self.grammar, self.spec = grammar, spec
        self.foreign = foreign
        """This is not the dialect's own form, so every call in it is a repair."""
        block = spec.block
        self.call: Markers = getattr(spec, "call", NO_MARKERS)
        self.array: bool = getattr(spec, "array", False)
        self.head, tail = grammar.around_call(spec, repairs=repairs)
        self.optional_opener: bool = getattr(spec, "bare", False) or not block.open

        singular = Markers(block.open.replace("calls", "call"), block.close.replace("calls", "call"))
        taken = (self.call.open, self.call.close)
        blocks = (block, singular, *spec.other_blocks) if repairs else (block,)
        self.openers = _unique(*(pair.open for pair in blocks), without=taken)
        self.closers = _unique(*(pair.close for pair in blocks), without=taken)
        self.stops = _unique(*self.openers, *self.closers, *taken, *stops)
        """Markers that end broken arguments, so that a bad call doesn't harm the next (rule 19)."""
        self.last = self.closers or ("]",) * self.array
        self.between = _unique(*tail, *((",", "]") if self.array else ()), *self.last)
        """The framing that may follow a call."""

        # The markers before a name are steps that come in order, each in one or more spellings.
        steps = [self.openers] * bool(block.open) + [("[",)] * self.array + [(piece,) for piece in self.head]
        self.steps = len(steps)
        self.call_step = len(steps) - len(self.head)
        self.step_of = {marker: step for step, spellings in enumerate(steps) for marker in spellings}
        self.entries = tuple(self.step_of)
        self.following = [
            tuple(marker for marker, at in self.step_of.items() if at == step + 1 or (repairs and at >= step))
            for step in range(len(steps))
        ]
        self.bracket = next((marker for marker in self.entries if marker not in self.openers), "")
        """What a block begins with once its opener is left out. Empty if that is the name."""


def _unique(*markers: str, without: tuple[str, ...] = ()) -> tuple[str, ...]:
    return tuple(marker for marker in dict.fromkeys(markers) if marker and marker not in without)


class CallReader:
    """Reads the pieces of a call into `Calls`."""

    def __init__(self, reader: Reader, calls: Calls, stops: tuple[str, ...]) -> None:
        self.reader, self.calls, self.stops = reader, calls, stops

    def end(self, closed: bool) -> None:
        self.calls.end(closed=closed, cut=self.reader.cut)
        self.reader.settle()

    def close(self) -> None:
        """End a call whose arguments we have translated, all but the closing brace."""
        self.calls.close()
        self.reader.settle()

    def abandon(self, brackets: Markers = NO_MARKERS, read: str = "") -> Reading[None]:
        """End a call that has gone wrong. The rest of it, `read` included, stays in its arguments."""
        self.calls.write(read)
        # What follows a broken draft is more likely the model's thinking going on.
        if not self.calls.holding and not self.reader.cut:
            yield from swallow(self.reader, self.calls.write, self.stops, brackets)
        self.end(closed=False)

    def json_arguments(self) -> Reading[None]:
        """Read arguments that are a JSON text of their own, and end the call."""
        reader, calls = self.reader, self.calls
        first = yield from reader.skip_to("{", '"', *self.stops)
        if first in ("{", '"'):
            self.end((yield from self.json_value()))
        elif first or reader.stopped:
            calls.repair()  # the arguments are absent
            self.close()
        else:
            yield from self.abandon()

    def json_value(self) -> Reading[bool]:
        """Read the JSON value that comes next as the arguments. True if it closed."""
        reader, calls = self.reader, self.calls
        doubled = calls.repairs and (yield from reader.peek("{{"))
        if doubled:
            calls.repair()
            reader.take()
        closed = yield from read_value(reader, calls.write, self.stops, calls)
        if doubled and closed:
            yield from reader.match("}")
        return closed


class Grammar(CallReader, ABC, Generic[Spec]):
    """Reads blocks of calls in one format, for one stream."""

    def __init__(self, framing: Framing, reader: Reader, calls: Calls) -> None:
        super().__init__(reader, calls, framing.stops)
        self.framing = framing
        self.spec: Spec = framing.spec  # type: ignore[assignment]
        self.inside = False
        """A block has had a call, and hasn't closed."""
        self.confirmed = False
        """The last block had a marker after its first name, so it was no guess even without an opener."""
        # What the markers before the current name have shown.
        self.slipped = False
        self.unsure = False
        """Only the name of a declared tool can make this a call."""
        self.headless = False
        """There were no markers at all."""
        self.saw_final_opener = False
        """The marker just before the name, such as `<function=`, was there."""
        self.spaced = False
        """Whitespace followed the markers."""

    @staticmethod
    @abstractmethod
    def around_call(spec: Spec, *, repairs: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The markers before each call's name, in order, and those that may follow its arguments."""

    @abstractmethod
    def call(self) -> Reading[bool]:
        """Read one call, from its name on. False if there turns out to be none."""

    def block(self) -> Reading[bool]:
        """Read calls for as long as they come, from the first marker on. False if that is only text."""
        reader, framing = self.reader, self.framing
        self.confirmed = False
        opened = yield from self.head()
        mark = reader.offset
        if not (yield from self.call()):
            return opened and reader.offset == mark and (yield from self._empty_block())
        unsure = self.unsure and not framing.array
        while True:
            while self.inside and (marker := (yield from reader.skip(*framing.between))):
                reader.settle()
                self.inside = marker not in framing.last
                self.confirmed |= marker in framing.closers or marker == framing.call.close
            if not (self.inside and (yield from self._call_follows())):
                break
            yield from self.head()
            self.unsure |= unsure
            if not (yield from self.call()):
                break
        self.inside &= bool(framing.closers)
        return True

    def reset(self, *, inside: bool) -> None:
        """The machine has seen the block close, or has found that what was last read was text."""
        self.inside = inside

    def head(self) -> Reading[bool]:
        """Read the markers before a name, and take note of their slips. True if they open a block."""
        reader, framing = self.reader, self.framing
        marker = yield from reader.match(*framing.entries)
        opened = marker in framing.openers
        step = framing.call_step - 1 if self.inside and not opened else -1
        self.headless = marker is None and not self.inside
        self.unsure = framing.foreign or (not opened and not self.inside)
        if framing.optional_opener and framing.openers and not (opened or self.inside):
            step = 0
        missing = opened and marker != self.spec.block.open
        doubled, mark = False, reader.offset
        while marker:
            doubled |= framing.step_of[marker] == step
            missing |= framing.step_of[marker] > step + 1
            step, mark = framing.step_of[marker], reader.offset
            marker = yield from reader.skip(*framing.following[step])
        missing |= step < framing.steps - 1
        self.spaced = reader.offset > mark
        self.saw_final_opener = step == framing.steps - 1
        self.slipped = framing.foreign or missing or doubled
        self.unsure |= missing
        return opened

    def name(self, *ends: str, limit: int = MAX_NAME) -> Reading[str]:
        """Read a name. While unsure, stop at the first character that no declared tool has there."""
        if self.unsure:
            return self.reader.spell(self.calls.tools)
        return self.reader.word(NAME_CHAR, limit, *ends)

    def name_ends(self, *ends: str) -> Reading[str | None]:
        """The one of `ends` that follows the name, whitespace aside. It is left unread."""
        reader = self.reader
        while not (marker := (yield from reader.peek(*ends))):
            if not (yield from reader.next_char()).isspace():
                break
            reader.take()
        return marker

    def slip(self) -> None:
        """Take note of a slip that comes before the call has started."""
        self.slipped = self.unsure = True

    def start(self, name: str, call_id: str = "", *, is_id: bool = False) -> bool:
        """Begin the call, unless its opener turns out to be text."""
        calls = self.calls
        if (
            name not in calls.tools
            and calls.repairs
            and (meant := declared_name(name, calls.tools, is_id=is_id))
        ):
            name, self.slipped = meant, True
        if not 0 < len(name) <= MAX_NAME or (self.unsure and name not in calls.tools):
            return False
        if self.slipped and not calls.repairs:
            return False
        self.inside = True
        calls.start(name, call_id, repaired=self.slipped)
        self.reader.settle()
        return True

    def _call_follows(self) -> Reading[bool]:
        """Whether the block goes on with another call."""
        head = self.framing.head
        return bool(head and (yield from self.reader.peek(head[0])))

    def _empty_block(self) -> Reading[bool]:
        """Rule 22: drop a block with no calls, unless a sentence goes on after it, and so only names it."""
        reader, framing = self.reader, self.framing
        if self.calls.holding or not (self.calls.repairs and framing.last):
            return False
        mark = reader.offset
        if framing.array and framing.closers:
            yield from reader.match("]")
        if (yield from reader.skip(*framing.last)):
            end = reader.offset
            space = yield from reader.spaces()
            ends_line = "\n" in space or (yield from reader.peek(*framing.stops)) or reader.over
            reader.seek(end)
            if ends_line:
                reader.settle()
            return bool(ends_line)
        if not reader.cut:
            reader.seek(mark)
        return False
