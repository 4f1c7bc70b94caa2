"""Endings that are found in the parser's events: a stop sequence, or enough calls."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from thinkroute.schemas import ContentChunk, End, Event, InvalidOptions, ToolCall

MAX_SEQUENCES = 256
MAX_SEQUENCE_LENGTH = 1024


def check_sequences(sequences: Sequence[str]) -> None:
    if len(sequences) > MAX_SEQUENCES:
        raise InvalidOptions(f"There are {len(sequences)} stop sequences; the limit is {MAX_SEQUENCES}.")
    if not all(isinstance(text, str) and len(text) <= MAX_SEQUENCE_LENGTH for text in sequences):
        raise InvalidOptions(f"A stop sequence is a str of at most {MAX_SEQUENCE_LENGTH} characters.")


class Stops:
    """A filter on events. Once it has set `end`, it passes nothing more."""

    __slots__ = ("_calls_left", "_first", "_held", "_sequences", "end")

    def __init__(self, sequences: Sequence[str], max_calls: int | None) -> None:
        if isinstance(sequences, str):
            sequences = [sequences]
        check_sequences(sequences)
        self._sequences = sorted(set(sequences) - {""})
        initials = "".join(re.escape(text[0]) for text in self._sequences)
        self._first = re.compile(f"[{initials}]") if initials else None
        self._calls_left = max_calls
        self._held = ""
        self.end: End | None = None

    def filter(self, events: Sequence[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if self.end is not None:
                break
            if isinstance(event, ContentChunk):
                if text := self._scan(event.text):
                    passed.append(event if text is event.text else ContentChunk(text=text))
                continue
            passed += self.flush()
            passed.append(event)
            if self._calls_left and isinstance(event, ToolCall) and event.status != "truncated":
                self._calls_left -= 1
                if not self._calls_left:
                    self.end = End("stop")
        return passed

    def flush(self) -> list[Event]:
        """Release the text that might have begun a stop sequence."""
        held, self._held = self._held, ""
        return [ContentChunk(text=held)] if held else []

    def _scan(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if self._first is None or not self._first.search(text):
            return text
        # The sequence that is complete first wins, as it would one character at a time.
        found = [(at + len(stop), at, stop) for stop in self._sequences if (at := text.find(stop)) >= 0]
        if found:
            _, at, stop = min(found)
            self.end = End("stop", stop_sequence=stop)
            return text[:at]
        for match in self._first.finditer(text, max(0, len(text) - MAX_SEQUENCE_LENGTH)):
            tail = text[match.start() :]
            nearest = bisect_left(self._sequences, tail)
            if nearest < len(self._sequences) and self._sequences[nearest].startswith(tail):
                self._held = tail
                return text[: match.start()]
        return text
