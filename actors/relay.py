"""Keeps the documented order of events when a source yields events of its own.

A step between two streams may drop, hold or add events, and may end at any point. Subscribers still rely on
each call having one start, deltas that join to its arguments, and one end. This file touches only events.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.validation import Validator, checked
from thinkroute.schemas import (
    CallStatus,
    ContentChunk,
    Event,
    ReasoningChunk,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
)


def conclude_call(start: ToolCallStart, arguments: str, *, cut: bool) -> ToolCall:
    """The end of a call that came as events, and whose source hasn't judged it.

    A call that was open at a cut is `truncated` even if its arguments look whole, since an upstream's
    parser may have closed them for the model.
    """
    status: CallStatus = "truncated" if cut else "ok" if json_text.is_object(arguments) else "malformed"
    return ToolCall(index=start.index, id=start.id, name=start.name, arguments=arguments, status=status)


class Relay:
    """Passes well-ordered events on as they are, and mends the order of any others.

    `validators` are those of the stream's strict tools.
    """

    def __init__(self, validators: Mapping[str, Validator]) -> None:
        self._validators = validators
        self._open: ToolCallStart | None = None
        self._pieces: list[str] = []
        self._concluded: set[tuple[int, str]] = set()  # Calls that were ended here before their source did.

    def forward(self, events: Iterable[Event]) -> list[Event]:
        """The events to publish for these."""
        passed: list[Event] = []
        for event in events:
            if isinstance(event, ToolCallDelta):
                # A delta without its start is left out. The whole call has the arguments, if it comes.
                if event.text and self._is_open(event.index):
                    self._pieces.append(event.text)
                    passed.append(event)
            elif isinstance(event, ToolCall):
                passed += self._whole_call(event)
            elif not isinstance(event, ReasoningChunk | ContentChunk) or event.text:
                passed += (*self.conclude(cut=False), event)
                if isinstance(event, ToolCallStart):
                    self._open = event
        return passed

    def conclude(self, *, cut: bool) -> list[Event]:
        """End the open call, if there is one, since its source won't."""
        if self._open is None:
            return []
        self._concluded.add((self._open.index, self._open.id))
        return [self._close(self._open, cut=cut)]

    def _is_open(self, index: int) -> bool:
        return self._open is not None and self._open.index == index

    def _whole_call(self, call: ToolCall) -> list[Event]:
        passed: list[Event] = []
        if not self._is_open(call.index):
            if (call.index, call.id) in self._concluded:
                return passed
            passed += self.forward([ToolCallStart(index=call.index, id=call.id, name=call.name)])
        start, sent = self._open, "".join(self._pieces)
        assert start is not None
        if call.name != start.name or not call.arguments.startswith(sent):
            # Clients have seen another call than this one, and must not run what they have.
            return [*passed, replace(self._close(start), status="malformed")]
        passed += self.forward([ToolCallDelta(index=call.index, text=call.arguments[len(sent) :])])
        ours = self._close(start)
        # The source's verdict stands, unless it calls broken arguments `ok`.
        status = ours.status if call.status == "ok" else call.status
        return [*passed, replace(ours, status=status, repaired=call.repaired, repairs=call.repairs)]

    def _close(self, start: ToolCallStart, *, cut: bool = False) -> ToolCall:
        arguments = "".join(self._pieces)
        self._open, self._pieces = None, []
        return checked(conclude_call(start, arguments, cut=cut), self._validators)
