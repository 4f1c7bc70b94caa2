"""A Redis that is full, emptied or failed over gives true answers, or `StoreError`."""

import anyio
import pytest

from tests.support.redis import primary_address, redis_server
from tests.support.streams import collect, paced, until
from thinkroute.actors import fold
from thinkroute.router.stores import health
from thinkroute.schemas import StoreError

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
async def test_a_full_redis_makes_no_stream_failed_or_unknown(replica, redis, monkeypatch, policy):
    owner, other = await replica(lease=0.5), await replica(lease=0.5)
    old = await owner.open("qwen3", id="old")
    await old.send("a")
    following = other.subscribe("old")
    first = await anext(following)

    with redis.full(policy), monkeypatch.context() as patch:
        patch.setattr(health, "DOUBT_SECONDS", 0.1)
        await old.send("b")
        await old.finish()
        await (await owner.open("qwen3", id="new", source=paced("c"))).wait()
        await anyio.sleep(1)  # The lease runs out.
        for ask in (other.snapshot("old"), other.status("new"), other.cancel("new"), other.labels("new")):
            with pytest.raises(StoreError, match="full"):
                await ask

    assert [first, *await collect(following)] == await collect(old.events())
    assert fold(await collect(other.subscribe("new"))).content == "c"
    assert await other.status("none") is None


async def test_a_stream_can_be_cancelled_through_a_full_redis(replica, redis):
    owner, other = await replica(), await replica()
    stream = await owner.open("qwen3", id="s")
    with redis.full():
        await other.cancel("s")
        assert (await stream.wait()).reason == "cancelled"


async def test_an_emptied_redis_gets_back_open_and_finished_logs_with_their_labels(replica, redis):
    owner, other = await replica(), await replica()
    silent = await owner.open("qwen3", id="silent", labels={"key": "red"})
    await silent.send("a")
    done = await owner.open("qwen3", id="done", source=paced("bc"))
    events = await collect(other.subscribe("done"))
    assert await other.status("none") is None
    watcher = other.watch()

    redis.stop()
    redis.start()

    assert await other.labels("silent") == {"key": "red"}
    assert await other.snapshot("done") == events == await collect(done.events())
    await silent.finish()
    assert [(await anext(watcher)).stream_id for _ in range(2)] == ["silent", "silent"]


async def test_after_a_failover_writes_go_to_the_new_primary(replica, redis):
    with redis_server() as second, primary_address(redis) as address:
        owner, other = await replica(url=address.url), await replica(url=second.url)
        stream = await owner.open("qwen3", id="s")
        await stream.send("a")
        with redis.client() as first:
            await until(lambda: first.exists("thinkroute:log:s"))
            address.primary = second
            first.replicaof("127.0.0.1", second.port)

        await stream.send("b")
        await stream.finish()
        with second.client() as client:
            await until(lambda: client.hget("thinkroute:meta:s", "finished"))
        assert await other.snapshot("s") == await collect(stream.events())


async def test_an_erased_log_leaves_the_store_and_does_not_come_back(replica, redis):
    owner, other = await replica(), await replica()
    stream = await owner.open("qwen3", id="s")
    await stream.send("a")
    await anext(other.subscribe("s"))
    owner.erase("s")
    with redis.client() as client:
        await until(lambda: not client.keys("*:s"))
        client.flushall()
        await until(lambda: client.keys("*:replica:*"))
    assert await other.status("s") is None
