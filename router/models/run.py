"""One stream's token source: the engine's output, steered where the request needs it."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from itertools import groupby
from typing import Any

import anyio.to_thread
from msgspec.structs import replace

from thinkroute.actors.stream import Stream
from thinkroute.router.engines.base import Engine, Job
from thinkroute.router.models.draft import Draft
from thinkroute.router.models.schema import conforms
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.router.prompts.notation import next_message, open_answer
from thinkroute.schemas import Dialect, End, EngineError, InvalidRequest, Item, Text, Usage

# Sent in place of a held token, so that the actor doesn't take the engine for idle.
_NOTHING = Text("", 0)


class Run:
    """Runs a job. To steer the model, it aborts the job, writes for the model, and starts anew from there."""

    stream: Stream
    """To be set before the source is first iterated."""

    def __init__(self, engine: Engine, job: Job, dialect: Dialect, encoder: Encoder) -> None:
        self.answered = anyio.Event()
        """Set when the engine has accepted the job, or `refusal` says why not."""
        self.refusal: EngineError | InvalidRequest | None = None
        self._engine = engine
        self._job = job
        self._dialect = dialect
        self._encoder = encoder
        self._output: list[int | str] = []
        self._spent = 0
        self._waited = 0

    async def free(self, job: Job) -> AsyncGenerator[Item, None]:
        """The engine's items as they come."""
        # The parser drops its dialect's own end markers, but would print any other stop token.
        unknown = job.stop_ids - {self._encoder.controls.get(end) for end in self._dialect.ends}
        try:
            async with self._engine.generate(job) as items:
                self.answered.set()
                async for item in items:
                    if unknown and type(item) is list and item and item[-1] in unknown:
                        item = item[:-1]
                    yield item
        except (EngineError, InvalidRequest) as error:
            if not self.answered.is_set():
                self.refusal = error
            raise EngineError(str(error)) from error
        finally:
            self.answered.set()

    async def steered(
        self, budget: int | None, draft: Draft | None, *, tools: bool
    ) -> AsyncGenerator[Item, None]:
        """The engine's items, with thinking closed at `budget`, and the answer held in `draft`."""
        job = self._job
        while True:
            before, end = self._spent, None
            async with aclosing(self._leg(job, budget, draft)) as items:
                async for item in items:
                    if type(item) is End:
                        end = item
                    else:
                        yield item
            schema = None
            if end is not None:
                answer = draft.finish() if draft and end.reason == "stop" else None
                if (
                    not draft
                    or answer is None
                    or await anyio.to_thread.run_sync(conforms, answer, draft.schema)
                ):
                    for item in draft.release() if draft else ():
                        yield item
                    yield replace(end, usage=self._total(end.usage, before))
                    return
                schema, draft = draft.schema, None
            # Where an answer's header would rule out a call, the model gets one chance to choose.
            text = next_message(self._dialect) if tools and schema is None and job is self._job else None
            if text is None:
                text, budget = open_answer(self._dialect, self.stream.phase), None
            bridge = self._encoder.encode(text)
            if self._spent + len(bridge) >= self._job.max_tokens:
                yield End("length")
                return
            self._spent += len(bridge)
            for item in self._noted(draft.feed(bridge) + draft.release() if draft else [bridge]):
                yield item
            job = await anyio.to_thread.run_sync(self._next_job, schema)

    async def _leg(self, job: Job, budget: int | None, draft: Draft | None) -> AsyncGenerator[Item, None]:
        """One job's items. They end with an `End`, unless the budget ran out first."""
        stream = self.stream
        try:
            async with aclosing(self.free(job)) as items:
                async for batch in items:
                    if isinstance(batch, End):
                        yield batch
                        return
                    for item in (batch,) if isinstance(batch, str | Text) else [[id] for id in batch]:
                        self._spent += item.tokens if isinstance(item, Text) else 1
                        for ready in self._noted(draft.feed(item) if draft else (item,)) or (_NOTHING,):
                            yield ready
                        if (
                            budget is not None
                            and stream.reasoning_tokens >= budget
                            and self._can_close(draft)
                        ):
                            return
        except EngineError:
            for held in draft.release() if draft else ():
                yield held
            raise
        yield End("stop")

    def _noted(self, items: Iterable[Item]) -> Iterable[Item]:
        for item in items:
            if isinstance(item, list):
                self._output += item
            elif isinstance(item, str | Text):
                self._output.append(item if isinstance(item, str) else item.text)
        return items

    def _can_close(self, draft: Draft | None) -> bool:
        if self.stream.phase != "reasoning" or (draft and draft.phase != "reasoning"):
            return False
        # Wait for the rest of a character that is split over tokens, but not for ever.
        last = [token for token in self._output[-4:] if isinstance(token, int)]
        self._waited += 1
        return self._waited > 4 or not self._encoder.decode(last).endswith("\ufffd")

    def _next_job(self, schema: dict[str, Any] | None) -> Job:
        ids = list(self._job.ids)
        for kind, group in groupby(self._output, type):
            tokens: list[Any] = list(group)
            ids += tokens if kind is int else self._encoder.encode("".join(tokens))
        used = max(self._spent, len(ids) - len(self._job.ids))
        return replace(self._job, ids=ids, max_tokens=max(1, self._job.max_tokens - used), schema=schema)

    def _total(self, last: Usage | None, before: int) -> Usage | None:
        """The engine counted only the last job, and took the earlier output for input.

        That job's cache hits are on what the first job computed, and so saved the request nothing.
        """
        if last is None or not before:
            return last
        return Usage(input_tokens=len(self._job.ids), output_tokens=before + last.output_tokens)
