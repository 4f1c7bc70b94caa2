"""Several routers on one real Redis."""

import asyncio
import gc
import json
import subprocess
import sys

import anyio
import pytest

from tests.router.models.support import byte_tokenizer, described, encode
from tests.support.streams import CALL, OUTPUT, TOOLS, collect, paced, ready, stalling, until
from thinkroute.actors import fold
from thinkroute.router import Router
from thinkroute.router.stores import Write, follower
from thinkroute.schemas import (
    ContentChunk,
    Finished,
    InvalidOptions,
    Options,
    ReasoningChunk,
    ReasoningRetracted,
    StoreError,
    StreamExists,
    StreamNotFound,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
    Usage,
)

pytest.importorskip("redis", reason="needs the redis extra")

from thinkroute.router.stores.redis import RedisStore

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]


async def test_another_replica_reads_a_streams_tokens(replica):
    owner, other = await replica(), await replica()
    stream = await owner.open("qwen3", id="s", tokenizer=byte_tokenizer(), options=Options(tokens=True))
    await stream.send(described(encode("<think>é</think>🙂"), 2))
    await stream.finish()
    events = await collect(stream.events())
    assert sum(len(event.top_logprobs) for event in events if event.type == "tokens") == 8
    assert await collect(other.subscribe("s")) == events


async def test_any_replica_subscribes_and_resumes(replica):
    owner, other = await replica(), await replica()
    stream = await owner.open("qwen3", id="s", tools=TOOLS)
    assert (await other.status("s"), await other.snapshot("s")) == ("open", [])

    live = other.subscribe("s")
    for item in OUTPUT[:4]:
        await stream.send(item)
    first = await anext(live)
    assert (await other.snapshot("s"))[0] == first
    for item in OUTPUT[4:]:
        await stream.send(item)
    await stream.finish()

    events = await collect(stream.events())
    assert [first, *await collect(live)] == events
    assert (await other.status("s"), await other.snapshot("s")) == ("finished", events)
    for after in (0, 3, len(events) - 1, len(events), len(events) + 5):
        assert await collect(other.subscribe("s", after=after)) == events[after:]


async def test_any_replica_cancels_and_gets_the_flushed_text(replica, redis):
    owner, other = await replica(), await replica()
    stream = await owner.open("qwen3", id="s", source=stalling(["held "]))
    await anext(stream.events())
    await other.cancel("s", cause="filtered")
    events = await collect(other.subscribe("s"))
    turn = fold(events)
    assert events[-1].cause == "filtered"
    assert (turn.content, turn.finish) == ("held ", "cancelled")
    await other.cancel("s")
    with redis.client() as client:
        assert client.keys("*:cancel:*") == []
        assert all(client.ttl(key) > 0 for key in client.scan_iter())


async def test_ids_are_shared_between_replicas(replica):
    owner, other = await replica(), await replica()
    await owner.open("qwen3", id="s")
    with pytest.raises(StreamExists):
        await other.open("qwen3", id="s")
    assert other.open_streams == 0
    assert await other.status("none") is None
    for ask in (other.cancel("none"), other.snapshot("none"), anext(other.subscribe("none"))):
        with pytest.raises(StreamNotFound):
            await ask


async def test_opens_that_wait_for_the_store_respect_the_limits(replica):
    router = await replica(max_streams=3)
    opens = [router.open("qwen3", id=id) for id in "aabcdef"]
    results = await asyncio.gather(*opens, return_exceptions=True)
    opened = [result.id for result in results if not isinstance(result, Exception)]
    assert len(opened) == len(set(opened)) == router.open_streams == 3


async def test_a_log_outlives_its_router_and_then_expires(redis, replica):
    async with Router(store=RedisStore(redis.url, ttl=2, lease=1)) as owner:
        stream = await owner.open("qwen3", id="s")
        stream.send_nowait("held ")
    other = await replica()
    assert fold(await other.snapshot("s")) == await stream.result()
    with redis.client() as client:
        await until(lambda: not client.keys())
    assert await other.status("s") is None


async def test_a_silent_stream_keeps_its_lease_and_its_log(replica):
    owner, other = await replica(lease=1, ttl=1), await replica(lease=1)
    stream = await owner.open("qwen3", id="s", source=stalling(["a"]))
    reading = asyncio.create_task(collect(other.subscribe("s")))
    await anyio.sleep(2.2)
    await stream.finish()
    assert await reading == [ContentChunk(text="a"), Finished(reason="stop")]


async def test_long_logs_and_awkward_text_cross_whole(replica):
    owner, other = await replica(), await replica()
    items = ["\ud83d", " \x00", "é🙂\r\n", *map(str, range(10_000))]
    stream = await owner.open("qwen3", id="a:{b}*\n\udc80", source=ready(items))
    assert await collect(other.subscribe(stream.id)) == await collect(stream.events())


async def test_many_remote_subscribers_share_a_few_connections(replica, redis):
    owner, other = await replica(), await replica()
    streams = [await owner.open("qwen3", source=paced(["a", str(n)])) for n in range(600)]
    logs = await asyncio.gather(*[collect(other.subscribe(stream.id)) for stream in streams])
    assert [fold(log).content for log in logs] == [f"a{n}" for n in range(600)]
    with redis.client() as client:
        assert client.info()["connected_clients"] <= 5


async def test_a_log_that_nobody_reads_is_not_followed(replica, redis):
    owner, other = await replica(), await replica()
    await owner.open("qwen3", id="s", source=stalling(["a"]))
    await anext(other.subscribe("s"))
    gc.collect()
    await anyio.sleep(0.5)
    with redis.client() as client:
        client.config_resetstat()
        await anyio.sleep(0.3)
        assert "cmdstat_xread" not in client.info("commandstats")


OWNER = """
import anyio, json, sys
from thinkroute.router import Router
from thinkroute.router.stores.redis import RedisStore

async def main(url, items, tools):
    async with Router(store=RedisStore(url, lease=1)) as router:
        stream = await router.open("qwen3", id="s", tools=tools)
        for item in items:
            await stream.send(item)
        print("sent", flush=True)
        await stream.wait()

anyio.run(main, *json.loads(sys.argv[1]))
"""


async def test_a_killed_owner_leaves_what_was_mirrored_and_an_error(replica, redis):
    other = await replica(lease=1)
    arguments = json.dumps([redis.url, ["answer", *CALL[:4]], TOOLS])
    with subprocess.Popen([sys.executable, "-c", OWNER, arguments], stdout=subprocess.PIPE) as owner:
        try:
            assert await anyio.to_thread.run_sync(owner.stdout.readline) == b"sent\n"
            subscription = other.subscribe("s")
            async for event in subscription:
                if isinstance(event, ToolCallDelta) and event.text.endswith("Os"):
                    break
        finally:
            owner.kill()

    with anyio.fail_after(5):
        call, last = await collect(subscription)
    assert (call.name, call.arguments, call.status) == ("weather", '{"city": "Os', "truncated")
    assert (last.reason, last.cause) == ("error", "owner_lost")
    assert await other.status("s") == "finished"
    late = await collect(other.subscribe("s"))
    assert late == await other.snapshot("s")
    assert (late[0], late[-2:]) == (ContentChunk(text="answer"), [call, last])
    # A subscriber of the owner may have read further than the mirror had.
    assert await collect(other.subscribe("s", after=len(late) + 5)) == [last]


@pytest.mark.parametrize("returns", ["empty", "as it was", "from an older save"])
async def test_the_mirror_catches_up_after_an_outage(replica, redis, returns):
    owner, other = await replica(lease=2), await replica(lease=2)
    stream = await owner.open("qwen3", id="s")
    silent = await owner.open("qwen3", id="silent", source=stalling(["a"]))
    remote, seen = other.subscribe("s"), []
    for number in range(4):
        await stream.send(f"<{number}>")
        seen.append(await anext(remote))
        if number == 1 and returns == "from an older save":
            redis.save()
    redis.stop(save=returns == "as it was")

    for number in range(4, 26):
        await stream.send(f"<{number}>")
        await anyio.sleep(0.1)
    born = await owner.open("qwen3", id="born", source=paced("abc"))
    assert (await born.result()).content == "abc"
    for ask in (other.status("s"), other.cancel("s"), anext(other.subscribe("born"))):
        with pytest.raises(StoreError):
            await ask

    redis.start()
    seen.append(await anext(remote))
    await stream.finish()
    events = await collect(stream.events())
    assert seen + await collect(remote) == events
    assert await other.snapshot("s") == events
    assert await other.snapshot("born") == await collect(born.events())
    assert await other.snapshot(silent.id) == [ContentChunk(text="a")]


async def test_a_redis_that_hangs_holds_up_no_stream_and_repeats_no_event(replica, redis):
    owner, other = await replica(), await replica()
    stream = await owner.open("qwen3", id="s")
    with redis.frozen():
        # The mirror's write times out, and Redis carries it out when it wakes.
        await stream.send("a")
        with anyio.fail_after(5):
            assert (await (await owner.open("qwen3", source=paced("abc"))).result()).content == "abc"
        await anyio.sleep(1.5)
        await stream.send("b")
    await stream.finish()
    assert await collect(other.subscribe("s")) == await collect(stream.events())


async def test_a_subscriber_gives_up_on_a_redis_that_stays_away(replica, redis, monkeypatch):
    monkeypatch.setattr(follower, "PATIENCE", 0.3)
    owner, other = await replica(), await replica()
    await owner.open("qwen3", id="s", source=stalling(["a"]))
    subscription = other.subscribe("s")
    await anext(subscription)
    redis.stop()
    (last,) = await collect(subscription)
    assert last.reason == "error" and "store" in last.error


async def test_an_outage_keeps_no_more_than_the_retained_logs(replica, redis):
    owner, other = await replica(max_retained_streams=1), await replica()
    redis.stop()
    for id in ("old", "new"):
        await (await owner.open("qwen3", id=id)).finish()
    await anyio.sleep(0.6)
    redis.start()
    with redis.client() as client:
        await until(lambda: client.hget("thinkroute:meta:new", "finished"))
    assert await other.status("old") is None


async def test_a_router_that_closes_ends_its_remote_subscriptions(replica, redis):
    await (await replica()).open("qwen3", id="s", source=stalling(["a"]))
    async with Router(store=RedisStore(redis.url)) as other:
        subscription = other.subscribe("s")
        await anext(subscription)
    assert [event.reason for event in await collect(subscription)] == ["error"]


EVENTS = [
    ReasoningChunk(text="é"),
    ReasoningRetracted(),
    ContentChunk(text="a"),
    ToolCallStart(index=0, id="c", name="f"),
    ToolCallDelta(index=0, text="{}"),
    ToolCall(index=0, id="c", name="f", arguments="{}", status="ok"),
    Finished(reason="stop", usage=Usage(input_tokens=1, output_tokens=2)),
]
FORMAT_1 = (
    rb'[{"type":"reasoning_chunk","text":"\u00e9"},{"type":"reasoning_retracted"},'
    rb'{"type":"content_chunk","text":"a"},{"type":"tool_call_start","index":0,"id":"c","name":"f"},'
    rb'{"type":"tool_call_delta","index":0,"text":"{}"},'
    rb'{"type":"tool_call","index":0,"id":"c","name":"f","arguments":"{}","status":"ok","repaired":false},'
    rb'{"type":"finished","reason":"stop","fragment":null,"usage":{"input_tokens":1,"output_tokens":2,'
    rb'"reasoning_tokens":0,"cached_tokens":0,"estimated":false},"error":null,"stop_sequence":null,"cause":null}]'
)


async def test_format_1_is_pinned(replica, redis):
    """Replicas of two releases share a Redis during a rollout. Only adding fields and types is safe."""
    router = await replica()
    for _ in range(2):
        assert (await router.store.write("o", [Write("s", "c", 0, EVENTS)])).lengths == [7]
    with redis.client() as client:
        written = FORMAT_1.replace(b'"repaired":false', b'"repaired":false,"repairs":[]')
        assert client.xrange("thinkroute:log:s") == [(b"7-0", {b"v": b"1", b"events": written})]
        meta = client.hgetall("thinkroute:meta:s")
        assert 0 < int(meta.pop(b"lease")) / 1000 - client.time()[0] <= 7
        assert meta == {b"owner": b"o", b"claim": b"c", b"length": b"7", b"finished": b"1"}
    assert await collect(router.subscribe("s")) == EVENTS


@pytest.mark.parametrize(
    ("entry", "fields", "cause"),
    [
        ("7-0", {"v": 2, "events": FORMAT_1}, "format 1"),
        ("7-0", {"v": 1, "events": "[{"}, "damaged"),
        ("7-0", {"v": 1, "events": "[{}]"}, "damaged"),
        ("9-0", {"v": 1, "events": FORMAT_1}, "missing"),
    ],
)
async def test_a_log_that_cannot_be_read_fails_only_its_subscribers(replica, redis, entry, fields, cause):
    router = await replica()
    await router.store.write("o", [Write("bad", "c", 0, ()), Write("good", "c", 0, EVENTS)])
    with redis.client() as client:
        client.xadd("thinkroute:log:bad", fields, id=entry)
    bad, good = router.subscribe("bad"), router.subscribe("good")
    with pytest.raises(StoreError, match=cause):
        await anext(bad)
    assert await collect(good) == EVENTS


@pytest.mark.parametrize(
    "url", ["http://user:hunter2@127.0.0.1", "redis+sentinel://:hunter2@127.0.0.1:26379"]
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(InvalidOptions, match="redis://") as raised:
        RedisStore(url)
    assert "hunter2" not in str(raised.value)


def test_trio_is_refused_by_name(redis):
    with pytest.raises(StoreError, match="asyncio"):
        anyio.run(RedisStore(redis.url).states, ["a"], backend="trio")
