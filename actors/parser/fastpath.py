"""The fast path: it passes plain tokens on without resuming the machine. All of the shortcut is in this file.

Most tokens are plain words in the middle of prose or of a value, and the machine would only pass them on.
Whenever it comes to rest in such a run, `Reader.waiting` says so, and `feed` takes over until a token comes
that could change anything.

Invariant: the fast path decides nothing. Each chunk gives the same text, in the same kinds of event, with
and without it. It may only

- emit or keep text that the machine would emit or keep, with no other change of state, and
- hold trailing whitespace and half a marker, which it hands to the machine with the next token.

Text that goes this way is seen by neither the reader nor `Lines`. So the path stays shut while the recording
may yet be needed, and leaves to the machine every backtick and start of a line that `Lines` must know of.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from thinkroute.actors.parser.lexicon import Run, whole_or_half
from thinkroute.actors.parser.machine import Machine, Prose
from thinkroute.actors.parser.reader import Sink, discard
from thinkroute.schemas import ContentChunk, Event, InvalidItem, ReasoningChunk, ToolCallDelta

_MAX_HELD = (
    64  # whitespace that is held here; it is read again with each token, so the machine holds any more
)
_MAX_STEPS = 1024
_MAX_TOKEN = 32

Chunk: TypeAlias = type[ReasoningChunk | ContentChunk]
Step: TypeAlias = tuple[tuple[ToolCallDelta, ...], str, str]
"""What a token of a value comes to: the events to emit, the text to keep, and the text to hold."""


class _Watch(NamedTuple):
    """What ends a stretch of plain prose."""

    alerts: tuple[str, ...]
    """Three characters. A token with none of them is plain. With too many to list, they are empty strings."""
    search: Callable[[str], re.Match[str] | None]
    halves: frozenset[str]
    words_are_plain: bool


@lru_cache(maxsize=1024)
def _watch(prose: Prose, ends: tuple[str, ...], backticks: bool, fences: bool) -> _Watch:
    markers = tuple(filter(None, prose.anywhere + ends))
    line_markers = prose.at_line_start + ("`", "~") * fences
    pattern = whole_or_half(markers) + "|`" * backticks
    chars = {marker[0] for marker in markers} | set("`" * backticks)
    if line_markers:
        # A trailing newline is held, so the token that starts a line always comes with it.
        pattern += rf"|\n[^\S\n]*(?:{whole_or_half(line_markers)})"
        with_firsts = chars | {marker[0] for marker in line_markers}
        chars = with_firsts if len(with_firsts) <= 3 else chars | {"\n"}
    alerts = (*sorted(chars), *"\0\0\0")[:3] if len(chars) <= 3 else ("", "", "")
    halves = frozenset(marker[:size] for marker in markers for size in range(1, len(marker)))
    words_are_plain = not any(char.isalpha() or char == " " for char in chars)
    return _Watch(alerts, re.compile(pattern).search, halves, words_are_plain)


class FastPath(ABC):
    """The base of `Parser`, which gives it `feed`. A separate object would cost a call for every token."""

    __slots__ = (
        "_alert1",
        "_alert2",
        "_alert3",
        "_chunk",
        "_direct",
        "_halves",
        "_held",
        "_index",
        "_is_open",
        "_is_plain",
        "_keep",
        "_max_held",
        "_prose",
        "_run",
        "_search",
        "_steps",
        "_words",
    )

    def __init__(self) -> None:
        self._is_open = False
        self._held = ""
        self._keep: Sink = discard  # takes the text that must be kept as well as emitted
        # In prose.
        self._prose = False
        self._alert1 = self._alert2 = self._alert3 = ""  # three `in` tests take half the time of a set's
        self._search: Callable[[str], re.Match[str] | None]
        self._halves: frozenset[str]
        self._max_held = 0
        self._chunk: Chunk | None = None
        self._direct: Chunk | None = None  # `_chunk`, unless the prose must also be kept
        self._words: Chunk | None = None  # `_direct`, unless a marker begins with a letter or a space
        # In a value. Code repeats its escapes and indents, so the step for each is worked out only once.
        self._is_plain: Callable[[str], bool]
        self._steps: dict[str, Step] | None = None
        self._run: Run
        self._index: int | None = None  # of the call, or `None` if the value isn't emitted as it comes

    @abstractmethod
    def _advance(self, text: str, mask: str = "") -> Sequence[Event]:
        """Run the machine over `text`, and then call `_open`."""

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

        # From here on this runs for every token, so it is flat and calls no helper.
        if self._prose:
            if text.removeprefix(" ").isalpha() and (chunk := self._words) is not None:
                self._held = ""
                return (chunk(text=text),)
            if self._alert1 not in text and self._alert2 not in text and self._alert3 not in text:
                body = text.rstrip()
                if body is text and text and (chunk := self._direct) is not None:
                    self._held = ""
                    return (chunk(text=text),)
            elif text.lstrip() in self._halves:
                body = ""
            elif (found := self._search(text)) is None:
                body = text.rstrip()
            elif text[found.start() :] in self._halves:
                body = text[: found.start()].rstrip()
            else:
                return self._advance(text)
            held = text.removeprefix(body)
            if len(held) > self._max_held:
                return self._advance(text)
            self._held = held
            if not body:
                return ()
            if (chunk := self._direct) is None:
                self._keep(body)
                if (chunk := self._chunk) is None:
                    return ()
            return (chunk(text=body),)

        if (steps := self._steps) is None:
            return self._advance(text)
        if self._is_plain(text) and text and (index := self._index) is not None:
            self._held = ""
            self._keep(text)
            return (ToolCallDelta(index=index, text=text),)
        if (step := steps.get(text)) is None:
            run, index = self._run, self._index
            end = run.safe(text).end()
            body, held = text[:end], text[end:]
            if held and held not in run.halves:
                return self._advance(text)
            if run.encode is not None:
                body = run.encode(body)
            step = (ToolCallDelta(index=index, text=body),) if body and index is not None else (), body, held
            if len(steps) < _MAX_STEPS and len(text) <= _MAX_TOKEN:
                steps[text] = step
        events, body, self._held = step
        if body:
            self._keep(body)
        return events

    def _close(self) -> str:
        """Shut the fast path. Gives the text that it held."""
        held, self._held, self._prose, self._steps, self._keep = self._held, "", False, None, discard
        self._is_open = False
        return held

    def _open(self, machine: Machine, run: Run, sink: Sink) -> None:
        """The machine waits for more of a run, to pass to `sink`. Take that over, if it is safe."""
        calls = machine.calls
        if calls.live:
            streamed = sink == calls.write
            self._index = calls.streaming_index if streamed else None
            # A grammar that discards text is looking ahead, and will want the recording.
            if sink is not discard and (self._index is not None or not streamed):
                self._keep = calls.written.append if streamed else sink
                self._run, self._is_plain, self._steps, self._is_open = run, run.is_plain, {}, True
        elif sink == machine.say and (outlet := machine.parts.outlet()):
            lines, reasoning = machine.parts.lines, machine.phase == "reasoning"
            fences = machine.watches_fences and not reasoning
            if lines.at_start or (reasoning and not lines.outside_code) or (fences and not lines.mid_line):
                return
            watch = _watch(machine.markers(), machine.reader.lexicon.ends, reasoning, fences)
            (self._alert1, self._alert2, self._alert3), self._search, self._halves, words_are_plain = watch
            self._chunk, kept = outlet
            self._keep = discard if kept is None else kept.append
            self._direct = self._chunk if kept is None else None
            self._words = self._direct if words_are_plain else None
            self._max_held = _MAX_HELD if machine.parts.trim else 0
            self._prose = self._is_open = True
