"""The other APIs' spellings on the chat route, as Cursor sends them, and `custom` tools there."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.router.adapters.support import BODIES, HI, call, data_of, read, stream, whole
from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES
from thinkroute.schemas import Finished, InvalidRequest

PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
LS = {"name": "ls", "description": "List.", "parameters": PATH, "strict": True}
NESTED_LS, FLAT_LS = {"type": "function", "function": LS}, {"type": "function", **LS}
ANTHROPIC_LS = {"name": "ls", "description": "List.", "input_schema": PATH, "strict": True}
GRAMMAR = {"syntax": "lark", "definition": "start: /.+/"}
FLAT_EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", **GRAMMAR}}
NESTED_EDIT = {
    "type": "custom",
    "custom": {"name": "edit", "format": {"type": "grammar", "grammar": GRAMMAR}},
}
PATCH = '*** Begin\n+a "quoted" line\n'
STOP = Finished(reason="stop")


def on_both(adapter, **fields):
    """What a body means on its own route, and on the chat route."""
    data = json.dumps(BODIES[adapter] | fields).encode()
    return adapter.read(data).request, CHAT.read(data).request


def test_a_whole_responses_body_means_what_it_does_on_its_own_route():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look first."}]},
        {"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "a.txt"},
        {"type": "custom_tool_call", "call_id": "b", "name": "edit", "input": PATCH},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."},
    ]
    own, mixed = on_both(
        RESPONSES,
        input=items,
        instructions="Be brief.",
        tools=[FLAT_LS, FLAT_EDIT],
        tool_choice={"type": "custom", "name": "edit"},
        reasoning={"effort": "low", "summary": "auto"},
        text={"format": {"type": "json_schema", "name": "p", "schema": PATH}},
        max_output_tokens=77,
        store=False,
    )
    assert mixed == own
    assert (len(mixed.messages), mixed.effort, mixed.tool_name, mixed.ignored) == (6, "low", "edit", ())


def test_a_whole_messages_body_means_what_it_does_on_its_own_route():
    used = [
        {"type": "thinking", "thinking": "Look first.", "signature": "x"},
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "a", "name": "ls", "input": {"path": "."}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "a.txt"}]}
    loop = [{"role": "assistant", "content": used}, {"role": "user", "content": [result]}]
    own, mixed = on_both(
        MESSAGES,
        system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        messages=HI + loop * 2,
        tools=[ANTHROPIC_LS],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 50},
        stop_sequences=["END"],
    )
    assert mixed == own
    assert [message.role for message in mixed.messages] == ["system", "user", *["assistant", "tool"] * 2]
    assert (mixed.messages[4].reasoning, mixed.thinking_budget, mixed.parallel_calls) == (
        "Look first.",
        50,
        False,
    )


@pytest.mark.parametrize("messages", [None, []])
def test_a_responses_body_is_answered_as_a_chat_and_not_stored(messages):
    fields = {"messages": messages, "input": "Hi", "stream_options": {"include_usage": True}}
    assert read(CHAT, **fields).request.messages == read(CHAT).request.messages
    assert not read(CHAT, **fields).store
    *chunks, last = data_of(stream(CHAT, [STOP], **fields))
    assert ({chunk["object"] for chunk in chunks}, "usage" in last) == ({"chat.completion.chunk"}, True)


@pytest.mark.parametrize("ls", [NESTED_LS, FLAT_LS, LS, ANTHROPIC_LS, {"type": "custom", **ANTHROPIC_LS}])
@pytest.mark.parametrize("edit", [NESTED_EDIT, FLAT_EDIT])
@pytest.mark.parametrize("conversation", [{}, {"messages": None, "input": "Hi"}])
def test_tools_may_be_spelt_in_any_mixture(ls, edit, conversation):
    tools = read(CHAT, tools=[ls, edit], **conversation).request.tools
    assert tools == read(RESPONSES, tools=[FLAT_LS, FLAT_EDIT]).request.tools
    assert GRAMMAR["definition"] in tools[1].description


@pytest.mark.parametrize(
    ("choice", "mode", "name", "offered"),
    [
        ({"type": "auto"}, "auto", None, 2),
        ({"type": "none"}, "none", None, 2),
        ({"type": "any"}, "required", None, 2),
        ({"type": "tool", "name": "ls"}, "required", "ls", 2),
        ({"type": "function", "name": "ls"}, "required", "ls", 2),
        ({"function": {"name": "ls"}}, "required", "ls", 2),
        ({"type": "custom", "name": "edit"}, "required", "edit", 2),
        ({"type": "custom", "custom": {"name": "edit"}}, "required", "edit", 2),
        ({"type": "allowed_tools", "mode": "auto", "tools": [FLAT_LS]}, "auto", None, 1),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NESTED_EDIT]}},
            "required",
            None,
            1,
        ),
    ],
)
def test_a_tool_choice_may_be_any_apis(choice, mode, name, offered):
    request = read(CHAT, tools=[NESTED_LS, NESTED_EDIT], tool_choice=choice).request
    assert (request.tool_choice, request.tool_name, len(request.tools)) == (mode, name, offered)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": "Hi"}, "input"),
        ({"messages": None}, "messages"),
        ({"messages": None, "input": [{"role": "user"}]}, "input[0].content"),
        ({"messages": None, "input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        ({"messages": None, "input": "Hi", "background": True}, "background"),
        ({"messages": None, "input": "Hi", "prompt": {"id": "p"}}, "prompt"),
        ({"messages": None, "input": "Hi", "include": ["message.output_text.logprobs"]}, "include"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].custom.name"),
        ({"tools": [{"name": "ls", "input_schema": 5}]}, "tools[0].input_schema"),
        ({"tools": [FLAT_EDIT, {"name": "edit"}]}, "tools[1]"),
        ({"tools": [FLAT_LS], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tools": [FLAT_LS], "tool_choice": {"type": "custom", "custom": {"name": "edit"}}}, "tool_choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, param):
    with pytest.raises(InvalidRequest) as raised:
        read(CHAT, **fields)
    assert raised.value.param == param


def edit_and_list():
    arguments = json.dumps({"input": PATCH})
    return [*call(arguments[:15], arguments[15:], name="edit"), *call('{"path"', ': "."}', index=1), STOP]


@pytest.mark.parametrize("edit", [NESTED_EDIT, FLAT_EDIT])
def test_the_sdk_reads_a_custom_call_and_sends_it_back(clients, edit):
    clients.events = edit_and_list()
    create, tools = clients.openai.chat.completions.create, [NESTED_LS, edit]
    choice = create(model="m", messages=HI, tools=tools).choices[0]
    custom, function = choice.message.tool_calls
    assert custom.to_dict() == {"id": "call_0", "type": "custom", "custom": {"name": "edit", "input": PATCH}}
    assert (function.function.arguments, choice.finish_reason) == ('{"path": "."}', "tool_calls")

    result = {"role": "tool", "tool_call_id": custom.id, "content": "Done."}
    create(model="m", messages=[*HI, choice.message, result], tools=tools)
    assert json.loads(clients.exchange.request.messages[1].tool_calls[0].arguments) == {"input": PATCH}


def test_the_sdk_joins_a_streamed_custom_call():
    state = ChatCompletionStreamState()
    for chunk in data_of(stream(CHAT, edit_and_list(), tools=[NESTED_LS, NESTED_EDIT])):
        state.handle_chunk(ChatCompletionChunk.construct(**chunk))
    custom, function = state.current_completion_snapshot.choices[0].message.tool_calls
    assert (custom.type, custom.custom) == ("custom", {"name": "edit", "input": PATCH})
    assert (custom.function.name, custom.function.arguments) == ("edit", PATCH)
    assert function.function.arguments == '{"path": "."}'


@pytest.mark.parametrize("status", ["truncated", "malformed"])
def test_a_bad_custom_call_is_not_sent(status):
    events = [*call('{"input": "half', name="edit", status=status), *call("{}", index=1), STOP]
    assert b"half" not in stream(CHAT, events, tools=[FLAT_EDIT])
    message = json.loads(whole(CHAT, events, tools=[FLAT_EDIT]).body)["choices"][0]["message"]
    assert [one["function"] for one in message["tool_calls"]] == [{"name": "ls", "arguments": "{}"}]


@pytest.mark.parametrize("arguments", [PATCH, json.dumps({"input": PATCH})])
def test_a_custom_call_may_come_back_as_a_function_call(arguments):
    past = {"id": "a", "type": "function", "function": {"name": "edit", "arguments": arguments}}
    messages = [*HI, {"role": "assistant", "tool_calls": [past]}, {"role": "tool", "content": "Done."}]
    (seen,) = read(CHAT, messages=messages, tools=[FLAT_EDIT]).request.messages[1].tool_calls
    assert json.loads(seen.arguments) == {"input": PATCH}
