"""Parses a chat upstream's content when no prompt says which dialect it is in, or where it starts.

Each reader here holds text only until it knows which `Parser` should get it. They do no I/O, and their
results don't depend on how the text is cut into pieces.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Protocol, TypeAlias

from msgspec.structs import replace

from thinkroute.actors import Parser
from thinkroute.actors.dialects.names import BUILT_IN
from thinkroute.schemas import Dialect, Event, FinishReason, Messages, ToolCall, ToolCallStart
from thinkroute.schemas.dialect import Part

NewParser: TypeAlias = Callable[[Dialect, bool], Parser]
"""Makes a parser in a dialect, which starts inside a think block or outside one."""

# How much text, from a call's opener on, decides between the dialects that share that opener. It holds the
# longest name that a tool may have, and the start of the arguments.
EVIDENCE_LENGTH = 400
# Each opener costs a trial in every such dialect. After this many with no call, the first one is taken.
MAX_TRIALS = 8


class ContentParser(Protocol):
    """What a `Parser` and the readers here have in common."""

    def feed(self, text: str) -> Sequence[Event]: ...

    def finish(self, reason: FinishReason) -> Sequence[Event]: ...


class ClosingMarkerWait:
    """For a dialect whose template opens the think block, so that an upstream leaks only its closing marker.

    Text is held until that marker shows it to be reasoning. If the reply is cut first, it was reasoning too
    (rule 10). If it stops first, it was the answer: the upstream may hide reasoning, or the model may have
    skipped it. Only `unclosed="reasoning"` says otherwise.

    With `json`, text that begins as JSON is the answer, since the upstream's grammar left no room to think.
    """

    def __init__(self, dialect: Dialect, new_parser: NewParser, unclosed: Part | None, *, json: bool) -> None:
        assert dialect.think
        self._dialect, self._new_parser = dialect, new_parser
        self._opener, self._closer = dialect.think.open.strip(), dialect.think.close.strip()
        self._unclosed = unclosed
        self._answer_starts = ("{", "[") if json else ()
        self._held: list[str] = []
        self._head = self._tail = ""
        self._parser: Parser | None = None

    def feed(self, text: str) -> Sequence[Event]:
        if self._parser is not None:
            return self._parser.feed(text)
        self._held.append(text)
        self._head = (self._head + text).lstrip()[: len(self._opener)]
        recent = self._tail + text
        self._tail = recent[-len(self._closer) :]
        if self._head.startswith(self._answer_starts) and not self._opener.startswith(self._head):
            return self._release(False)
        return self._release(True) if self._head == self._opener or self._closer in recent else ()

    def finish(self, reason: FinishReason) -> Sequence[Event]:
        was_thinking = reason != "stop" or self._unclosed == "reasoning"
        events = self._release(was_thinking) if self._parser is None else ()
        assert self._parser is not None
        return [*events, *self._parser.finish(reason)]

    def _release(self, thinking: bool) -> Sequence[Event]:
        self._parser = self._new_parser(self._dialect, thinking)
        return self._parser.feed("".join(self._held))


class DialectSniffer:
    """Reads content in the dialect that its markers show.

    A marker at the very start settles how reasoning is framed. Many families share `<think>`, though, so
    the format of calls is settled apart, at the first opener that a call really follows. A new parser then
    takes over, and silently reads the earlier text to reach the same state.
    """

    def __init__(self, new_parser: NewParser, *, calls: bool) -> None:
        self._new_parser = new_parser
        self._seeks_calls = calls
        self._parser: Parser | None = None
        self._passed: list[str] = []  # what the parser has had, while another may yet take over
        self._held = ""
        self._trials = 0

    def feed(self, text: str) -> Sequence[Event]:
        if self._parser is not None and not self._seeks_calls:
            return self._parser.feed(text)
        self._held += text
        return self._advance(None)

    def finish(self, reason: FinishReason) -> Sequence[Event]:
        events = self._advance(reason)
        assert self._parser is not None
        return [*events, *self._parser.finish(reason)]

    def _advance(self, ending: FinishReason | None) -> list[Event]:
        if self._parser is None and not self._begin(ending):
            return []
        events: list[Event] = []
        openers, at = _call_openers(), 0
        while self._seeks_calls and (found := openers.whole.search(self._held, at)):
            events += self._pass(at, at := found.start())
            evidence = self._held[at : at + EVIDENCE_LENGTH]
            if len(evidence) < EVIDENCE_LENGTH and not ending:
                self._held = self._held[at:]
                return events
            reason = ending if ending and len(evidence) < EVIDENCE_LENGTH else "length"
            candidates = openers.dialects[found[0]]
            self._trials += 1
            if (best := self._best_reader(candidates, evidence, reason)) or self._trials == MAX_TRIALS:
                self._take_over(best or candidates[0])
            events += self._pass(at, at := found.end())
        end = len(self._held) if ending or not self._seeks_calls else openers.first_half(self._held, at)
        events += self._pass(at, end)
        self._held = self._held[end:]
        return events

    def _begin(self, ending: FinishReason | None) -> bool:
        """Make the first parser, once the start of the text is surely a marker or surely none."""
        text, starts = self._held.lstrip(), _start_markers()
        if not ending and (not text or text in starts.halves):
            # Whitespace can't be a part of a marker, so there is no need to read it again.
            self._passed.append(self._held[: len(self._held) - len(text)])
            self._held = text
            return False
        self._held, self._passed = "".join(self._passed) + self._held, []
        family = starts.dialects[found[0]][0] if (found := starts.whole.match(text)) else None
        if family and isinstance(family.calls, Messages):
            dialect, self._seeks_calls = family, False
        else:
            think, answer = (family.think, family.answer) if family else (None, ())
            dialect = Dialect(name="chat", think=think, answer=answer, other_ends=_special_ends())
        self._parser = self._new_parser(dialect, False)
        return True

    def _pass(self, start: int, end: int) -> Sequence[Event]:
        assert self._parser is not None
        text = self._held[start:end]
        if self._seeks_calls:
            self._passed.append(text)
        return self._parser.feed(text) if text else ()

    def _best_reader(self, dialects: list[Dialect], evidence: str, reason: FinishReason) -> Dialect | None:
        """The dialect in which this text makes the best calls, if it makes any."""

        def merit(dialect: Dialect) -> tuple[int, ...]:
            parser = self._new_parser(dialect, False)
            events = [*parser.feed(evidence), *parser.finish(reason)]
            calls = [event for event in events if isinstance(event, ToolCall)]
            if not any(isinstance(event, ToolCallStart) for event in events):
                return ()
            return (
                -sum(call.status == "malformed" for call in calls),
                -sum(call.repaired for call in calls),
                sum(len(call.arguments) > len("{}") for call in calls),
            )

        best, _, dialect = max((merit(one), -n, one) for n, one in enumerate(dialects))
        return dialect if best else None

    def _take_over(self, family: Dialect) -> None:
        assert self._parser is not None
        before = self._parser.dialect
        # With its calls that have no markers, the new parser would hold text that has been given out.
        dialect = replace(
            before,
            calls=family.calls,
            siblings=family.siblings,
            unmarked=(),
            call_ends_reasoning=family.call_ends_reasoning,
            other_ends=(*before.ends, *family.ends),
        )
        self._parser = self._new_parser(dialect, False)
        self._parser.feed("".join(self._passed))
        self._seeks_calls, self._passed = False, []


class _MarkerIndex:
    """Markers, each with the built-in dialects that have it, the commonest first."""

    def __init__(self, markers_of: Callable[[Dialect], Iterable[str]]) -> None:
        self.dialects: dict[str, list[Dialect]] = {}
        for dialect in BUILT_IN:
            for marker in filter(None, map(str.strip, markers_of(dialect))):
                self.dialects.setdefault(marker, []).append(dialect)
        self.whole = re.compile("|".join(map(re.escape, sorted(self.dialects, key=len, reverse=True))))
        self.halves = {marker[:n] for marker in self.dialects for n in range(1, len(marker))}
        self._longest = max(map(len, self.dialects))
        self._first = re.compile(f"[{re.escape(''.join({marker[0] for marker in self.dialects}))}]")

    def first_half(self, text: str, start: int) -> int:
        """Where the text ends in what may become a marker. Its length if it doesn't."""
        places = self._first.finditer(text, max(start, len(text) - self._longest))
        return next((place.start() for place in places if text[place.start() :] in self.halves), len(text))


def _is_special(marker: str) -> bool:
    """Whether a marker is bracketed as special tokens are, and so is unlike anything in a clean answer."""
    return marker.startswith(("<", "[", "]", "◁")) and len(marker) > 3


@cache
def _start_markers() -> _MarkerIndex:
    def markers_of(dialect: Dialect) -> Iterable[str]:
        markers = [dialect.think.open, dialect.think.close] if dialect.think else []
        if isinstance(dialect.calls, Messages):
            markers = [*markers[:1], *dialect.calls.labels, *(body for body, _ in dialect.calls.bodies)]
        # A plain tag such as <answer> may be what the user asked for.
        markers += [pair.open for pair in dialect.answer if "|" in pair.open]
        return filter(_is_special, markers)

    return _MarkerIndex(markers_of)


@cache
def _call_openers() -> _MarkerIndex:
    def markers_of(dialect: Dialect) -> Iterable[str]:
        calls = dialect.calls
        return [] if calls is None or isinstance(calls, Messages) else filter(_is_special, [calls.block.open])

    return _MarkerIndex(markers_of)


@cache
def _special_ends() -> tuple[str, ...]:
    """The end-of-turn markers that can't be the end of a clean answer, as `</s>` could."""
    ends = {end for dialect in BUILT_IN for end in dialect.ends}
    return tuple(sorted(end for end in ends if "|" in end or "｜" in end))
