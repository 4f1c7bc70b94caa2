"""Decides how a request is steered: what is written into its prompt, and which policies and rules it gets.

This reads the request and the dialect, and touches neither an engine nor a stream.
"""

from typing import NamedTuple

from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.writing import (
    close_reasoning,
    describe_calls,
    next_message,
    open_answer,
    open_call,
)
from thinkroute.actors.policies import Policy
from thinkroute.actors.policies.guarantees import CompiledRequirements, Guarantees
from thinkroute.router.models.tokens.steering import (
    Attempt,
    CheckedAnswer,
    Constraint,
    Continuation,
    EarlyEnd,
    ForbiddenCall,
    ForcedCall,
    GrammarAfterThinking,
    ReasoningLoop,
    Rule,
    ThinkingBudget,
)
from thinkroute.router.prompts.renderer import Renderer
from thinkroute.schemas import InvalidRequest, Messages, Request
from thinkroute.schemas.constraint import CallFormat
from thinkroute.schemas.request import callable_tools


class Steering(NamedTuple):
    """What one stream starts with."""

    constraint: Constraint
    policies: list[Policy]
    rules: list[Rule]


class Plan:
    """One request's decisions.

    Args:
        phase: where the chat template leaves the model.
        grammars: whether the engine has constrained decoding.
        budget: the default thinking budget.
        rescue: whether thinking that fails is closed, so that the model still answers.

    Raises:
        InvalidRequest: the request asks for what can't be honoured.
    """

    def __init__(
        self,
        request: Request,
        compiled: CompiledRequirements,
        renderer: Renderer,
        phase: Phase,
        *,
        grammars: bool,
        budget: int | None,
        rescue: bool,
    ) -> None:
        self._request = request
        self._renderer = renderer
        self._dialect = dialect = renderer.dialect
        self._phase = phase
        # Who sends one of these wants the model untouched.
        untouched = request.return_token_ids or request.sampling.ignore_eos or request.sampling.min_tokens
        self._rescues = rescue and dialect.think is not None and not untouched
        self._compiled = compiled
        schema = compiled.requirements.output_schema
        self._tools = callable_tools(request)
        self._forced = compiled.requirements.call_required
        if schema is not None and not grammars:
            raise InvalidRequest("This engine can't enforce an output schema.", param="output_schema")
        if request.output_grammar and not grammars:
            raise InvalidRequest("This engine can't apply structured_outputs.", param="structured_outputs")
        if schema is not None and request.prefill:
            raise InvalidRequest("An output schema can't apply to a prefilled answer.", param="output_schema")

        self._answer = Constraint(schema=schema, output_grammar=request.output_grammar)

        self._budget = budget if request.thinking_budget is None else request.thinking_budget
        # Not every template has a switch for thinking, so a budget of 0 backs it up. Where turns are made of
        # messages, that would open the answer's message and so rule out calls.
        if request.thinking is False and not (self._tools and isinstance(dialect.calls, Messages)):
            self._budget = 0

        strict = bool(compiled.requirements.strict_tools)
        self._optional_calls = (
            self._describe(False) if grammars and (strict or request.only_listed_tools) else None
        )
        # An opener with the name in it settles everything but the arguments, and needs no grammar.
        needs_grammar = self._forced and (strict or len(self._tools) > 1)
        self._required_calls = self._describe(True) if grammars and needs_grammar else None

    @property
    def opening(self) -> str:
        """The text to write for the model at the end of its prompt."""
        return self._first().write

    def budget(self, max_tokens: int) -> int | None:
        """How many tokens the model may think for, in a reply of at most `max_tokens`."""
        if self._phase == "content" or not self._runs_freely():
            return None
        budget, asked = self._budget, self._request.sampling.max_tokens
        if self._forced and (budget is None or budget >= max_tokens):
            return max_tokens // 2  # Thinking mustn't crowd out a call that has to come.
        if budget is not None and max_tokens <= budget < (asked or budget + 1):
            return max_tokens // 2  # The request left room for an answer, but the context doesn't.
        return budget

    def steering(self, max_tokens: int) -> Steering:
        """New policies and rules for one stream."""
        budget = self.budget(max_tokens)
        attempts = self._attempts() if self._runs_freely() else self._attempts()[1:]
        # Other dialects read no calls where there are no tools.
        may_stray = not self._tools and isinstance(self._dialect.calls, Messages)
        checks = Guarantees(self._compiled, hold_answer=bool(attempts), calls_as_text=may_stray)
        rules: list[Rule] = [] if budget is None else [ThinkingBudget(budget, may_call=bool(self._tools))]
        if checks.held and checks.schema:
            rules.append(CheckedAnswer(checks.schema, checks.held, attempts[0]))
        elif checks.held and checks.choice and self._forced:
            rules.append(ForcedCall(checks.choice, checks.held, attempts))
        elif checks.held:
            rules.append(GrammarAfterThinking(checks.held, attempts[0], may_call=bool(self._tools)))
        if checks.choice and may_stray:
            rules.append(ForbiddenCall(checks.choice, streams_answer=not checks.held))
        if self._rescues:
            rules.append(ReasoningLoop(may_call=bool(self._tools)))
            # A client's own stop token, such as `</think>`, ends the turn where the client wants it to.
            if not self._request.sampling.stop_token_ids:
                rules.append(EarlyEnd(may_call=bool(self._tools)))
        constraint = self._first().constraint or Constraint()
        return Steering(constraint, [checks] if checks.needed else [], rules)

    def _runs_freely(self) -> bool:
        """Whether the model gets to think, or to choose a call, before any attempt to steer it."""
        request = self._request
        can_think = self._dialect.think is not None and self._phase != "content" and self._budget != 0
        if self._forced:
            return can_think and request.thinking is not False
        if self._answer.on_answer:
            return not request.prefill and (bool(self._tools) or (can_think and bool(request.thinking)))
        return True

    def _first(self) -> Continuation:
        """How the first job starts."""
        if not self._runs_freely():
            return self._attempts()[0](self._phase)
        closing = close_reasoning(self._dialect) if self._budget == 0 and self._phase == "reasoning" else None
        return Continuation(write=closing or "", constraint=Constraint(calls=self._optional_calls))

    def _attempts(self) -> list[Attempt]:
        if self._forced:
            # An engine may ignore a grammar without saying so, so the opener always remains to be tried.
            return (
                [self._call_by_grammar, self._call_by_opener]
                if self._required_calls
                else [self._call_by_opener]
            )
        return [self._answer_by_grammar] if self._answer.on_answer else []

    def _answer_by_grammar(self, phase: Phase) -> Continuation:
        thought = self._open_thought(phase)
        write = thought + open_answer(self._dialect, "reasoning" if thought else phase)
        return Continuation(rewind=True, write=write, constraint=self._answer)

    def _call_by_grammar(self, phase: Phase) -> Continuation:
        write = self._open_thought(phase)
        if border := next_message(self._dialect):
            write = "" if phase == "undecided" else border
        elif write or phase == "reasoning":
            write += close_reasoning(self._dialect) or ""
        return Continuation(rewind=True, write=write, constraint=Constraint(calls=self._required_calls))

    def _call_by_opener(self, phase: Phase) -> Continuation:
        name = self._tools[0].name if len(self._tools) == 1 else None
        return Continuation(
            rewind=True,
            write=open_call(self._dialect, name and self._renderer.encoder.escape(name), phase) or "",
            opened_call=open_call(self._dialect, name, "undecided") or "",
            constraint=Constraint(),
        )

    def _open_thought(self, phase: Phase) -> str:
        """The start of an empty think block, where the prompt has none to close before a grammar.

        With `--reasoning-parser`, vLLM applies no grammar until it has seen a think block close.
        """
        think = self._dialect.think
        if phase != "undecided" or think is None or isinstance(self._dialect.calls, Messages):
            return ""
        # Qwen2.5 shares its dialect with Qwen3, but has never seen a think block.
        if not self._renderer.writes_thoughts:
            return ""
        return think.open.rstrip() + self._dialect.think_padding.open

    def _describe(self, required: bool) -> CallFormat | None:
        parallel = self._request.parallel_calls
        return describe_calls(self._dialect, self._tools, required=required, parallel=parallel)
