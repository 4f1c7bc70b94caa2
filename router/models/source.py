"""An engine's job as a stream's source. Both routes build on this, so a refusal comes out in one way."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, TypedDict

import anyio

from thinkroute.actors.actor import Actor
from thinkroute.actors.policies import Policy
from thinkroute.actors.source import SteeredSource
from thinkroute.router.models.engine import Engine, Job, TokenJob
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.schemas import Dialect, EngineError, InvalidRequest, Item, Options, PromptTooLong, Sampling


class GrammarRefused(Exception):
    """The engine won't run a job under our grammar. A reply can do without one, since it is checked."""


class JobSource(SteeredSource):
    """`unprintable` are the stop tokens that the parser would take for text, so it must not read them."""

    def __init__(self, engine: Engine, unprintable: frozenset[int]) -> None:
        self.recorder: Recorder | None = None
        self.answered = anyio.Event()
        """Set once the engine has accepted or refused the first job."""
        self.refusal: EngineError | InvalidRequest | None = None
        self._engine = engine
        self._unprintable = unprintable

    def items(self, actor: Actor) -> AsyncGenerator[Item, None]:
        items = self.run(actor)
        return self.recorder.tap(items, actor.bus.events) if self.recorder else items

    @abstractmethod
    def run(self, actor: Actor) -> AsyncGenerator[Item, None]:
        """The stream's items."""

    @asynccontextmanager
    async def started(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        """Run a job for as long as this is entered, and note how the first one was received.

        Raises:
            GrammarRefused: the job should be started again without its grammar.
            EngineError: any other failure.
        """
        is_accepted, is_settled = False, True
        try:
            async with self._engine.generate(job) as items:
                is_accepted = True
                self.answered.set()
                yield items
        except (EngineError, InvalidRequest) as error:
            if not is_accepted and _may_blame_grammar(job, error):
                is_settled = False
                raise GrammarRefused from error
            if not self.answered.is_set():
                self.refusal = error
            if isinstance(error, EngineError):
                raise
            # Only an EngineError's message is shown to the stream's subscribers.
            failure = EngineError(str(error))
            failure.cause = "too_long" if isinstance(error, PromptTooLong) else "refused"
            raise failure from error
        finally:
            if is_settled:
                self.answered.set()


def _may_blame_grammar(job: Job, error: EngineError | InvalidRequest) -> bool:
    """Engines word the refusal of a grammar in many ways, so any refusal without a known cause counts."""
    has_grammar = isinstance(job, TokenJob) and (job.schema is not None or job.calls is not None)
    has_other_cause = getattr(error, "param", None) in ("cache_salt", "logprobs", "return_token_ids")
    return has_grammar and type(error) is InvalidRequest and not has_other_cause


class SharedJobFields(TypedDict):
    """The fields of a job that don't depend on its route."""

    model: str
    sampling: Sampling
    needs_salt: bool
    headers: dict[str, str]
    conversation: str


class StreamSetup(NamedTuple):
    """The arguments of `Router.open` that depend on the route."""

    source: JobSource
    dialect: Dialect
    options: Options
    policies: Sequence[Policy]
