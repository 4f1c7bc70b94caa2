"""Many streams at once, and many one after another."""

import asyncio
import gc
import random
import sys

import anyio
import psutil
import pytest

from tests.bench.router import idle_bytes
from tests.support.streams import OUTPUT, TOOLS, collect, ready
from thinkroute.actors import fold, parse
from thinkroute.router import Router

pytestmark = pytest.mark.anyio


@pytest.mark.heavy
async def test_ten_thousand_streams_with_random_cancels_and_stalled_subscribers():
    chance, go = random.Random(7), anyio.Event()
    accepted, cancelled = {}, set()
    cuts = {str(n): chance.randrange(len(OUTPUT)) for n in chance.sample(range(10_000), 3333)}
    due = []

    async def source(id):
        await go.wait()
        for number, item in enumerate(OUTPUT):
            if cuts.get(id) == number:
                due.append(id)
                await anyio.sleep_forever()
            if chance.random() < 0.2:
                await anyio.lowlevel.checkpoint()
            accepted[id].append(item)
            yield item

    async with Router() as router:
        streams = []
        for id in map(str, range(10_000)):
            accepted[id] = []
            stream = await router.open("qwen3", id=id, tools=TOOLS, source=source(id))
            streams.append((stream, stream.events()))
        assert router.open_streams == 10_000
        go.set()
        while router.open_streams:
            await anyio.lowlevel.checkpoint()
            while due:
                cancelled.add(due[-1])
                await router.cancel(due.pop())

    assert cancelled == cuts.keys()
    for stream, stalled in streams:
        reason = "cancelled" if stream.id in cancelled else "stop"
        turn = parse("qwen3", "".join(accepted[stream.id]), finish=reason, tools=TOOLS, id=stream.id)
        assert fold(await collect(stalled)) == turn


@pytest.mark.heavy
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_memory_stays_flat_over_sixty_thousand_streams():
    async def run(count):
        for _ in range(count // 100):
            pulled = [await router.open("qwen3", source=ready("ab")) for _ in range(25)]
            for _ in range(75):
                async with await router.open("qwen3") as pushed:
                    pushed.send_nowait("a")
            assert [(await stream.wait()).reason for stream in pulled] == ["stop"] * 25
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        return sys.getallocatedblocks(), len(asyncio.all_tasks()), psutil.Process().num_fds()

    async with Router() as router:
        # By then the retained logs have reached their limit.
        blocks, *handles = await run(20_000)
        blocks_after, *handles_after = await run(40_000)
    assert blocks_after - blocks < 5000
    assert handles_after == handles


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_idle_stream_takes_at_most_20_kb():
    assert await idle_bytes(200) <= 20_000
