"""Sources that yield events, so that one stream can feed another."""

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.streams import OUTPUT, TOOLS, assert_ordered, collect, ready, stalling
from thinkroute.actors import fold
from thinkroute.router import Router
from thinkroute.schemas import (
    ContentChunk,
    End,
    Finished,
    InvalidItem,
    ReasoningChunk,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
    Usage,
)

pytestmark = pytest.mark.anyio

START = ToolCallStart(index=0, id="c", name="f")


def delta(text, index=0):
    return ToolCallDelta(index=index, text=text)


def call(arguments, status="ok", index=0):
    return ToolCall(index=index, id="c", name="f", arguments=arguments, status=status)


async def relayed(source, **setup):
    async with Router() as router:
        return await collect((await router.open("plain", source=source, **setup)).events())


@pytest.mark.parametrize("limit", range(len(OUTPUT) + 2))
async def test_a_stream_that_feeds_another_gives_it_the_same_events(limit):
    async with Router() as router:
        setup = {"tools": TOOLS, "max_tokens": limit, "input_tokens": 5}
        first = await router.open("qwen3", source=ready(OUTPUT), **setup)
        second = await router.open("plain", source=first.events())
        assert await collect(second.events()) == await collect(first.events())


async def test_events_are_not_parsed():
    events = [ContentChunk(text=" <think>a</think> "), Finished(reason="stop")]
    async with Router() as router:
        assert await collect((await router.open("qwen3", source=ready(events))).events()) == events


@pytest.mark.parametrize(
    ("arguments", "end", "status"),
    [
        ('{"a', End("cancelled"), "truncated"),
        ('{"a', Finished(reason="length"), "truncated"),
        ('{"a', End("stop"), "malformed"),
        ("{}", End("stop"), "ok"),
        ("{}", End("error"), "truncated"),
        ("{}", Finished(reason="stop", cause="filtered"), "truncated"),
    ],
)
async def test_an_open_call_is_concluded(arguments, end, status):
    *events, last = await relayed(ready([START, delta(arguments), end, ContentChunk(text="late")]))
    assert events == [START, delta(arguments), call(arguments, status)]
    assert (last.reason, last.cause) == (end.reason, end.cause)


async def test_a_whole_call_gets_its_start_and_delta():
    assert (await relayed(ready([call("{}")])))[:-1] == [START, delta("{}"), call("{}")]


async def test_calls_that_a_source_numbers_alike_all_arrive():
    assert fold(await relayed(ready([call("{}")] * 2))).tool_calls == [call("{}")] * 2


async def test_a_call_that_was_concluded_early_is_not_published_twice():
    items = [START, delta("{}"), ContentChunk(text="a"), call("{}")]
    assert fold(await relayed(ready(items))).tool_calls == [call("{}")]


async def test_a_call_that_differs_from_its_deltas_is_not_runnable():
    events = await relayed(ready([START, delta('{"a": 1}'), call('{"a": 2}')]))
    assert fold(events).tool_calls == [call('{"a": 1}', "malformed")]


ANY_ITEM = st.sampled_from(
    [
        *(START, delta("{"), delta("}"), delta(""), call("{}"), call("{"), call("[]", "malformed")),
        *(ToolCallStart(index=1, id="c", name="f"), delta("{}", 1), call("{}", index=1)),
        *(ContentChunk(text="a"), ContentChunk(text=""), ReasoningChunk(text="b"), "text ", End("length")),
    ]
)


@given(items=st.lists(ANY_ITEM, max_size=10), limit=st.none() | st.integers(1, 5))
def test_events_in_any_order_are_published_in_the_documented_one(items, limit):
    assert_ordered(anyio.run(lambda: relayed(ready(items), max_tokens=limit)))


async def test_what_a_step_holds_back_never_reaches_the_subscriber():
    async def moderate(events):
        async for event in events:
            if "secret" in event.text:
                await checked.cancel(cause="filtered")
            yield event

    summaries = []
    async with Router() as router:
        raw = await router.open("qwen3", source=stalling(["The", " secret", " is"]))
        checked = await router.open("plain", source=moderate(raw.events()), on_end=summaries.append)
        events = await collect(checked.events())
    assert events == [ContentChunk(text="The"), Finished(reason="cancelled", cause="filtered")]
    assert summaries[0].cause == "filtered"


async def test_events_count_as_tokens_and_meet_stop_sequences():
    items = [ReasoningChunk(text="END"), "a", ContentChunk(text="b E"), ContentChunk(text="ND c")]
    turn = fold(await relayed(stalling(items), stop=["END"], input_tokens=3))
    assert (turn.reasoning, turn.content) == ("END", "ab ")
    assert turn.usage == Usage(input_tokens=3, output_tokens=4, reasoning_tokens=1)


async def test_events_count_towards_the_size_limit():
    async with Router(max_stream_bytes=1000) as router:
        stream = await router.open("plain", source=ready([START] * 1000))
        assert "max_stream_bytes" in (await stream.wait()).error


async def test_an_event_without_text_in_its_text_is_refused():
    async with Router() as router:
        with pytest.raises(InvalidItem, match="str"):
            await (await router.open("plain")).send(ContentChunk(text=None))


async def test_silence_is_named_as_the_cause():
    assert (await relayed(stalling([]), idle_timeout=0.01))[-1].cause == "idle"


async def test_a_turn_that_ends_on_its_last_allowed_token_has_no_cause():
    async with Router() as router:
        stream = await router.open("qwen3", source=ready(["Hi<|im_end|>", End("length", cause="context")]))
        assert await stream.wait() == Finished(reason="stop")
