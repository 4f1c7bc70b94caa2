"""Running a reply's choices side by side, each as a stream of its own.

Only Chat Completions can ask for several. Every other reply is the case of one choice.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from hashlib import blake2b

import anyio
from msgspec.structs import replace

from thinkroute.router.adapters import Adapter, Reply, Writer
from thinkroute.router.adapters.writer import failure_of
from thinkroute.router.server.http.responses import Client
from thinkroute.router.server.storage.responses import events_of
from thinkroute.router.server.streams import Opened, Prepared

# Engines take this seed to mean a random one.
_RANDOM_SEED = -1


class Choices:
    """The streams of one reply, one for each of its `writers`. The first that fails ends the reply."""

    def __init__(self, writers: Sequence[Writer]) -> None:
        self._writers = writers
        self._opened: dict[int, Opened] = {}

    async def open(
        self, prepared: Prepared, open_stream: Callable[[Prepared], Awaitable[Opened]], owner: AsyncExitStack
    ) -> None:
        """Open all the streams. Closing `owner` cancels them, also if this raises for one of them."""

        async def open_one(index: int) -> bool:
            opened = self._opened[index] = await open_stream(_choice(prepared, index))
            if not prepared.background:
                owner.push_async_exit(opened.stream)
            return True

        await self._for_each(open_one)

    async def stream(self, client: Client, id: str, keep_alive: float) -> None:
        """Send the reply as an event stream."""
        running, last_frames, in_turn = len(self._writers), b"", anyio.Lock(fast_acquire=True)

        async def relay(index: int) -> bool:
            nonlocal running, last_frames
            opened, writer = self._opened[index], self._writers[index]
            finished = await client.relay(opened.stream.events().batches(keepalive=keep_alive), writer)
            await opened.saved()
            # The reply's ending must not overtake that of a choice which waits for a slow client.
            async with in_turn:
                if finished and not last_frames:
                    running -= 1
                    if running and not failure_of(finished):
                        await client.write(writer.feed(finished))
                        return True
                    last_frames = writer.feed(finished)
            return False

        await client.begin(id, *self._writers)
        await self._for_each(relay)
        await client.end(last_frames)

    async def whole(self, adapter: Adapter) -> Reply:
        """Wait for the reply's end."""
        failed: list[int] = []

        async def wait(index: int) -> bool:
            await self._opened[index].saved()
            if failure_of(await self._opened[index].stream.wait()):
                failed.append(index)
            return not failed

        await self._for_each(wait)
        indexes = failed[:1] or range(len(self._writers))
        streams = [await events_of(self._opened[index].stream) for index in indexes]
        return adapter.whole([self._writers[index] for index in indexes], streams)

    async def _for_each(self, work: Callable[[int], Awaitable[bool]]) -> None:
        """Run `work` for all choices at once. When one returns false or raises, the others are cancelled."""
        if len(self._writers) == 1:
            await work(0)  # A task for it would only cost time.
            return
        errors: list[Exception] = []

        async def run(index: int) -> None:
            try:
                if await work(index):
                    return
            except Exception as error:
                # Raised inside the task group, it would come out wrapped in an ExceptionGroup.
                errors.append(error)
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for index in range(len(self._writers)):
                tasks.start_soon(run, index)
        if errors:
            raise errors[0]


def _choice(prepared: Prepared, index: int) -> Prepared:
    """The first choice is the request itself. Each later one has a stream id and a seed of its own."""
    if index == 0:
        return prepared
    prompt, request = prepared.prompt, prepared.prompt.request
    if request.sampling.seed not in (None, _RANDOM_SEED):
        # With `seed + index`, requests with neighbouring seeds would share choices. 31 bits fit every engine.
        digest = blake2b(f"{request.sampling.seed}/{index}".encode(), digest_size=4).digest()
        sampling = replace(request.sampling, seed=int.from_bytes(digest) >> 1)
        prompt = replace(prompt, request=replace(request, sampling=sampling))
    return replace(prepared, id=f"{prepared.id}-{index}", prompt=prompt)
