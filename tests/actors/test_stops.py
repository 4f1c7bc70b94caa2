"""Stop sequences, and the limit on calls."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.streams import CALL, TOOLS, collect, ready, stalling
from thinkroute.actors import fold
from thinkroute.actors.policies.stops import StopSequences
from thinkroute.router import Router
from thinkroute.schemas import ContentChunk, Finished, InvalidOptions, Options


async def run(source, **setup):
    async with Router() as router:
        events = await collect((await router.open("qwen3", source=source, **setup)).events())
    return fold(events), events[-1]


@given(
    chunks=st.lists(st.text("ab]^", min_size=1, max_size=4)),
    sequences=st.lists(st.text("ab]^", max_size=4), max_size=6),
)
def test_the_sequence_that_completes_first_wins_in_any_chunking(chunks, sequences):
    stops, text = StopSequences(sequences), "".join(chunks)
    events = [event for chunk in chunks for event in stops.filter([ContentChunk(text=chunk)])] + stops.flush(
        "stop"
    )

    content, matched = text, None
    for end in range(len(text) + 1):
        if found := [stop for stop in sequences if stop and text[:end].endswith(stop)]:
            matched = max(found, key=len)
            content = text[: end - len(matched)]
            break
    assert "".join(event.text for event in events) == content
    assert (stops.end and stops.end.stop_sequence) == matched
    assert all(event.text for event in events)


def test_only_what_could_begin_a_sequence_is_held():
    assert StopSequences(["END"]).filter([ContentChunk(text="Even EN")]) == [ContentChunk(text="Even ")]


@pytest.mark.anyio
@pytest.mark.parametrize("stream_reasoning", [True, False])
async def test_a_sequence_matches_the_answer_only(stream_reasoning):
    source = stalling("<think>END here</think>one ENDtwo")
    turn, last = await run(source, stop=["END"], options=Options(stream_reasoning=stream_reasoning))
    assert (turn.reasoning, turn.content) == ("END here", "one ")
    assert last == Finished(reason="stop", stop_sequence="END")


@pytest.mark.anyio
async def test_arguments_are_not_matched_and_held_text_precedes_a_call():
    async with Router() as router:
        stream = await router.open("qwen3", source=ready(["an O", *CALL]), tools=TOOLS, stop=["Oslo"])
        events = await collect(stream.events())
    assert events[:2] == [ContentChunk(text="an "), ContentChunk(text="O")]
    assert [call.status for call in fold(events).tool_calls] == ["ok"]


@pytest.mark.anyio
async def test_a_cut_flushes_half_a_sequence():
    turn, last = await run(stalling("one EN"), stop="END", max_tokens=6)
    assert (turn.content, last) == ("one EN", Finished(reason="length"))


@pytest.mark.anyio
@pytest.mark.parametrize("text", ["one END", "one END</thi", "one\n"])
async def test_a_sequence_in_the_last_allowed_token_wins_over_length(text):
    _, last = await run(ready([text]), stop=["END", "\n"], max_tokens=1)
    assert (last.reason, last.fragment) == ("stop", None)
    assert last.stop_sequence in text


@pytest.mark.anyio
@pytest.mark.parametrize("chunks", [CALL * 3, ["".join(CALL * 3)]])
async def test_max_calls_ends_the_turn_after_whole_calls(chunks):
    turn, last = await run(stalling(chunks), tools=TOOLS, max_calls=2)
    assert [call.status for call in turn.tool_calls] == ["ok", "ok"]
    assert last == Finished(reason="stop")


@pytest.mark.anyio
async def test_a_truncated_call_is_not_a_whole_one():
    _, last = await run(stalling(CALL), tools=TOOLS, max_calls=1, max_tokens=4)
    assert last.reason == "length"


@pytest.mark.parametrize("sequences", [["a"] * 257, ["a" * 1025], [7]])
def test_sequences_past_the_limits_are_refused(sequences):
    with pytest.raises(InvalidOptions):
        StopSequences(sequences)
