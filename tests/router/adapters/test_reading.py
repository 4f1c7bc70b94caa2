"""Bad bodies, and the request fields of Chat Completions."""

import codecs
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.router.adapters.support import BODIES, HI, encode, read
from tests.router.adapters.test_messages import CLAUDE_CODE
from tests.router.adapters.test_responses import CODEX
from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES
from thinkroute.schemas import InvalidRequest, Message, PastCall, Sampling, Tool
from thinkroute.schemas.wire import chat, messages, responses
from thinkroute.schemas.wire.extensions import Demands, Hints

LS = {"type": "function", "function": {"name": "ls"}}
CAT = {
    "type": "function",
    "function": {"name": "cat", "description": "Show", "parameters": {"type": "object"}},
}
FULL_CHAT = {
    "messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "c", "type": "function", "function": {"name": "ls", "arguments": '{"a'}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "none"},
    ],
    "tools": [LS, CAT],
    "tool_choice": LS,
    "parallel_tool_calls": False,
    "max_completion_tokens": 5,
    "temperature": 0,
    "seed": 3,
    "presence_penalty": 1.5,
    "frequency_penalty": 0,
    "stop": "END",
    "reasoning_effort": "low",
    "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "array"}}},
}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": ', "not valid JSON"),
        (b'{"model": "\xff"}', "UTF-8"),
        (b'{"model": "\\ud8"}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"temperature": 1e999}', "out of range"),
        (b"[]", "must be a JSON object"),
        (b'{"x": ' + b"[" * 300 + b"]" * 300 + b"}", "200 levels"),
        (b'{"x": ' + b"[" * 100_000, "200 levels"),
    ],
    ids=range(9),
)
def test_a_broken_body_is_refused_with_its_cause(adapter, body, cause):
    with pytest.raises(InvalidRequest, match=cause):
        adapter.read(body)
    assert RESPONSES.previous_id(body) is None


def test_a_bom_and_nulls_change_nothing(adapter):
    body = codecs.BOM_UTF8 + encode(adapter, novel=None, tools=None, temperature=None, stream=None)
    assert adapter.read(body) == read(adapter)


@pytest.mark.parametrize(
    ("adapter", "fields", "param"),
    [
        (MESSAGES, {"max_tokens": "9"}, "max_tokens"),
        (MESSAGES, {"max_tokens": 0}, "max_tokens"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": []}, "messages"),
        (MESSAGES, {"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        (MESSAGES, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (MESSAGES, {"messages": user({"type": "text", "text": 1})}, "messages[0].content[0].text"),
        (MESSAGES, {"messages": user({"text": "x"})}, "messages[0].content[0].type"),
        (MESSAGES, {"messages": user({"type": "image", "source": {}})}, "messages[0].content[0]"),
        (
            MESSAGES,
            {"messages": user({"type": "document", "source": {"type": "url"}})},
            "messages[0].content[0]",
        ),
        (MESSAGES, {"tools": [{"name": "ls"}]}, "tools[0].input_schema"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "ls"}}, "tool_choice"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences[0]"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (RESPONSES, {"input": 1}, "input"),
        (RESPONSES, {"input": None}, "input"),
        (RESPONSES, {"input": user({"type": "input_image"})}, "input[0].content[0]"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0]"),
        (
            RESPONSES,
            {"input": [{"type": "function_call", "name": "ls", "arguments": ""}]},
            "input[0].call_id",
        ),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "tools[0]"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (RESPONSES, {"previous_response_id": "resp_0"}, "previous_response_id"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"logprobs": True}, "logprobs"),
        (MESSAGES, {"n": 2}, "n"),
        (MESSAGES, {"logprobs": True}, "logprobs"),
        (MESSAGES, {"top_logprobs": 2}, "top_logprobs"),
        (RESPONSES, {"background": True, "store": False}, "store"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"seed": 2**70}, "seed"),
        (CHAT, {"model": "m" * 1025}, "model"),
        (CHAT, {"stop": ["a", "b", 3, "d"]}, "stop[2]"),
        (CHAT, {"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": -1}, "top_logprobs"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"messages": user({"type": "image_url"})}, "messages[0].content[0]"),
        (CHAT, {"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].custom"),
        (CHAT, {"tools": [CAT], "tool_choice": LS}, "tool_choice"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_a_refusal_names_the_field(adapter, fields, param):
    with pytest.raises(InvalidRequest) as raised:
        read(adapter, **fields)

    assert raised.value.param == param
    assert str(raised.value).startswith(f"{param}: ")


def places(value):
    """Every container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize(
    ("adapter", "fields"), [(MESSAGES, CLAUDE_CODE), (RESPONSES, CODEX), (CHAT, FULL_CHAT)]
)
def test_no_wrong_value_anywhere_raises_anything_but_a_refusal(adapter, fields):
    body = json.loads(json.dumps(BODIES[adapter] | fields))
    refusals = 0
    for container, key in list(places(body)):
        kept = container[key]
        for container[key] in (None, True, -1, 2**70, "", "x", [], [1], [{}], {}, {"type": []}):
            try:
                exchange = adapter.read(json.dumps(body).encode())
            except InvalidRequest:
                refusals += 1
            else:
                assert adapter.writer(exchange.style, id="x").start()
                assert RESPONSES.input_items(exchange.items, id="x")
        container[key] = kept
    assert refusals > 100


@settings(max_examples=50)
@given(body=st.binary())
def test_random_bytes_are_refused(body):
    with pytest.raises(InvalidRequest):
        MESSAGES.read(body)


def test_a_chat_request():
    request = read(CHAT, **FULL_CHAT).request

    assert request.messages == (
        Message(role="system", content="Be brief."),
        Message(role="user", content="Hi"),
        Message(
            role="assistant", reasoning="Hm.", tool_calls=(PastCall(id="c", name="ls", arguments='{"a'),)
        ),
        Message(role="tool", content="none", tool_call_id="c"),
    )
    assert request.tools[1] == Tool(name="cat", description="Show", parameters={"type": "object"})
    assert (request.tool_choice, request.tool_name, request.parallel_calls) == ("required", "ls", False)
    assert request.sampling == Sampling(max_tokens=5, temperature=0, seed=3, presence_penalty=1.5)
    assert (request.stop, request.thinking, request.effort) == (("END",), True, "low")
    assert request.output_schema == {"type": "array"}


@pytest.mark.parametrize(
    "fields", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_chat_switches_thinking_off(fields):
    assert read(CHAT, **fields).request.thinking is False


def test_chat_continues_an_answer_only_when_asked():
    begun = [*HI, {"role": "assistant", "content": "Hel"}]

    assert not read(CHAT, messages=begun).request.prefill
    assert read(CHAT, messages=begun, continue_final_message=True).request.prefill


def test_chat_offers_only_the_allowed_tools():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [LS]}}
    request = read(CHAT, tools=[LS, CAT], tool_choice=choice).request
    assert ([tool.name for tool in request.tools], request.tool_choice) == (["ls"], "required")
    assert request.only_listed_tools
    assert not read(CHAT, tools=[LS, CAT]).request.only_listed_tools


@pytest.mark.parametrize("struct", [messages.Body, responses.Body, chat.Body, Demands, Hints])
def test_the_docs_list_every_field_that_is_read(struct):
    page = (Path(__file__).parents[3] / "docs/api.md").read_text(encoding="utf-8")
    assert set(struct.__struct_fields__) <= set(re.findall(r"`(\w+)", page))


@pytest.mark.parametrize(
    ("adapter", "tool"),
    [
        (MESSAGES, lambda **more: {"name": "ls", "input_schema": {}, **more}),
        (RESPONSES, lambda **more: {"type": "function", "name": "ls", **more}),
        (CHAT, lambda **more: {"function": {"name": "ls", **more}}),
    ],
)
def test_a_tool_is_strict_only_where_it_says_so(adapter, tool):
    tools = [tool(strict=True), tool(strict=False), tool(strict=None), tool()]
    assert [read(adapter, tools=[tool]).request.tools[0].strict for tool in tools] == [
        True,
        False,
        False,
        False,
    ]
