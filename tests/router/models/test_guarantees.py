"""Output schemas, strict tools and tool_choice hold, on an engine that enforces nothing."""

import json

import pytest
from msgspec.structs import replace

from tests.router.models.support import ScriptedEngine, Yields, encode, tiny_model
from tests.support.asking import CALL, CITY, CLOCK, WEATHER, ask, request
from tests.support.hub import GRANITE, load_tokenizer
from tests.support.streams import assert_ordered, collect
from thinkroute import End, Model, detect_dialect
from thinkroute.actors import dialect_names, get_dialect
from thinkroute.actors.parser.writing import (
    close_reasoning,
    next_message,
    open_answer,
    open_call,
    write_calls,
)
from thinkroute.router import Router
from thinkroute.schemas import InvalidRequest, Messages, Options, OutputGrammar, RequestTooLarge

pytestmark = pytest.mark.anyio

TURN = "<|im_start|>assistant\n"
THOUGHT = "<think>\nHm.\n</think>\n\n"
ANSWER = '{"city": "Oslo"}'
STRICT = replace(WEATHER, strict=True)
NAMED = {"tools": (CLOCK, WEATHER), "tool_choice": "required", "tool_name": "get_weather"}
OPENER = open_call(get_dialect("qwen3"), "get_weather", "content")
REST = CALL.removeprefix(OPENER)


async def run(*replies, dialect="qwen3", opening="", options=None, **fields):
    engine = ScriptedEngine(*replies)
    turn, finished = await ask(tiny_model(engine, dialect, opening), request(**fields), options=options)
    return turn, finished, engine


def calls(turn):
    return [(call.name, call.status) for call in turn.tool_calls]


@pytest.mark.parametrize("text", ["Oslo", '{"city": 7}', '{"city": "Os', "", THOUGHT + ANSWER, ANSWER * 2])
async def test_an_answer_that_breaks_its_schema_under_the_grammar_is_an_error(text):
    turn, finished, engine = await run(text, output_schema=CITY)
    assert (turn.content, finished.reason) == (text or None, "error")
    assert "output schema" in finished.error
    assert [job.schema for job in engine.jobs] == [CITY]


async def test_a_rewritten_answer_is_checked_too():
    turn, finished, engine = await run(THOUGHT + "Oslo", "Still Oslo", output_schema=CITY, thinking=True)
    assert (turn.content, finished.reason, len(engine.jobs)) == ("Still Oslo", "error", 2)


async def test_markers_in_a_rewritten_answer_are_text():
    answer = json.dumps({"city": "<tool_call></think>"})
    turn, *_ = await run(THOUGHT + "No.", answer, output_schema=CITY, tools=(WEATHER,))
    assert (turn.content, turn.finish) == (answer, "stop")


@pytest.mark.parametrize(("stop", "reason"), [("slo", "error"), ("\n", "stop")])
async def test_an_answer_is_checked_as_a_stop_sequence_leaves_it(stop, reason):
    _, finished, _ = await run(ANSWER + "\nMore", output_schema=CITY, stop=(stop,))
    assert finished.reason == reason


async def test_a_cut_answer_is_a_cut_and_no_error():
    turn, *_ = await run(ANSWER, output_schema=CITY, max_tokens=5)
    assert (turn.content, turn.finish) == ('{"cit', "length")


async def test_a_valid_answer_with_a_pattern_is_kept():
    schema = {"properties": {"city": {"pattern": "^(?!Rome)[A-Z][a-z]+$"}}}
    turn, _, engine = await run(THOUGHT + ANSWER, output_schema=schema, thinking=True)
    assert (turn.content, turn.finish, len(engine.jobs)) == (ANSWER, "stop", 1)


async def test_a_draft_is_delivered_if_nothing_replaces_it():
    turn, *_ = await run(THOUGHT + "Oslo", InvalidRequest("No."), output_schema=CITY, thinking=True)
    assert (turn.reasoning, turn.content, turn.finish) == ("Hm.", "Oslo", "error")


async def test_a_cancel_delivers_the_held_answer():
    engine = ScriptedEngine('{"city": "Os' + " " * 1000)
    model = tiny_model(engine)
    async with Router() as router:
        stream = await model.open(router, model.prepare(request(tools=(WEATHER,), output_schema=CITY)))
        while stream.output_tokens < 12:
            await stream.send("")
        assert await router.snapshot(stream.id) == []
        await stream.cancel()
        assert (await stream.result()).content.startswith('{"cit')


@pytest.mark.parametrize(
    ("opening", "written"),
    [("", "<think>\n\n</think>\n\n"), ("<think>\n", "<think>\n\n</think>\n\n"), (THOUGHT, THOUGHT)],
)
async def test_a_grammar_always_follows_a_closed_think_block(opening, written):
    """Otherwise vLLM with a reasoning parser wouldn't apply it."""
    *_, engine = await run(ANSWER, opening=opening, output_schema=CITY)
    assert engine.written() == TURN + written


@pytest.mark.parametrize("ending", ["\n</think>\n\nOslo", "</think>Oslo", "<|im_end|>", "\n</thi"])
async def test_a_rewrite_closes_the_reasoning_once(ending):
    *_, engine = await run("<think>\nHm." + ending, ANSWER, output_schema=CITY, thinking=True)
    assert engine.written() == TURN + THOUGHT


@pytest.mark.parametrize(
    ("schema", "error"),
    [
        ({"items": {"$ref": "other.json"}}, InvalidRequest),
        ({"enum": list(range(50_001))}, RequestTooLarge),
        (json.loads('{"not":' * 70 + "{}" + "}" * 70), RequestTooLarge),
    ],
)
def test_a_schema_that_is_unsafe_to_check_is_refused(schema, error):
    for fields in ({"output_schema": schema}, {"tools": (replace(STRICT, parameters=schema),)}):
        with pytest.raises(error):
            tiny_model(ScriptedEngine()).prepare(request(**fields))


async def test_a_strict_call_that_breaks_its_schema_is_malformed_and_harms_no_other():
    bad = CALL.replace('"Oslo"', "7")
    loose = bad.replace("get_weather", "get_time")
    turn, _, engine = await run(bad + CALL + loose, tools=(STRICT, CLOCK))
    assert [call.status for call in turn.tool_calls] == ["malformed", "ok", "ok"]
    assert engine.jobs[0].calls.required is False


async def test_a_strict_call_that_only_the_ending_concludes_is_checked():
    turn, *_ = await run('<think>Hm.<tool_call>{"name": "get_weather", "arguments": {}}', tools=(STRICT,))
    assert calls(turn) == [("get_weather", "malformed")]


async def test_without_strict_tools_the_engine_is_left_free():
    assert (await run(CALL, tools=(WEATHER,)))[2].jobs[0].calls is None


async def test_a_model_that_thinks_and_makes_the_forced_call_is_left_alone():
    turn, _, engine = await run(THOUGHT + CALL, **NAMED)
    assert (turn.reasoning, calls(turn), len(engine.jobs)) == ("Hm.", [("get_weather", "ok")], 1)


@pytest.mark.parametrize("stream_reasoning", [True, False])
@pytest.mark.parametrize("instead", ["It is sunny.", "", CALL.replace("get_weather", "get_time")])
async def test_one_that_does_anything_else_is_made_to_call_after_its_thought(instead, stream_reasoning):
    options = Options(stream_reasoning=stream_reasoning)
    turn, _, engine = await run(THOUGHT + instead, REST, options=options, **NAMED)
    assert (turn.reasoning, turn.content, turn.finish) == ("Hm.", None, "stop")
    assert [(call.index, call.arguments, call.status) for call in turn.tool_calls] == [(0, ANSWER, "ok")]
    assert engine.written() == TURN + THOUGHT + OPENER


CALLING = [name for name in dialect_names() if get_dialect(name).calls and get_dialect(name).think]


@pytest.mark.parametrize("name", [name for name in CALLING if not get_dialect(name).inline_think])
async def test_every_dialect_thinks_and_then_makes_the_forced_call(name):
    dialect = get_dialect(name)
    first = f"{dialect.think.open}Hm.{close_reasoning(dialect)}It is sunny."
    whole = write_calls(dialect, [("get_weather", {"city": "Oslo"})])
    opener = open_call(dialect, "get_weather", "undecided").lstrip()
    turn, _, engine = await run(first, whole.partition(opener)[2], dialect=name, **NAMED)
    assert (turn.reasoning, turn.content, calls(turn)) == ("Hm.", None, [("get_weather", "ok")])
    assert engine.written().endswith("Hm." + open_call(dialect, "get_weather", "reasoning"))


async def test_with_thinking_off_the_forced_call_is_opened_in_the_prompt():
    turn, _, engine = await run(REST, thinking=False, **NAMED)
    assert (calls(turn), engine.written(0)) == ([("get_weather", "ok")], TURN + OPENER)


@pytest.mark.parametrize("budget", [None, 5000])
async def test_thinking_leaves_a_forced_call_room(budget):
    turn, *_ = await run("<think>" + "on " * 999, CALL, max_tokens=200, thinking_budget=budget, **NAMED)
    assert (calls(turn), turn.finish) == ([("get_weather", "ok")], "stop")


@pytest.mark.parametrize("thinking", [None, False])
async def test_a_strict_forced_call_goes_by_grammar_and_by_opener_if_the_engine_ignores_that(thinking):
    def reply(job):
        return REST if engine.written().endswith(OPENER) else "No."

    engine = ScriptedEngine(reply)
    asked = request(tools=(STRICT,), tool_choice="required", thinking=thinking)
    turn, _ = await ask(tiny_model(engine), asked)
    assert (turn.content, calls(turn)) == (None, [("get_weather", "ok")])
    assert [job.calls and job.calls.required for job in engine.jobs][-2:] == [True, None]
    assert engine.written(-2).endswith("</think>\n\n")


async def test_a_call_that_the_choice_rules_out_is_never_published():
    other = CALL.replace("get_weather", "get_time")
    model = tiny_model(ScriptedEngine(CALL + other + CALL))
    async with Router() as router:
        events = await collect((await model.open(router, model.prepare(request(**NAMED)))).events())
    assert_ordered(events)
    assert [(event.index, event.name) for event in events if event.type == "tool_call"] == [
        (0, "get_weather"),
        (1, "get_weather"),
    ]


@pytest.mark.parametrize(("only_listed", "names"), [(False, ["rm", "get_weather"]), (True, ["get_weather"])])
async def test_allowed_tools_rules_out_every_other_name(only_listed, names):
    reply = CALL.replace("get_weather", "rm") + CALL
    turn, *_ = await run(reply, tools=(WEATHER,), only_listed_tools=only_listed)
    assert [call.name for call in turn.tool_calls] == names


async def test_a_required_call_that_never_comes_is_an_error():
    def invented(job):
        return CALL.replace("get_weather", "rm").removeprefix(
            open_call(get_dialect("qwen3"), None, "content")
        )

    turn, finished, _ = await run("No.", "No.", invented, tools=(CLOCK, WEATHER), tool_choice="required")
    assert (turn.tool_calls, finished.reason) == ([], "error")
    assert "tool_choice" in finished.error


def test_a_choice_of_an_undeclared_tool_is_refused():
    with pytest.raises(InvalidRequest, match="no declared tool"):
        tiny_model(ScriptedEngine()).prepare(request(**NAMED | {"tool_name": "rm"}))


@pytest.mark.parametrize("relents", [True, False])
async def test_tool_choice_none_stops_the_calls_of_gpt_oss(relents):
    dialect = get_dialect("gpt_oss")
    call = write_calls(dialect, [("get_weather", {"city": "Oslo"})]) + "<|call|>"
    first = f"{dialect.think.open}Hm.{next_message(dialect)}{call}"
    second = "Sunny." if relents else call
    turn, _, engine = await run(first, second, dialect="gpt_oss", tools=(WEATHER,), tool_choice="none")
    assert (turn.reasoning, turn.tool_calls, turn.finish) == ("Hm.", [], "stop")
    assert turn.content == ("Sunny." if relents else None)
    assert engine.written().endswith("Hm." + open_answer(dialect, "reasoning"))


@pytest.mark.parametrize("name", [name for name in CALLING if isinstance(get_dialect(name).calls, Messages)])
async def test_a_call_is_text_for_a_client_that_offered_no_tools(name):
    dialect = get_dialect(name)
    call = write_calls(dialect, [("get_weather", {"city": "Oslo"})])
    turn, _, _ = await run(f"{dialect.think.open}Hm.{next_message(dialect)}{call}", dialect=name)
    assert (turn.reasoning, turn.tool_calls, turn.finish) == ("Hm.", [], "stop")
    assert json.loads(turn.content) == {"name": "get_weather", "arguments": {"city": "Oslo"}}


@pytest.mark.parametrize(("thinking", "grammars"), [(None, [True]), (True, [False, True])])
async def test_a_clients_grammar_applies_to_the_answer(thinking, grammars):
    grammar = OutputGrammar(choice=("yes", "no"))
    replies = [THOUGHT + "Well, yes.", "yes"][-len(grammars) :]
    turn, _, engine = await run(*replies, output_grammar=grammar, thinking=thinking)
    assert (turn.content, turn.reasoning) == ("yes", "Hm." if thinking else None)
    assert [job.output_grammar == grammar for job in engine.jobs] == grammars


@pytest.mark.parametrize("other", [NAMED, {"output_schema": CITY}, {}])
def test_a_grammar_that_cant_apply_is_refused_by_name(other):
    engine = ScriptedEngine()
    engine.grammars = bool(other)
    with pytest.raises(InvalidRequest, match="structured_outputs"):
        tiny_model(engine).prepare(request(output_grammar=OutputGrammar(regex="a"), **other))


@pytest.mark.parametrize("dialect", [None, "qwen3"])
@pytest.mark.parametrize(
    "demand", [{"output_schema": CITY}, {"tools": (WEATHER, CLOCK), "tool_choice": "required"}]
)
def test_a_model_whose_template_has_no_think_block_is_given_none(dialect, demand):
    """Granite 4.0 has think tokens that its template never uses."""
    tokenizer = load_tokenizer(GRANITE)
    model = Model(tokenizer, ScriptedEngine(), dialect=dialect)
    assert "<think>" in tokenizer.get_added_vocab()
    assert detect_dialect(tokenizer) == detect_dialect(tokenizer.chat_template) == get_dialect("granite4")
    assert "think>" not in tokenizer.decode(model.prepare(request(thinking=False, **demand)).ids)


async def test_an_engines_own_cap_is_not_the_end_of_the_context():
    _, finished = await ask(tiny_model(Yields(encode("Hi"), End("length")), context_length=100), request())
    assert (finished.reason, finished.cause) == ("length", None)


@pytest.mark.parametrize(("max_tokens", "cause"), [(5, None), (None, "context"), (9999, "context")])
async def test_a_full_context_is_named_as_the_cause(max_tokens, cause):
    model = tiny_model(ScriptedEngine("word " * 100), context_length=100)
    _, finished = await ask(model, request(max_tokens=max_tokens))
    assert (finished.reason, finished.cause) == ("length", cause)
