"""Thinking budgets, forced calls and output schemas, as an engine sees them."""

import json

import pytest

from tests.support.asking import CALL, CITY, WEATHER, ask, assistant, request, user
from tests.support.upstream import Reply
from thinkroute.router.engines import Model, UpstreamEngine

pytestmark = pytest.mark.anyio

ENDLESS = "<think>\n" + "on and " * 200
ANSWER = '{"city": "Oslo"}'


@pytest.mark.parametrize("reply", [{}, {"per_chunk": 7}, {"ids": False}])
async def test_a_model_that_thinks_too_long_still_answers(model, upstream, tokenizer, reply):
    upstream.script(Reply(ENDLESS, **reply), Reply("Forty-two.", **reply))
    turn, _ = await ask(model, request(thinking_budget=10, max_tokens=100))
    assert (turn.reasoning, turn.content, turn.finish) == (("on and " * 4).strip(), "Forty-two.", "stop")
    first, second = upstream.requests
    written = upstream.prompt(1).removeprefix(upstream.prompt(0))
    assert written.split() == ["<think>", *turn.reasoning.split(), "</think>"]
    added = len(second["prompt"]) - len(first["prompt"])
    assert second["max_tokens"] == 100 - added
    assert turn.usage.input_tokens == len(first["prompt"])
    assert turn.usage.output_tokens == added + len(tokenizer.encode("Forty-two."))


@pytest.mark.parametrize(("first", "cached"), [(ENDLESS, 0), ("Yes.", 30)], ids=["restarted", "in one go"])
async def test_hits_on_a_requests_own_earlier_job_are_not_cached_tokens(model, upstream, first, cached):
    upstream.script(Reply(first, cached=30), Reply("Yes.", cached=30))
    turn, _ = await ask(model, request(thinking_budget=5))
    assert (turn.content, turn.usage.cached_tokens) == ("Yes.", cached)


async def test_a_call_may_follow_a_closed_thought(model, upstream):
    upstream.script(ENDLESS, CALL)
    turn, _ = await ask(model, request(thinking_budget=5, tools=(WEATHER,)))
    assert [call.arguments for call in turn.tool_calls] == [ANSWER]


async def test_a_thought_within_its_budget_is_left_alone(model, upstream):
    upstream.script("<think>\nHm.\n</think>\n\n" + "word " * 50)
    turn, _ = await ask(model, request(thinking_budget=10))
    assert (turn.reasoning, turn.content.count("word"), len(upstream.requests)) == ("Hm.", 50, 1)


@pytest.mark.parametrize("budget", range(3, 9))
async def test_the_budget_never_splits_a_character(model, upstream, budget):
    upstream.script("<think>\n" + "🌞" * 20, "Done.")
    turn, _ = await ask(model, request(thinking_budget=budget))
    assert (set(turn.reasoning), turn.content) == ({"🌞"}, "Done.")


@pytest.mark.parametrize("max_tokens", range(9, 16))
async def test_steering_never_goes_over_max_tokens(model, upstream, max_tokens):
    upstream.script(ENDLESS, "word " * 50)
    turn, _ = await ask(model, request(thinking_budget=10, max_tokens=max_tokens))
    assert turn.finish == "length"
    assert turn.usage.output_tokens <= max_tokens


async def test_a_refusal_to_continue_keeps_the_thought(model, upstream):
    upstream.script(ENDLESS, Reply(status=400, error="no"))
    turn, _ = await ask(model, request(thinking_budget=4))
    assert (turn.reasoning, turn.finish) == ("on and", "error")


async def test_the_servers_budget_is_a_default(upstream, tokenizer):
    async with Model(tokenizer, UpstreamEngine(upstream.url), thinking_budget=4) as model:
        upstream.script(ENDLESS, "A", ENDLESS, "B")
        assert (await ask(model, request()))[0].reasoning == "on and"
        assert (await ask(model, request(thinking_budget=6)))[0].reasoning == "on and on and"


async def test_a_budget_that_the_context_cant_hold_leaves_room_for_the_answer(model):
    prompt = model.prepare(request(thinking_budget=31_999, max_tokens=32_000))
    assert 0 < prompt.plan.budget(prompt.max_tokens) < prompt.max_tokens < 4096


async def test_tool_choice_none_gives_no_call(model, upstream):
    upstream.script(CALL)
    turn, _ = await ask(model, request(tools=(WEATHER,), tool_choice="none"))
    assert turn.tool_calls == []
    assert "get_weather" not in upstream.prompt()


async def test_without_parallel_calls_the_turn_ends_after_one(model, upstream):
    upstream.script(f"{CALL}\n{CALL}")
    turn, _ = await ask(model, request(tools=(WEATHER,), parallel_calls=False))
    assert (len(turn.tool_calls), turn.finish) == (1, "stop")


async def test_a_prefill_is_continued(model, upstream):
    upstream.script(" is 4.")
    turn, _ = await ask(model, request(user("2+2?"), assistant("The sum"), prefill=True))
    assert upstream.prompt().endswith("assistant\nThe sum")
    assert turn.content == " is 4."


async def test_a_stop_token_that_the_dialect_doesnt_know_is_not_printed(upstream, tokenizer):
    upstream.script("Hi<|im_end|>")
    async with Model(tokenizer, UpstreamEngine(upstream.url), dialect="llama3_json") as model:
        assert (await ask(model, request()))[0].content == "Hi"


async def test_under_a_grammar_markers_are_text(model, upstream):
    upstream.script('"<think>a</think>"')
    turn, _ = await ask(model, request(output_schema={"type": "string"}))
    assert (turn.reasoning, turn.content) == (None, '"<think>a</think>"')


@pytest.mark.parametrize("ids", [True, False])
class TestSchemaBesideTools:
    ASKED = request(tools=(WEATHER,), output_schema=CITY)

    async def test_a_call_gets_through_with_its_preamble(self, model, upstream, ids):
        upstream.script(Reply(f"<think>Hm.</think>Let me see.\n{CALL}", ids=ids))
        turn, _ = await ask(model, self.ASKED)
        assert (turn.reasoning, turn.content, len(turn.tool_calls)) == ("Hm.", "Let me see.", 1)
        assert ["response_format" in body for body in upstream.requests] == [False]

    async def test_an_answer_that_follows_the_schema_is_kept(self, model, upstream, ids):
        upstream.script(Reply(f"<think>Hm.</think>\n{ANSWER}", ids=ids))
        turn, _ = await ask(model, self.ASKED)
        assert (turn.reasoning, turn.content, len(upstream.requests)) == ("Hm.", ANSWER, 1)
        assert json.dumps(CITY, separators=(",", ":")) in upstream.prompt()

    @pytest.mark.parametrize("draft", ["<b>Oslo</b>", '{"town": "Oslo"}', ""])
    async def test_any_other_is_written_again_under_the_grammar(self, model, upstream, ids, draft):
        upstream.script(Reply(f"<think>Hm.</think>\n{draft}", ids=ids), Reply(ANSWER, ids=ids))
        turn, _ = await ask(model, self.ASKED)
        assert (turn.reasoning, turn.content, turn.finish) == ("Hm.", ANSWER, "stop")
        assert ["response_format" in body for body in upstream.requests] == [False, True]
        assert upstream.prompt().rstrip().endswith("</think>")

    @pytest.mark.parametrize("ending", [{"finish": "length"}, {"then": "die"}])
    async def test_a_cut_gives_what_was_held(self, model, upstream, ids, ending):
        upstream.script(Reply('{"ci', ids=ids, **ending))
        assert (await ask(model, self.ASKED))[0].content == '{"ci'


async def test_a_schema_leaves_room_for_thinking_that_was_asked_for(model, upstream):
    upstream.script(ENDLESS, "Oslo, I think.", ANSWER)
    turn, _ = await ask(model, request(output_schema=CITY, thinking=True, thinking_budget=4))
    assert (turn.reasoning, turn.content) == ("on and", ANSWER)
    assert upstream.prompt(2) == upstream.prompt(1)
