"""One reply as a series of an engine's jobs: the one mechanism for "continue from here".

A thinking budget, a forced call, a rewrite under a grammar, a rescue, a refused grammar and a lost engine all
end the current job, maybe write some tokens for the model, and start a job from the tokens so far.
`steering.py` says when. This file holds nothing back and parses nothing: each token goes to the actor as it
arrives.
"""

import math
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence

import anyio
import anyio.to_thread
from msgspec.structs import asdict, replace

from thinkroute.actors.actor import Actor
from thinkroute.actors.log import get_logger
from thinkroute.actors.parser import fold
from thinkroute.actors.parser.machine import Phase
from thinkroute.router.models.engine import Engine, TokenJob
from thinkroute.router.models.source import GrammarRefused, JobSource
from thinkroute.router.models.tokens.refused import RefusedGrammars
from thinkroute.router.models.tokens.steering import Constraint, Continuation, Failover, Progress, Rule
from thinkroute.router.models.tokens.transcript import Transcript
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.schemas import (
    End,
    EngineError,
    FinishReason,
    Ids,
    InvalidRequest,
    Item,
    Options,
    Text,
    Turn,
    Usage,
)
from thinkroute.schemas.items import Rescue, Restart

# Engines keep a token or two of the context back.
_CONTEXT_MARGIN = 2


class Generation(JobSource):
    """Runs `job`, and whatever further jobs `rules` and `failover` ask for.

    `options` are those of the stream's parser. `length_cause` is the cause to give if `job.max_tokens` runs
    out. `remember` gets the reply's ids, if the engine gave any, and its turn, before a client hears the end.
    """

    def __init__(
        self,
        engine: Engine,
        job: TokenJob,
        *,
        unprintable: frozenset[int],
        encoder: Encoder,
        options: Options,
        rules: Sequence[Rule],
        failover: Failover,
        refused_grammars: RefusedGrammars,
        length_cause: str | None,
        remember: Callable[[list[int] | None, Turn], None] | None,
    ) -> None:
        super().__init__(engine, unprintable)
        self._first_job = job
        self._encoder = encoder
        self._options = options
        self._rules = rules
        self._failover = failover
        self._refused_grammars = refused_grammars
        self._length_cause = length_cause
        self._remember = remember
        self._due = 0.0  # the count of tokens at which the rules are next asked
        self._cached_tokens = 0  # of the first job, if it ran to its end
        self._first_loss: EngineError | None = None

    async def run(self, actor: Actor) -> AsyncGenerator[Item, None]:
        transcript = Transcript(actor.dialect, self._encoder)
        progress = Progress(actor, transcript, actor.phase)
        actor.on_end.append(lambda _: self._ended(actor, transcript))
        job, accepted = self._first_job, 0
        refused: TokenJob | None = None
        while True:
            # Run one job, until it ends or a rule interrupts it. Leaving the `async with` aborts it.
            earlier, stopped = transcript.spent, False
            outcome: End | Continuation | None = None
            self._set_due(progress)
            try:
                if job in self._refused_grammars:
                    raise GrammarRefused
                async with self.started(job) as items:
                    accepted += 1
                    if refused:  # Only now is it sure that the grammar was at fault.
                        self._refused_grammars.add(refused)
                        refused = None
                    async for item in items:
                        if type(item) is not list:
                            if isinstance(item, End):
                                outcome = item
                                break
                            item = _checked(item, job)
                        if job.logprobs is not None:
                            _check_logprobs(item)
                        ids = item if type(item) is list else item.ids if type(item) is Ids else None
                        if ids:
                            stopped = ids[-1] in job.stop_ids
                        if ids and transcript.spent + len(ids) < self._due and self._may_batch(ids):
                            transcript.add(item)
                            yield item
                            continue
                        for piece in self._in_pieces(item, transcript):
                            transcript.add(piece)
                            yield piece
                            if transcript.spent >= self._due and (outcome := self._after_token(progress)):
                                break
                        if outcome:
                            break
            except GrammarRefused as refusal:
                if refusal.__cause__:
                    get_logger(id=actor.id).warning("grammar refused by the engine")
                    refused = job
                outcome = self._without_grammar(job, progress)
            except EngineError as error:
                # An engine that dies after the turn's last token has lost nothing but its counts.
                done = stopped and not job.sampling.ignore_eos
                outcome = End("stop") if done else self._recover(error, job, progress, earlier)
            outcome = outcome or End("stop")

            counted = None  # by the engine, which gives no count for a job that didn't reach its end
            if isinstance(outcome, End):
                end = outcome
                if end.reason == "stop" and any(rule.reviews(progress) for rule in self._rules):
                    # The parser may still hold text or a call, which the rules must see.
                    yield self._restart("stop", constrained=True)
                    outcome = self._after_turn(progress) or end
                if isinstance(outcome, End):
                    yield self._ending(end, earlier, transcript.spent, first=accepted == 1 and not earlier)
                    return
                if end.usage:
                    counted = earlier + end.usage.output_tokens - transcript.spent
                    self._cached_tokens = self._cached_tokens if earlier else end.usage.cached_tokens

            # Continue from here.
            phases: tuple[Phase, ...] = ("reasoning", "content") if outcome.keeps_answer else ("reasoning",)
            mark = max(actor.end_of(phase) or 0 for phase in phases)
            if missed := await anyio.to_thread.run_sync(transcript.recount, counted):
                yield Text("", missed)
            written = self._encoder.encode(outcome.write) if outcome.write else []
            if transcript.spent + len(written) >= self._first_job.max_tokens:
                self.answered.set()
                yield End("length", cause=self._length_cause)
                return
            constraint = outcome.constraint or _constraint_of(job)
            if outcome.rescue:
                yield Rescue(outcome.rescue)
            if outcome.rewind:
                kept = transcript.rewind(mark, actor.published_ids)
                yield self._restart("cancelled", constrained=constraint.on_answer, kept=kept)
                # The new parser starts after the reasoning. It reads only a call's opener, but all that was
                # written counts as output.
                yield Ids(written, sampled=False, read_as=outcome.opened_call)
            elif written:
                yield Ids(written, sampled=False)
            transcript.add(written)
            await anyio.sleep(outcome.pause)
            job = await anyio.to_thread.run_sync(self._next_job, transcript, constraint)

    def _ended(self, actor: Actor, transcript: Transcript) -> None:
        if self._remember and transcript.spent:
            # A policy may have ended the stream in the middle of a batch.
            self._remember(
                transcript.sampled(unread=transcript.spent - actor.output_tokens), fold(actor.bus.events)
            )

    def _may_batch(self, ids: Sequence[int]) -> bool:
        # The place of a `Tokens` event among the others mustn't depend on how the engine batches.
        return (len(ids) == 1 or not self._first_job.needs_ids) and self._unprintable.isdisjoint(ids)

    def _in_pieces(self, item: Item, transcript: Transcript) -> Iterator[Item]:
        """A batch of ids, cut where the rules are due. A stop token that would be printed isn't read."""
        if not isinstance(item, list | Ids):
            yield item
            return
        ids, start = item if isinstance(item, list) else item.ids, 0
        may_batch = self._may_batch(ids)
        while start < len(ids):
            stop = start + (int(max(1, min(len(ids), self._due - transcript.spent))) if may_batch else 1)
            piece = item[start:stop] if isinstance(item, list) else item.cut(start, stop)
            if ids[start] in self._unprintable:
                piece = replace(Ids(piece) if isinstance(piece, list) else piece, read_as="")
            yield piece
            start = stop

    def _set_due(self, progress: Progress) -> None:
        patience = min((rule.patience(progress) for rule in self._rules), default=math.inf)
        self._due = progress.transcript.spent + patience

    def _after_token(self, progress: Progress) -> Continuation | None:
        for rule in self._rules:
            if continuation := rule.after_token(progress):
                return continuation
        self._set_due(progress)
        return None

    def _after_turn(self, progress: Progress) -> Continuation | None:
        for rule in self._rules:
            if continuation := rule.after_turn(progress):
                return continuation
        return None

    def _without_grammar(self, job: TokenJob, progress: Progress) -> Continuation:
        if job.calls and job.calls.required:
            for rule in self._rules:
                if continuation := rule.force_without_grammar(progress):
                    return continuation
        return Continuation(constraint=Constraint())

    def _recover(self, error: EngineError, job: TokenJob, progress: Progress, earlier: int) -> Continuation:
        """How to go on after an error. Raises if there is no way."""
        if self.refusal is not None:
            raise error
        wrote = progress.transcript.spent > earlier
        # When the tries to continue fail, the client should hear what broke its reply in the first place.
        if wrote or self._first_loss is None:
            self._first_loss = error
        actor = progress.actor
        continuation = self._failover.after_error(error, actor.phase, _constraint_of(job), wrote=wrote)
        if continuation is None:
            raise self._first_loss
        actor.count_retry()
        return continuation

    def _restart(self, reason: FinishReason, *, constrained: bool, kept: int | None = None) -> Restart:
        return Restart(reason, replace(self._options, thinking=False, constrained=constrained), kept)

    def _next_job(self, transcript: Transcript, constraint: Constraint) -> TokenJob:
        first, output = self._first_job, transcript.ids()
        used = max(transcript.spent, len(output))
        sampling = first.sampling
        if sampling.min_tokens:
            sampling = replace(sampling, min_tokens=max(0, sampling.min_tokens - used))
        limit = max(1, first.max_tokens - used)
        return replace(
            first, ids=[*first.ids, *output], max_tokens=limit, sampling=sampling, **asdict(constraint)
        )

    def _ending(self, end: End, earlier: int, spent: int, *, first: bool) -> End:
        """The last job's ending, as that of the whole reply."""
        spent = max(spent, earlier + end.usage.output_tokens if end.usage else 0)
        # An engine may have a limit of its own on a reply, and stop long before ours.
        if end.reason == "length" and spent + _CONTEXT_MARGIN >= self._first_job.max_tokens:
            end = replace(end, cause=end.cause or self._length_cause)
        if first or end.usage is None:
            return end
        # The engine counted only its own job, and took the earlier output for input. Its cache hits are on
        # what the first job computed, and so saved the request nothing.
        total = Usage(
            input_tokens=len(self._first_job.ids),
            output_tokens=earlier + end.usage.output_tokens,
            cached_tokens=self._cached_tokens,
        )
        return replace(end, usage=total)


def _checked(item: Item, job: TokenJob) -> Item:
    """An engine's item, with ids as a list where they came as a tuple or an array.

    Raises:
        InvalidRequest: it is text, and the job needs ids.
    """
    if isinstance(item, str | Text) and (name := job.token_field):
        raise InvalidRequest(
            f"The engine gives text and no token ids, so {name} can't be honoured.", param=name
        )
    return list(item) if isinstance(item, Iterable) and not isinstance(item, str) else item


def _check_logprobs(item: Item) -> None:
    if (type(item) is list and item) or (type(item) is Ids and item.logprobs is None):
        raise InvalidRequest("The engine gives no logprobs with its token ids.", param="logprobs")


def _constraint_of(job: TokenJob) -> Constraint:
    return Constraint(schema=job.schema, output_grammar=job.output_grammar, calls=job.calls)
