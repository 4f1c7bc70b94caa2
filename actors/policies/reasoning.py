"""The options about reasoning, for a stream whose reasoning may come as events and so pass no parser."""

from collections.abc import Sequence

from msgspec.structs import replace

from thinkroute.actors.parser.reasoning import ReasoningGate
from thinkroute.actors.policies.base import Policy
from thinkroute.schemas import Event, FinishReason, Options, ReasoningChunk, ReasoningRetracted


def all_reasoning_streamed(options: Options) -> Options:
    """The options for a parser whose events go on to `ReasoningOptions`."""
    return replace(options, stream_reasoning=True, include_reasoning=True, force_nonempty_content=False)


class ReasoningOptions(Policy):
    """Applies `stream_reasoning`, `include_reasoning` and `force_nonempty_content` to events."""

    def __init__(self, options: Options) -> None:
        self._passed: list[Event] = []
        self._gate = ReasoningGate(self._passed, options)

    def filter(self, events: Sequence[Event]) -> Sequence[Event]:
        for event in events:
            if isinstance(event, ReasoningChunk):
                self._gate.add(event.text)
            elif isinstance(event, ReasoningRetracted):
                self._gate.retract()
            else:
                self._gate.answer()
                self._passed.append(event)
        return self._take()

    def flush(self, reason: FinishReason) -> Sequence[Event]:
        self._gate.end()
        return self._take()

    def _take(self) -> list[Event]:
        passed = self._passed.copy()
        self._passed.clear()
        return passed
