"""What an upstream refuses costs one more request, once."""

import pytest
from msgspec.structs import replace

from tests.router.engines.test_discovery import card, run
from tests.support.asking import CALL, CITY, WEATHER, ask, request
from tests.support.chat import ChatUpstream, says
from tests.support.upstream import Reply, Upstream
from thinkroute.router.engines import UpstreamEngine
from thinkroute.router.models import ChatModel
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import EngineLost, InvalidRequest, Sampling

pytestmark = pytest.mark.anyio


def job(prompt=3, max_tokens=9, **sampling):
    return TokenJob(ids=[1] * prompt, max_tokens=max_tokens, sampling=Sampling(**sampling))


def refusing(upstream, message, when):
    upstream.respond = lambda body: Reply(status=400, error=message) if when(body) else Reply("Hi")


@pytest.mark.parametrize("sampling", [{"min_p": 0.1}, {"cache_salt": "alice"}])
async def test_a_refused_field_is_sent_once(upstream, sampling):
    (field,) = sampling
    refusing(upstream, f"Unknown field {field}", lambda body: field in body)
    async with UpstreamEngine(upstream.url) as engine:
        for number in range(1, 4):
            await run(engine, job(number, 10 * number, temperature=number / 10, **sampling))
    assert [field in body for body in upstream.requests] == [True, False, False, False]


@pytest.mark.parametrize("other", [{"top_k": 5, "cache_salt": "a"}, {"top_k": -7, "cache_salt": "b"}])
async def test_a_refusal_says_nothing_of_another_value_or_another_caller(upstream, other):
    upstream.script(Reply(status=400, error="top_k is wrong"), "Hi")
    async with UpstreamEngine(upstream.url) as engine:
        await run(engine, job(top_k=-7, cache_salt="a"))
        await run(engine, job(**other))
    assert [body.get("top_k") for body in upstream.requests] == [-7, None, other["top_k"]]


async def test_a_field_that_an_error_only_quotes_is_not_held_against_it(upstream):
    upstream.script(*[Reply(status=400, error="Bad prompt: min_p")] * 2, "Hi")
    async with UpstreamEngine(upstream.url) as engine:
        with pytest.raises(InvalidRequest):
            await run(engine, job(min_p=0.1))
        await run(engine, job(min_p=0.1))
    assert upstream.requests[-1]["min_p"] == 0.1


async def test_an_upstream_that_was_lost_is_asked_afresh(upstream):
    upstream.script(Reply(status=400, error="No min_p"), "Hi", Reply(status=502), "Hi")
    async with UpstreamEngine(upstream.url) as engine:
        await run(engine, job(min_p=0.1))
        with pytest.raises(EngineLost):
            await run(engine, job(min_p=0.1))
        await run(engine, job(min_p=0.1))
    assert ["min_p" in body for body in upstream.requests] == [True, False, False, True]


@pytest.mark.parametrize("reserved", [0, 8])
@pytest.mark.parametrize(
    "wording",
    [
        "Requested token count exceeds the model's maximum context length. This model's maximum context "
        "length is 3000 tokens on this server. You requested a total of {total} tokens",
        "No room: {total} tokens ({prompt} in and {limit} out), of 3000 at most.",
        "Over the budget of 3000 tokens.",
    ],
)
async def test_a_limit_past_the_upstreams_room_is_lowered_in_any_wording_and_stays_so(
    upstream, wording, reserved
):
    def respond(body):
        prompt, limit = len(body["prompt"]) + reserved, body["max_tokens"]
        error = wording.format(prompt=prompt, limit=limit, total=prompt + limit)
        return Reply(status=400, error=error) if prompt + limit > 3000 else Reply("Hi")

    upstream.respond = respond
    async with UpstreamEngine(upstream.url) as engine:
        await run(engine, job(10, 65_526))
        sent = len(upstream.requests)
        await run(engine, job(500, 65_036))
        await run(engine, job(500, 20))
    first, second, third = upstream.requests[sent - 1 :]
    assert (first["max_tokens"] > 2700, second["max_tokens"] > 2200, third["max_tokens"]) == (True, True, 20)


@pytest.mark.parametrize(("deterministic", "ignored"), [(False, ("seed",)), (True, ())])
async def test_sglang_is_asked_for_its_real_context_and_whether_it_obeys_a_seed(deterministic, ignored):
    info = {"max_req_input_len": 2994, "enable_deterministic_inference": deterministic}
    with Upstream(cards=[card("m", 65_536, owned_by="sglang")], routes={"/server_info": info}) as upstream:
        async with UpstreamEngine(upstream.url) as engine:
            assert engine.context_length == 3000
            assert engine.unsupported(request(sampling=Sampling(seed=1))) == ignored


@pytest.mark.parametrize(
    ("message", "later"),
    [("max_tokens must be at most 8192", None), ("32000 more tokens don't fit after this prompt", 32_000)],
)
async def test_a_chat_limit_is_left_out_again_only_if_it_is_too_high_for_any_prompt(message, later):
    with ChatUpstream() as chat:
        chat.script((400, message), says("Hi"))
        async with ChatModel(UpstreamEngine(chat.url, protocol="chat")) as model:
            for limit in (32_000, 32_000, 100):
                await ask(model, request(max_tokens=limit))
    assert [body.get("max_tokens") for body in chat.requests] == [32_000, None, later, 100]


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"output_schema": CITY}, '{"city": "Oslo"}', "Oslo"),
        ({"tools": (replace(WEATHER, strict=True),)}, CALL, CALL.replace('"Oslo"', "7")),
    ],
)
async def test_a_chat_upstream_that_refuses_a_schema_goes_without_and_is_still_checked(fields, good, bad):
    with ChatUpstream() as chat:
        chat.script((400, "Unsupported."), says(good), says(bad))
        async with ChatModel(UpstreamEngine(chat.url, protocol="chat")) as model:
            turns = [(await ask(model, request(**fields)))[0] for _ in range(2)]
    is_good = [turn.finish == "stop" and all(one.status == "ok" for one in turn.tool_calls) for turn in turns]
    assert is_good == [True, False]
    assert ["strict" in str(body) or "response_format" in body for body in chat.requests] == [
        True,
        False,
        False,
    ]
    assert "city" in str(chat.requests[-1])


@pytest.mark.parametrize(("owner", "is_loosened"), [("vllm", True), ("a hosted API", False)])
async def test_on_the_chat_route_the_model_is_still_told_what_the_grammar_leaves_out(owner, is_loosened):
    text = {"type": "string", "minLength": 1, "description": "A name."}
    schema = CITY | {"properties": {"city": text}, "additionalProperties": False}
    with ChatUpstream(cards=[card("m", owned_by=owner)]) as chat:
        async with ChatModel(UpstreamEngine(chat.url, protocol="chat")) as model:
            await ask(model, request(tools=(replace(WEATHER, parameters=schema, strict=True),)))
            await ask(model, request(output_schema=schema))
    with_tool, with_schema = chat.requests
    noted = {"type": "string", "description": 'A name. {"minLength": 1}'}
    assert with_tool["tools"][0]["function"]["parameters"]["properties"]["city"] == (
        noted if is_loosened else text
    )
    assert ("minLength" in str(with_schema["response_format"])) != is_loosened
    assert "minLength" in with_schema["messages"][0]["content"]
