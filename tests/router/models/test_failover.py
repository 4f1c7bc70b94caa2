"""A reply outlives its engine."""

import pytest
from msgspec.structs import replace

from tests.router.models.support import ScriptedEngine, encode, tiny_model
from tests.support.asking import CALL, CITY, WEATHER, ask, request
from tests.support.upstream import Reply, Upstream
from thinkroute import Model, UpstreamEngine
from thinkroute.router.models.tokens import steering
from thinkroute.schemas import EngineError, EngineLost, EngineUnavailable, InvalidRequest, Sampling

pytestmark = pytest.mark.anyio

LOST = EngineLost("The engine died.")
REPLY = f"<think>\nA 🌞.\n</think>\n\nLet me see.\n{CALL}<|im_end|>"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(steering, "RETRY_PAUSES", (0,))


async def run(*replies, retries=3, **fields):
    engine, summaries = ScriptedEngine(*replies, batch=3), []
    model = tiny_model(engine, retries=retries)
    turn, finished = await ask(model, request(**fields), id="s", on_end=summaries.append)
    return turn, finished, engine, summaries[0].retries


@pytest.mark.parametrize("tool", [WEATHER, replace(WEATHER, strict=True)], ids=["loose", "strict"])
async def test_a_death_after_any_token_changes_nothing_for_the_client(tool):
    ids = encode(REPLY)
    expected, *_ = await run(ids, tools=(tool,))
    assert [call.status for call in expected.tool_calls] == ["ok"]
    for cut in range(len(ids)):
        turn, _, engine, retries = await run((ids[:cut], LOST), ids[cut:], tools=(tool,))
        first, second = engine.jobs
        assert (turn, retries) == (expected, 1)
        assert (second.ids, second.max_tokens) == (first.ids + ids[:cut], first.max_tokens - cut)


async def test_a_death_after_the_last_token_needs_no_other_engine():
    turn, _, engine, _ = await run(("Hi.<|im_end|>", LOST))
    assert (turn.content, turn.finish, turn.usage.output_tokens, len(engine.jobs)) == ("Hi.", "stop", 4, 1)


async def test_a_death_at_the_limit_is_the_limit():
    turn, _, engine, _ = await run(("Hello", LOST), max_tokens=5)
    assert (turn.content, turn.finish, len(engine.jobs)) == ("Hello", "length", 1)


async def test_engines_that_are_down_or_loading_are_tried_again():
    turn, _, _, retries = await run(("a", LOST), EngineError("HTTP 500."), EngineUnavailable("Loading."), "b")
    assert (turn.content, turn.finish, retries) == ("ab", "stop", 3)


@pytest.mark.parametrize("allowed", [0, 2])
async def test_tries_are_bounded_and_the_error_is_the_first_loss(allowed):
    turn, finished, engine, retries = await run(("a", LOST), EngineUnavailable("Loading."), retries=allowed)
    assert (turn.content, finished.error) == ("a", "The engine died.")
    assert (retries, len(engine.jobs)) == (allowed, allowed + 1)


@pytest.mark.parametrize("error", [EngineError("Stalled."), InvalidRequest("Bad.")])
async def test_another_error_is_final(error):
    _, finished, _, retries = await run(("a", error))
    assert (finished.error, retries) == (str(error), 0)


async def test_a_first_job_that_finds_no_engine_is_refused():
    with pytest.raises(EngineLost):
        await run(LOST, "Hi")


async def test_an_answer_under_a_grammar_is_not_continued():
    turn, _, engine, _ = await run(('{"ci', LOST), output_schema=CITY)
    assert (turn.content, turn.finish, len(engine.jobs)) == ('{"ci', "error", 1)


async def test_a_grammar_that_has_not_begun_is_started_again():
    turn, _, engine, _ = await run(("", LOST), '{"city": "Oslo"}', output_schema=CITY)
    assert (turn.finish, [job.schema for job in engine.jobs]) == ("stop", [CITY, CITY])


async def test_a_held_answer_is_continued():
    turn, *_ = await run(('{"city": "Os', LOST), 'lo"}', output_schema=CITY, tools=(WEATHER,))
    assert (turn.content, turn.finish) == ('{"city": "Oslo"}', "stop")


async def test_the_budget_and_min_tokens_count_across_engines():
    thought = "<think>" + "x" * 99
    turn, _, engine, _ = await run(
        ("<think>xxxx", LOST), thought[7:], "Done.", thinking_budget=10, sampling=Sampling(min_tokens=8)
    )
    assert (turn.reasoning, turn.content) == ("x" * 9, "Done.")
    assert [job.sampling.min_tokens for job in engine.jobs] == [8, 3, 0]


@pytest.mark.parametrize("ids", [True, False], ids=["ids", "text"])
async def test_a_reply_continues_on_the_same_url(model, upstream, tokenizer, ids):
    """As it does behind a load balancer."""
    begun, rest = "<think>\nSeven is", " prime.\n</think>\n\nYes."
    upstream.script(Reply(begun, ids=ids, then="die"), Reply(rest, ids=ids))
    turn, _ = await ask(model, request())
    assert (turn.reasoning, turn.content, turn.finish) == ("Seven is prime.", "Yes.", "stop")
    assert upstream.prompt(1) == upstream.prompt(0) + begun
    counts = (len(upstream.requests[0]["prompt"]), len(tokenizer.encode(begun + rest)))
    assert (turn.usage.input_tokens, turn.usage.output_tokens) == counts


async def test_a_death_before_the_first_token_is_tried_again_on_the_same_url(model, upstream):
    upstream.script(Reply("", then="die"), Reply("Yes."))
    turn, _ = await ask(model, request())
    assert (turn.content, turn.finish, upstream.prompt(1)) == ("Yes.", "stop", upstream.prompt(0))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_text_is_counted_by_its_tokens_when_a_reply_continues(tokenizer):
    """An upstream without ids may send many tokens in one chunk, and gives no count when it dies."""
    first, rest = "One two three four five six", " seven"
    with Upstream(tokenizer) as upstream:
        upstream.script(Reply([first], then="die"), Reply([rest]))
        async with Model(tokenizer, UpstreamEngine(upstream.url), dialect="plain") as model:
            turn, _ = await ask(model, request(max_tokens=20))
    assert (turn.content, turn.usage.output_tokens) == (first + rest, 7)
    assert upstream.requests[1]["max_tokens"] == 14
