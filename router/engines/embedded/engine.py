"""`EmbeddedEngine` has its jobs take turns on the one thread that runs the model."""

import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self, TypeVar

import anyio.to_thread
from msgspec.structs import replace

from thinkroute.router.engines.sampling import ALL_SAMPLING, unusable_sampling
from thinkroute.router.models.engine import Engine, Job, ModelProfile, TokenJob
from thinkroute.schemas import End, EngineError, Ids, InvalidOptions, Item, MissingExtra, Request, Usage

if TYPE_CHECKING:
    from thinkroute.router.engines.embedded.decoding import Decoding, Weights

T = TypeVar("T")

# There is no priority, since streams take turns in the order in which they came.
_SAMPLING = ALL_SAMPLING - {"priority"}


class EmbeddedEngine(Engine):
    """Runs a model on a thread of its own, where concurrent streams take turns, one token each.

    A token is computed only when its stream asks for it, so generation stops when the stream ends.
    At most `max_concurrent` streams hold a cache at once, and the others wait. Code from the model's
    repository runs only with `trust_remote_code`.

    Raises:
        MissingExtra: torch isn't installed.
        ModelNotLoaded: on entering, if the weights can't be loaded.
    """

    def __init__(self, model: str, *, max_concurrent: int = 8, trust_remote_code: bool = False) -> None:
        if find_spec("torch") is None:
            raise MissingExtra(
                "Running a model in this process needs torch. "
                "Install thinkroute with its `embedded` extra, or use an upstream engine."
            )
        if max_concurrent < 1:
            raise InvalidOptions(f"max_concurrent must be at least 1, not {max_concurrent}.")
        self._name = model
        self._trust_remote_code = trust_remote_code
        self._max_concurrent = max_concurrent
        self._weights: Weights | None = None
        self._vocabulary_size: int | None = None
        self.grammars = find_spec("llguidance") is not None

    async def __aenter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="thinkroute-engine")
        self._turn, self._waiter = anyio.Lock(), anyio.CapacityLimiter(1)
        self._seats = anyio.Semaphore(self._max_concurrent)
        try:
            self._weights = await self._run(self._load)
        except BaseException:
            await self.__aexit__()
            raise
        self.context_length = getattr(self._weights.config, "max_position_embeddings", None)
        self._vocabulary_size = self._weights.config.vocab_size
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._weights = None
        self._thread.shutdown(wait=False)

    async def match(self, profile: ModelProfile) -> None:
        """Take the model's tokenizer, which grammars need."""
        if self._weights is not None:
            self._weights.tokenizer = profile.tokenizer

    def unsupported(self, request: Request) -> tuple[str, ...]:
        """The names of the request's sampling fields that this engine lacks, or that are out of range."""
        return tuple(unusable_sampling(request.sampling, _SAMPLING, self._vocabulary_size))

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        """Give the job's tokens, each computed only when it is asked for."""
        if self._weights is None:
            raise EngineError("The engine isn't running. Use it inside `async with`.")
        if not isinstance(job, TokenJob):
            raise EngineError("The embedded engine has no chat route. Use it with a `Model`.")
        from thinkroute.router.engines.embedded.decoding import Decoding

        unusable = unusable_sampling(job.sampling, _SAMPLING, self._vocabulary_size)
        sampling = replace(job.sampling, **dict.fromkeys(unusable))
        stop_ids = frozenset(sampling.stop_token_ids or ()).union(() if sampling.ignore_eos else job.stop_ids)
        job = replace(job, sampling=sampling, stop_ids=stop_ids, calls=job.calls if self.grammars else None)
        decoding = await self._run(partial(Decoding, self._weights, job))
        async with aclosing(self._tokens(decoding, job)) as tokens:
            yield tokens

    async def _tokens(self, decoding: "Decoding", job: TokenJob) -> AsyncGenerator[Item, None]:
        count, stopped = 0, False
        async with self._seats:
            try:
                while count < job.max_tokens and not stopped:
                    if (token := await self._run(decoding.step)) is not None:
                        count += 1
                        stopped = not job.stop_ids.isdisjoint(token.ids if isinstance(token, Ids) else token)
                        yield token
            finally:
                if self._weights is not None:
                    self._thread.submit(decoding.close)
        usage = Usage(input_tokens=len(job.ids), output_tokens=count, cached_tokens=decoding.cached)
        yield End("stop" if stopped else "length", usage)

    async def _run(self, work: Callable[[], T]) -> T:
        # The lock is first come, first served, which is what makes streams take turns. The
        # executor keeps a step that its stream has abandoned from overlapping the next one.
        async with self._turn:
            done, future = threading.Event(), self._thread.submit(work)
            future.add_done_callback(lambda _: done.set())
            # anyio's threads are daemons, so they get nothing that holds a tensor: one that frees a
            # tensor while the program exits aborts the process.
            await anyio.to_thread.run_sync(done.wait, abandon_on_cancel=True, limiter=self._waiter)
            return future.result()

    def _load(self) -> "Weights":
        # Importing torch takes seconds, so it too happens on the engine's thread.
        from thinkroute.router.engines.embedded.decoding import Weights

        return Weights(self._name, self._trust_remote_code)
