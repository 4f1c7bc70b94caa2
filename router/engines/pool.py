"""Several engines that run one model, as one engine. It only chooses among them, and does no I/O itself.

A conversation stays on one member, so that its prefix cache hits. The choice is a rendezvous hash of the
conversation and the member's URL. So all replicas agree on it without talking, in whatever order they list
the members, and the loss of a member moves only that member's conversations.
"""

import hashlib
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Self

import anyio

from thinkroute.actors.log import log_failure
from thinkroute.router.limits import check_times
from thinkroute.router.models.engine import Engine, Job, ModelProfile
from thinkroute.schemas import EngineError, EngineLost, InvalidOptions, Item, Request

RETRY_SECONDS = 5.0
# An engine that queues never says that it is busy. So a member also counts as overloaded once it has twice
# the jobs of the least loaded one, and this many more.
SPARE_JOBS = 32


@dataclass(slots=True)
class _Member:
    engine: Engine
    name: str
    jobs: int = 0
    avoid_until: float = -math.inf

    def is_failing(self, now: float) -> bool:
        return self.avoid_until > now or not all(self.engine.upstream_states().values())


class EnginePool(Engine):
    """Gives each job to its conversation's engine or, if that is overloaded or dead, to the next in line.

    An engine that refuses a job or dies is tried only as a last resort for `retry_seconds`, and an upstream
    that is down for as long as it is.

    Raises:
        InvalidOptions: there is no engine, or two have one URL.
    """

    def __init__(self, engines: Sequence[Engine], *, retry_seconds: float = RETRY_SECONDS) -> None:
        check_times(zero=True, retry_seconds=retry_seconds)
        names = [getattr(engine, "url", str(index)) for index, engine in enumerate(engines)]
        if not names:
            raise InvalidOptions("A pool needs at least one engine.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidOptions(f"The upstream {twice[0]} is listed twice.")
        self._engines = list(engines)
        self._members = list(map(_Member, engines, names))
        self._retry_seconds = retry_seconds
        self._entered = AsyncExitStack()

    # The members learn these at start, and again whenever their upstreams change.

    @property
    def context_length(self) -> int | None:  # type: ignore[override]
        """The shortest that any member has."""
        return min(filter(None, (each.context_length for each in self._engines)), default=None)

    @property
    def grammars(self) -> bool:  # type: ignore[override]
        """Whether every member honours a job's schema."""
        return all(each.grammars for each in self._engines)

    @property
    def images(self) -> bool:  # type: ignore[override]
        """Whether any member takes images."""
        return any(each.images for each in self._engines)

    @property
    def served_name(self) -> str | None:  # type: ignore[override]
        """The upstreams' name for the model, from the first member that knows it."""
        return next(filter(None, (each.served_name for each in self._engines)), None)

    @property
    def adapters(self) -> tuple[str, ...]:  # type: ignore[override]
        """The adapters that any member serves."""
        return tuple(dict.fromkeys(name for each in self._engines for name in each.adapters))

    @property
    def known_adapters(self) -> frozenset[str]:  # type: ignore[override]
        """The adapters that any member has ever served."""
        return frozenset().union(*(each.known_adapters for each in self._engines))

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for engine in self._engines:
                await stack.enter_async_context(engine)
            self._entered = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._entered.aclose()

    async def match(self, profile: ModelProfile) -> None:
        """Have every member check that it runs this model."""
        for engine in self._engines:
            await engine.match(profile)

    def upstream_states(self) -> dict[str, bool]:
        """For each member's upstream, by its URL, whether it is up."""
        return {url: is_up for each in self._engines for url, is_up in each.upstream_states().items()}

    def unsupported(self, request: Request) -> tuple[str, ...]:
        """The names of the request's fields that any member can't honour."""
        return tuple(dict.fromkeys(name for engine in self._engines for name in engine.unsupported(request)))

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        """Start the job on the first member in line that accepts it. Each is tried once at most."""
        refusals: list[EngineError] = []
        for member in self._in_line(job):
            accepted = False
            member.jobs += 1
            try:
                if member.avoid_until > -math.inf:
                    # One job finds out whether it is back. The others don't wait on it meanwhile.
                    self._avoid(member)
                async with member.engine.generate(job) as items:
                    accepted, member.avoid_until = True, -math.inf
                    yield items
                return
            except EngineError as error:
                if not accepted or isinstance(error, EngineLost):
                    if member.avoid_until == -math.inf:
                        log_failure("upstream passed over", error, upstream=member.name)
                    self._avoid(member)
                if accepted:
                    raise
                refusals.append(error)
            finally:
                member.jobs -= 1
        # That one engine is busy says more to a client than that another is dead.
        raise next((error for error in refusals if not isinstance(error, EngineLost)), refusals[0])

    def _in_line(self, job: Job) -> list[_Member]:
        """The members in the order to try them: by the hash, but the failing and overloaded ones last."""
        now = anyio.current_time()
        # Any other member would answer an adapter's name with the base model. One that has lost it refuses.
        members = (
            [member for member in self._members if job.model in member.engine.adapters]
            or [member for member in self._members if job.model in member.engine.known_adapters]
            or self._members
        )
        least = min((member.jobs for member in members if not member.is_failing(now)), default=0)

        def rank(member: _Member) -> tuple[bool, bool, bytes | int]:
            digest = hashlib.sha256(f"{member.name} {job.conversation}".encode()).digest()
            is_overloaded = member.jobs >= 2 * least + SPARE_JOBS
            return member.is_failing(now), is_overloaded, digest if job.conversation else member.jobs

        return sorted(members, key=rank)

    def _avoid(self, member: _Member) -> None:
        member.avoid_until = anyio.current_time() + self._retry_seconds
