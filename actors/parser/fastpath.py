"""The fast path: it passes plain tokens on without resuming the machine. All of the shortcut is in this file.

Most tokens are plain words in the middle of prose or of a value, and the machine would only pass them on.
Whenever it comes to rest in such a run, `Reader.waiting` says so, and `feed` takes over until a token comes
that could change anything. Between runs, as in a call's framing, it only holds half markers.

Invariant: the fast path decides nothing. Each chunk gives the same text, in the same kinds of event, with
and without it. It may only

- emit or keep text that the machine would emit or keep, with no other change of state, and
- hold trailing whitespace and half a marker, which it hands to the machine with the next token.

Text that goes this way isn't seen by `Lines`, and is recorded only for a grammar that is reading ahead. So
the path stays shut while the recording may be needed otherwise, and leaves to the machine every backtick and
start of a line that `Lines` must know of.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from thinkroute.actors.parser.lexicon import Run, halves_of, whole_or_half
from thinkroute.actors.parser.lines import CODE_INDENT
from thinkroute.actors.parser.machine import Machine, Prose
from thinkroute.actors.parser.reader import NO_HALVES, Sink, discard
from thinkroute.schemas import ContentChunk, Event, InvalidItem, ReasoningChunk, ToolCallDelta

# Whitespace that is held here is read again with each token, so the machine holds any more than this.
_MAX_HELD = 64
_MAX_STEPS = 512
_MAX_TOKEN = 32
_HAS_WORD = re.compile(r"[^\W_]{2}").search
_EMPTY_LINES = frozenset({"\n", "\n\n"})

ChunkClass: TypeAlias = type[ReasoningChunk | ContentChunk]
TokenStep: TypeAlias = tuple[tuple[Event, ...], str, str] | tuple[()]
"""What a token comes to: the events to emit, the text to keep and the text to hold. Empty for the machine."""


@lru_cache(maxsize=64)
def _steps_in(*state: Hashable) -> dict[str, TokenStep]:
    """The steps that are known for one state, which streams share.

    Punctuation, indents, escapes and markers are few and come again and again, so each is worked out only
    once. A token with two letters or digits in a row is never noted, so no word outlives its stream here.
    """
    return {}


@dataclass(frozen=True, eq=False, slots=True)
class _Watch:
    """What ends a stretch of plain prose."""

    alerts: tuple[str, ...]
    """Three characters. A token with none of them is plain. With too many to list, they are empty strings."""
    pattern: re.Pattern[str]
    halves: frozenset[str]
    words_are_plain: bool
    """Every marker begins with a sign, whitespace aside."""
    gaps: frozenset[str] | None
    """The usual newlines and indents after which a word is still plain. `None` if it is after any."""


_INDENT = r"[^\S\n]*"
_FENCE_OR_QUOTE = rf"\n{_INDENT}[~>]"
_INDENTED_LINE = rf"\n(?=[^\S\n]{{{CODE_INDENT}}}|[^\S\n]{{0,{CODE_INDENT - 1}}}\t){_INDENT}\S"
_OTHER_LINE = rf"\n[^\S\n\t]{{0,{CODE_INDENT - 1}}}\S"
# What `Lines` must see, by where the text stands. Each pattern begins with a backtick or a newline.
_SEEN: dict[str, tuple[str, ...]] = {
    "nothing": (),
    "backticks": ("`",),
    "text": ("`", _FENCE_OR_QUOTE, _INDENTED_LINE),
    "fence": (rf"\n{_INDENT}[`~]",),
    "indented": ("`", _FENCE_OR_QUOTE, _OTHER_LINE),
    "example": ("`", r"\n"),
}


@lru_cache(maxsize=1024)
def _watch(prose: Prose, ends: tuple[str, ...], place: str) -> _Watch:
    markers, line_markers = tuple(filter(None, prose.anywhere + ends)), prose.at_line_start
    # A trailing newline is held, so the token that starts a line always comes with it.
    seen = (*_SEEN[place], *[rf"\n{_INDENT}(?:{whole_or_half(line_markers)})"] * bool(line_markers))
    pattern = "|".join((whole_or_half(markers), *seen))
    chars = {marker[0] for marker in markers} | {"`" if text == "`" else "\n" for text in seen}
    alerts = (*sorted(chars), *"\0\0\0")[:3] if len(chars) <= 3 else ("", "", "")
    words_are_plain = all(re.match(r"\s*[^\w\s]", marker) for marker in markers + line_markers)
    compiled = re.compile(pattern)
    gaps = {"\n" * lines + " " * spaces for lines in (1, 2) for spaces in range(_MAX_TOKEN)}
    plain = frozenset(gap for gap in gaps if not compiled.search(gap + "a"))
    return _Watch(alerts, compiled, halves_of(markers), words_are_plain, None if plain == gaps else plain)


def _place_of(machine: Machine) -> str | None:
    """Which row of `_SEEN` holds, or `None` if `Lines` must see the very next character."""
    lines, reasoning = machine.parts.lines, machine.phase == "reasoning"
    if lines.at_start or (reasoning and not lines.outside_code):
        return None
    if not machine.watches_examples:
        return "backticks" if reasoning else "nothing"
    if not lines.mid_line or lines.after_backtick:
        return None
    if lines.fenced:
        return "example" if reasoning else "fence"
    if lines.in_inline_code or lines.quoted:
        return "example"
    return "indented" if lines.indented else "text"


class FastPath(ABC):
    """The base of `Parser`, which gives it `feed`. A separate object would cost a call for every token."""

    __slots__ = (
        "_chunk",
        "_gaps",
        "_halves",
        "_held",
        "_index",
        "_is_open",
        "_keep",
        "_max_held",
        "_run",
        "_steps",
        "_watch",
        "_words",
    )

    def __init__(self) -> None:
        self._held = ""
        self._is_open = False
        self._halves = NO_HALVES  # while it is shut: the texts that would only leave the machine waiting
        self._steps: dict[str, TokenStep]
        self._keep: Sink  # takes the text that must be kept as well as emitted
        # In prose.
        self._watch: _Watch | None
        self._gaps: frozenset[str] | None
        self._max_held: int
        self._chunk: ChunkClass | None
        self._words: ChunkClass | None = None  # `_chunk`, if a word needs nothing but its event
        # In a value.
        self._run: Run
        self._index: int | None  # of the call, or `None` if the value isn't emitted as it comes

    @abstractmethod
    def _advance(self, text: str, mask: str = "") -> Sequence[Event]:
        """Run the machine over `text`, which includes all that was held, and then open the path if it can."""

    def feed(self, text: str) -> Sequence[Event]:
        """Parse the next piece of text.

        Raises:
            InvalidItem: it isn't text.
            StreamClosed: after `finish`.
        """
        try:
            text = self._held + text
        except TypeError:
            raise InvalidItem(
                f"feed() takes text, not {type(text).__name__}. For token ids, call feed_ids()."
            ) from None

        # From here on this runs for every token, so it is flat and calls no helper for a usual one.
        if (chunk := self._words) is not None:
            word, gaps = text.lstrip(), self._gaps
            if word.isalnum() and (gaps is None or "\n" not in text or text.removesuffix(word) in gaps):
                self._held = ""
                return (chunk(text=text),)
            if step := self._steps.get(text):
                events, _, self._held = step
                return events
        elif not self._is_open:
            if text not in self._halves:
                return self._advance(text)
            self._held = text
            return ()

        keep = self._keep
        if self._watch is None:
            if self._run.alerts.isdisjoint(text) and text:
                self._held = ""
                keep(text)
                return () if self._index is None else (ToolCallDelta(index=self._index, text=text),)
        elif text and text[-1].isalnum():
            one, two, three = self._watch.alerts  # Three `in` tests take half the time of a set's.
            if one not in text and two not in text and three not in text:
                self._held = ""
                if keep is not discard:
                    keep(text)
                return () if (chunk := self._chunk) is None else (chunk(text=text),)

        if (step := self._steps.get(text)) is None:
            step = self._prose_step(text, self._watch) if self._watch else self._value_step(text)
        if not step:
            return self._advance(text)
        events, text, self._held = step
        if text:
            keep(text)
        return events

    def _prose_step(self, text: str, watch: _Watch) -> TokenStep:
        if text.lstrip() in watch.halves:
            body = ""
        elif (found := watch.pattern.search(text)) is None:
            body = text.rstrip()
        elif text[found.start() :] in watch.halves:
            body = text[: found.start()].rstrip()
        else:
            return self._note(text, (), said=text.replace(found[0], ""))
        if len(held := text[len(body) :]) > self._max_held:
            return ()
        events = (self._chunk(text=body),) if body and self._chunk else ()
        return self._note(text, (events, "" if self._keep is discard else body, held), said=body)

    def _value_step(self, text: str) -> TokenStep:
        run, index = self._run, self._index
        end = run.safe(text).end()
        said, held = text[:end], text[end:]
        if held and held not in run.halves:
            return self._note(text, (), said=said if held in run.table.fitting else text)
        body = run.encode(said) if run.encode else said
        events = (ToolCallDelta(index=index, text=body),) if body and index is not None else ()
        return self._note(text, (events, body, held), said=said)

    def _note(self, text: str, step: TokenStep, *, said: str) -> TokenStep:
        """Note a token's step, unless what it says besides markers and whitespace has a word in it."""
        if len(text) <= _MAX_TOKEN and not _HAS_WORD(said):
            if len(self._steps) >= _MAX_STEPS:
                self._steps.clear()
            self._steps[text] = step
        return step

    def _close(self) -> str:
        """Shut the fast path. Gives the text that it held."""
        held, self._held, self._halves = self._held, "", NO_HALVES
        self._is_open, self._words, self._keep = False, None, discard
        return held

    def _open(self, machine: Machine, run: Run, sink: Sink) -> None:
        """The machine waits for more of a run, to pass to `sink`. Take that over, if it is safe."""
        if sink != machine.say:
            value = machine.calls.outlet(sink)
            if sink is discard:  # The grammar is reading ahead, and will want the text from the recording.
                value = None if run.encode else (None, machine.reader.pass_over)
            if value:
                self._index, self._keep = value
                self._watch, self._run, self._steps = None, run, _steps_in(run, self._index)
                self._is_open = True
        elif not machine.parts.running:
            self._halves = _EMPTY_LINES  # Nothing is emitted before a part's first text.
        elif outlet := machine.parts.outlet():
            if (place := _place_of(machine)) is None:
                return
            watch = self._watch = _watch(machine.markers(), machine.reader.lexicon.ends, place)
            (self._chunk, kept), self._gaps = outlet, watch.gaps
            self._keep = discard if kept is None else kept.append
            self._words = self._chunk if watch.words_are_plain and kept is None else None
            self._max_held = _MAX_HELD if machine.parts.trim else 0
            self._steps = _steps_in(watch, self._chunk, kept is None, self._max_held)
            self._is_open = True
