"""Policies that end a turn early: at a stop sequence in the answer, or after enough calls."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from thinkroute.actors.policies.base import Policy
from thinkroute.schemas import ContentChunk, End, Event, FinishReason, InvalidOptions, ToolCall

MAX_SEQUENCES = 256
MAX_SEQUENCE_LENGTH = 1024


def check_sequences(sequences: Sequence[str]) -> None:
    """Raise `InvalidOptions` unless the stop sequences are within the limits."""
    if len(sequences) > MAX_SEQUENCES:
        raise InvalidOptions(f"There are {len(sequences)} stop sequences; the limit is {MAX_SEQUENCES}.")
    if not all(isinstance(text, str) and len(text) <= MAX_SEQUENCE_LENGTH for text in sequences):
        raise InvalidOptions(f"A stop sequence is a str of at most {MAX_SEQUENCE_LENGTH} characters.")


class StopSequences(Policy):
    """Ends the turn before the first stop sequence in the answer, and holds text that may begin one.

    The sequences are kept sorted, forwards and backwards. So a character costs at most two binary searches
    on average, however many sequences there are.
    """

    def __init__(self, sequences: Sequence[str]) -> None:
        if isinstance(sequences, str):
            sequences = [sequences]
        check_sequences(sequences)
        self._sequences = sorted(set(sequences) - {""})
        self._shortest = min(map(len, self._sequences), default=0)
        self._longest = max(map(len, self._sequences), default=0)
        self._firsts = _any_of(sequence[0] for sequence in self._sequences)
        self._lasts = _any_of(sequence[-1] for sequence in self._sequences)
        # A sequence that ends with another is left out. Then only a text's neighbour in the list can match.
        self._backwards: list[str] = []
        for backward in sorted(sequence[::-1] for sequence in self._sequences):
            if not (self._backwards and backward.startswith(self._backwards[-1])):
                self._backwards.append(backward)
        self._held = ""

    def filter(self, events: Sequence[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if self.end is not None:
                break
            if not isinstance(event, ContentChunk):
                passed += (*self._release(), event)
            elif text := self._scan(event.text):
                passed.append(event if text is event.text else ContentChunk(text=text))
        return passed

    def flush(self, reason: FinishReason) -> list[Event]:
        return self._release()

    def _release(self) -> list[Event]:
        held, self._held = self._held, ""
        return [ContentChunk(text=held)] if held else []

    def _scan(self, new: str) -> str:
        """The text that may go on, now that `new` has come."""
        text, self._held = self._held + new, ""
        if not self._firsts.search(text):
            return text
        if len(text) >= self._shortest and (end := self._first_end(text, len(text) - len(new))):
            found = max((stop for stop in self._sequences if text.endswith(stop, 0, end)), key=len)
            self.end = End("stop", stop_sequence=found)
            return text[: end - len(found)]
        for first in self._firsts.finditer(text, max(0, len(text) - self._longest)):
            tail = text[first.start() :]
            nearest = bisect_left(self._sequences, tail)
            if nearest < len(self._sequences) and self._sequences[nearest].startswith(tail):
                self._held = tail
                return text[: first.start()]
        return text

    def _first_end(self, text: str, start: int) -> int | None:
        """The first place after `start` where a sequence ends. The one that is complete first wins."""
        backward = text[::-1]
        for last in self._lasts.finditer(text, start):
            offset = len(text) - last.end()
            window = backward[offset : offset + self._longest]
            if window.startswith(self._backwards[bisect_right(self._backwards, window) - 1]):
                return last.end()
        return None


class CallLimit(Policy):
    """Ends the turn after so many whole calls."""

    def __init__(self, calls: int) -> None:
        self._left = calls

    def filter(self, events: Sequence[Event]) -> Sequence[Event]:
        if self.end is not None:
            return ()
        for count, event in enumerate(events, 1):
            if isinstance(event, ToolCall) and event.status != "truncated":
                self._left -= 1
                if not self._left:
                    self.end = End("stop")
                    return events[:count]
        return events


def _any_of(characters: Iterable[str]) -> re.Pattern[str]:
    listed = re.escape("".join(sorted(set(characters))))
    return re.compile(f"[{listed}]" if listed else "(?!)")
