"""What is particular to Responses: its kinds of tool, stored responses and resuming."""

import json

import pytest
from openai.types.responses import Response, ResponseItemList
from openresponses_types import types as open_responses

from tests.router.adapters.support import BODIES, HI, call, data_of, encode, read, stream, whole
from thinkroute.router.adapters import RESPONSES
from thinkroute.schemas import ContentChunk, Finished, InvalidRequest, Message, PastCall, ReasoningChunk

STOP = Finished(reason="stop")
TURN = [
    ReasoningChunk(text="Hm."),
    ContentChunk(text="A"),
    ContentChunk(text="B"),
    *call('{"a"', ": 1}"),
    STOP,
]
LS = {"type": "function", "name": "ls", "parameters": {"type": "object"}, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "a: B"},
}
GOALS = {"type": "namespace", "name": "goals", "description": "", "tools": [LS | {"name": "get"}]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
TOOLS = [LS, PATCH, GOALS, SEARCH, {"type": "web_search"}]
CODEX = {
    "instructions": "You help.",
    "input": [
        {"type": "additional_tools", "role": "developer", "tools": [LS | {"name": "wait"}]},
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"role": "user", "content": "Context."},
        *HI,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "a", "namespace": "goals", "name": "get", "arguments": '{"a'},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "x\ny"},
        {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {"query": "q"}},
        {
            "type": "function_call_output",
            "call_id": "a",
            "output": [{"type": "input_image", "image_url": ""}],
        },
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."},
        {"type": "tool_search_output", "call_id": "c", "tools": [LS | {"name": "found"}]},
    ],
    "tools": TOOLS,
    "tool_choice": {"type": "function", "name": "get", "namespace": "goals"},
    "reasoning": {"effort": "high", "summary": "auto"},
    "text": {"format": {"type": "json_schema", "name": "x", "schema": {"type": "object"}}},
    "include": ["reasoning.encrypted_content"],
    "store": False,
}


def test_a_request_as_codex_sends_it():
    exchange = read(RESPONSES, **CODEX)
    request = exchange.request

    calls = (
        PastCall(id="a", name="goals__get", arguments='{"a'),
        PastCall(id="b", name="patch", arguments='{"input": "x\\ny"}'),
        PastCall(id="c", name="tool_search", arguments='{"query": "q"}'),
    )
    assert request.messages[:-1] == (
        Message(role="system", content="You help.\n\nBe brief."),
        Message(role="user", content="Context.\n\nHi"),
        Message(role="assistant", reasoning="Hm.", tool_calls=calls),
        Message(role="tool", content="[image left out: this model can't read it]", tool_call_id="a"),
        Message(role="tool", content="Done.", tool_call_id="b"),
    )
    assert '"name": "found"' in request.messages[-1].content
    listed = [tool.name for tool in request.tools if not tool.deferred]
    assert listed == ["ls", "patch", "goals__get", "tool_search", "wait"]
    assert "a: B" in request.tools[1].description
    assert (request.tool_choice, request.tool_name) == ("required", "goals__get")
    assert (request.thinking, request.effort, request.output_schema) == (True, "high", {"type": "object"})
    assert not exchange.store


def test_tools_added_after_an_answer_leave_the_prompts_head_alone():
    added = {"type": "additional_tools", "role": "developer", "tools": [LS]}
    request = read(RESPONSES, input=[*HI, {"role": "assistant", "content": "A"}, added]).request

    assert request.tools[0].deferred
    assert '"name": "ls"' in request.messages[-1].content


def test_only_the_allowed_tools_are_offered():
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    assert [tool.name for tool in read(RESPONSES, tools=TOOLS, tool_choice=choice).request.tools] == ["patch"]


def test_a_huge_setting_reaches_the_model_but_is_not_repeated():
    fields = {"tools": [LS | {"description": "x" * 2**20}], "metadata": {"a": "b"}}

    response = json.loads(whole(RESPONSES, [STOP], **fields).body)

    assert (response["tools"], response["metadata"]) == ([], {"a": "b"})
    assert len(read(RESPONSES, **fields).request.tools[0].description) == 2**20


def test_a_response_lists_only_the_tools_that_were_offered():
    listed = json.loads(whole(RESPONSES, [STOP], tools=TOOLS).body)["tools"]
    assert listed == [LS | {"description": None}, PATCH, GOALS, SEARCH]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (call("{}", name="goals__get"), {"type": "function_call", "name": "get", "namespace": "goals"}),
        (call("{}", name="goals.get"), {"name": "get", "namespace": "goals"}),
        (call("{}", name="get"), {"name": "get", "namespace": "goals"}),
        (call("{}", name="unknown"), {"name": "unknown", "namespace": None}),
        (call('{"input": "x', '\\ny"}', name="patch"), {"type": "custom_tool_call", "input": "x\ny"}),
        (call('{"text": "x"}', name="patch"), {"type": "custom_tool_call", "input": "x"}),
        (call('{"q": 1}', name="tool_search"), {"type": "tool_search_call", "arguments": {"q": 1}}),
    ],
)
def test_a_call_reaches_the_client_as_its_kind_of_tool(clients, events, expected):
    clients.events = [*events, STOP]
    with clients.openai.responses.stream(**BODIES[RESPONSES], tools=TOOLS) as streamed:
        responses = [streamed.get_final_response()]
    responses.append(clients.openai.responses.create(**BODIES[RESPONSES], tools=TOOLS))

    for response in responses:
        (item,) = response.output
        assert {key: getattr(item, key) for key in expected} == expected


@pytest.mark.parametrize(("name", "statuses"), [("patch", []), ("tool_search", []), ("ls", ["incomplete"])])
def test_a_cut_call_is_incomplete_or_not_sent(name, statuses):
    events = [*call('{"input": "rm -r /', name=name, status="truncated"), Finished(reason="length")]
    response = json.loads(whole(RESPONSES, events, tools=TOOLS).body)

    assert [item["status"] for item in response["output"]] == statuses
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize("fields", [{"include": ["reasoning.encrypted_content"]}, {"store": False}])
def test_reasoning_comes_back_through_encrypted_content_alone(fields):
    item = json.loads(whole(RESPONSES, TURN, **fields).body)["output"][0]
    assert read(RESPONSES, input=[*HI, item | {"content": None}]).request.messages[1].reasoning == "Hm."


def test_reasoning_streams_as_a_summary_where_one_is_asked_for(clients):
    clients.events = [ReasoningChunk(text="Hm, "), *TURN]
    with clients.openai.responses.stream(**BODIES[RESPONSES], reasoning={"summary": "auto"}) as events:
        frames = [event for event in events if "reasoning" in event.type]
        item = events.get_final_response().output[0]

    names = ["part.added", "text.delta", "text.delta", "text.done", "part.done"]
    assert [frame.type for frame in frames] == [f"response.reasoning_summary_{name}" for name in names]
    assert frames[1].delta + frames[2].delta == frames[3].text == "Hm, Hm."
    assert ([part.text for part in item.summary], item.content) == (["Hm, Hm."], [])
    assert read(RESPONSES, input=[*HI, item.model_dump()]).request.messages[1].reasoning == "Hm, Hm."


@pytest.mark.parametrize("reason", ["stop", "length", "cancelled", "error"])
@pytest.mark.parametrize(
    "fields",
    [
        {"include_reasoning": False},
        {"reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}, "presence_penalty": "unusable"},
        {
            "reasoning": {"summary": "auto", "effort": "low"},
            "tools": [{"type": "function", "name": "ls"}],
            "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "ls"}]},
            "text": {"format": {"type": "json_object"}},
            "temperature": 0,
        },
    ],
)
def test_every_event_follows_the_open_responses_schema(fields, reason):
    schemas = {
        next(iter(schema.model_fields["type"].annotation)).value: schema
        for name, schema in vars(open_responses).items()
        if name.endswith("StreamingEvent")
    }
    events = [*TURN[:-1], Finished(reason=reason)]

    for data in data_of(stream(RESPONSES, events, **fields)):
        schemas[data["type"]].model_validate_json(json.dumps(data), strict=True)
    for count in (0, 1, 2, 5, len(events)):
        stored = RESPONSES.writer(read(RESPONSES).style, id="id-1").stored(events[:count])
        open_responses.ResponseResource.model_validate_json(stored, strict=True)


@pytest.mark.parametrize("fields", [{}, {"reasoning": {"summary": "auto"}}])
def test_resuming_at_any_number_gives_exactly_the_rest(fields):
    frames = data_of(stream(RESPONSES, TURN, **fields))
    style = read(RESPONSES, **fields).style
    assert [data["sequence_number"] for data in frames] == list(range(len(frames)))

    for after in range(len(frames) + 1):
        writer = RESPONSES.writer(style, id="id-1", created=1, input_tokens=7, after=after)
        assert data_of(writer.start() + b"".join(map(writer.feed, TURN))) == frames[after + 1 :]


def test_a_client_that_saw_more_than_a_lost_stream_mirrored_still_gets_the_failure():
    writer = RESPONSES.writer(read(RESPONSES).style, id="r", after=99)

    (ending,) = data_of(b"".join(writer.frames([TURN[0], Finished(reason="error", cause="owner_lost")])))

    assert (ending["type"], ending["sequence_number"]) == ("response.failed", 100)


def test_a_keep_alive_repeats_the_last_number():
    writer = RESPONSES.writer(read(RESPONSES).style, id="r")
    last = data_of(writer.start() + writer.feed(TURN[0]))[-1]["sequence_number"]

    (alive,) = data_of(writer.keep_alive())

    assert (alive["type"], alive["sequence_number"]) == ("response.in_progress", last)
    assert data_of(writer.feed(TURN[0]))[0]["sequence_number"] == last + 1


def test_a_running_response_shows_what_it_has_so_far():
    snapshots = [
        Response.model_validate_json(whole(RESPONSES, TURN[:count]).body) for count in range(len(TURN))
    ]

    assert {snapshot.status for snapshot in snapshots} == {"in_progress"}
    assert [snapshot.output_text for snapshot in snapshots[:5]] == ["", "", "A", "AB", "AB"]
    assert (snapshots[5].output[-1].arguments, snapshots[5].output[-1].status) == ('{"a"', "in_progress")


def continued(first, events, **fields):
    body = encode(RESPONSES, previous_response_id="id-1", **fields)
    assert RESPONSES.previous_id(body) == "id-1"
    return RESPONSES.read(body, previous=(first.items, whole(RESPONSES, events).body))


def test_a_stored_response_continues_without_its_instructions():
    first = read(RESPONSES, input="Hi", instructions="Old.")
    second = continued(
        first, TURN, input=[{"type": "function_call_output", "call_id": "call_0", "output": "x"}]
    )
    third = continued(second, [ContentChunk(text="C"), STOP], input="More", instructions="New.")

    past = PastCall(id="call_0", name="ls", arguments='{"a": 1}')
    assert third.request.messages == (
        Message(role="system", content="New."),
        Message(role="user", content="Hi"),
        Message(role="assistant", content="AB", reasoning="Hm.", tool_calls=(past,)),
        Message(role="tool", content="x", tool_call_id="call_0"),
        Message(role="assistant", content="C"),
        Message(role="user", content="More"),
    )


def test_a_running_response_can_not_be_continued():
    with pytest.raises(InvalidRequest, match="still in progress"):
        continued(read(RESPONSES), TURN[:2])


def test_a_missing_previous_response_has_the_code_that_clients_look_for():
    with pytest.raises(InvalidRequest) as raised:
        read(RESPONSES, previous_response_id="resp_0")

    status, body = RESPONSES.error(raised.value)
    assert (status, json.loads(body)["error"]["code"]) == (400, "previous_response_not_found")


def stored(id, events=TURN):
    return RESPONSES.writer(read(RESPONSES).style, id=id).whole(events).body


def reference(id):
    return {"type": "item_reference", "id": id}


def test_items_that_come_as_ids_are_filled_in_from_their_responses():
    thought, answer, _ = (item["id"] for item in json.loads(stored("resp_a"))["output"])
    called = json.loads(stored("resp_b"))["output"][2]["id"]
    items = [*HI, {"type": "reasoning", "id": thought, "summary": []}, reference(answer), {"id": called}]
    body = encode(RESPONSES, input=items, instructions="half an emoji: \ud83d")

    assert RESPONSES.referenced_ids(body) == ["resp_b", "resp_a"]
    exchange = RESPONSES.read(body, referenced={id: stored(id) for id in ("resp_a", "resp_b")})

    past = PastCall(id="call_0", name="ls", arguments='{"a": 1}')
    assert exchange.request.messages[-1] == Message(
        role="assistant", content="AB", reasoning="Hm.", tool_calls=(past,)
    )
    assert [item["type"] for item in exchange.items[1:]] == ["reasoning", "message", "function_call"]


def test_an_item_that_came_whole_needs_no_look_up():
    assert RESPONSES.referenced_ids(encode(RESPONSES, input=json.loads(stored("resp_a"))["output"])) == []


def test_an_item_that_is_gone_becomes_a_note_unless_the_request_ends_with_it():
    gone = [*HI, reference("rs_a_0"), reference("msg_a_1")]

    _, answer, _ = read(RESPONSES, input=[*gone, *HI]).request.messages

    assert answer == Message(role="assistant", content="[an earlier item left out: it is no longer stored]")
    with pytest.raises(InvalidRequest, match=r"input\[2\]: that item was not found"):
        read(RESPONSES, input=gone)


def test_repeating_a_reference_does_not_multiply_its_item():
    body = encode(RESPONSES, input=[*HI, *[reference("msg_a_1")] * 3, *HI])
    exchange = RESPONSES.read(body, referenced={"resp_a": stored("resp_a")})
    assert exchange.request.messages[1].content.count("AB") == 1


def test_input_items_come_in_pages():
    items = continued(read(RESPONSES, input="Hi"), TURN, input="More").items

    def page(**query):
        return ResponseItemList.model_validate_json(RESPONSES.input_items(items, id="r", **query))

    first = page(order="asc", limit=3)
    second = page(order="asc", after=first.last_id)
    assert (first.has_more, second.has_more) == (True, False)
    kinds = [item.type for item in first.data + second.data]
    assert kinds == ["message", "reasoning", "message", "function_call", "message"]
    assert page().data[0].content[0].text == "More"
    for query in ({"after": "x"}, {"limit": 0}, {"order": "up"}):
        with pytest.raises(InvalidRequest, match=next(iter(query))):
            page(**query)
