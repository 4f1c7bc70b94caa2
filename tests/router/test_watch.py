"""One subscription to all of a router's streams."""

import gc
import weakref

import anyio
import pytest

from tests.support.streams import OUTPUT, TOOLS, collect, paced, ready, stalling
from thinkroute.router import Router
from thinkroute.schemas import ContentChunk, Finished, InvalidOptions, RouterClosed, ToolCall
from thinkroute.schemas.errors import WatcherBehind

pytestmark = pytest.mark.anyio


def by_stream(envelopes):
    streams = {}
    for envelope in envelopes:
        streams.setdefault(envelope.stream_id, []).append(envelope.event)
    return streams


@pytest.mark.parametrize("reads", ["live", "after the router has closed"])
async def test_a_watcher_gets_every_open_and_later_stream_whole(reads):
    seen = []

    async def read():
        seen.extend(await collect(watcher))

    async with anyio.create_task_group() as tasks, Router(retention=0) as router:
        await (await router.open("qwen3", id="over", source=ready("x"))).wait()
        early = await router.open("qwen3", source=stalling(["held "]))
        await anext(early.events())
        watcher = router.watch()
        if reads == "live":
            tasks.start_soon(read)
        later = [await router.open("qwen3", source=paced(OUTPUT), tools=TOOLS) for _ in range(20)]
        later.append(await router.open("qwen3", source=ready(map(str, range(3000)))))
        later.append(await router.open("qwen3", max_tokens=0))
        for stream in later:
            await stream.wait()
    if reads != "live":
        await read()

    logs = {stream.id: await collect(stream.events()) for stream in [early, *later]}
    assert by_stream(seen) == logs
    assert logs[early.id][-1].reason == "cancelled"
    assert all(logs[each.stream_id][each.position - 1] is each.event for each in seen)


async def test_filters_keep_positions_that_resume_the_stream():
    async with Router() as router:
        watcher = router.watch(types=(ToolCall, Finished), labels={"team": "red"})
        for labels in ({"team": "blue"}, None, {"team": "red", "app": "a"}):
            stream = await router.open("qwen3", source=ready(OUTPUT), tools=TOOLS, labels=labels)
            await stream.wait()
    call, finished = await collect(watcher)
    assert (call.stream_id, call.labels, call.event.name) == (
        stream.id,
        {"team": "red", "app": "a"},
        "weather",
    )
    assert await collect(stream.events(after=call.position)) == [finished.event]


async def test_streams_lists_the_open_ones_with_their_labels():
    async with Router() as router:
        labels = {"team": "red"}
        first, second = await router.open("qwen3", labels=labels), await router.open("qwen3")
        labels["team"] = "changed"
        assert router.streams() == [first, second]
        await router.cancel(first.id, cause="filtered")
        assert (await first.wait()).cause == "filtered"
        assert router.streams() == [second]
        assert first.labels == await router.labels(first.id) == {"team": "red"}
        assert (await router.labels(second.id), await router.labels("none")) == ({}, None)


async def test_a_watcher_past_its_limit_gets_an_error_and_holds_nothing():
    async with Router(retention=0, max_watch_bytes=50_000) as router:
        slow, quick = router.watch(), router.watch(types=Finished)
        for _ in range(4):
            await (await router.open("qwen3", source=ready(["a" * 10_000]))).wait()
            await anext(quick)
        assert [len(events) for events in by_stream(await anext(slow.batches())).values()] == [2] * 4

        for _ in range(5):
            stream = await router.open("qwen3", source=ready(["a" * 10_000]))
            assert (await anext(quick)).stream_id == stream.id
        for _ in range(2):
            with pytest.raises(WatcherBehind, match=r"max_watch_bytes \(50000\)"):
                await anext(slow)


async def test_a_watcher_that_keeps_up_reads_a_stream_larger_than_its_limit():
    async with Router(max_watch_bytes=5000) as router:
        watcher, stream = router.watch(), await router.open("qwen3")
        for _ in range(20):
            await stream.send("a" * 1000)
            await anext(watcher)
        await stream.finish()
        assert (await anext(watcher)).position == 21


async def test_a_read_that_times_out_loses_nothing_and_batches_keep_alive():
    async with Router() as router:
        watcher, stream = router.watch(), await router.open("qwen3")
        with anyio.move_on_after(0.01):
            await anext(watcher)
        batches = watcher.batches(keepalive=0.01)
        assert await anext(batches) == []
        await stream.send("a")
        await stream.send("b")
        assert [each.event for each in await anext(batches)] == [ContentChunk(text=text) for text in "ab"]
    assert [[each.event.reason for each in batch] async for batch in batches] == [["cancelled"]]


@pytest.mark.parametrize("leaves", ["dropped", "closed"])
async def test_a_stream_stops_paying_for_a_watcher_that_has_left(leaves):
    async with Router() as router:
        stream, watcher = await router.open("qwen3"), router.watch()
        bus = stream._actor.bus
        await stream.send("a")
        assert bus.has_listeners
        if leaves == "closed":
            await watcher.aclose()
            assert await collect(watcher) == []
        else:
            gone = weakref.ref(watcher)
            del watcher
            gc.collect()
            assert gone() is None
        await stream.send("b")
        assert not bus.has_listeners


async def test_a_watcher_far_behind_lets_other_tasks_run():
    async with Router() as router, anyio.create_task_group() as tasks:
        watcher = router.watch(types=[Finished])
        await (await router.open("qwen3", source=ready(map(str, range(5000))))).wait()
        other = await router.open("qwen3")
        tasks.start_soon(other.send, "a")
        await anext(watcher)
        assert other.output_tokens == 1


@pytest.mark.parametrize(
    "labels",
    [{"a": 1}, {"": "a"}, {1: "a"}, {"a": "a" * 1025}, dict.fromkeys(map(str, range(33)), ""), ["a"]],
)
async def test_labels_are_small_strings(labels):
    async with Router() as router:
        with pytest.raises(InvalidOptions, match="label"):
            await router.open("qwen3", labels=labels)
        with pytest.raises(InvalidOptions, match="label"):
            router.watch(labels=labels)


async def test_a_watch_needs_event_classes_and_a_router_that_was_entered():
    router = Router()
    with pytest.raises(RouterClosed):
        router.watch()
    async with router:
        for types in ("tool_call", ["tool_call"], (), [str]):
            with pytest.raises(InvalidOptions, match="event classes"):
                router.watch(types=types)
    assert await collect(router.watch()) == []
