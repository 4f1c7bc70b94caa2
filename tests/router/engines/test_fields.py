"""How each server is told a request's sampling fields and grammars, and what it is said not to honour."""

import pytest
from structlog.testing import capture_logs

from tests.support.asking import CITY, request
from tests.support.upstream import Reply
from thinkroute.router.engines import UpstreamEngine
from thinkroute.router.models.engine import ModelProfile, TokenJob
from thinkroute.schemas import OutputGrammar, Sampling
from thinkroute.schemas.constraint import CallFormat, JsonValue

pytestmark = pytest.mark.anyio

EXTRAS = {
    "min_p": 0.1,
    "repetition_penalty": 1.2,
    "min_tokens": 2,
    "logit_bias": {5: 1.5},
    "priority": 3,
    "cache_salt": "pepper",
}


@pytest.fixture
def send(upstream, tokenizer):
    """Runs a job on a server with this owner. Gives the last body, and the fields named as unsupported."""

    async def send(owner, *, defaults=Sampling(), **fields):  # noqa: B008
        upstream.cards = [{"id": "m", "owned_by": owner}]
        job = TokenJob(ids=[1], max_tokens=9, stop_ids=frozenset({2}), **fields)
        async with UpstreamEngine(upstream.url) as engine:
            await engine.match(ModelProfile(name="m", tokenizer=tokenizer, sampling=defaults))
            async with engine.generate(job):
                asked = request(sampling=job.sampling, output_grammar=job.output_grammar)
                return upstream.requests[-1], set(engine.unsupported(asked))

    return send


@pytest.mark.parametrize("owner", ["vllm", "vllm-frontend-rs", "sglang", "a balancer"])
async def test_every_sampling_field_is_sent(send, owner):
    body, unsupported = await send(owner, sampling=Sampling(**EXTRAS, stop_token_ids=(7,)))
    assert {name: body[name] for name in EXTRAS} == EXTRAS | {"logit_bias": {"5": 1.5}}
    assert (body["stop_token_ids"], unsupported) == ([2, 7], set())
    assert "spaces_between_special_tokens" not in body


async def test_llama_server_has_its_own_name_for_one_and_lacks_others(send):
    body, unsupported = await send("llamacpp", sampling=Sampling(**EXTRAS, stop_token_ids=(7,)))
    assert (body["repeat_penalty"], body["min_p"]) == (1.2, 0.1)
    assert unsupported == {"min_tokens", "priority", "cache_salt", "stop_token_ids"}
    assert not {"min_tokens", "priority", "cache_salt", "repetition_penalty"} & set(body)


async def test_a_value_that_the_server_would_refuse_is_named_or_put_as_it_takes_it(send):
    wild = Sampling(
        min_p=2, repetition_penalty=3, logit_bias={10**6: 1}, top_p=0, min_tokens=50, cache_salt="a/b"
    )
    body, unsupported = await send("sglang", sampling=wild)
    assert unsupported == {"min_p", "repetition_penalty", "logit_bias"}
    assert not unsupported & set(body)
    assert (0 < body["top_p"] < 1e-3, body["min_tokens"], body["cache_salt"].isalnum()) == (True, 9, True)


async def test_ignore_eos_leaves_only_the_requests_own_stop_tokens(send):
    body, _ = await send("vllm", sampling=Sampling(ignore_eos=True, stop_token_ids=(7,)))
    assert (body["ignore_eos"], body["stop_token_ids"]) == (True, [7])


@pytest.mark.parametrize(("owner", "top_p"), [("sglang", 0.9), ("vllm", None), ("llamacpp", 0.9)])
async def test_a_server_that_doesnt_read_the_models_defaults_is_given_them(send, owner, top_p):
    defaults = Sampling(temperature=0.6, top_p=0.9)
    body, _ = await send(owner, defaults=defaults, sampling=Sampling(temperature=0))
    assert (body["temperature"], body.get("top_p")) == (0, top_p)


async def test_a_field_that_the_server_refuses_in_this_mode_is_left_out_and_logged(send, upstream):
    refusal = "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
    upstream.script(Reply(status=400, error=refusal), "Hi")
    with capture_logs() as logs:
        body, _ = await send("vllm", sampling=Sampling(min_p=0.1, priority=1))
    assert ("min_p" in body, body["priority"]) == (False, 1)
    assert [line["fields"] for line in logs] == [["min_p"]]


@pytest.mark.parametrize(
    ("owner", "grammar", "field", "value"),
    [
        ("vllm", OutputGrammar(regex="a+"), "structured_outputs", {"regex": "a+"}),
        ("vllm", OutputGrammar(choice=("a", "b")), "structured_outputs", {"choice": ["a", "b"]}),
        ("sglang", OutputGrammar(regex="a+"), "regex", "a+"),
        ("sglang", OutputGrammar(grammar='root ::= "a"'), "ebnf", 'root ::= "a"'),
        ("llamacpp", OutputGrammar(choice=('a"', "é")), "grammar", 'root ::= "a\\"" | "é"'),
        ("llamacpp", OutputGrammar(regex="a+"), "grammar", None),
    ],
)
async def test_a_clients_grammar_is_spelled_for_the_server(send, owner, grammar, field, value):
    body, unsupported = await send(owner, output_grammar=grammar)
    assert (body.get(field), unsupported) == (value, set() if value else {"structured_outputs"})


async def test_a_schema_goes_in_the_field_that_a_server_reads_on_this_route(send):
    schema = CITY | {"additionalProperties": False}
    assert (await send("vllm", schema=schema))[0]["response_format"]["json_schema"]["schema"] == schema
    assert "city" in (await send("llamacpp", schema=schema))[0]["grammar"]


async def test_calls_go_as_a_structural_tag_or_a_grammar(send):
    calls = CallFormat(opener="<tool_call>", block=JsonValue(CITY))
    assert (await send("sglang", calls=calls))[0]["response_format"]["type"] == "structural_tag"
    assert "city" in (await send("llamacpp", calls=calls))[0]["grammar"]
