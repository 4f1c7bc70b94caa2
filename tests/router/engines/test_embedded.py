import json
import re
import threading

import anyio
import pytest

from tests.router.prompts.loops import as_message
from tests.support.asking import WEATHER, ask, assistant, request, result, user
from tests.support.engines.forward import forward_logprobs
from tests.support.hub import GRANITE, SMALL_MODEL, model_folder
from thinkroute.router import Router
from thinkroute.router.engines import EmbeddedEngine, Model
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import InvalidRequest, ModelNotLoaded, OutputGrammar, Sampling, Tokens
from thinkroute.schemas.constraint import CallFormat, JsonValue

pytest.importorskip("torch")
pytestmark = [pytest.mark.anyio, pytest.mark.heavy]

FRANCE = user("What is the capital of France?")


@pytest.fixture(scope="module")
def small():
    folder = model_folder(SMALL_MODEL, weights=True)
    return Model.load(folder, EmbeddedEngine(folder, max_concurrent=2), dialect="plain")


@pytest.fixture
async def model(small):
    async with small:
        yield small


async def test_it_writes_what_transformers_own_generate_does(model):
    import torch

    # Long enough to be read in several steps.
    asked = request(user("Take your time. " * 20 + FRANCE.content), sampling=Sampling(max_tokens=8))
    ids = model.prepare(asked).ids
    expected = model.engine._weights.model.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :]
    first, _ = await ask(model, asked)
    again, _ = await ask(model, asked)
    assert first.content == again.content == model.tokenizer.decode(expected, skip_special_tokens=True)
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, len(ids) - 1)
    assert model.context_length == 8192


async def test_the_next_turn_reads_only_what_is_new(model):
    first, _ = await ask(model, request(FRANCE, max_tokens=7))
    following = request(FRANCE, assistant(first.content), user("And Spain?"), max_tokens=7)
    second, _ = await ask(model, following)
    await model.engine._run(lambda: model.engine._weights.resume([0]))  # which empties the cache
    afresh, _ = await ask(model, following)
    assert (first.content, second.content) == ("The capital of France is Paris.", afresh.content)
    assert afresh.usage.cached_tokens == 0
    assert second.usage.cached_tokens > first.usage.input_tokens


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_concurrent_streams_dont_disturb_each_other(model):
    requests = [
        request(user("Tell a tale."), sampling=Sampling(max_tokens=5, temperature=1.5, seed=n))
        for n in range(3)
    ]
    alone = [(await ask(model, asked))[0].content for asked in requests]
    async with Router() as router:
        streams = [await model.open(router, model.prepare(asked)) for asked in requests]
        assert [(await stream.result()).content for stream in streams] == alone
    assert len(set(alone)) == 3


async def test_it_runs_on_one_thread_of_its_own_and_stops_with_the_stream(model):
    threads = []
    model.engine._weights.model.register_forward_hook(
        lambda *_: threads.append(threading.current_thread().name)
    )
    async with Router() as router:
        async with await model.open(router, model.prepare(request(user("Write a long story.")))) as stream:
            await anext(stream.events(after=2))
        await anyio.sleep(1)
    # One step may have been under way.
    assert len(threads) <= stream.output_tokens + 1
    assert set(threads) == {"thinkroute-engine_0"}


async def test_it_follows_an_output_schema_or_says_why_not(model):
    pytest.importorskip("llguidance")
    schema = {"type": "object", "properties": {"big": {"type": "boolean"}}, "required": ["big"]}
    turn, _ = await ask(model, request(FRANCE, output_schema=schema | {"additionalProperties": False}))
    assert turn.finish == "stop"
    assert json.loads(turn.content) in ({"big": True}, {"big": False})
    with pytest.raises(InvalidRequest, match="output schema"):
        await ask(model, request(output_schema={"type": "nope"}), wait=60)


async def test_a_penalty_forbids_repeats(model):
    echo = user("Repeat this: go go go go go go go go")
    usual, _ = await ask(model, request(echo, assistant("go go go"), prefill=True, max_tokens=4))
    sampling = Sampling(max_tokens=4, presence_penalty=100.0)
    fresh, _ = await ask(model, request(echo, assistant("go go go"), prefill=True, sampling=sampling))
    assert usual.content.count(" go") > 1 >= fresh.content.count(" go")


async def ids_of(model, max_tokens=4, sampling=None, **fields):
    prompt = model.prepare(request(FRANCE, assistant("The capital of France is Paris"), prefill=True))
    stops = frozenset({model.tokenizer.eos_token_id})
    job = TokenJob(
        ids=prompt.ids, max_tokens=max_tokens, sampling=Sampling(**sampling or {}), stop_ids=stops, **fields
    )
    async with model.engine.generate(job) as items:
        *tokens, end = [item async for item in items]
    return [id for (id,) in tokens], end


async def test_the_other_sampling_fields_are_honoured_or_named(model):
    usual, _ = await ids_of(model)
    dot, eos = usual
    assert (await ids_of(model, 4, {"ignore_eos": True}))[0][:-2] == usual
    assert eos not in (await ids_of(model, 3, {"min_tokens": 3}))[0]
    assert (await ids_of(model, 4, {"stop_token_ids": (dot,)}))[0] == [dot]
    assert (await ids_of(model, 2, {"logit_bias": {77: 100}}))[0] == [77, 77]
    assert (await ids_of(model, 2, {"temperature": 50, "min_p": 1}))[0] == usual
    # The prompt has the end token already, so a penalty makes the model go on.
    assert (await ids_of(model, 2, {"repetition_penalty": 50}))[0] != usual
    salted = [await ids_of(model, 1, {"cache_salt": salt}) for salt in "aab"]
    assert [end.usage.cached_tokens > 0 for _, end in salted] == [False, True, False]
    asked = request(sampling=Sampling(priority=1, min_p=0.1, logit_bias={10**6: 1}))
    assert set(model.engine.unsupported(asked)) == {"priority", "logit_bias"}


async def test_it_follows_a_clients_grammar_and_the_format_of_calls(model):
    pytest.importorskip("llguidance")
    call = CallFormat(opener="<|im_start|>", block=JsonValue({"const": 7}), required=True, repeats=False)
    for fields, pattern in [
        ({"output_grammar": OutputGrammar(regex=r"\d{2}")}, r"\d\d"),
        ({"output_grammar": OutputGrammar(choice=("red", "blue"))}, "red|blue"),
        ({"output_grammar": OutputGrammar(grammar='root ::= "x" [yz]')}, "x[yz]"),
        ({"calls": call}, r"<\|im_start\|>7"),
    ]:
        ids, _ = await ids_of(model, 16, **fields)
        assert re.fullmatch(pattern, model.tokenizer.decode(ids[:-1]))
    with pytest.raises(InvalidRequest, match="grammar"):
        await ids_of(model, output_grammar=OutputGrammar(grammar="root ::= ("))


async def test_logprobs_are_the_models_own_whatever_steers_the_sampler(model):
    pytest.importorskip("llguidance")
    prompt, grammar = model.prepare(request(FRANCE)).ids, OutputGrammar(choice=("🦩 Lyon",))
    sampling = Sampling(temperature=2, repetition_penalty=2, logit_bias={100: 5}, seed=1)
    job = TokenJob(ids=prompt, max_tokens=5, sampling=sampling, output_grammar=grammar, logprobs=3)
    async with model.engine.generate(job) as items:
        *tokens, _ = [item async for item in items]
    rows = forward_logprobs(model.engine._weights.model, prompt, [token.ids[0] for token in tokens])
    assert len(tokens) == 5
    for token, row in zip(tokens, rows, strict=True):
        values, ids = row.topk(3)
        assert token.logprobs == pytest.approx(row[token.ids].tolist(), abs=1e-3)
        likeliest = dict(zip(ids.tolist(), values.tolist(), strict=True))
        assert token.top_logprobs == [pytest.approx(likeliest, abs=1e-3)]


async def test_a_tool_loop_is_one_sequence_whose_logprobs_are_those_of_one_forward_pass():
    folder = model_folder(GRANITE, weights=True)
    messages, sequence, logprobs, called = [user("What is the weather in Oslo?")], [], {}, []
    async with Model.load(folder, EmbeddedEngine(folder)) as model, Router() as router:
        for question in (None, "And in Rome?", None):
            sampling = Sampling(temperature=0, max_tokens=40)
            prompt = model.prepare(
                request(*messages, tools=(WEATHER,), sampling=sampling, return_token_ids=True, logprobs=0)
            )
            assert prompt.ids[: len(sequence)] == sequence
            sequence = list(prompt.ids)
            stream = await model.open(router, prompt)
            turn = await stream.result()
            async for event in stream.events():
                if isinstance(event, Tokens):
                    logprobs |= enumerate(event.logprobs, len(sequence))
                    sequence += event.ids
            called.append(len(turn.tool_calls))
            messages += [as_message(turn), *(result(call.id, "Rain.") for call in turn.tool_calls)]
            messages += [user(question)] if question else []
        start = min(logprobs)
        rows = forward_logprobs(model.engine._weights.model, sequence[:start], sequence[start:])
    assert called == [1, 0, 1]
    expected = {place: float(rows[place - start, sequence[place]]) for place in logprobs}
    assert logprobs == pytest.approx(expected, abs=1e-3)


async def test_a_folder_without_weights_is_named(tmp_path):
    with pytest.raises(ModelNotLoaded, match=tmp_path.name):
        async with EmbeddedEngine(str(tmp_path)):
            pass
