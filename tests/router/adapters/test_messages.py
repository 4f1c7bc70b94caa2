"""The request fields of Messages."""

import json

import pytest

from tests.router.adapters.support import BODIES, HI, call, read, whole
from thinkroute.router.adapters import MESSAGES
from thinkroute.schemas import ContentChunk, Finished, Image, Message, PastCall, ReasoningChunk, Sampling

SEARCH = {"name": "search", "input_schema": {"type": "object"}}
EDIT = {"name": "edit", "description": "Edits.", "input_schema": {"type": "object"}, "defer_loading": True}
REFERENCE = {"type": "tool_reference", "tool_name": "edit"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(value):
    return {"type": "text", "text": value}


CLAUDE_CODE = {
    "system": [text("x-anthropic-billing-header: cc_version=1;"), text("You help."), text("Be brief.")],
    "messages": [
        {"role": "user", "content": [text("A reminder."), text("Hi")]},
        {"role": "system", "content": "It is Monday."},
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "x"},
                {"type": "thinking", "thinking": "Hm.", "signature": "another provider's"},
                text("Looking."),
                {"type": "tool_use", "id": "a", "name": "search", "input": {"q": "é"}},
                {"type": "tool_use", "id": "b", "name": "search", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [REFERENCE, IMAGE]},
                text("Tool loaded."),
                {"type": "tool_result", "tool_use_id": "b", "content": "No query.", "is_error": True},
            ],
        },
    ],
    "tools": [SEARCH, EDIT],
    "max_tokens": 128000,
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "medium", "format": {"type": "json_schema", "schema": {"type": "object"}}},
    "context_management": {"edits": []},
}


def test_a_request_as_claude_code_sends_it():
    request = read(MESSAGES, **CLAUDE_CODE).request

    calls = (
        PastCall(id="a", name="search", arguments='{"q": "é"}'),
        PastCall(id="b", name="search", arguments="{}"),
    )
    loaded = (
        "You can now call this tool: "
        '{"name": "edit", "description": "Edits.", "parameters": {"type": "object"}}'
    )
    image = Image(url="data:image/png;base64,AAAA", at=len(loaded))
    assert request.messages == (
        Message(role="system", content="You help.\n\nBe brief."),
        Message(role="user", content="A reminder.\n\nHi"),
        Message(role="system", content="It is Monday."),
        Message(role="assistant", content="Looking.", reasoning="Hm.", tool_calls=calls),
        Message(role="tool", content=loaded, tool_call_id="a", images=(image,)),
        Message(role="tool", content="Error: No query.", tool_call_id="b"),
        Message(role="user", content="Tool loaded."),
    )
    assert [(tool.name, tool.deferred) for tool in request.tools] == [("search", False), ("edit", True)]
    assert (request.thinking, request.effort, request.output_schema) == (True, "medium", {"type": "object"})


def test_the_other_fields():
    request = read(
        MESSAGES,
        tools=[SEARCH],
        tool_choice={"type": "tool", "name": "search", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 4},
        stop_sequences=["END"],
        temperature=0.5,
        top_p=0.9,
        top_k=20,
    ).request

    assert (request.tool_choice, request.tool_name, request.parallel_calls) == ("required", "search", False)
    assert (request.thinking, request.thinking_budget, request.stop) == (True, 4, ("END",))
    assert request.sampling == Sampling(max_tokens=9, temperature=0.5, top_p=0.9, top_k=20)
    assert read(MESSAGES, thinking={"type": "disabled"}).request.thinking is False
    assert read(MESSAGES).request.thinking is None


def test_a_last_assistant_message_is_continued():
    assert read(MESSAGES, messages=[*HI, {"role": "assistant", "content": "Hel"}]).request.prefill
    assert not read(MESSAGES).request.prefill


def test_counting_needs_no_max_tokens():
    assert MESSAGES.read(json.dumps({"model": "m", "messages": HI}).encode(), counting=True).request.messages
    assert json.loads(MESSAGES.count(3)) == {"input_tokens": 3}


@pytest.mark.parametrize("streamed", [True, False])
def test_omitted_reasoning_comes_back_through_the_signature(clients, streamed):
    thoughts = [ReasoningChunk(text="Hm, "), ReasoningChunk(text="好.")]
    clients.events = [*thoughts, ContentChunk(text="A."), ContentChunk(text="B."), Finished(reason="stop")]
    body = BODIES[MESSAGES] | {"thinking": {"type": "adaptive", "display": "omitted"}}
    if streamed:
        with clients.anthropic.messages.stream(**body) as events:
            reply = events.get_final_message()
    else:
        reply = clients.anthropic.messages.create(**body)
    assert reply.content[0].thinking == ""

    clients.anthropic.messages.create(
        **body | {"messages": [*HI, {"role": "assistant", "content": reply.content}, *HI]}
    )

    assert clients.exchange.request.messages[1] == Message(
        role="assistant", content="A.B.", reasoning="Hm, 好."
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [EDIT]},
        {"tools": [SEARCH, {"type": "tool_search_tool_regex_20251119", "name": "find"}, EDIT]},
        {"tools": [SEARCH, EDIT], "tool_choice": {"type": "tool", "name": "edit"}},
    ],
)
def test_a_deferred_tool_that_nothing_will_load_is_offered_at_once(fields):
    assert not read(MESSAGES, **fields).request.tools[-1].deferred


def test_a_tool_is_defined_only_where_it_is_first_loaded():
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": EDIT}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [REFERENCE]}
    messages = [*HI, {"role": "system", "content": [added]}, {"role": "user", "content": [result]}]

    request = read(MESSAGES, messages=messages).request

    assert ["Edits." in message.content for message in request.messages] == [False, True, False]
    assert [tool.name for tool in request.tools] == ["edit"]


def test_text_documents_and_search_results_are_read():
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "Body."}}
    found = {"type": "search_result", "title": "U", "source": "s", "content": [text("Hit.")]}

    (message,) = read(MESSAGES, messages=[{"role": "user", "content": [document, found]}]).request.messages

    assert message.content == "T\nBody.\n\nU\ns\nHit."


@pytest.mark.parametrize(("calls", "status"), [([], 502), (call("{}", index=1), 200)])
def test_a_malformed_call_is_no_answer_to_an_output_schema(calls, status):
    events = [*call("{a}", status="malformed"), *calls, Finished(reason="stop")]
    schema = {"output_format": {"type": "json_schema", "schema": {"type": "object"}}}
    assert whole(MESSAGES, events, **schema).status == status
    assert whole(MESSAGES, events).status == 200
