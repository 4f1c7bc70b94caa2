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
from thinkroute.actors.parser.outline import Outline, Sign
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Repair, dialect
from thinkroute.schemas.dialect import NO_MARKERS, Markers

MAX_NAME = 256
NAME_CHAR = r'[^\s<{"]'  # rule 17
QUOTES = "\"'“”"
_MAX_STRAY_TAGS = 4

Spec = TypeVar("Spec", bound=dialect.CallSpec)

_ID_PREFIX = re.compile(r"(?:functions?[._:-]*|:)*")
_ID_NUMBER = re.compile(r"[._:-]*\d+$")


def declared_name(written: str, tools: Collection[str], *, is_id: bool = False) -> str | None:
    """The one declared tool that a mangled name stands for, as in `functions_read_2` or `mcp:files:read`."""
    prefix = _ID_PREFIX.match(written)
    assert prefix
    rest = written[prefix.end() :]
    readings = {rest, rest.rstrip(".:?!")}
    # Without any other sign of an id, `read_2` may well be another tool than `read`.
    if is_id or prefix[0] or ":" in rest:
        readings.add(_ID_NUMBER.sub("", rest))
    readings |= {rest[colon.end() :] for colon in re.finditer(":", rest)}
    found = [name for name in readings if name in tools]
    return found[0] if len(found) == 1 else None


def curly(marker: str) -> str:
    """A marker as it is misspelt with typographic quotes: `name=“read”`."""
    return marker.replace('="', "=“").replace('"', "”")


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
        foreign: Repair | None = None,
    ) -> None:
        self.grammar, self.spec = grammar, spec
        self.foreign = foreign
        """This is not the dialect's own form, so every call in it needs this repair."""
        self._repairs = repairs
        block = spec.block
        self.call: Markers = getattr(spec, "call", NO_MARKERS)
        self.array: bool = getattr(spec, "array", False)
        self.head, tail = grammar.around_call(spec, repairs=repairs)
        self.optional_opener: bool = getattr(spec, "bare", False) or not block.open

        singular = Markers(block.open.replace("calls", "call"), block.close.replace("calls", "call"))
        taken = (self.call.open, self.call.close)
        blocks = (block, singular, *spec.other_blocks) if repairs else (block,)
        self.openers = _unique(
            *(text for pair in blocks for text in self.spellings(pair.open)), without=taken
        )
        self.closers = _unique(*(pair.close for pair in blocks), without=taken)
        self.stops = _unique(*self.openers, *self.closers, *taken, *stops)
        """Markers that end broken arguments, so that a bad call doesn't harm the next (rule 19)."""
        self.last = self.closers or ("]",) * self.array
        self.between = _unique(*tail, *((",", "]") if self.array else ()), *self.last)
        """The framing that may follow a call."""

        # The markers before a name are steps that come in order, each in one or more spellings.
        steps = [self.openers] * bool(block.open) + [("[",)] * self.array + [*map(self.spellings, self.head)]
        self.misspelt = {marker for spellings in steps for marker in spellings[1:]}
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
        self.call_openers = self.spellings(self.head[0]) if self.head else ()

    def spellings(self, opener: str) -> tuple[str, ...]:
        """The ways to write a marker that comes before a name, the right one first."""
        return _unique(opener, curly(opener) * self._repairs)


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
            calls.repair("missing_arguments")
            self.close()
        else:
            yield from self.abandon()

    def json_value(self) -> Reading[bool]:
        """Read the JSON value that comes next as the arguments. True if it closed."""
        reader, calls = self.reader, self.calls
        doubled = calls.repairs and (yield from reader.peek("{{"))
        if doubled:
            calls.repair("doubled_braces")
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
        self.slips: list[Repair] = []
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

    def block(self, slip: Repair | None = None) -> Reading[bool]:
        """Read calls for as long as they come, from the first marker on. False if that is only text.

        `slip` is one that the machine has found before the block.
        """
        reader, framing = self.reader, self.framing
        self.confirmed = False
        opened = yield from self.head()
        if slip:
            self.slip(slip)
        mark = reader.offset
        if not (yield from self.call()):
            return opened and reader.offset == mark and (yield from self._empty_block())
        unsure = self.unsure and not framing.array
        while True:
            while self.inside and (marker := (yield from reader.skip(*framing.between))):
                reader.settle()
                self.inside = marker not in framing.last
                self.confirmed |= marker in framing.closers or marker == framing.call.close
            if self.inside and self.calls.repairs and (yield from self._stray_tags()):
                continue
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
        self.unsure = bool(framing.foreign) or (not opened and not self.inside)
        if framing.optional_opener and framing.openers and not (opened or self.inside):
            step = 0
        slips = self.slips = [framing.foreign] if framing.foreign else []
        mark = reader.offset
        while marker:
            if marker in framing.misspelt:
                self.slip("misspelt_marker")
            if framing.step_of[marker] == step:
                slips.append("doubled_marker")
            elif framing.step_of[marker] > step + 1:
                self.slip("missing_marker")
            step, mark = framing.step_of[marker], reader.offset
            marker = yield from reader.skip(*framing.following[step])
        if step < framing.steps - 1:
            self.slip("missing_marker")
        self.spaced = reader.offset > mark
        self.saw_final_opener = step == framing.steps - 1
        return opened

    def name(self, *ends: str) -> Reading[str]:
        """Read a name. While unsure, stop at the first character that no declared tool has there."""
        reader, tools = self.reader, self.calls.tools
        if self.calls.repairs and not self.headless and (yield from reader.next_char()) in (*QUOTES,):
            self.slip("mangled_name")
            reader.take()
            name = yield from reader.spell(tools)
            return name if name in tools and (yield from reader.match(*QUOTES)) else ""
        return (yield from reader.spell(tools) if self.unsure else reader.word(NAME_CHAR, MAX_NAME, *ends))

    def slip(self, name: Repair, *, unsure: bool = True) -> None:
        """Take note of a slip that comes before the call has started."""
        self.slips.append(name)
        self.unsure |= unsure

    def skip_repeats(self, marker: str) -> Reading[None]:
        """Read any repetitions of a marker that comes before the call has started."""
        if (yield from self.reader.repeats(marker)):
            self.slips.append("doubled_marker")

    def start(self, name: str, call_id: str = "", *, is_id: bool = False) -> bool:
        """Begin the call, unless its opener turns out to be text."""
        calls = self.calls
        if (
            name not in calls.tools
            and calls.repairs
            and (meant := declared_name(name, calls.tools, is_id=is_id))
        ):
            name = meant
            self.slips.append("mangled_name")
        if not 0 < len(name) <= MAX_NAME or (self.unsure and name not in calls.tools):
            return False
        if self.slips and not calls.repairs:
            return False
        self.inside = True
        calls.start(name, call_id, self.slips)
        self.reader.settle()
        return True

    def _call_follows(self) -> Reading[bool]:
        """Whether the block goes on with another call."""
        return bool((yield from self.reader.peek(*self.framing.call_openers)))

    def _stray_tags(self) -> Reading[bool]:
        """Rule 22: drop closing tags such as `</invoke>` after a call, if the block's own closer follows."""
        reader, closers = self.reader, self.framing.closers
        mark = reader.offset
        for _ in range(_MAX_STRAY_TAGS if closers else 0):
            if (yield from reader.skip_to("</", *self.stops)) != "</":
                break
            reader.accept("</")
            if not ((yield from reader.word(NAME_CHAR, MAX_NAME, ">")) and (yield from reader.match(">"))):
                break
            if (yield from reader.skip_to(*closers, self.framing.call.close)):
                return True
        if not reader.cut:
            reader.seek(mark)
        return False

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
            is_markup = "\n" in space or bool((yield from reader.peek(*framing.stops))) or reader.over
            # Where the answer begins with it, a sentence about it goes on as in "<a></a> is a pair of tags".
            if not is_markup and self.calls.opens_answer:
                is_markup = not (space and (yield from reader.next_char()).islower())
            reader.seek(end)
            if is_markup:
                reader.settle()
            return is_markup
        if not reader.cut:
            reader.seek(mark)
        return False


class RawGrammar(Grammar[Spec]):
    """A format whose strings have no escapes, so that a value may hold the markers that end it (rule 20)."""

    @abstractmethod
    def signs(self) -> Reading[list[tuple[int, Sign]]]:
        """Read to the end of the turn, and list the markup."""

    def outline(self, start: int) -> Reading[Outline]:
        """The markup from this mark on. It waits for the end of the turn, and reads nothing."""
        reader, outlines = self.reader, self.calls.outlines
        outline = outlines.get(self.framing)
        if outline is None or outline.start > start:
            mark = reader.offset
            reader.seek(start)
            signs = yield from self.signs()
            outline = outlines[self.framing] = Outline(start, signs, cut=reader.cut)
            reader.seek(mark)
        return outline

    def value_goes_on(self, mark: int) -> Reading[bool]:
        """At what seems the end of a value: whether its own closer is still to come."""
        return (yield from self.outline(mark)).value_goes_on(mark)

    def was_cut_short(self) -> Reading[bool]:
        """At what seems the end of a call: whether a closer is left over, so that this is still a value."""
        # A draft with anything after it is text anyway, and a prompt's calls were written by the template.
        if self.calls.must_end_turn or self.calls.in_prompt:
            return False
        mark = self.reader.offset
        return (yield from self.outline(mark)).has_leftover(mark)

    def abandon_raw(self, brackets: Markers = NO_MARKERS, *, may_go_on: bool) -> Reading[None]:
        """End a call that has gone wrong. If its values may go on, the calls in them must not come out.

        It then takes in all up to the turn's last closer, since there is no telling which is its own.
        """
        reader, calls = self.reader, self.calls
        if not calls.must_end_turn and not reader.cut:
            yield from swallow(reader, calls.write, self.stops, brackets)
            mark = reader.offset
            if not reader.cut and (may_go_on or (yield from self.was_cut_short())):
                reader.seek(max(mark, (yield from self.outline(mark)).last_closer))
                calls.write(reader.since(mark))
                yield from swallow(reader, calls.write, self.stops, NO_MARKERS)
        self.end(closed=False)
