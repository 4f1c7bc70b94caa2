"""What a recording says of each token, and of its request."""

import json
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.router.models.support import ScriptedEngine, Yields, encode, tiny_model
from tests.support.asking import CALL, CLOCK, WEATHER, ask, request, user
from thinkroute import (
    ChatModel,
    End,
    Options,
    ReasoningChunk,
    Sampling,
    Tokens,
    ToolCallDelta,
    ToolCallStart,
    fold,
)
from thinkroute.router.recordings import Recorder, Recording
from thinkroute.router.recordings.output import Remark, raw_text, trace_output

pytestmark = pytest.mark.anyio


async def recorded(model, asked, folder, prompts=False, **settings):
    recorder = Recorder(prompts=prompts)
    turn, finished = await ask(model, asked, recorder=recorder, **settings)
    recorder.save(folder / "r.jsonl", finished)
    recording = Recording.read(folder / "r.jsonl")
    assert fold(trace_output(recording).events) == turn
    return recording


def runs(recording, key=lambda token: token.part):
    tokens = trace_output(recording).tokens
    return [(kind, "".join(token.text for token in run)) for kind, run in groupby(tokens, key)]


def fate(token):
    return "dropped" if token.dropped else "steered" if token.steered else token.part


PIECES = ["<think>", "</think>", "</th", "<|im_end|>", CALL, "<tool_call>", "🌞", " a", "b", "\n", "`"]


@given(
    pieces=st.lists(st.sampled_from(PIECES), max_size=8),
    reason=st.sampled_from(["stop", "length"]),
    as_ids=st.booleans(),
)
async def test_the_tokens_spell_the_output_and_their_parts_spell_the_turn(tmp_path, pieces, reason, as_ids):
    model = tiny_model(Yields(*(map(encode, pieces) if as_ids else pieces), End(reason)), rescue=False)
    recording = await recorded(model, request(tools=(WEATHER,)), tmp_path)
    output = trace_output(recording)
    assert "".join(token.text for token in output.tokens) == raw_text(recording) == "".join(pieces)
    firsts = [token for token in output.tokens if not token.joined]
    assert [token.id for token in firsts] == (encode("".join(pieces)) if as_ids else [None] * len(pieces))
    for part in ("reasoning", "content"):
        text = "".join(token.text for token in output.tokens if token.part == part)
        assert "".join(text.split()) == "".join((getattr(fold(output.events), part) or "").split())


async def test_one_chunk_of_text_is_cut_where_its_parts_change(tmp_path):
    model = tiny_model(Yields(f"<think>Hm.</think>\nSo.{CALL}"))
    tokens = trace_output(await recorded(model, request(tools=(WEATHER,)), tmp_path)).tokens
    assert [(token.part, token.text[:9]) for token in tokens] == [
        ("framing", "<think>"),
        ("reasoning", "Hm."),
        ("framing", "</think>\n"),
        ("content", "So."),
        ("framing", "<tool_cal"),
        ("call", '{"name": '),
        ("framing", "\n</tool_c"),
    ]
    assert [token.joined for token in tokens] == [False, *[True] * 6]


async def test_a_marker_is_told_from_its_spelling(tmp_path):
    spelled = [id for char in "</think>" for id in encode(char)]
    model = tiny_model(ScriptedEngine([*encode("<think>"), *spelled, *encode("</think>a")]))
    recording = await recorded(model, request(), tmp_path)
    assert runs(recording, lambda token: token.marker) == [
        (True, "<think>"),
        (False, "</think>"),
        (True, "</think>"),
        (False, "a"),
    ]


@pytest.mark.parametrize("engine", ["ids", "text"])
async def test_a_forced_call_shows_what_was_dropped_and_what_steering_wrote(tmp_path, engine):
    class AsText(ScriptedEngine):
        async def items(self, job, text, error):
            for char in text:
                yield char

    replies = "<think>Hm.</think>No.", ' {"city": "Oslo"}}\n</tool_call>'
    scripted = (ScriptedEngine if engine == "ids" else AsText)(*replies)
    scripted.grammars = False
    asked = request(tools=(WEATHER,), tool_choice="required")
    recording = await recorded(tiny_model(scripted), asked, tmp_path)
    found = runs(recording, fate)
    assert found[:2] == [("framing", "<think>"), ("reasoning", "Hm.")]
    assert (found[2][0], found[3][0]) == ("dropped", "steered")
    assert found[2][1].startswith("</think>N")
    assert scripted.written().endswith(f"<think>Hm.{found[3][1]}")
    assert [remark.kind for remark in trace_output(recording).remarks] == ["rewind"]
    assert ("call", ' {"city": "Oslo"}}') in found


async def test_a_budget_and_a_rescue_are_steered(tmp_path):
    model = tiny_model(ScriptedEngine("<think>abcdefgh", "Done."))
    budget = runs(await recorded(model, request(thinking_budget=4), tmp_path), fate)
    assert [kind for kind, _ in budget] == ["framing", "reasoning", "steered", "content"]
    assert "</think>" in budget[2][1]

    model = tiny_model(ScriptedEngine("<think>ab<|im_end|>", "Done."))
    recording = await recorded(model, request(), tmp_path)
    assert runs(recording, fate)[2] == ("dropped", "<|im_end|>")
    assert Remark(before=4, kind="early_end") in trace_output(recording).remarks


async def test_what_follows_a_stop_sequence_is_dropped(tmp_path):
    model = tiny_model(Yields("<think>END</think>", "one EN", "D two"))
    recording = await recorded(model, request(stop=("END",)), tmp_path)
    assert runs(recording, fate)[-2:] == [("content", "one "), ("dropped", "END two")]


async def test_a_call_that_the_request_ruled_out_is_listed(tmp_path):
    model = tiny_model(ScriptedEngine(CALL + CALL.replace("get_weather", "get_time")))
    output = trace_output(await recorded(model, request(tools=(CLOCK,), only_listed_tools=True), tmp_path))
    assert [call.name for call in output.dropped_calls] == ["get_weather"]
    assert [call.name for call in fold(output.events).tool_calls] == ["get_time"]


async def test_a_chat_upstreams_own_text_is_kept_beside_the_events(tmp_path):
    start = ToolCallStart(index=0, id="c", name="get_weather")
    items = (
        ReasoningChunk(text="Hm."),
        "So.",
        "<tool_call>",
        "{oops",
        start,
        ToolCallDelta(index=0, text="{}"),
    )
    model = ChatModel(Yields(*items, End("stop")), name="m", dialect="qwen3")
    recording = await recorded(model, request(tools=(WEATHER,)), tmp_path)
    assert raw_text(recording) == "Hm.So.<tool_call>{oopsget_weather{}"
    assert runs(recording)[:2] == [("reasoning", "Hm."), ("content", "So.")]


async def test_a_streams_tokens_dont_double_its_output(tmp_path):
    model = tiny_model(ScriptedEngine("<think>a</think>b"))
    recording = await recorded(model, request(), tmp_path, options=Options(tokens=True))
    assert any(type(step.event) is Tokens for step in recording.steps)
    assert raw_text(recording) == "<think>a</think>b"


@pytest.mark.parametrize("prompts", [False, True])
async def test_the_users_text_is_kept_only_when_asked_and_a_salt_never(tmp_path, prompts):
    engine = ScriptedEngine(CALL)
    sampling = Sampling(temperature=0.0, seed=3, cache_salt="pepper")
    asked = request(user("My  🌞\nplan"), tools=(WEATHER,), sampling=sampling, thinking=False)
    recording = await recorded(tiny_model(engine), asked, tmp_path, prompts, labels={"tenant": "a"})
    header, text = recording.header, (tmp_path / "r.jsonl").read_text(encoding="utf-8")
    assert header.labels == {"tenant": "a"}
    assert header.settings == {
        "temperature": 0.0,
        "seed": 3,
        "thinking": False,
        "tool_choice": "auto",
        "stream": False,
    }
    [call] = fold(trace_output(recording).events).tool_calls
    assert [one.id for one in recording.steps[-1].outcome.calls] == [call.id]
    assert ("plan" in text, "pepper" in text) == (prompts, False)
    if prompts:
        assert header.title == "My 🌞 plan"
        assert json.loads(header.request.body)["messages"][0]["content"] == "My  🌞\nplan"
        assert header.rendered.ids == engine.jobs[0].ids == encode(header.rendered.text)
