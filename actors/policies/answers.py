"""Policies on the answer: holding it while it may yet be written again, and checking it against a schema."""

from collections.abc import Sequence

from thinkroute.actors.parser.validation import Validator
from thinkroute.actors.policies.base import Policy
from thinkroute.schemas import (
    ContentChunk,
    Event,
    FinishReason,
    ReasoningRetracted,
    ToolCallStart,
    Turn,
)
from thinkroute.schemas.items import Restart


class HeldAnswer(Policy):
    """Holds the answer until a call follows it or the stream ends. Reasoning passes at once.

    After a restart, the held answer is dropped only when something new takes its place. So a stream that is
    cut in between still delivers it.
    """

    def __init__(self) -> None:
        self.called = False
        """A call has begun, so the text before it was no answer, and nothing is held any more."""
        self._holding = True
        self._held: list[Event] = []
        self._replaceable: list[Event] = []

    @property
    def begun(self) -> bool:
        """Whether the model has begun an answer since the last restart."""
        return bool(self._held)

    def filter(self, events: Sequence[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, ContentChunk | ReasoningRetracted):
                self._replaceable = []
                (self._held if self._holding else passed).append(event)
                continue
            if isinstance(event, ToolCallStart):
                passed += self._held
                self.called, self._holding, self._held, self._replaceable = True, False, [], []
            passed.append(event)
        return passed

    def restart(self, restart: Restart) -> None:
        self._replaceable, self._held = self._held or self._replaceable, []
        # An answer under a grammar is the last attempt, so it streams.
        self._holding = not restart.options.constrained

    def flush(self, reason: FinishReason) -> list[Event]:
        return self._held or self._replaceable


class OutputSchema(Policy):
    """Turns a stop into an error, unless the answer follows the schema or the turn calls a tool."""

    def __init__(self, validator: Validator) -> None:
        self._validator = validator
        self._pieces: list[str] = []
        self._answer = ""

    def filter(self, events: Sequence[Event]) -> Sequence[Event]:
        self._pieces += [event.text for event in events if type(event) is ContentChunk]
        return events

    def restart(self, restart: Restart) -> None:
        self._answer, self._pieces = "".join(self._pieces), []

    def last_answer_conforms(self) -> bool:
        """Whether the answer that the last restart ended follows the schema."""
        return self._validator.accepts(self._answer)

    def objection(self, turn: Turn) -> str | None:
        if turn.tool_calls or self._validator.accepts(turn.content or ""):
            return None
        return "The model's answer doesn't follow the output schema."
