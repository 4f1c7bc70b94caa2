"""Runs a chat job as a stream's source. A chat route can't continue a reply, so nothing here steers."""

from collections.abc import AsyncGenerator

from thinkroute.actors.actor import Actor
from thinkroute.router.models.engine import ChatJob, Engine
from thinkroute.router.models.source import JobSource
from thinkroute.schemas import Item, ReasoningChunk, Text


class ChatJobSource(JobSource):
    """The reply may come as ids, as text, or split into events."""

    def __init__(self, engine: Engine, job: ChatJob, unprintable: frozenset[int]) -> None:
        super().__init__(engine, unprintable)
        self._job = job

    async def run(self, actor: Actor) -> AsyncGenerator[Item, None]:
        # Until the upstream sends its counts, the actor has only counted chunks.
        actor.count_as_estimate()
        open_block = actor.dialect.think if actor.phase == "reasoning" else None
        async with self.started(self._job) as items:
            async for item in items:
                if open_block and isinstance(item, ReasoningChunk):
                    # The prompt opened a think block, but the upstream splits the reasoning itself. So the
                    # parser would never see the block close.
                    yield Text(open_block.close, 0)
                    open_block = None
                yield [id for id in item if id not in self._unprintable] if isinstance(item, list) else item
