"""The plug-in in vLLM's and SGLang's own servers."""

import json
import shutil
import subprocess

import anthropic
import pytest
from tokenizers import Tokenizer

from tests.e2e.test_clients import installed
from tests.support.commands import run
from tests.support.engines import MODEL_FOLDER, PYTHON, SERVED_NAME, engine_server
from tests.support.plugin import (
    QWEN3_CASES,
    case_server,
    chat,
    client_of,
    expected_meaning,
    installed_plugin,
    meaning,
    parser_flags,
    run_case,
    runnable,
)
from tests.support.templates import SOURCES

pytestmark = pytest.mark.heavy
both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TURN = f"<think>\nLook it up.\n</think>\n\nOne moment.\n{CALL}"
SCHEMA = {"type": "json_schema", "json_schema": {"name": "answer", "schema": CITY}}
OTHER_END = "<|end_of_text|>"
HELLO = [{"role": "user", "content": "Hi."}]
OSLO = [("weather", {"city": "Oslo"})]
# vLLM gives us ids, and half a marker that ordinary tokens spell is text (rule 24).
# SGLang doesn't tell us that an output was cut, and a whole call without markers looks like a stop.
DIFFERENT = {"vllm": {"cut-half-marker"}, "sglang": {"guard-cut-object-a"}}


@pytest.fixture(scope="module")
def env():
    with installed_plugin() as env:
        yield env


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def server(request, env):
    with case_server(request.param, *parser_flags(request.param), env=env) as server:
        yield server


def test_the_qwen3_cases_hold_streamed_and_whole(server):
    wrong = {}
    for case in QWEN3_CASES:
        streamed, whole = (run_case(server, case, stream=stream) for stream in (True, False))
        assert streamed == whole, case["id"]
        if meaning(*whole) != expected_meaning(case):
            wrong[case["id"]] = whole
    assert len(QWEN3_CASES) > 50
    assert wrong.keys() == DIFFERENT[server.kind], wrong


@both_ways
def test_the_responses_route_splits_a_turn(server, stream):
    server.script(TURN)
    tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
    with client_of(server) as client:
        reply = client.responses.create(model=SERVED_NAME, input="Hi.", tools=tools, stream=stream)
        thought, answer, call = (list(reply)[-1].response if stream else reply).output
    assert (thought.content[0].text, answer.content[0].text) == ("Look it up.", "One moment.")
    assert runnable([(call.name, call.arguments)]) == OSLO


@both_ways
def test_the_messages_route_splits_a_turn(server, stream):
    server.script(TURN)
    asked = {"model": SERVED_NAME, "max_tokens": 99, "messages": HELLO}
    asked["tools"] = [{"name": "weather", "input_schema": CITY}]
    with anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="none") as client:
        if stream:
            with client.messages.stream(**asked) as events:
                thought, answer, call = events.get_final_message().content
        else:
            thought, answer, call = client.messages.create(**asked).content
    assert (thought.thinking, answer.text, [(call.name, call.input)]) == ("Look it up.", "One moment.", OSLO)


@both_ways
def test_a_stop_string_ends_the_answer(server, stream):
    server.script("<think>\nHm.\n</think>\n\nOne, two, three.")
    if server.kind == "sglang":
        # Its scheduler, which matches stop strings, is the scripted part. So only the markers are checked.
        assert chat(server, stream=stream, messages=HELLO, stop=["four"]) == ("Hm.", "One, two, three.", [])
    else:
        assert chat(server, stream=stream, messages=HELLO, stop=["o, th"]) == ("Hm.", "One, tw", [])


@both_ways
def test_a_call_is_text_when_the_choice_is_none(server, stream):
    server.script(TURN)
    reply = chat(server, stream=stream, messages=HELLO, tools=TOOLS, tool_choice="none")
    assert reply == ("Look it up.", f"One moment.\n{CALL}", [])


@both_ways
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_comes_after_the_thought_in_the_models_own_format(server, stream, choice):
    server.script(TURN)  # The engine's grammar skips the prose.
    reply = chat(server, stream=stream, messages=HELLO, tools=TOOLS, tool_choice=choice, max_tokens=60)
    assert meaning(*reply) == ("Look it up.", "", OSLO)
    if server.kind == "sglang":
        tag = server.requests()[-1]["structural_tag"]
        assert "weather" in tag and ("time" in tag) == (choice == "required")


@both_ways
def test_an_output_schema_waits_for_the_thought(server, stream):
    server.script('<think>\nHm.\n</think>{"city": "Oslo"}')
    reasoning, content, _ = chat(server, stream=stream, messages=HELLO, response_format=SCHEMA, max_tokens=60)
    assert (reasoning, json.loads(content)) == ("Hm.", {"city": "Oslo"})


def test_calls_are_parsed_when_the_client_asks_for_no_separate_reasoning(server):
    server.script(TURN)
    for stream in (True, False):
        asked = {"messages": HELLO, "tools": TOOLS, "extra_body": {"separate_reasoning": False}}
        left_in = ("", "<think>\nLook it up.\n</think>\n\nOne moment.", OSLO)
        # vLLM has no such field.
        expected = left_in if server.kind == "sglang" else ("Look it up.", "One moment.", OSLO)
        assert meaning(*chat(server, stream=stream, **asked)) == expected


def langchain_reads(arguments):
    program = "import sys; from langchain_core.utils.json import *; print(parse_partial_json(sys.argv[1]))"
    return run(installed("python/bin/python"), "-c", program, arguments).strip()


@both_ways
def test_no_client_can_run_a_cut_call_and_the_sdks_report_the_cut(server, stream):
    server.script(TURN.replace("Oslo", "Oslo " * 99))
    *_, [(_, arguments)] = chat(server, stream=stream, messages=HELLO, tools=TOOLS, max_tokens=40)
    assert "Oslo" in arguments and langchain_reads(arguments) == "None"
    if stream:
        asked = {"model": SERVED_NAME, "max_tokens": 40, "messages": HELLO}
        with (
            anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="none") as client,
            client.messages.stream(**asked, tools=[{"name": "weather", "input_schema": CITY}]) as events,
        ):
            assert events.get_final_message().stop_reason == "max_tokens"


@both_ways
def test_a_strict_call_is_checked_where_the_grammar_falls_short(server, stream):
    """No grammar enforces `uniqueItems`."""
    schema = {"type": "object", "properties": {"ids": {"type": "array", "items": {"type": "integer"}}}}
    schema["properties"]["ids"]["uniqueItems"] = True
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema, "strict": True}}]
    for ids, runs in (([1, 2], True), ([1, 1], False)):
        server.script(TURN.replace('{"city": "Oslo"}', json.dumps({"ids": ids})))
        *_, calls = chat(server, stream=stream, messages=HELLO, tools=tools, max_tokens=99)
        assert (len(calls), bool(runnable(calls))) == (1, runs)


@both_ways
def test_hidden_reasoning_stays_out_of_a_responses_answer_under_a_schema(server, stream):
    server.script('<think>\nSecret.\n</think>{"city": "Oslo"}')
    asked = {"text": {"format": {"type": "json_schema", "name": "answer", "schema": CITY}}, "stream": stream}
    with client_of(server) as client:
        reply = client.responses.create(
            model=SERVED_NAME,
            input="Hi.",
            max_output_tokens=60,
            extra_body={"include_reasoning": False},
            **asked,
        )
        assert json.loads((list(reply)[-1].response if stream else reply).output_text) == {"city": "Oslo"}


@both_ways
def test_hidden_reasoning_stays_out_of_a_chat_answer_under_a_schema(server, stream):
    server.script('<think>\nSecret.\n</think>{"city": "Oslo"}')
    asked = {"response_format": SCHEMA, "max_tokens": 60, "extra_body": {"include_reasoning": False}}
    assert json.loads(chat(server, stream=stream, messages=HELLO, **asked)[1]) == {"city": "Oslo"}


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def gemma(request, env, tmp_path_factory):
    """Gemma 4 thinks only if it is asked to. This one has two end tokens in generation_config.json."""
    folder = shutil.copytree(MODEL_FOLDER, tmp_path_factory.mktemp("gemma") / "model")
    (folder / "chat_template.jinja").write_text(SOURCES["gemma4"])
    end = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [end("<|im_end|>"), end(OTHER_END)]})
    )
    with engine_server(request.param, *parser_flags(request.param), model=folder, env=env) as server:
        yield server


@both_ways
@pytest.mark.parametrize("thinks", [None, False, True])
def test_a_grammar_waits_only_for_a_model_that_will_think(gemma, stream, thinks):
    thought, reasoning = ("<|channel>thought\nHm.\n<channel|>", "Hm.") if thinks else ("", "")
    asked = {"messages": HELLO, "max_tokens": 99}
    asked["extra_body"] = {} if thinks is None else {"chat_template_kwargs": {"enable_thinking": thinks}}
    gemma.script(thought + ' Sure\n{"city": "Oslo"}')
    thought_read, content, _ = chat(gemma, stream=stream, response_format=SCHEMA, **asked)
    assert (thought_read.strip(), json.loads(content)) == (reasoning, {"city": "Oslo"})
    gemma.script(thought + ' Sure\n<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>')
    reply = chat(gemma, stream=stream, tools=TOOLS, tool_choice="required", **asked)
    assert meaning(*reply) == (reasoning, "", OSLO)


@both_ways
def test_an_end_token_of_the_generation_config_is_a_stop_and_no_text(gemma, stream):
    """A cut would drop the half of a marker that this answer ends with."""
    gemma.script(f"Use <|tool{OTHER_END}")
    assert chat(gemma, stream=stream, messages=HELLO) == ("", "Use <|tool", [])


VLLM_REGISTRY = """
import sys
from vllm.parser.abstract_parser import DelegatingParser, Parser
from vllm.parser.parser_manager import ParserManager
from vllm.plugins import load_general_plugins
from thinkroute.router.plugins import register_vllm

def ask(reasoning, calls, **more):
    try:
        return ParserManager.get_parser(
            reasoning_parser_name=reasoning, tool_parser_name=calls, enable_auto_tools=True, **more
        )
    except Exception as error:
        return str(error)

load_general_plugins()
assert issubclass(ask("qwen3", "hermes"), DelegatingParser)
assert ask(None, None) is None
assert ask("thinkroute", None).tool_parser_cls is None
assert "can't be paired" in ask("qwen3", "thinkroute")
assert "thinkroute serve" in ask("thinkroute", "thinkroute", is_harmony=True)

del Parser.set_prompt_token_ids
register_vllm()
print("A server that doesn't name us goes on.")
sys.argv += ["--reasoning-parser", "thinkroute"]
register_vllm()
"""


def test_only_a_server_that_names_us_is_changed_or_stopped(env):
    quiet = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([PYTHON, "-c", VLLM_REGISTRY], env=env | quiet, capture_output=True, text=True)
    assert "goes on" in done.stdout, done.stderr
    assert done.returncode == 1
    assert "doesn't fit vllm 0.36.0: Parser has no set_prompt_token_ids" in done.stderr
