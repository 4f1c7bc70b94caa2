"""The reasons to end an engine's job and continue with another, each as a small rule.

A rule only decides. It reads the stream's progress and its policies, and answers with a `Continuation`, which
`generation.py` carries out.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from thinkroute.actors.actor import Actor
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.writing import close_reasoning, next_message, open_answer
from thinkroute.actors.policies.answers import HeldAnswer, OutputSchema
from thinkroute.actors.policies.calls import ToolChoice
from thinkroute.router.models.tokens.repetition import Repetition
from thinkroute.router.models.tokens.transcript import Transcript
from thinkroute.schemas import EngineBusy, EngineError, EngineLost, OutputGrammar
from thinkroute.schemas.constraint import CallFormat
from thinkroute.schemas.items import RescueCause

# How many more tokens a model may write, once its reasoning is to close, to finish a character or a marker.
_GRACE_TOKENS = 4
_TOKENS_PER_LOOP_CHECK = 128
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
    keeps_answer: bool = False
    """Go back no further than the end of the answer so far, which the client has heard."""
    write: str = ""
    """Text to write for the model."""
    opened_call: str = ""
    """After a rewind, the part of `write` that opens a call. The new parser must read it."""
    constraint: Constraint | None = None
    """`None` keeps that of the last job."""
    pause: float = 0.0
    rescue: RescueCause | None = None


Attempt: TypeAlias = Callable[[Phase], Continuation]
"""One way to make the model write what is wanted, given the phase that it would start in."""


class Progress(NamedTuple):
    """What a rule may look at."""

    actor: Actor
    transcript: Transcript
    opening_phase: Phase
    """Where the prompt left the model."""

    @property
    def rewound_phase(self) -> Phase:
        """The phase that the model is in after a rewind."""
        return self.opening_phase if self.actor.end_of("reasoning") is None else "reasoning"


class Rule:
    """A reason to steer. Each method answers `None` to leave the model alone, which is the default."""

    def patience(self, progress: Progress) -> float:
        """After how many more tokens `after_token` must be asked. Until then, tokens go in batches."""
        return 1

    def reviews(self, progress: Progress) -> bool:
        """Whether `after_turn` has anything to decide."""
        return False

    def after_token(self, progress: Progress) -> Continuation | None:
        """Called when a token has been parsed, once this rule's or another's `patience` has run out."""
        return None

    def after_turn(self, progress: Progress) -> Continuation | None:
        """Called when the model has stopped by itself, and its parser has been flushed."""
        return None

    def force_without_grammar(self, progress: Progress) -> Continuation | None:
        """Called when the engine has refused the grammar that was to force a call."""
        return None


class _ClosesReasoning(Rule):
    """The base of the rules that end a model's thinking. `may_call` says whether it has tools."""

    def __init__(self, *, may_call: bool) -> None:
        self._may_call = may_call
        self._overdue = 0

    def _closer(self, progress: Progress) -> str:
        # In Harmony, opening the final channel forbids calls. So the first time, this only ends the
        # reasoning's message. If the model goes on to think in the next one, the answer is opened for it.
        dialect = progress.actor.dialect
        border = next_message(dialect) if self._may_call else None
        self._may_call = False
        return border or close_reasoning(dialect) or ""

    def _can_close(self, progress: Progress) -> bool:
        self._overdue += 1
        return self._overdue > _GRACE_TOKENS or progress.transcript.at_boundary


class ThinkingBudget(_ClosesReasoning):
    """Closes the reasoning once it has used its tokens."""

    def __init__(self, tokens: int, *, may_call: bool) -> None:
        super().__init__(may_call=may_call)
        self._tokens = tokens
        self._done = False

    def patience(self, progress: Progress) -> float:
        return math.inf if self._done else max(1, self._tokens - progress.actor.reasoning_tokens)

    def after_token(self, progress: Progress) -> Continuation | None:
        actor = progress.actor
        if self._done or actor.phase != "reasoning" or actor.reasoning_tokens < self._tokens:
            return None
        if not self._can_close(progress):
            return None
        closer = self._closer(progress)
        self._done = closer != next_message(actor.dialect)
        return Continuation(write=closer)


class ReasoningLoop(_ClosesReasoning):
    """Closes reasoning that only repeats itself. It looks at fixed counts, whatever the engine's batches."""

    def __init__(self, *, may_call: bool) -> None:
        super().__init__(may_call=may_call)
        self._repetition = Repetition()
        self._looked = 0
        self._is_looping = False

    def patience(self, progress: Progress) -> float:
        return 1 if self._is_looping else self._looked + _TOKENS_PER_LOOP_CHECK - progress.transcript.spent

    def after_token(self, progress: Progress) -> Continuation | None:
        transcript, new = progress.transcript, progress.transcript.spent - self._looked
        if new < _TOKENS_PER_LOOP_CHECK and not self._is_looping:
            return None
        self._looked = transcript.spent
        if progress.actor.phase != "reasoning":
            self._forget()
            return None
        self._is_looping = self._is_looping or self._repetition.add(transcript.latest(new))
        if not (self._is_looping and self._can_close(progress)):
            return None
        self._forget()
        return Continuation(write=self._closer(progress), rescue="loop")

    def _forget(self) -> None:
        self._is_looping, self._overdue = False, 0
        self._repetition.clear()


class EarlyEnd(_ClosesReasoning):
    """Lets a model go on, once, that has ended its turn with nothing but reasoning."""

    _done = False

    def patience(self, progress: Progress) -> float:
        return math.inf

    def reviews(self, progress: Progress) -> bool:
        return not self._done and progress.actor.has_only_reasoned

    def after_turn(self, progress: Progress) -> Continuation | None:
        if not self.reviews(progress):
            return None
        self._done = True
        return Continuation(rewind=True, write=self._closer(progress), rescue="early_end")


class ForcedCall(Rule):
    """Lets the model think. If it then does anything but make an allowed call, tries each attempt in turn."""

    def __init__(self, choice: ToolChoice, held: HeldAnswer, attempts: Sequence[Attempt]) -> None:
        self._choice = choice
        self._held = held
        self._attempts = list(attempts)
        self._dropped = 0

    def reviews(self, progress: Progress) -> bool:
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
        if not self.reviews(progress):
            return None
        self._dropped = self._choice.dropped
        return self._attempts.pop(0)(progress.rewound_phase)


class ForbiddenCall(Rule):
    """Opens the answer for a model that calls a tool although `tool_choice` forbids that, as gpt-oss may."""

    def __init__(self, choice: ToolChoice, *, streams_answer: bool) -> None:
        self._choice = choice
        self._streams_answer = streams_answer
        self._done = False

    def after_token(self, progress: Progress) -> Continuation | None:
        if self._done or not self._choice.dropped:
            return None
        self._done = True
        # A message of the answer closes as one of reasoning does.
        keeps = self._streams_answer and progress.actor.end_of("content") is not None
        answer = open_answer(progress.actor.dialect, "reasoning" if keeps else progress.rewound_phase)
        return Continuation(rewind=True, keeps_answer=keeps, write=answer)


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

    def reviews(self, progress: Progress) -> bool:
        return not (self._done or self._held.called)

    def after_turn(self, progress: Progress) -> Continuation | None:
        if not self.reviews(progress) or self._schema.last_answer_conforms():
            return None
        self._done = True
        return self._rewrite(progress.rewound_phase)


class GrammarAfterThinking(Rule):
    """Applies a client's own grammar to the answer. We can't check one, so the answer is always rewritten."""

    def __init__(self, held: HeldAnswer, rewrite: Attempt, *, may_call: bool) -> None:
        self._held = held
        self._rewrite = rewrite
        self._may_call = may_call
        self._done = False

    def reviews(self, progress: Progress) -> bool:
        return not (self._done or self._held.called)

    def after_token(self, progress: Progress) -> Continuation | None:
        # Where there are tools, text may be the lead-in to a call, and only the turn's end tells.
        answering = self._held.begun and progress.actor.phase == "content"
        return self._next(progress) if answering and not self._may_call else None

    def after_turn(self, progress: Progress) -> Continuation | None:
        return self._next(progress)

    def _next(self, progress: Progress) -> Continuation | None:
        if not self.reviews(progress):
            return None
        self._done = True
        return self._rewrite(progress.rewound_phase)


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
