"""The log, and subscribers as cursors in it."""

import gc
import tracemalloc
from contextlib import aclosing

import anyio
import pytest

from tests.support.streams import OUTPUT, TOOLS, collect, paced, ready
from thinkroute.actors.bus import BATCH
from thinkroute.router import Router
from thinkroute.schemas import ContentChunk, Finished, InvalidOptions

pytestmark = pytest.mark.anyio


async def test_early_late_and_resumed_subscribers_read_the_same_log():
    async with Router() as router:
        stream = await router.open("qwen3", id="s", tools=TOOLS, source=paced(OUTPUT))
        ahead = router.subscribe("s", after=3)
        events = await collect(stream.events())
        assert await collect(ahead) == events[3:]
        for after in range(len(events) + 2):
            assert await collect(router.subscribe("s", after=after)) == events[after:]
        with pytest.raises(InvalidOptions):
            router.subscribe("s", after=-1)


async def test_stalled_failing_and_leaving_subscribers_harm_nobody():
    async with Router() as router:
        stream = await router.open("qwen3", source=paced(["a"] * 3000))
        stalled = stream.events()
        await anext(stalled)
        with pytest.raises(ZeroDivisionError):
            async for _ in stream.events():
                raise ZeroDivisionError
        async with aclosing(stream.events()) as left:
            await anext(left)
        assert await collect(left) == []
        assert not stream.closed

        turn = await stream.result()
        assert (turn.content, turn.finish) == ("a" * 3000, "stop")
        assert len(await collect(stalled)) == 3000


async def test_a_read_that_times_out_loses_nothing_and_leaves_nothing():
    async with Router() as router:
        stream = await router.open("qwen3")
        events = stream.events()

        async def give_up(times):
            for _ in range(times):
                with anyio.move_on_after(0):
                    await anext(events)
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        tracemalloc.start()
        try:
            before = await give_up(10)
            assert await give_up(2000) - before < 100_000
        finally:
            tracemalloc.stop()
        await stream.send("a")
        assert await anext(events) == ContentChunk(text="a")


async def test_a_batch_is_everything_that_is_there():
    async with Router() as router:
        stream = await router.open("qwen3")
        subscription = stream.events()
        batches = subscription.batches()
        for letter in "abc":
            stream.send_nowait(letter)
        assert await anext(batches) == [ContentChunk(text=letter) for letter in "abc"]
        assert subscription.position == 3
        await stream.finish()
        assert await collect(batches) == [[Finished(reason="stop")]]


async def test_silence_gives_empty_batches():
    async with Router() as router:
        stream = await router.open("qwen3")
        batches = stream.events().batches(keepalive=0.03)
        start = anyio.current_time()
        assert [await anext(batches), await anext(batches)] == [[], []]
        assert anyio.current_time() - start >= 0.059
        await stream.send("a")
        assert await anext(batches) == [ContentChunk(text="a")]
        assert await anext(batches) == []
        await stream.cancel()
        assert await collect(batches) == [[Finished(reason="cancelled")]]


@pytest.mark.parametrize("batched", [False, True])
async def test_a_long_replay_lets_other_tasks_run(batched):
    async with Router() as router:
        stream = await router.open("qwen3", source=ready(["a"] * BATCH * 8))
        await stream.wait()
        other = await router.open("qwen3", source=ready(["b"]))
        read = await collect(stream.events().batches() if batched else stream.events())
        assert other.closed
        assert sum(map(len, read)) == BATCH * 8 + 1 if batched else len(read) == BATCH * 8 + 1
