"""The supervisor: its lifetime, its limits and what it reports."""

import asyncio
import itertools
import logging
import subprocess
import sys

import anyio
import pytest
import structlog

from tests.support.streams import OUTPUT, TOOLS, collect, paced, ready, stalling
from thinkroute.router import Router
from thinkroute.schemas import (
    End,
    InvalidOptions,
    RouterClosed,
    StreamClosed,
    StreamExists,
    StreamNotFound,
    Text,
    TooManyStreams,
    UnknownDialect,
)

pytestmark = pytest.mark.anyio


async def finished(router, id, text="a"):
    stream = await router.open("qwen3", id=id)
    await stream.send(text)
    await stream.finish()


@pytest.mark.parametrize("how", ["returns", "raises", "is cancelled"])
async def test_open_streams_are_flushed_when_the_body(how):
    error = KeyError("mine")
    try:
        with anyio.CancelScope() as scope:
            async with Router() as router:
                pulled = await router.open("qwen3", source=stalling(["held "]))
                await anext(pulled.events())
                pushed = await router.open("qwen3")
                pushed.send_nowait("held ")
                if how == "raises":
                    raise error
                if how == "is cancelled":
                    scope.cancel()
                    await anyio.sleep_forever()
        assert how != "raises"
    except KeyError as caught:
        assert caught is error
    assert scope.cancelled_caught == (how == "is cancelled")
    for stream in (pulled, pushed):
        turn = await stream.result()
        assert (turn.content, turn.finish) == ("held ", "cancelled")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_native_cancellation_flushes_too():
    opened = asyncio.Future()

    async def host():
        async with Router() as router:
            stream = await router.open("qwen3", source=stalling(["held "]))
            await anext(stream.events())
            opened.set_result(stream)
            await stream.wait()

    task = asyncio.create_task(host())
    stream = await opened
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert (await stream.result()).content == "held "


async def test_a_router_opens_streams_only_while_it_runs():
    router = Router()
    with pytest.raises(RouterClosed, match="async with"):
        await router.open("qwen3")
    async with router:
        assert router.accepting
    with pytest.raises(RouterClosed):
        await router.open("qwen3")
    with pytest.raises(RouterClosed, match="only once"):
        await router.__aenter__()


async def test_ids_are_found_and_not_reused():
    async with Router() as router:
        await router.open("qwen3", id="open")
        await finished(router, "done")
        assert [await router.status(id) for id in ("open", "done", "none")] == ["open", "finished", None]
        for id in ("open", "done"):
            with pytest.raises(StreamExists):
                await router.open("qwen3", id=id)
        with pytest.raises(StreamNotFound):
            await router.cancel("none")
        with pytest.raises(StreamNotFound):
            await anext(router.subscribe("none"))


async def test_cancel_all_leaves_the_router_running():
    async with Router() as router:
        streams = [await router.open("qwen3") for _ in range(3)]
        await router.cancel_all()
        assert [(await stream.wait()).reason for stream in streams] == ["cancelled"] * 3
        assert not (await router.open("qwen3")).closed


@pytest.mark.parametrize(
    "setup", [{"max_tokens": -1}, {"max_calls": 0}, {"idle_timeout": 0}, {"id": ""}, {"source": ["a"]}]
)
async def test_a_refused_open_names_the_argument_and_takes_no_place(setup):
    async with Router(max_streams=1) as router:
        with pytest.raises(InvalidOptions, match=next(iter(setup))):
            await router.open("qwen3", **setup)
        with pytest.raises(UnknownDialect):
            await router.open("nonsense", id="s")
        await router.open("qwen3", id="s")


async def test_max_streams_counts_open_streams():
    async with Router(max_streams=2) as router:
        first, _ = [await router.open("qwen3") for _ in range(2)]
        with pytest.raises(TooManyStreams, match="max_streams"):
            await router.open("qwen3")
        await first.finish()
        await router.open("qwen3")
        assert router.open_streams == 2


@pytest.mark.parametrize(("item", "fits"), [("a", 100), ("é", 50), (" ", 100), (Text("ab", tokens=0), 50)])
async def test_max_stream_bytes_ends_an_endless_source(item, fits):
    async with Router(max_stream_bytes=100) as router:
        stream = await router.open(
            "qwen3", source=ready(itertools.repeat(item)), record=True, on_end=(seen := []).append
        )
        assert "max_stream_bytes" in (await stream.wait()).error
    assert seen[0].items[:-1] == [item] * fits


async def test_the_item_that_passes_max_stream_bytes_is_refused():
    async with Router(max_stream_bytes=4) as router:
        stream = await router.open("qwen3")
        await stream.send("abc")
        with pytest.raises(StreamClosed, match="max_stream_bytes"):
            stream.send_nowait("de")
        turn = await stream.result()
    assert (turn.content, turn.finish) == ("abc", "error")


@pytest.mark.parametrize("limit", [{"max_retained_streams": 2}, {"max_retained_bytes": 25_000}])
async def test_the_oldest_logs_are_evicted_but_not_from_under_a_subscriber(limit):
    async with Router(**limit) as router:
        await finished(router, "0", "a" * 10_000)
        attached = router.subscribe("0")
        for id in "12":
            await finished(router, id, "a" * 10_000)
        assert [await router.status(id) for id in "012"] == [None, "finished", "finished"]
        assert (await collect(attached))[0].text == "a" * 10_000


async def test_logs_expire_and_their_ids_are_free_again():
    async with Router(retention=0.05) as router:
        await finished(router, "s")
        assert await router.status("s") == "finished"
        await anyio.sleep(0.1)
        assert await router.status("s") is None
        await finished(router, "s", "again")
        assert (await anext(router.subscribe("s"))).text == "again"


async def test_drain_lets_streams_finish_and_then_cancels_the_rest():
    async with Router() as router:
        quick = await router.open("qwen3", source=paced("abc"))
        slow = await router.open("qwen3", source=stalling(["held "]))
        await router.drain(0.2)
        with pytest.raises(RouterClosed):
            await router.open("qwen3")
        turns = [await stream.result() for stream in (quick, slow)]
        assert [(turn.content, turn.finish) for turn in turns] == [("abc", "stop"), ("held ", "cancelled")]
        assert await collect(router.subscribe(slow.id))


async def test_drain_returns_when_the_last_stream_ends():
    async with Router() as router:
        stream = await router.open("qwen3", source=paced("abc"))
        with anyio.fail_after(20):
            await router.drain(600)
        assert (await stream.wait()).reason == "stop"


async def test_on_end_gets_a_summary_even_after_another_hook_failed():
    seen = []
    async with Router(on_end=lambda _: 1 / 0) as router:
        for setup in ({"id": "s", "source": paced(OUTPUT), "record": True}, {"max_tokens": 0}):
            await (await router.open("qwen3", tools=TOOLS, on_end=seen.append, **setup)).wait()
    full, empty = seen
    assert (full.id, full.dialect, full.reason, full.calls) == ("s", "qwen3", "stop", ("ok",))
    assert (full.input_tokens, full.output_tokens) == (None, len(OUTPUT))
    assert 0 < full.first_event < full.duration
    assert full.items == [*OUTPUT, End("stop")]
    assert (empty.reason, empty.first_event, empty.items) == ("length", None, None)


async def secret_stream():
    async def source():
        yield "secret output"
        raise ValueError("secret message")

    async with Router() as router:
        await (await router.open("qwen3", id="a\nb", prompt="secret prompt", source=source())).wait()


async def test_lines_go_to_the_standard_logger_and_hold_no_text(caplog, capsys):
    with caplog.at_level(logging.INFO, "thinkroute"):
        await secret_stream()
    failed, ended = [record.getMessage() for record in caplog.records if record.name == "thinkroute"]
    assert "ValueError" in failed
    assert "reason='error'" in ended and r"id='a\nb'" in ended
    assert "secret" not in caplog.text
    assert capsys.readouterr().out == ""
    assert not structlog.is_configured()


async def test_lines_follow_the_hosts_structlog():
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[capture])
    try:
        await secret_stream()
    finally:
        structlog.reset_defaults()
    assert [(line["event"], line["id"]) for line in capture.entries] == [
        ("source failed", "a\nb"),
        ("stream ended", "a\nb"),
    ]
    assert {"dialect", "reason", "output_tokens", "first_event", "duration"} <= capture.entries[1].keys()
    assert "secret" not in repr(capture.entries)


def test_importing_the_router_loads_nothing_heavy():
    check = (
        "import sys, thinkroute.router; print({'torch', 'transformers', 'redis', 'trio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"


async def test_an_async_on_end_runs_and_the_router_waits_for_it(caplog):
    heard = []

    async def slow(summary):
        await anyio.sleep(0.05)
        heard.append(summary.id)

    async def failing(summary):
        raise KeyError

    async with Router(on_end=slow) as router:
        await (await router.open("qwen3", id="a", on_end=failing)).finish()
        await router.open("qwen3", id="b", on_end=lambda summary: slow(summary))
        assert heard == []
    assert sorted(heard) == ["a", "b", "b"]
    assert "on_end failed" in caplog.text


async def test_an_on_end_that_hangs_is_cancelled_after_the_grace(caplog):
    async with Router(on_end=lambda _: anyio.sleep_forever(), source_grace=0.05) as router:
        await router.open("qwen3")
    assert "on_end outlived its grace" in caplog.text


async def test_an_erased_stream_is_gone_but_for_its_subscribers():
    async with Router() as router:
        stream = await router.open("qwen3", id="s")
        await stream.send("a")
        attached = router.subscribe("s")
        router.erase("s")
        router.erase("s")
        assert await router.status("s") is None
        assert [event.type for event in await collect(attached)] == ["content_chunk", "finished"]
