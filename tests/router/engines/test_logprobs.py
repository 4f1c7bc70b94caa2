"""A job's ids and log-probabilities from /v1/completions, and the refusal of an upstream that lacks them."""

import pytest
from msgspec.structs import replace

from tests.router.engines.test_upstream import JOB, items_of, raw_upstream
from tests.support.asking import CITY, ask, request
from tests.support.upstream import Reply, chunk
from thinkroute.schemas import End, Ids, InvalidRequest, Sampling

pytestmark = pytest.mark.anyio

STOP = chunk("", finish="stop") + b"data: [DONE]\n\n"


def scored(ids, logprobs, top=None):
    return chunk("x", ids, logprobs={"token_logprobs": logprobs, "top_logprobs": top})


async def items_from(*writes, **fields):
    async with raw_upstream(*writes, STOP) as url:
        return await items_of(url, replace(JOB, **fields))


async def test_vllms_alternatives_come_by_id_and_without_the_sampled_token_that_it_adds():
    top = [{"token_id:5": -3.0, "token_id:8": -0.5}, {"token_id:6": -0.25}]
    items = await items_from(scored([5, 6], [-3.0, -0.25], top), logprobs=1)
    assert items == [Ids([5, 6], [-3.0, -0.25], [{8: -0.5}, {6: -0.25}]), End("stop")]


async def test_sglangs_alternatives_come_by_text_and_without_those_that_a_grammar_forbids():
    items = await items_from(scored([5], [-1.0], [{"7": -1.0, "b": None, "a": -0.5}]), logprobs=3)
    assert items[0] == Ids([5], [-1.0], [{"a": -0.5, "7": -1.0}])


async def test_ids_that_sglang_sends_ahead_of_their_logprobs_wait_for_them():
    writes = scored([5, 6], [-1.0]), scored([7], [-2.0, -3.0]), scored([8, 9], [-4.0]), scored([], [-5.0])
    items = await items_from(*writes, logprobs=0)
    assert items[:-1] == [Ids([5, 6, 7], [-1.0, -2.0, -3.0]), Ids([8, 9], [-4.0, -5.0])]


async def test_there_are_no_alternatives_if_none_were_asked_for():
    items = await items_from(scored([5], [-1.0], [{"token_id:5": -1.0}]), logprobs=0)
    assert items[0] == Ids([5], [-1.0], None)


@pytest.mark.parametrize("fields", [{}, {"needs_ids": True}])
async def test_a_job_without_logprobs_asks_for_none_and_gets_bare_ids(upstream, tokenizer, fields):
    upstream.script("Hi")
    ids, _ = await items_of(upstream.url, replace(JOB, **fields))
    assert ids == tokenizer.encode("Hi")
    assert {"logprobs", "return_tokens_as_token_ids"}.isdisjoint(upstream.requests[0])


@pytest.mark.parametrize(
    ("written", "fields", "param"),
    [
        (chunk("Hi"), {"needs_ids": True}, "return_token_ids"),
        (b"", {"needs_ids": True}, "return_token_ids"),
        (scored(None, [-1.0]), {"logprobs": 0}, "logprobs"),
        (chunk("Hi", [5]), {"logprobs": 0}, "logprobs"),
        (scored([5, 6], [-1.0]), {"logprobs": 0}, "logprobs"),
        (scored([5], [-1.0, -2.0]), {"logprobs": 0}, "logprobs"),
        (chunk("Hi", [5], logprobs=[-1.0]), {"logprobs": 0}, "logprobs"),
        (scored([5], [None]), {"logprobs": 0}, "logprobs"),
        (scored([5], [-1.0]), {"logprobs": 2}, "logprobs"),
        (scored([5], [-1.0], [None]), {"logprobs": 2}, "logprobs"),
    ],
    ids=[
        "text",
        "nothing",
        "no ids",
        "no logprobs",
        "too few",
        "too many",
        "a list",
        "null",
        "no top",
        "null top",
    ],
)
async def test_a_reply_that_lacks_them_is_refused_before_any_output(written, fields, param):
    with pytest.raises(InvalidRequest, match=f"{param} can't be honoured. Leave it out") as caught:
        await items_from(written, **fields)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("field", "fields"), [("logprobs", {"logprobs": 0}), ("return_token_ids", {"needs_ids": True})]
)
async def test_a_refused_field_is_named_and_never_left_out(upstream, field, fields):
    upstream.script(Reply(status=400, error=f"Unknown fields: min_p, {field}"))
    with pytest.raises(InvalidRequest, match="Unknown fields") as caught:
        await items_of(upstream.url, replace(JOB, sampling=Sampling(min_p=0.1), **fields))
    assert caught.value.param == field
    assert [(field in body, "min_p" in body) for body in upstream.requests] == [(True, True), (True, False)]


async def test_an_error_that_only_quotes_the_field_is_not_about_it(upstream):
    upstream.script(Reply(status=400, error="Bad grammar in {'logprobs': 0, 'return_token_ids': True}"))
    with pytest.raises(InvalidRequest, match="Bad grammar") as caught:
        await items_of(upstream.url, replace(JOB, logprobs=0))
    assert caught.value.param is None


@pytest.mark.parametrize("asked", [{"logprobs": 0}, {"return_token_ids": True}])
async def test_the_refusal_is_not_held_against_a_grammar(model, upstream, asked):
    upstream.script(Reply('{"city": "Oslo"}', ids=False))
    with pytest.raises(InvalidRequest) as caught:
        await ask(model, request(output_schema=CITY, thinking=False, **asked), wait=60)
    assert [caught.value.param] == list(asked)
    assert ["response_format" in body for body in upstream.requests] == [True]
