"""A Redis that is full, emptied or failed over gives a log whole, or with an error at its end."""

import anyio
import pytest

from tests.support.redis import follow, link_to, redis_server, sentinel_for
from tests.support.streams import collect, paced, until

redis_py = pytest.importorskip("redis", reason="needs the redis extra")
pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]


async def test_a_full_redis_makes_no_running_stream_failed(replica, redis):
    owner, other = await replica(lease=1), await replica(lease=1)
    stream = await owner.open("qwen3", id="s")
    await stream.send("a")
    following = other.subscribe("s")
    first = await anext(following)

    with redis.full():
        await stream.send("b")
        await anyio.sleep(1.7)  # longer than a follower waits for an owner
        assert await other.status("s") == "open"

    await stream.finish()
    assert [first, *await collect(following)] == await collect(stream.events())


@pytest.mark.parametrize("fault", ["its owner is cut off", "its end is lost", "it is evicted"])
async def test_a_follower_of_a_broken_log_gets_an_error(replica, redis, fault):
    with link_to(redis) as link, redis.client() as client:
        owner, other = await replica(url=link.url, lease=0.5), await replica(lease=0.5)
        stream = await owner.open("qwen3", id="s")
        await stream.send("a")
        following = other.subscribe("s")
        await anext(following)
        link.cut = True
        await stream.finish()
        if fault == "its end is lost":
            client.hset("thinkroute:meta:s", "finished", 1)
        elif fault == "it is evicted":
            client.flushall()
        assert [(event.reason, event.cause) for event in await collect(following)] == [
            ("error", "owner_lost")
        ]


async def test_a_stream_can_be_cancelled_through_a_full_redis(replica, redis):
    owner, other = await replica(), await replica()
    stream = await owner.open("qwen3", id="s")
    with redis.full():
        await other.cancel("s")
        assert (await stream.wait()).reason == "cancelled"


async def test_an_emptied_redis_gets_back_an_open_log_with_its_labels(replica, redis):
    owner, other = await replica(lease=1), await replica(lease=1)
    silent = await owner.open("qwen3", id="silent", labels={"key": "red"})
    await silent.send("a")
    await anext(other.subscribe("silent"))
    with redis.client() as client:
        client.flushall()
        await until(lambda: client.exists("thinkroute:log:silent"))
    assert await other.labels("silent") == {"key": "red"}
    assert await other.snapshot("silent") == await owner.snapshot("silent")


async def test_a_sentinel_url_follows_a_failover(replica):
    options = ("--save", "", "--repl-diskless-sync-delay", 0)
    with redis_server(*options) as first, redis_server(*options) as second:
        follow(second, first)
        settings = ("sentinel down-after-milliseconds main 500", "requirepass s@fe")
        with sentinel_for(first, *settings) as sentinel, redis_server() as gone:
            gone.stop()
            hosts = f"127.0.0.1:{gone.port},127.0.0.1:{sentinel.port}"
            url = f"redis+sentinel://{hosts}/main/2?sentinel_password=s%40fe"
            owner, other = await replica(url=url), await replica(url=url)
            stream = await owner.open("qwen3", id="s")
            await stream.send("a")
            following = other.subscribe("s")
            seen = [await anext(following)]
            with redis_py.Redis(port=sentinel.port, host="127.0.0.1", password="s@fe", protocol=2) as client:
                await until(lambda: client.sentinel_slaves("main"))
            first.stop()
            await stream.send("b")
            await stream.finish()
            assert seen + await collect(following) == await collect(stream.events())
            with second.client() as client:
                assert "db2" in client.info("keyspace")


async def test_a_log_is_kept_no_longer_than_its_retention(replica, redis):
    router = await replica(retention=60)
    for id, settings in (("usual", {}), ("brief", {"retention": 0.05}), ("long", {"retention": 600})):
        await (await router.open("qwen3", id=id, source=paced("a"), **settings)).wait()
    with redis.client() as client:
        await until(lambda: client.hget("thinkroute:meta:long", "finished"))
        assert [0 < client.ttl(key) <= 60 for key in client.keys("*:log:*")] == [True] * 3
        await until(lambda: not client.keys("*:brief"))
    assert [await router.status(id) for id in ("usual", "brief")] == ["finished", None]


async def test_after_a_failover_writes_go_to_the_new_primary(replica, redis):
    with redis_server() as second, link_to(redis) as address:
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
        await anyio.sleep(0.3)
    assert await other.status("s") is None
