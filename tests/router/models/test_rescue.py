"""A model that ends its turn in its thinking, or loops there, still answers."""

import json
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.router.models.support import ScriptedEngine, encode, tiny_model
from tests.support.asking import CALL, CITY, WEATHER, ask, request
from tests.support.commands import ROOT
from tests.support.upstream import Reply
from thinkroute import Options, Router, Sampling
from thinkroute.router.models.files import ModelFiles
from thinkroute.router.models.tokens.repetition import LEAST_COPIES, LEAST_TOKENS, Repetition
from thinkroute.router.recordings import Recorder, Recording

pytestmark = pytest.mark.anyio

END = "<|im_end|>"
CLOSED = "<think>\nHm.\n</think>\n\n"
LOOP = "<think>\n" + "Wait, é. " * 1000
ANALYSIS = "<|channel|>analysis<|message|>Hm."


async def run(*replies, asked=None, dialect="qwen3", opening="", batch=1, rescue=True, **settings):
    engine, summaries = ScriptedEngine(*replies, batch=batch), []
    model = tiny_model(engine, dialect, opening, rescue=rescue)
    turn, _ = await ask(model, asked or request(), on_end=summaries.append, **settings)
    return turn, summaries[0].rescued, engine


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("ending", [END, "", f"\n{END}", f"</think>{END}", f"\n</think>\n\n{END}"])
async def test_a_turn_that_ends_with_only_reasoning_goes_on(ending, batch):
    first, second = f"<think>\nHm.{ending}", f"Yes.{END}"
    turn, rescued, engine = await run(first, second, batch=batch)
    assert (turn.reasoning, turn.content, turn.finish, rescued) == ("Hm.", "Yes.", "stop", "early_end")
    assert engine.written(1) == f"<|im_start|>assistant\n{CLOSED}"
    assert turn.usage.output_tokens == len(encode(first + "\n</think>\n\n" + second))
    assert turn.usage.input_tokens == len(engine.jobs[0].ids)


@pytest.mark.parametrize("options", [Options(include_reasoning=False), Options(stream_reasoning=False)])
async def test_a_rescued_turn_may_call_however_its_reasoning_is_published(options):
    asked = request(tools=(WEATHER,))
    turn, rescued, _ = await run(f"Hm.{END}", CALL, asked=asked, opening="<think>\n", options=options)
    assert ([call.status for call in turn.tool_calls], rescued) == (["ok"], "early_end")
    assert turn.reasoning == ("Hm." if options.include_reasoning else None)


@pytest.mark.parametrize(
    ("tools", "header", "second"),
    [
        ((), "<|channel|>final<|message|>", "Yes.<|return|>"),
        ((WEATHER,), "", "<|channel|>final<|message|>Yes.<|return|>"),
    ],
)
async def test_a_message_closes_in_its_own_way_and_leaves_room_for_a_call(tools, header, second):
    turn, _, engine = await run(
        f"{ANALYSIS}<|return|>", second, asked=request(tools=tools), dialect="gpt_oss"
    )
    assert (turn.reasoning, turn.content) == ("Hm.", "Yes.")
    assert engine.written(1).endswith(f"{ANALYSIS}<|end|><|start|>assistant{header}")


@pytest.mark.parametrize("logprobs", [None, 0])
async def test_a_stop_token_that_the_dialect_doesnt_know_is_taken_back_too(logprobs):
    engine, files = (
        ScriptedEngine("<think>\nHm.<|call|>", "Yes."),
        ModelFiles(stop_ids=frozenset(encode("<|call|>"))),
    )
    turn, _ = await ask(tiny_model(engine, files=files), request(logprobs=logprobs))
    assert (turn.content, engine.written(1)) == ("Yes.", f"<|im_start|>assistant\n{CLOSED}")


async def test_an_early_end_is_rescued_once():
    turn, rescued, engine = await run(f"<think>Hm.{END}", END)
    assert (turn.content, turn.finish, rescued, len(engine.jobs)) == (None, "stop", "early_end", 2)


@pytest.mark.parametrize(
    ("reply", "settings"),
    [
        (f"<think>Hm.{END}", {"options": Options(unclosed="content")}),
        (f"<think>Hm.</think>{END}", {"options": Options(force_nonempty_content=True)}),
        (f"<think>Hm.\n{CALL}{END}", {"asked": request(tools=(WEATHER,))}),
        (f"{CLOSED}ST{END}", {"asked": request(stop=("STOP",))}),
        (f"<think>\n\n</think>{END}", {}),
        ("<think>On and on", {"asked": request(max_tokens=5)}),
        (
            "<think>Hm.</think>",
            {"asked": request(sampling=Sampling(stop_token_ids=tuple(encode("</think>"))))},
        ),
        (CLOSED + "Again. " * 1000, {}),
        (CLOSED + CALL.replace("Oslo", "la " * 2000), {"asked": request(tools=(WEATHER,))}),
    ],
    ids=[
        "unclosed",
        "forced content",
        "call",
        "held",
        "empty",
        "cut",
        "own stop",
        "answer loop",
        "call loop",
    ],
)
async def test_any_other_turn_is_left_alone(reply, settings):
    turn, rescued, engine = await run(reply, batch=16, id="s", **settings)
    assert (rescued, len(engine.jobs)) == (None, 1)
    assert turn == (await run(reply, rescue=False, id="s", **settings))[0]


@pytest.mark.parametrize("reply", [f"<think>Hm.{END}", LOOP])
@pytest.mark.parametrize(
    "settings",
    [
        {"rescue": False},
        {"asked": request(return_token_ids=True)},
        {"asked": request(sampling=Sampling(ignore_eos=True))},
        {"asked": request(sampling=Sampling(min_tokens=2))},
    ],
    ids=["operator", "token ids", "ignore_eos", "min_tokens"],
)
async def test_a_sender_can_have_the_model_untouched(reply, settings):
    turn, rescued, engine = await run(reply, batch=64, **settings)
    assert (turn.content, rescued, len(engine.jobs)) == (None, None, 1)


async def test_a_schema_or_a_forced_call_steers_as_it_did():
    asked = request(output_schema=CITY, thinking=True)
    turn, rescued, engine = await run(f"<think>Hm.{END}", '{"city": "Oslo"}', asked=asked)
    assert (turn.finish, rescued, engine.jobs[1].schema) == ("stop", None, CITY)


@pytest.mark.parametrize("logprobs", [None, 0])
async def test_a_loop_is_closed_at_the_same_token_in_any_batches(logprobs):
    results = []
    for batch in (1, 7, 16, 1000):
        turn, rescued, engine = await run(LOOP, f"Yes.{END}", batch=batch, asked=request(logprobs=logprobs))
        results.append((turn, rescued, engine.written(1)))
    turn, rescued, written = results[0]
    assert results == [results[0]] * 4
    assert (turn.content, turn.finish, rescued) == ("Yes.", "stop", "loop")
    assert written.split() == ["<|im_start|>assistant", "<think>", *turn.reasoning.split(), "</think>"]
    assert "\ufffd" not in written
    assert LEAST_TOKENS < turn.usage.reasoning_tokens < LEAST_TOKENS + 256
    assert turn.usage.output_tokens == len(encode(f"{written}Yes.{END}")) - len(
        encode("<|im_start|>assistant\n")
    )


@pytest.mark.parametrize(
    "first", [Reply("<think>\nHm.", ids=False), Reply("<think>\n" + "Wait, no. " * 900, ids=False)]
)
async def test_an_engine_that_gives_text_is_rescued_too(model, upstream, first):
    upstream.script(first, Reply("Yes.", ids=False))
    turn, _ = await ask(model, request())
    assert (turn.content, turn.finish) == ("Yes.", "stop")
    assert upstream.prompt(1).split("<think>")[-1].split() == [*turn.reasoning.split(), "</think>"]


async def test_usage_is_the_engines_own_across_an_early_end(model, upstream, tokenizer):
    upstream.script(
        Reply("<think>\nOne two three.", ids=False, per_chunk=3, cached=30), Reply("Yes.", cached=99)
    )
    turn, _ = await ask(model, request())
    parts = ("<think>\nOne two three.", "\n</think>\n\n", "Yes.")
    assert turn.usage.output_tokens == sum(len(tokenizer.encode(part)) for part in parts)
    assert turn.usage.cached_tokens == 30


@pytest.mark.parametrize(("first", "cause"), [(f"<think>Hm.{END}", "early_end"), (LOOP, "loop")])
async def test_a_recording_shows_the_rescue(first, cause, tmp_path):
    engine, recorder, summaries = ScriptedEngine(first, "Yes.", batch=16), Recorder(), []
    turn, finished = await ask(tiny_model(engine), request(), recorder=recorder)
    recorder.save(path := tmp_path / "a.jsonl", finished)
    assert [
        line["rescued"] for line in map(json.loads, path.read_bytes().splitlines()) if "rescued" in line
    ] == [cause]
    async with Router(on_end=summaries.append) as router:
        assert await (await Recording.read(path).open(router)).result() == turn
    assert summaries[0].rescued == cause


def loops_at(ids):
    repetition = Repetition()
    return next((at + 128 for at in range(0, len(ids), 128) if repetition.add(ids[at : at + 128])), None)


@pytest.mark.parametrize("period", [1, 2, 3, 10, 50, 127, 128, 300, 700, 1024])
def test_a_loop_of_any_period_is_caught_soon(period, tokenizer):
    prose = tokenizer.encode(topics["specialnames"][:20_000])
    caught = loops_at(prose[-500:] + prose[:period] * (8000 // period))
    assert 0 <= caught - 500 - max(LEAST_TOKENS, LEAST_COPIES * period) < 128


def honest_texts():
    rng, library = random.Random(0), Path(sysconfig.get_path("stdlib"))
    for path in sorted(ROOT.glob("examples/*.jsonl")):
        yield "".join(piece for step in Recording.read(path).steps for piece in step.pieces or ())
    for name in (
        "html/entities.py",
        "stringprep.py",
        "encodings/iso8859_8.py",
        "encodings/cp037.py",
        "stat.py",
    ):
        yield (library / name).read_text(encoding="utf-8")
    yield "\n".join(f"| {n} | yes | no | 0.00 | n/a |" for n in range(800))
    yield "\n".join(f"12:{n // 60:02}:{n % 60:02} INFO GET /health 200" for n in range(800))
    yield "\n".join(f"Try {n}: {n} × {n} = {n * n}. No, that is not it." for n in range(800))
    yield json.dumps([[int(rng.random() < 0.02) for _ in range(64)] for _ in range(64)])
    yield json.dumps([[0] * 20] * 20)
    yield topics["naming"][:3000] * 4


def test_honest_text_is_no_loop(tokenizer):
    texts = list(honest_texts())
    assert len(texts) > 15
    assert [text[:40] for text in texts if loops_at(tokenizer.encode(text))] == []
