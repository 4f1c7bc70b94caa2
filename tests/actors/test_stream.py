"""One stream: who owns the parser, and how it ends."""

import threading

import anyio
import pytest

from tests.support.streams import OUTPUT, TOOLS, collect, paced, ready, stalling, until
from thinkroute.actors import Parser, fold, parse
from thinkroute.router import Router
from thinkroute.schemas import (
    ChannelFull,
    ContentChunk,
    End,
    Finished,
    InvalidItem,
    InvalidOptions,
    MissingTokenizer,
    Options,
    ReasoningChunk,
    StreamClosed,
    Text,
    Usage,
)

pytestmark = pytest.mark.anyio


def expected(items, reason, id="s", **setup):
    return parse("qwen3", "".join(items), finish=reason, id=id, **setup)


async def test_only_the_loop_thread_touches_the_parser(monkeypatch):
    threads, feed = set(), Parser.feed
    monkeypatch.setattr(Parser, "feed", lambda *args: threads.add(threading.get_ident()) or feed(*args))

    def engine(sender, letter):
        for _ in range(500):
            sender.send(letter)

    async with Router(channel_size=4) as router:
        stream = await router.open("qwen3")
        async with anyio.create_task_group() as tasks:
            for letter in "abc":
                tasks.start_soon(anyio.to_thread.run_sync, engine, stream.threadsafe(), letter)
        await stream.finish()
        assert sorted((await stream.result()).content) == sorted("abc" * 500)
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("stream_reasoning", [True, False])
@pytest.mark.parametrize("cut", ["cancel", "max_tokens"])
async def test_a_cut_at_any_token_flushes_to_every_subscriber(cut, stream_reasoning):
    setup = {"tools": TOOLS, "options": Options(stream_reasoning=stream_reasoning)}
    for count in range(len(OUTPUT) + 1):
        seen = []

        async def watch(events, seen=seen):
            seen.append(await collect(events))

        async with Router() as router, anyio.create_task_group() as tasks:
            limit = count if cut == "max_tokens" else None
            stream = await router.open("qwen3", id="s", max_tokens=limit, **setup)
            for _ in range(3):
                tasks.start_soon(watch, stream.events())
            for item in OUTPUT[:count]:
                stream.send_nowait(item)
            await stream.cancel()

        turn = expected(OUTPUT[:count], "cancelled" if cut == "cancel" else "length", **setup)
        assert [fold(events) for events in seen] == [turn] * 3
        assert [type(event) for event in seen[0]].index(Finished) == len(seen[0]) - 1


async def test_held_whitespace_and_buffered_reasoning_come_before_finished():
    async with Router() as router:
        stream = await router.open("qwen3", options=Options(stream_reasoning=False))
        await stream.send("<think>so far \n")
        await stream.cancel()
        assert await collect(stream.events()) == [
            ReasoningChunk(text="so far \n"),
            Finished(reason="cancelled"),
        ]


async def test_the_same_items_give_the_same_events_however_they_come():
    async with Router(retention=0) as router:
        logs = []
        for source in (ready, paced):
            stream = await router.open("qwen3", id="s", tools=TOOLS, source=source(OUTPUT))
            logs.append(await collect(stream.events()))
        stream = await router.open("qwen3", id="s", tools=TOOLS)
        for item in OUTPUT:
            stream.send_nowait(item)
        await stream.finish()
        logs.append(await collect(stream.events()))

    parser = Parser("qwen3", id="s", tools=TOOLS)
    assert logs == [[*(event for item in OUTPUT for event in parser.feed(item)), *parser.finish()]] * 3


async def test_the_first_cause_wins():
    async with Router() as router:
        stream = await router.open("qwen3")
        await stream.send("a")
        await stream.finish("length")
        await stream.cancel()
        await stream.finish("stop")
        await router.cancel(stream.id)
        with pytest.raises(StreamClosed):
            await stream.send("b")
        with pytest.raises(StreamClosed):
            stream.send_nowait("b")
    assert await collect(stream.events()) == [ContentChunk(text="a"), Finished(reason="length")]


async def test_ending_works_in_the_finally_of_a_cancelled_task():
    async with Router() as router:
        first, second = [await router.open("qwen3") for _ in range(2)]
        with anyio.CancelScope() as scope:
            try:
                first.send_nowait("held ")
                scope.cancel()
                await anyio.sleep_forever()
            finally:
                await first.cancel()
                await second.finish()
        assert router.open_streams == 0
        assert await first.result() == expected(["held "], "cancelled")
        assert (await second.result()).finish == "stop"


async def test_a_cancelled_send_has_sent_nothing():
    async with Router() as router:
        stream = await router.open("qwen3")
        with anyio.CancelScope() as scope:
            scope.cancel()
            await stream.send("lost")
        await stream.finish()
        assert (await stream.result()).content is None


@pytest.mark.parametrize("method", ["feed", "finish"])
async def test_a_parser_that_raises_ends_its_stream(monkeypatch, method):
    async with Router() as router:
        stream = await router.open("qwen3")
        await stream.send("kept")
        monkeypatch.setattr(Parser, method, lambda *_, **__: 1 / 0)
        await stream.send("!")
        await stream.finish()
        *events, last = await collect(stream.events())
    assert events[0] == ContentChunk(text="kept")
    assert last == Finished(reason="error", error="The parser failed.")


async def test_the_block_cancels_a_stream_that_has_not_ended():
    async with Router() as router:
        async with await router.open("qwen3", source=stalling(["a"])) as left:
            await anext(left.events())
        async with await router.open("qwen3", source=ready(["a"])) as done:
            await done.wait()
        assert [(await stream.result()).finish for stream in (left, done)] == ["cancelled", "stop"]


async def test_max_tokens_cuts_inside_a_batch_of_ids(tokenizer):
    ids = tokenizer.encode("<think>héllo 🙂</think>\n\nwörld<|im_end|>", add_special_tokens=False)
    async with Router() as router:
        for limit in range(1, len(ids) + 1):
            stream = await router.open(
                "qwen3", source=ready([ids, ids]), tokenizer=tokenizer, max_tokens=limit
            )
            turn = await stream.result()
            assert turn == parse("qwen3", ids[:limit], finish="length", tokenizer=tokenizer)
            assert turn.finish == ("stop" if limit == len(ids) else "length")


async def test_text_counts_as_its_sender_says_and_is_accepted_whole():
    async with Router() as router:
        items = [Text("a", tokens=0), Text("b", tokens=3), "c", Text("d", tokens=9), "e"]
        turn = await (await router.open("qwen3", source=ready(items), max_tokens=5)).result()
    assert (turn.content, turn.finish) == ("abcd", "length")


async def test_a_full_channel_refuses_and_send_makes_room():
    async with Router(channel_size=2) as router:
        stream = await router.open("qwen3")
        stream.send_nowait("a")
        stream.send_nowait("b")
        with pytest.raises(ChannelFull):
            stream.send_nowait("x")
        await stream.send("c")
        stream.send_nowait("d")
        stream.send_nowait("e")
        stream.send_nowait(End("stop"))
        assert (await stream.result()).content == "abcde"


async def test_ids_are_copied_on_entry(tokenizer):
    numpy = pytest.importorskip("numpy")
    buffer = numpy.array(tokenizer.encode("one two", add_special_tokens=False))
    async with Router() as router:
        stream = await router.open("qwen3", tokenizer=tokenizer)
        stream.send_nowait(buffer)
        buffer[:] = 0
        await stream.finish()
        assert (await stream.result()).content == "one two"


@pytest.mark.parametrize("item", [7, None, b"bytes", ["a"], [1.5], {1: 2}, Text("a", tokens=-1)])
async def test_a_bad_item_is_refused_and_the_stream_goes_on(item):
    async with Router() as router:
        stream = await router.open("qwen3")
        with pytest.raises(InvalidItem):
            await stream.send(item)
        with pytest.raises(MissingTokenizer):
            await stream.send([1])
        with pytest.raises(InvalidOptions):
            await stream.finish("done")
        await stream.send("fine")
        await stream.finish()
        assert await stream.result() == expected(["fine"], "stop")


async def test_a_thread_that_is_blocked_learns_of_the_end():
    accepted = []

    def engine(sender):
        with pytest.raises(StreamClosed):
            while True:
                sender.send(f"{len(accepted)} ")
                accepted.append(f"{len(accepted)} ")
        assert sender.closed

    async with Router(channel_size=1) as router, anyio.create_task_group() as tasks:
        stream = await router.open("qwen3")
        tasks.start_soon(anyio.to_thread.run_sync, engine, stream.threadsafe())
        await until(lambda: len(accepted) > 20)
        await stream.cancel()
    assert await stream.result() == expected(accepted, "cancelled")


async def test_a_plain_thread_sends_and_finishes():
    def engine(sender):
        for item in OUTPUT:
            sender.send(item)
        sender.finish("length")

    async with Router(channel_size=2) as router:
        stream = await router.open("qwen3", id="s", tools=TOOLS)
        thread = threading.Thread(target=engine, args=[stream.threadsafe()])
        thread.start()
        assert await stream.result() == expected(OUTPUT, "length", tools=TOOLS)
    thread.join()


async def test_a_sender_on_the_loop_thread_does_not_deadlock():
    async with Router(channel_size=1) as router:
        stream = await router.open("qwen3")
        for letter in "abc":
            stream.threadsafe().send(letter)
        stream.threadsafe().finish()
        assert (await stream.result()).content == "abc"


async def test_usage_is_the_sources_unless_counting_is_on():
    items = ["<think>", "a", Text(" b c", tokens=2), "</think>", "d", "e"]
    reported = Usage(input_tokens=9, output_tokens=8, cached_tokens=3)

    async def usage(items, **setup):
        return (await (await router.open("qwen3", source=ready(items), **setup)).result()).usage

    async with Router() as router:
        assert await usage(items) is None
        assert await usage([*items, End("stop", reported)]) == reported
        assert await usage(items, input_tokens=4) == Usage(
            input_tokens=4, output_tokens=7, reasoning_tokens=5
        )
        assert await usage(items, input_tokens=4, max_tokens=2) == Usage(
            input_tokens=4, output_tokens=2, reasoning_tokens=2
        )
        assert await usage([*items, End("stop", reported)], input_tokens=4) == Usage(
            input_tokens=9, output_tokens=8, reasoning_tokens=5, cached_tokens=3
        )
        assert await usage(
            [Text("<think>" + "a" * 45 + "</think>" + "b" * 40, tokens=20)], input_tokens=0
        ) == Usage(output_tokens=20, reasoning_tokens=9)


async def test_reasoning_tokens_are_exact_in_a_batch_of_ids(tokenizer):
    thought, answer = (tokenizer.encode(t, add_special_tokens=False) for t in ("<think>a b c</think>", "d e"))
    async with Router() as router:
        stream = await router.open(
            "qwen3", source=ready([thought + answer]), tokenizer=tokenizer, input_tokens=1
        )
        usage = (await stream.result()).usage
    assert (usage.reasoning_tokens, usage.output_tokens) == (len(thought), len(thought + answer))


async def test_a_source_sees_the_effect_of_each_item_before_it_gives_the_next():
    seen = []

    async def source():
        for item in ["<think>", "a", "</think>", "b"]:
            yield item
            seen.append((stream.phase, stream.reasoning_tokens))

    async with Router() as router:
        stream = await router.open("qwen3", source=source())
        await stream.wait()
    assert seen == [("reasoning", 1), ("reasoning", 2), ("content", 3), ("content", 3)]
