"""The reasons to end an engine's job and continue with another, each as a small rule.

A rule only decides. It reads the stream's progress and its policies, and answers with a `Continuation`, which
`generation.py` carries out.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from thinkroute.actors.actor import Actor
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.writing import close_reasoning, next_message, open_answer
from thinkroute.actors.policies.answers import HeldAnswer, OutputSchema
from thinkroute.actors.policies.calls import ToolChoice
from thinkroute.router.models.tokens.transcript import Transcript
from thinkroute.schemas import EngineBusy, EngineError, EngineLost, OutputGrammar
from thinkroute.schemas.constraint import CallFormat

# How many tokens past its budget a model may go to finish a character or a marker.
_BUDGET_GRACE = 4
# Seconds before each try to reach an engine again. The last figure repeats.
RETRY_PAUSES = (0.0, 0.25, 1.0)


class Constraint(Struct, frozen=True, kw_only=True):
    """What an engine's constrained decoding is asked to enforce. These are fields of `Job`."""

    schema: dict[str, Any] | None = None
    output_grammar: OutputGrammar | None = None
    calls: CallFormat | None = None

    @property
    def on_answer(self) -> bool:
        """Whether all the output is the answer, so that markers in it are text."""
        return self.schema is not None or self.output_grammar is not None


class Continuation(Struct, frozen=True, kw_only=True):
    """How the next job starts from the tokens so far."""

    rewind: bool = False
    """First go back to the end of the reasoning. A new parser reads on from there."""
    write: str = ""
    """Text to write for the model."""
    opened_call: str = ""
    """After a rewind, the part of `write` that opens a call. The new parser must read it."""
    constraint: Constraint | None = None
    """`None` keeps that of the last job."""
    pause: float = 0.0


Attempt: TypeAlias = Callable[[Phase], Continuation]
"""One way to make the model write what is wanted, given the phase that it would start in."""


class Progress(NamedTuple):
    """What a rule may look at."""

    actor: Actor
    transcript: Transcript


class Rule:
    """A reason to steer. Each method answers `None` to leave the model alone, which is the default."""

    @property
    def reviews(self) -> bool:
        """Whether `after_turn` has anything to decide."""
        return False

    def after_token(self, progress: Progress) -> Continuation | None:
        """Called when each token has been parsed."""
        return None

    def after_turn(self, progress: Progress) -> Continuation | None:
        """Called when the model has stopped by itself, and its parser has been flushed."""
        return None

    def force_without_grammar(self, progress: Progress) -> Continuation | None:
        """Called when the engine has refused the grammar that was to force a call."""
        return None


class ThinkingBudget(Rule):
    """Closes the reasoning once it has used its tokens."""

    def __init__(self, tokens: int, *, may_call: bool) -> None:
        self._tokens = tokens
        self._may_call = may_call
        self._overdue = 0
        self._done = False

    def after_token(self, progress: Progress) -> Continuation | None:
        actor = progress.actor
        if self._done or actor.phase != "reasoning" or actor.reasoning_tokens < self._tokens:
            return None
        self._overdue += 1
        if self._overdue <= _BUDGET_GRACE and not progress.transcript.at_boundary:
            return None
        # In Harmony, opening the final channel forbids calls. So the first time, this only ends the
        # reasoning's message. If the model goes on to think in the next one, the answer is opened for it.
        border = next_message(actor.dialect) if self._may_call else None
        self._may_call, self._done = False, border is None
        return Continuation(write=border or close_reasoning(actor.dialect) or "")


class ForcedCall(Rule):
    """Lets the model think. If it then does anything but make an allowed call, tries each attempt in turn."""

    def __init__(self, choice: ToolChoice, held: HeldAnswer, attempts: Sequence[Attempt]) -> None:
        self._choice = choice
        self._held = held
        self._attempts = list(attempts)
        self._dropped = 0

    @property
    def reviews(self) -> bool:
        return bool(self._attempts) and not self._choice.passed

    def after_token(self, progress: Progress) -> Continuation | None:
        # A dialect that leaves the think block in the content has "begun" while it still reasons.
        answering = self._held.begun and progress.actor.phase != "reasoning"
        return self._next(progress) if answering or self._choice.dropped > self._dropped else None

    def after_turn(self, progress: Progress) -> Continuation | None:
        return self._next(progress)

    def force_without_grammar(self, progress: Progress) -> Continuation | None:
        return self._next(progress)

    def _next(self, progress: Progress) -> Continuation | None:
        if not self.reviews:
            return None
        self._dropped = self._choice.dropped
        return self._attempts.pop(0)(progress.transcript.rewound_phase)


class ForbiddenCall(Rule):
    """Opens the answer for a model that calls a tool although `tool_choice` forbids that, as gpt-oss may."""

    def __init__(self, choice: ToolChoice) -> None:
        self._choice = choice
        self._done = False

    def after_token(self, progress: Progress) -> Continuation | None:
        if self._done or not self._choice.dropped:
            return None
        self._done = True
        answer = open_answer(progress.actor.dialect, progress.transcript.rewound_phase)
        return Continuation(rewind=True, write=answer)


class CheckedAnswer(Rule):
    """Gives an answer that breaks its schema one more attempt.

    A grammar from the first token would leave no room for thinking or for a call. So the model runs freely,
    and only an answer that turns out to break the schema is written again under the grammar.
    """

    def __init__(self, schema: OutputSchema, held: HeldAnswer, rewrite: Attempt) -> None:
        self._schema = schema
        self._held = held
        self._rewrite = rewrite
        self._done = False

    @property
    def reviews(self) -> bool:
        return not (self._done or self._held.called)

    def after_turn(self, progress: Progress) -> Continuation | None:
        if not self.reviews or self._schema.last_answer_conforms():
            return None
        self._done = True
        return self._rewrite(progress.transcript.rewound_phase)


class GrammarAfterThinking(Rule):
    """Applies a client's own grammar to the answer. We can't check one, so the answer is always rewritten."""

    def __init__(self, held: HeldAnswer, rewrite: Attempt, *, may_call: bool) -> None:
        self._held = held
        self._rewrite = rewrite
        self._may_call = may_call
        self._done = False

    @property
    def reviews(self) -> bool:
        return not (self._done or self._held.called)

    def after_token(self, progress: Progress) -> Continuation | None:
        # Where there are tools, text may be the lead-in to a call, and only the turn's end tells.
        answering = self._held.begun and progress.actor.phase == "content"
        return self._next(progress) if answering and not self._may_call else None

    def after_turn(self, progress: Progress) -> Continuation | None:
        return self._next(progress)

    def _next(self, progress: Progress) -> Continuation | None:
        if not self.reviews:
            return None
        self._done = True
        return self._rewrite(progress.transcript.rewound_phase)


class Failover:
    """Continues a reply whose engine was lost, up to `retries` times in all."""

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._tries = 0

    def after_error(
        self, error: EngineError, phase: Phase, constraint: Constraint, *, wrote: bool
    ) -> Continuation | None:
        """`constraint` is that of the job that failed, and `wrote` says whether the job gave any tokens."""
        # A load balancer that hasn't noticed the death yet may answer with any error.
        still_down = self._tries > 0 and not wrote
        if not (isinstance(error, EngineLost | EngineBusy) or still_down) or self._tries >= self._retries:
            return None
        # An engine can start a grammar only at its beginning.
        if wrote and constraint.on_answer:
            return None
        if wrote and constraint.calls and (constraint.calls.required or phase == "call"):
            constraint = Constraint()  # The stream's policies still check the call.
        pause = RETRY_PAUSES[min(self._tries, len(RETRY_PAUSES) - 1)]
        self._tries += 1
        return Continuation(constraint=constraint, pause=pause)
