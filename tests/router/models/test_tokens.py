"""However a reply is steered, its `Tokens` are the ids that the engine went on from, and then wrote."""

import pytest

from tests.router.models.support import ScriptedEngine, Yields, decode, encode, logprob_of, tiny_model
from tests.support.asking import CALL, CITY, CLOCK, WEATHER, request
from tests.support.streams import collect
from thinkroute import EngineLost, InvalidRequest, Model, Options, Router, Sampling, Tokens, fold
from thinkroute.router.models.files import ModelFiles
from thinkroute.router.recordings import Recorder, Recording

pytestmark = pytest.mark.anyio

END = "<|im_end|>"
THOUGHT = "<think>\nHm.\n</think>\n\n"
ANSWER = '{"city": "Oslo"}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
STRAY = "<|channel|>commentary to=functions.f<|message|>{}<|call|>"
FORCED = {"tools": (WEATHER,), "tool_choice": "required"}
# The dialect, the request's fields, each job's reply, and the text of the ids that weren't sampled.
STEERED = {
    "free": ("qwen3", {"tools": (WEATHER,)}, [THOUGHT + CALL + END], ""),
    "budget": ("qwen3", {"thinking_budget": 5}, ["<think>\n" + "on " * 9, "Yes." + END], "\n</think>\n\n"),
    "forced call": (
        "qwen3",
        FORCED,
        [THOUGHT + "No call.", ANSWER + "}\n</tool_call>" + END],
        '\n</think>\n\n<tool_call>\n{"name": "get_weather", "arguments":',
    ),
    "call by grammar": (
        "qwen3",
        FORCED | {"tools": (WEATHER, CLOCK)},
        [THOUGHT + CALL.replace("get_weather", "other"), CALL + END],
        "\n</think>\n\n",
    ),
    "rewrite": (
        "qwen3",
        {"output_schema": CITY, "thinking": True},
        [THOUGHT + "Oslo." + END, ANSWER + END],
        "\n</think>\n\n",
    ),
    "no rewrite": ("qwen3", {"output_schema": CITY, "thinking": True}, [THOUGHT + ANSWER + END], ""),
    "thought like a closer": (
        "qwen3",
        {"output_schema": CITY, "thinking": True},
        ["<think>a <</think>Oslo." + END, ANSWER + END],
        "\n</think>\n\n",
    ),
    "failover": ("qwen3", {}, [(THOUGHT + "Ye", EngineLost("gone")), "s." + END], ""),
    "stray call": (
        "gpt_oss",
        {"tools": (WEATHER,), "tool_choice": "none"},
        [f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{STRAY}", "No.<|return|>"],
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}


async def run(model, asked, **settings):
    async with Router() as router:
        prompt = model.prepare(asked)
        stream = await model.open(router, prompt, **settings)
        return prompt, await collect(stream.events())


def columns(events):
    """For each id: itself, its part, whether it was sampled, and its log-probability."""
    return [
        (id, event.part, event.sampled, logprob)
        for event in events
        if isinstance(event, Tokens)
        for id, logprob in zip(event.ids, event.logprobs or [None] * len(event.ids), strict=True)
    ]


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("whitespace", ["trim", "preserve"])
@pytest.mark.parametrize("name", STEERED)
async def test_the_ids_are_those_that_the_engine_saw(name, whitespace, batch, tmp_path):
    dialect, fields, replies, written = STEERED[name]
    engine, recorder = ScriptedEngine(*replies, batch=batch), Recorder()
    settings = {"options": Options(whitespace=whitespace), "recorder": recorder}
    prompt, events = await run(tiny_model(engine, dialect), request(logprobs=1, **fields), **settings)
    tokens, turn = columns(events), fold(events)

    assert (len(engine.jobs), turn.finish) == (len(replies), "stop")
    assert prompt.ids + [id for id, *_ in tokens] == engine.jobs[-1].ids + encode(replies[-1])
    assert decode([id for id, _, sampled, _ in tokens if not sampled]).strip() == written.strip()
    assert all(logprob == (logprob_of(id) if sampled else 0) for id, _, sampled, logprob in tokens)
    said = decode([id for id, part, *_ in tokens if part == "content"])
    assert "".join(said.split()) == "".join((turn.content or "").split())
    assert ("get_weather" in decode([id for id, part, *_ in tokens if part == "call"])) == bool(
        turn.tool_calls
    )

    recorder.save(tmp_path / "a.jsonl", events[-1])
    async with Router() as router:
        replay = await Recording.read(tmp_path / "a.jsonl").open(router)
        replayed = await collect(replay.events())
    assert (columns(replayed), fold(replayed)) == (tokens, turn)
    assert [event for event in replayed if isinstance(event, Tokens)] == [
        event for event in events if isinstance(event, Tokens)
    ]


@pytest.mark.parametrize("name", STEERED)
async def test_asking_for_ids_changes_no_reply(name):
    dialect, fields, replies, _ = STEERED[name]
    turns = []
    for asks in (False, True):
        model = tiny_model(ScriptedEngine(*replies), dialect)
        _, events = await run(model, request(return_token_ids=asks, **fields), id="s")
        assert bool(columns(events)) == asks
        turns.append(fold(events))
    assert turns[0] == turns[1]


@pytest.mark.parametrize("fields", [{"stop": ("two",)}, {"tools": (WEATHER,), "parallel_calls": False}])
async def test_an_early_end_gives_the_same_ids_in_any_batches(fields):
    results = []
    for batch in (1, 16):
        model = tiny_model(ScriptedEngine(f"One two.\n{CALL}\n{CALL}", batch=batch))
        results.append(columns((await run(model, request(return_token_ids=True, **fields)))[1]))
    assert results[0] == results[1]
    assert decode([id for id, *_ in results[0]]) in ("One two", f"One two.\n{CALL}".rpartition("\n")[0])


async def test_a_stop_token_that_isnt_printed_is_still_an_id_of_the_reply():
    stop = encode("<|call|>")
    engine = ScriptedEngine(("a<|call|>b", EngineLost("gone")), "c<|call|>", batch=4)
    model = tiny_model(engine, files=ModelFiles(stop_ids=frozenset(stop)))
    _, events = await run(model, request(return_token_ids=True, sampling=Sampling(ignore_eos=True)))
    assert (fold(events).content, engine.written()[-10:]) == ("abc", "a<|call|>b")
    assert [(id, part) for id, part, *_ in columns(events) if part != "content"] == [(stop[0], "framing")] * 2


@pytest.mark.parametrize(
    ("item", "fields", "name"),
    [("Hi", {"return_token_ids": True}, "return_token_ids"), (encode("Hi"), {"logprobs": 0}, "logprobs")],
)
async def test_an_engine_that_gives_too_little_fails_by_name(item, fields, name):
    _, events = await run(tiny_model(Yields(item)), request(**fields))
    assert (events[-1].reason, events[-1].cause) == ("error", "refused")
    assert name in events[-1].error


@pytest.mark.parametrize(
    ("fields", "name"), [({"logprobs": 0}, "logprobs"), ({"return_token_ids": True}, "return_token_ids")]
)
def test_the_chat_route_refuses_by_name(fields, name):
    with pytest.raises(InvalidRequest, match=name) as refusal:
        Model(None, Yields(), name="m").prepare(request(**fields))
    assert refusal.value.param == name
