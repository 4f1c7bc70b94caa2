"""A watcher sees the streams of all replicas."""

import anyio
import pytest

from tests.router.test_watch import by_stream
from tests.support.streams import OUTPUT, TOOLS, collect, paced, until
from thinkroute.router import Router
from thinkroute.router.stores import Write
from thinkroute.schemas import ContentChunk, Finished, ToolCallStart

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]


async def until_finished(watcher, streams):
    envelopes = []
    with anyio.fail_after(60):
        while sum(isinstance(each.event, Finished) for each in envelopes) < streams:
            envelopes.append(await anext(watcher))
    return envelopes


async def test_every_open_and_later_stream_comes_once_and_whole(replica, redis):
    here, there = await replica(lease=0.6), await replica(lease=0.6)
    await there.open("qwen3", id="over", source=paced("a"))
    await collect(here.subscribe("over"))
    silent = await there.open("qwen3", labels={"team": "red"})
    await silent.send("a")
    await anyio.sleep(1.5)  # Both are now older than a lease.

    everything, red = here.watch(), here.watch(types=[Finished], labels={"team": "red"})
    streams = [await router.open("qwen3", source=paced(OUTPUT), tools=TOOLS) for router in [there, here] * 20]
    seen = await until_finished(everything, 40)
    await anyio.sleep(0.5)  # The silent stream is announced again.
    await silent.finish()
    seen += await until_finished(everything, 1)
    last = await there.open("qwen3", source=paced("z"), labels={"team": "red"})
    seen += await until_finished(everything, 1)

    logs = {stream.id: await collect(stream.events()) for stream in [silent, *streams, last]}
    assert by_stream(seen) == logs
    assert all(logs[each.stream_id][each.position - 1] == each.event for each in seen)
    assert [(each.stream_id, each.labels) for each in await until_finished(red, 2)] == [
        (stream.id, {"team": "red"}) for stream in (silent, last)
    ]


async def test_a_stream_whose_owner_was_held_up_as_the_watch_began_comes_once_it_writes(replica):
    router, other = await replica(lease=0.6), await replica()
    events = [ContentChunk(text="a"), Finished(reason="stop")]
    await router.store.write("late", [Write("held", "claim", 0, events[:1], {}, True, 60)])
    await anyio.sleep(0.7)  # Its lease has run out.
    watcher = router.watch()
    await other.open("qwen3", source=paced("z"))
    await until_finished(watcher, 1)  # So the watcher has had its first look.
    await router.store.write("late", [Write("held", "claim", 1, events[1:], {}, False, 60)])
    assert by_stream(await until_finished(watcher, 1)) == {"held": events}


async def test_a_watcher_hears_of_a_dead_owner_and_of_a_damaged_log(replica, redis):
    router = await replica(lease=0.4)
    watcher = router.watch()
    call = ToolCallStart(index=0, id="c", name="f")
    await router.store.write("dead", [Write("lost", "1", 0, [call]), Write("damaged", "2", 0, ())])
    with redis.client() as client:
        client.xadd("thinkroute:log:damaged", {"v": 1, "events": "[{"}, id="1-0")
    logs = by_stream(await until_finished(watcher, 2))
    start, cut, ending = logs["lost"]
    assert (start, cut.status, ending.cause) == (call, "truncated", "owner_lost")
    assert "damaged" in logs["damaged"][0].error


async def test_a_watcher_loses_nothing_to_an_outage(replica, redis):
    here, there = await replica(), await replica()
    watcher, before = here.watch(), await there.open("qwen3")
    await before.send("a")
    seen = [await anext(watcher)]
    redis.stop()
    await before.finish()
    during, local = await there.open("qwen3", source=paced("b")), await here.open("qwen3", source=paced("c"))
    seen += await until_finished(watcher, 1)
    redis.start()
    seen += await until_finished(watcher, 2)
    assert by_stream(seen) == {
        stream.id: await collect(stream.events()) for stream in (before, during, local)
    }


async def test_closing_a_router_tells_its_watcher_nothing_false_about_remote_streams(replica, redis):
    from thinkroute.router.stores.redis import RedisStore

    stream = await (await replica()).open("qwen3")
    await stream.send("a")
    async with Router(store=RedisStore(redis.url)) as router:
        watcher = router.watch()
        assert (await anext(watcher)).event == ContentChunk(text="a")
    assert await collect(watcher) == []


async def test_a_router_without_watchers_does_not_look_for_streams(replica, redis):
    router = await replica()
    watcher = router.watch()
    with redis.client() as client:
        await until(lambda: "cmdstat_zrangebyscore" in client.info("commandstats"))
        await watcher.aclose()
        await anyio.sleep(0.3)
        client.config_resetstat()
        await anyio.sleep(0.3)
        assert "cmdstat_zrangebyscore" not in client.info("commandstats")
