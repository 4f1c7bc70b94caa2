"""Runs a chat job as a stream's source. A chat route can't continue a reply, so nothing here steers."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec.structs import replace

from thinkroute.actors.actor import Actor
from thinkroute.router.models.engine import ChatJob, Engine, Job
from thinkroute.router.models.source import JobSource
from thinkroute.router.prompts.images import has_new_images, without_images
from thinkroute.schemas import InvalidRequest, Item, ReasoningChunk, Text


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
                yield self.printable(item) if isinstance(item, list) else item

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        """Tries again with notes for the images, if the upstream refuses those and none of them is new.

        Most upstreams don't say beforehand whether their model can see.
        """
        request = self._job.request
        async with AsyncExitStack() as stack:
            try:
                items = await stack.enter_async_context(super().generate(job))
            except InvalidRequest as refusal:
                if refusal.param != "images" or has_new_images(request):
                    raise
                noted = replace(job, request=without_images(request))
                items = await stack.enter_async_context(super().generate(noted))
            yield items
