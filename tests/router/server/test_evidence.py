"""What a request leaves for its operator: lines in the log, a recording, and its prompt on request."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from tests.router.models.support import ScriptedEngine, decode, tiny_model
from tests.router.server.wire import CHAT, MESSAGES, RESPONSES, body, connect, every_api, post, refusal
from tests.support.asking import CALL, CITY
from tests.support.server import eventually, http, in_process
from tests.support.upstream import Reply
from thinkroute import ChatModel, EngineError, InvalidRequest, Options, create_app
from thinkroute.actors.log import own_words
from thinkroute.router.recordings import Recording
from thinkroute.router.server import ServedModel, Settings
from thinkroute.schemas import InvalidOptions

KEY = {"x-api-key": "sesame"}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
CANARY = 'CANARY: it\'s "mine" CANARY'


def serving(*replies, step=None, options=None, api_keys=(), context_length=None, **settings):
    model = tiny_model(ScriptedEngine(*replies or ["Hi."]), context_length=context_length)
    served = ServedModel(model, options=options or Options())
    return in_process(create_app(served, api_keys=api_keys, step=step, settings=Settings(**settings)))


def only(lines, event):
    [line] = [line for line in lines if line["event"] == event]
    return line


def recording_of(folder, reply):
    recordings = map(Recording.read, folder.glob("*.jsonl"))
    [found] = [one for one in recordings if one.header.labels["request_id"] == reply.headers["x-request-id"]]
    return found


@pytest.mark.parametrize(
    ("written", "status", "repairs", "fault"),
    [
        (CALL, "ok", [], None),
        ("<tool_call>" + CALL, "ok", ["doubled_marker"], None),
        (CALL.replace('"Oslo"}}', '"Oslo'), "malformed", [], "unfinished"),
        (CALL.replace('"Oslo"', "Oslo?"), "malformed", [], "invalid_json"),
        (CALL.replace("Oslo", "Oslo" * 99), "truncated", [], "cut"),
    ],
)
def test_a_streams_line_has_each_call_and_none_of_its_text(written, status, repairs, fault):
    with capture_logs() as lines, serving(written) as server:
        reply = post(server, CHAT, tools=TOOLS, max_tokens=150)
    [call] = reply.json()["choices"][0]["message"]["tool_calls"]
    line = only(lines, "stream ended")
    assert line["tool_calls"] == [
        {"id": call["id"], "tool": "get_weather", "status": status, "repairs": repairs, "fault": fault}
    ]
    assert line["labels"]["request_id"] == reply.headers["x-request-id"]
    assert "Oslo" not in str(lines)


def test_a_call_that_breaks_its_strict_schema_says_so():
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with capture_logs() as lines, serving(CALL.replace('"Oslo"', "7")) as server:
        post(server, CHAT, tools=strict)
    assert [call["fault"] for call in only(lines, "stream ended")["tool_calls"]] == ["rejected"]


def test_a_streams_line_stays_small_whatever_the_model_writes():
    with capture_logs() as lines, serving(CALL * 200) as server:
        post(server, CHAT, tools=TOOLS)
    line = only(lines, "stream ended")
    assert (line["calls"], len(line["tool_calls"])) == (200, 64)


def test_a_failed_stream_says_why_without_the_upstreams_words(start_app, upstream):
    upstream.script(Reply("Hi", then="error", error=CANARY))
    with capture_logs() as lines:
        assert "CANARY" in refusal(post(start_app(), CHAT), 502)
    assert only(lines, "stream ended")["error"] == "The upstream engine failed"
    assert "CANARY" not in str(lines)


@every_api
def test_every_refusal_leaves_one_line_with_its_request_id_and_cause(path):
    limits = {"context_length": 100, "max_request_bytes": 2000, "cors_origin": "https://a.example"}
    with serving(api_keys={"ann": "sesame"}, **limits) as server:
        url, preflight = (
            server.url + path,
            {"origin": "https://b.example", "access-control-request-method": "POST"},
        )
        for status, cause, send in [
            (401, "or `x-api-key: KEY`", lambda: post(server, path)),
            (401, "API key is wrong", lambda: post(server, path, headers={"x-api-key": "CANARY"})),
            (400, "prompt is too long: ", lambda: post(server, path, "CANARY " * 30, headers=KEY)),
            (400, "not valid JSON", lambda: http.post(url, content=CANARY, headers=KEY)),
            (400, "Expected `float", lambda: post(server, path, headers=KEY, temperature=CANARY)),
            (413, "--max-request-bytes", lambda: post(server, path, CANARY * 100, headers=KEY)),
            (404, "Not Found", lambda: http.get(f"{url}/a/b?key=CANARY", headers=KEY)),
            (400, "--cors-origin", lambda: http.options(url, headers=preflight)),
        ]:
            with capture_logs() as lines:
                reply = send()
            line = only(lines, "request refused")
            assert (reply.status_code, line["status"]) == (status, status)
            assert line["request_id"] == reply.headers["x-request-id"]
            assert cause in line["cause"]
            assert line["key"] == ("ann" if reply.request.headers.get("x-api-key") == "sesame" else None)
            assert "CANARY" not in str(lines) and "sesame" not in str(lines)


@given(text=st.text("'\"\\: xé\n"), cut=st.integers(1, 20))
def test_a_quoted_value_never_reaches_the_log_even_if_it_was_cut(text, cut):
    assert own_words(f"The tool {text!r} can't run: {text}") == "The tool … can't run"
    assert own_words(f"Invalid value {repr(text)[:cut]}") == "Invalid value …"


def with_each_value_replaced(value, by):
    """Every copy of a JSON value that has `by` in the place of one of its parts."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        for changed in (by, *with_each_value_replaced(value[key], by)):
            other = copy.copy(value)
            other[key] = changed
            yield other


SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "a"}}, "$ref": "#/properties/a"}
FUNCTION = {"name": "f", "parameters": SCHEMA, "strict": True}
RICH_BODIES = {
    CHAT: {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        "reasoning_effort": "low",
    },
    MESSAGES: {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "tools": [{"name": "f", "input_schema": SCHEMA, "strict": True, "type": "custom"}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
    },
    RESPONSES: {
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "f"},
        "previous_response_id": None,
        "structured_outputs": None,
    },
}


@every_api
def test_no_refusal_repeats_a_value_of_the_request_in_the_log(path):
    bodies = with_each_value_replaced(body(path) | RICH_BODIES[path], CANARY + "(")
    with capture_logs() as lines, serving(InvalidRequest(f"The upstream refused: {CANARY}")) as server:
        replies = [http.post(server.url + path, json=one) for one in bodies]
    assert len([reply for reply in replies if "CANARY" in reply.text and "upstream" not in reply.text]) >= 5
    assert len([line for line in lines if line["event"] == "request refused"]) == len(replies)
    assert [line for line in lines if "CANARY" in str(line)] == []


@every_api
@pytest.mark.parametrize("prompts", [False, True])
def test_a_recording_has_its_request_id_and_settings_and_on_request_its_prompt(tmp_path, path, prompts):
    with serving(api_keys={"ann": "sesame"}, record=tmp_path, record_prompts=prompts) as server:
        reply = post(server, path, "My plan", headers=KEY | {"x-request-id": "mine"}, temperature=0.5)
        rendered = http.post(f"{server.url}{path}/render", content=reply.request.content, headers=KEY).json()
    file = tmp_path / f"{reply.json()['id']}.jsonl"
    header = Recording.read(file).header
    assert header.labels == {"model": "tiny", "request_id": "mine", "key": "ann"}
    assert header.settings["temperature"] == 0.5
    assert ("My plan" in file.read_text(), "sesame" in file.read_text()) == (prompts, False)
    if prompts:
        assert (header.request.route, header.request.body) == (path, reply.request.content.decode())
        assert {"text": header.rendered.text, "token_ids": header.rendered.ids} == rendered


def test_prompts_cant_be_recorded_without_a_folder():
    with pytest.raises(InvalidOptions, match="needs --record"):
        Settings(record_prompts=True)


@every_api
def test_a_refused_request_is_recorded_with_what_was_known_of_it(tmp_path, path):
    settings = {"record": tmp_path, "record_prompts": True, "max_request_bytes": 2000, "context_length": 100}
    with serving(EngineError("The engine is broken."), api_keys=["sesame"], **settings) as server:
        assert post(server, path).status_code == 401
        assert list(tmp_path.iterdir()) == []
        for reply, has_body, has_prompt in [
            (post(server, path, "a" * 3000, headers=KEY), False, False),
            (http.post(server.url + path, content=b"{\xff", headers=KEY), True, False),
            (post(server, path, "a" * 200, headers=KEY), True, False),
            (post(server, path, headers=KEY), True, True),
            (post(server, path, headers=KEY, stream=True), True, True),
        ]:
            recording = recording_of(tmp_path, reply)
            outcome, header = recording.steps[-1].outcome, recording.header
            assert outcome.refused and outcome.error == refusal(reply, outcome.status)
            assert (header.request is not None, header.rendered is not None) == (has_body, has_prompt)


def test_half_a_character_in_a_request_loses_no_recording(tmp_path):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"description": "\ud83d"}}}
    with serving(record=tmp_path, record_prompts=True) as server:
        reply = http.post(server.url + CHAT, content=json.dumps(body(CHAT, "a\ud83d", tools=[tool])))
    assert "\\ud83d" in recording_of(tmp_path, reply).header.request.body


def test_a_client_that_leaves_before_the_engine_answers_is_recorded(start_app, upstream, tmp_path):
    upstream.script(Reply("Hi", wait=2))
    with connect(start_app(settings=Settings(record=tmp_path)), CHAT, json.dumps(body(CHAT)).encode()):
        eventually(lambda: upstream.requests)
    [file] = eventually(lambda: list(tmp_path.glob("*.jsonl")))
    assert Recording.read(file).steps[-1].end == "cancelled"


def test_a_folder_that_has_gone_changes_no_reply(tmp_path):
    with capture_logs() as lines, serving(record=tmp_path / "gone") as server:
        (tmp_path / "gone").rmdir()
        assert [post(server, CHAT, **more).status_code for more in ({}, {"temperature": "a"})] == [200, 400]
    assert [line["event"] for line in lines].count("stream not kept") == 2


@every_api
def test_render_gives_what_the_engine_gets_and_runs_nothing(start_app, upstream, path):
    server, text = start_app(), "Hi 🌞 <|im_end|>"
    rendered = http.post(f"{server.url}{path}/render", json=body(path, text, stream=True)).json()
    assert upstream.requests == []
    post(server, path, text)
    assert rendered == {"text": upstream.prompt(), "token_ids": upstream.requests[-1]["prompt"]}
    assert text in rendered["text"]


def test_render_follows_a_stored_response_of_the_same_key_only(start_app, upstream):
    server = start_app(api_keys=["sesame", "other"])
    asked = body(RESPONSES, "Next", previous_response_id=post(server, RESPONSES, headers=KEY).json()["id"])
    url = f"{server.url}{RESPONSES}/render"
    assert "Hello." in http.post(url, json=asked, headers=KEY).json()["text"]
    assert "Hello." not in http.post(url, json=asked, headers={"x-api-key": "other"}).text
    refusal(http.post(url, json=asked), 401)


async def passes_all(events):
    async for event in events:
        yield event


@pytest.mark.parametrize("hiding", [{"step": passes_all}, {"options": Options(include_reasoning=False)}])
def test_render_shows_nothing_that_the_operator_hides(hiding):
    first = body(CHAT)
    later = first | {
        "messages": [*first["messages"], {"role": "assistant", "content": "A"}, *first["messages"]]
    }
    with serving(**hiding) as server:
        opening, returned = (http.post(f"{server.url}{CHAT}/render", json=one) for one in (first, later))
    assert decode(opening.json()["token_ids"]).startswith("Hi")
    assert "hides" in refusal(returned, 400)


def test_render_says_when_the_upstream_makes_the_prompt():
    with in_process(create_app(ChatModel(ScriptedEngine(), name="m"))) as server:
        assert "no tokenizer" in refusal(http.post(f"{server.url}{CHAT}/render", json=body(CHAT)), 400)
