import json
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.router.models.support import ScriptedEngine, Yields, tiny_model
from tests.support.asking import CALL, WEATHER, ask, request, user
from tests.support.upstream import Reply
from thinkroute.actors import get_dialect, parse
from thinkroute.actors.policies import Policy
from thinkroute.router import Router
from thinkroute.router.engines import Recorder, Recording
from thinkroute.schemas import ContentChunk, End, InvalidRecording, Markers, Options

pytestmark = pytest.mark.anyio

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*.jsonl"))
HEADER = '{"format": "thinkroute-recording", "version": 1, "dialect": "qwen3"}'


async def replay(path, **settings):
    async with Router() as router:
        stream = await Recording.read(path).open(router, **settings)
        return await stream.result(), await stream.wait()


async def live_and_replayed(model, asked, path, **settings):
    recorder = Recorder()
    live = await ask(model, asked, recorder=recorder, **settings)
    recorder.save(path, live[1])
    return live, await replay(path)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
async def test_an_example_replays_as_its_ids_parse_with_the_real_tokenizer(path, tokenizer):
    recording = Recording.read(path)
    header, ids = recording.header, [id for step in recording.steps for id in step.ids or ()]
    for limit in range(1, len(ids) + 1, 1 if "emoji" in path.stem else 7):
        turn, _ = await replay(path, max_tokens=limit)
        real = parse(
            "qwen3",
            ids[:limit],
            finish="length",
            prompt=header.prompt,
            tools=header.tools,
            tokenizer=tokenizer,
            id=header.id,
        )
        # A cut inside a character leaves U+FFFD live, and nothing in a replay.
        assert (turn.reasoning, (turn.content or "").rstrip("\ufffd ")) == (
            real.reasoning,
            (real.content or "").rstrip("\ufffd "),
        )
        assert (turn.tool_calls, turn.finish, turn.fragment) == (real.tool_calls, real.finish, real.fragment)


async def test_the_examples_cover_what_they_should():
    turns = {path.stem: (await replay(path))[0] for path in EXAMPLES}
    assert "132" in turns["thought-answer"].reasoning and "132" in turns["thought-answer"].content
    assert turns["thinking-off"].reasoning is None and turns["thinking-off"].content
    assert [len(turns[name].tool_calls) for name in ("one-call", "parallel-calls")] == [1, 2]
    assert "こんにちは" in turns["non-latin-emoji"].content and "🌞" in turns["non-latin-emoji"].content
    cut = turns["cut-mid-thought"]
    assert (cut.finish, cut.content) == ("length", None) and cut.reasoning


PIECES = ["<think>", "</think>", "<tool_call>", "<|im_end|>", CALL, "🌞", "こ", " a", "\n", "`", "\ufffd"]


@given(
    pieces=st.lists(
        st.tuples(st.sampled_from(PIECES), st.sampled_from(["ids", "spelled", "odd"])), max_size=8
    ),
    reason=st.sampled_from(["stop", "length", "cancelled"]),
    thinking=st.booleans(),
    odd=st.sampled_from(["half", "text"]),
)
async def test_any_output_replays_to_the_live_turn(loaded, tmp_path, pieces, reason, thinking, odd):
    """Rule 24 too: the same marker comes as its id, spelled from characters, and as text."""
    encode = loaded.tokenizer.encode
    items = []
    for piece, how in pieces:
        ids = [id for char in piece for id in encode(char)] if how == "spelled" else encode(piece)
        items.append({"half": ids[:1], "text": piece}[odd] if how == "odd" else ids)
    loaded.engine = Yields(*items, End(reason))
    live, replayed = await live_and_replayed(
        loaded, request(tools=(WEATHER,), thinking=thinking), tmp_path / "r"
    )
    assert replayed == live


@pytest.mark.parametrize(
    ("replies", "fields"),
    [
        (["<think>END</think>one END two"], {"stop": ("END",)}),
        ([f"{CALL}\n{CALL}"], {"tools": (WEATHER,), "parallel_calls": False}),
        (["<think>" + "on " * 50, "Done."], {"thinking_budget": 5}),
        (['"arguments": {}}\n</tool_call>'], {"tools": (WEATHER,), "tool_choice": "required"}),
        (['"<think>"'], {"output_schema": {"type": "string"}}),
        ([Reply("<think>a </th", ids=False, then="die")], {}),
    ],
)
async def test_a_steered_or_failed_stream_replays_alike(model, upstream, tmp_path, replies, fields):
    upstream.script(*replies)
    path = tmp_path / "r.jsonl"
    asked = request(user("my secret"), **fields)
    live, replayed = await live_and_replayed(model, asked, path, options=Options(stream_reasoning=False))
    assert replayed == live
    assert "my secret" not in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


async def test_a_dialect_that_isnt_built_in_travels_with_its_recording(tmp_path):
    dialect = replace(get_dialect("qwen3"), think=Markers("[muse]", "[/muse]"))
    model = tiny_model(ScriptedEngine("[muse]Hm.[/muse]Yes."), dialect)
    live, replayed = await live_and_replayed(model, request(), tmp_path / "r")
    assert replayed == live
    assert (live[0].reasoning, live[0].content) == ("Hm.", "Yes.")


async def test_a_stream_with_policies_of_its_own_is_recorded_as_events(tmp_path):
    class Shout(Policy):
        def filter(self, events):
            return [ContentChunk(text=e.text.upper()) if e.type == "content_chunk" else e for e in events]

    model, asked = tiny_model(ScriptedEngine(f"See.{CALL} the end")), request(tools=(WEATHER,), stop=("END",))
    live, replayed = await live_and_replayed(model, asked, tmp_path / "r", policies=[Shout()])
    assert replayed == live
    assert (live[0].content, len(live[0].tool_calls)) == ("SEE.\nTHE ", 1)


@pytest.mark.parametrize("fields", [{"thinking_budget": 3}, {"output_schema": {}}])
async def test_a_recording_has_the_current_version(tmp_path, fields):
    model = tiny_model(ScriptedEngine("<think>One, two", "7"))
    live, replayed = await live_and_replayed(model, request(**fields), tmp_path / "r")
    assert (replayed, Recording.read(tmp_path / "r").header.version) == (live, 2)


async def test_a_file_that_stops_early_still_gives_its_text(tmp_path):
    (path := tmp_path / "r").write_text(f'{HEADER}\n{{"text": "So far"}}\n')
    turn, finished = await replay(path)
    assert (turn.content, finished.reason) == ("So far", "error")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], ":1: the file is empty"),
        (['{"text": "a"}'], ":1: this isn't a recording"),
        ([HEADER.replace("1", "3")], ":1: the recording is of version 3"),
        (["", HEADER.replace("qwen3", "qwen4")], ":2: .*qwen3"),
        ([json.dumps(json.loads(HEADER) | {"tools": [{}]})], ":1: .*name"),
        ([json.dumps(json.loads(HEADER) | {"stop": ["a"] * 999})], ":1: .*stop"),
        ([HEADER, "", '{"text": "a'], ":3: "),
        ([HEADER, '{"at": 1}'], ":2: .*exactly one"),
        ([HEADER, '{"end": "done"}'], ":2: .*done"),
        ([HEADER, '{"end": "stop"}', HEADER], ":3: .*one stream"),
        ([HEADER, '{"x":' + "[" * 100_000], ":2: "),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, lines, cause):
    (path := tmp_path / "r.jsonl").write_text("\n".join(lines))
    with pytest.raises(InvalidRecording, match=rf"r\.jsonl{cause}"):
        Recording.read(path)
