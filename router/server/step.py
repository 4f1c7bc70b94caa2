"""The host's step between the model and the client, such as a moderation check.

The model's own stream is on a router that no route, watcher or store can reach. Only what the step
yields is published, so what it holds back is seen by nobody.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from thinkroute.router import Stream
from thinkroute.router.server.settings import ReplyStep
from thinkroute.schemas import Event, Finished, Tokens


async def through(step: ReplyStep, source: Stream) -> AsyncGenerator[Event, None]:
    """What `step` yields for the events of `source`. It ends in a `Finished` with the model's usage."""
    ending = None
    async with aclosing(step(source.events())) as events:
        async for event in events:
            if isinstance(event, Finished):
                ending = event
                break
            # Ids spell out the model's own text, so they would undo whatever the step has changed.
            if not isinstance(event, Tokens):
                yield event
    cut_short = not source.closed
    await source.cancel()
    theirs = await source.wait()
    # A step that drops the model's `Finished` must not turn a failure or a cut into a success.
    ending = ending or (Finished(reason="stop") if cut_short else theirs)
    yield replace(ending, usage=ending.usage or theirs.usage)
