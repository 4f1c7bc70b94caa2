"""Policies that keep a request's promises about calls, whatever the engine writes."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from thinkroute.actors.parser.validation import Validator, checked
from thinkroute.actors.policies.base import Policy
from thinkroute.schemas import Event, ToolCall, ToolCallDelta, ToolCallStart, Turn


class ToolChoice(Policy):
    """Leaves out each call to a tool that isn't `allowed`, and numbers the rest without gaps.

    `None` allows every name. With `required`, a turn that stops without a call is an error.
    """

    def __init__(self, allowed: Collection[str] | None, *, required: bool) -> None:
        self.passed = 0
        """How many calls it has let begin."""
        self.dropped = 0
        """How many it has left out."""
        self._allowed = None if allowed is None else frozenset(allowed)
        self._required = required
        self._dropping = False

    def filter(self, events: Sequence[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, ToolCallStart):
                self._dropping = self._allowed is not None and event.name not in self._allowed
                if self._dropping:
                    self.dropped += 1
                else:
                    self.passed += 1
            if not isinstance(event, ToolCallStart | ToolCallDelta | ToolCall):
                passed.append(event)
            elif not self._dropping:
                passed.append(replace(event, index=self.passed - 1) if self.dropped else event)
        return passed

    def objection(self, turn: Turn) -> str | None:
        if self._required and not turn.tool_calls:
            return "tool_choice requires a call, but the model made none that it allows."
        return None


class StrictCalls(Policy):
    """Marks a call as `malformed` if its tool has an entry in `validators` that refuses its arguments."""

    def __init__(self, validators: Mapping[str, Validator]) -> None:
        self._validators = validators

    def filter(self, events: Sequence[Event]) -> list[Event]:
        return [checked(event, self._validators) if type(event) is ToolCall else event for event in events]
