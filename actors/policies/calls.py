"""Policies that keep a request's promises about calls, whatever the engine writes."""

import json
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from thinkroute.actors.parser.validation import Validator, checked
from thinkroute.actors.policies.base import Policy
from thinkroute.schemas import ContentChunk, Event, ToolCall, ToolCallDelta, ToolCallStart, Turn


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


class CallsAsText(Policy):
    """Makes each call a part of the answer, for a client that offered no tools and so looks for no calls.

    Such a client often describes its tools in the prompt, and gpt-oss then calls them in its own way.
    """

    def __init__(self) -> None:
        self._gap = ""

    def filter(self, events: Sequence[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, ToolCall):
                name = json.dumps(event.name, ensure_ascii=False)
                closer = "" if event.status == "truncated" else "}"
                event = ContentChunk(
                    text=f'{self._gap}{{"name": {name}, "arguments": {event.arguments}{closer}'
                )
            if isinstance(event, ContentChunk):
                self._gap = "\n\n"
            if not isinstance(event, ToolCallStart | ToolCallDelta):
                passed.append(event)
        return passed


class StrictCalls(Policy):
    """Marks a call as `malformed` if its tool has an entry in `validators` that refuses its arguments."""

    def __init__(self, validators: Mapping[str, Validator]) -> None:
        self._validators = validators

    def filter(self, events: Sequence[Event]) -> list[Event]:
        return [checked(event, self._validators) if type(event) is ToolCall else event for event in events]
