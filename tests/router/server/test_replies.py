"""The routes that run the model, through a real process and the official SDKs."""

import json
import re
import time
from dataclasses import replace
from itertools import islice

import anthropic
import openai
import pytest

from tests.router.server.wire import (
    CALL,
    CHAT,
    MESSAGES,
    PATHS,
    RESPONSES,
    SCHEMA,
    STALLS,
    answer,
    body,
    claude,
    connect,
    every_api,
    frames,
    gpt,
    http,
    post,
    refusal,
    streamed_or_not,
    streaming,
)
from tests.support.server import eventually, in_process
from tests.support.upstream import Reply, Upstream
from thinkroute import Model, UpstreamEngine, create_app
from thinkroute.router.server import ServedModel

ASK = {"model": "m", "messages": [{"role": "user", "content": "Weather?"}]}


@streamed_or_not
def test_the_anthropic_sdk_reads_a_turn(server, upstream, tokenizer, stream):
    upstream.script(CALL)
    messages, ask = claude(server).messages, {**ASK, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    if stream:
        with messages.stream(**ask, max_tokens=99) as events:
            message = events.get_final_message()
    else:
        message = messages.create(**ask, max_tokens=99)

    thought, text, call = message.content
    assert (thought.thinking, text.text, call.input) == ("Look it up.", "On it.", {"city": "Oslo"})
    assert message.stop_reason == "tool_use"
    prompt = upstream.requests[0]["prompt"]
    assert message.usage.input_tokens == messages.count_tokens(**ask).input_tokens == len(prompt)
    assert message.usage.output_tokens == len(tokenizer.encode(CALL))
    assert 0 < message.usage.output_tokens_details.thinking_tokens < 8


@streamed_or_not
def test_the_openai_sdk_reads_a_response(server, upstream, stream):
    upstream.script(CALL)
    responses = gpt(server).responses
    ask = {
        "model": "m",
        "input": "Weather?",
        "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    }
    if stream:
        with responses.stream(**ask) as events:
            response = events.get_final_response()
    else:
        response = responses.create(**ask)

    thought, _, call = response.output
    assert (thought.content[0].text, response.output_text) == ("Look it up.", "On it.")
    assert json.loads(call.arguments) == {"city": "Oslo"}
    assert response.usage.input_tokens == responses.input_tokens.count(**ask).input_tokens


@streamed_or_not
def test_the_openai_sdk_reads_a_chat_completion(server, upstream, stream):
    upstream.script(CALL)
    chat = gpt(server).chat.completions
    ask = {**ASK, "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]}
    if stream:
        with chat.stream(**ask) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = chat.create(**ask).choices

    assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Oslo"}


def test_both_sdks_list_the_model(server):
    (one,), (other,) = claude(server).models.list(), gpt(server).models.list()
    assert one.id == other.id == gpt(server).models.retrieve(one.id).id
    assert "SmolLM3" in one.id


@every_api
def test_the_id_is_long_fresh_and_also_in_a_header(server, path):
    first, second = post(server, path), post(server, path)
    assert first.json()["id"] == first.headers["x-stream-id"] != second.json()["id"]
    assert len(first.json()["id"]) > 48


@every_api
@streamed_or_not
@pytest.mark.parametrize("reply", [STALLS, Reply(wait=60)], ids=["midway", "queued"])
def test_a_disconnect_aborts_the_engine_within_a_second(server, upstream, path, stream, reply):
    upstream.script(reply)
    with connect(server, path, json.dumps(body(path, stream=stream)).encode()):
        eventually(lambda: upstream.active)
    left = time.monotonic()
    assert eventually(lambda: upstream.disconnects)[0] - left < 1


@pytest.mark.parametrize(
    ("path", "sign"), [(MESSAGES, "event: ping"), (RESPONSES, "event: response.in_progress"), (CHAT, ":")]
)
def test_a_silent_stream_is_kept_alive(server, upstream, path, sign):
    upstream.script(STALLS)
    with http.stream("POST", server.url + path, json=body(path, stream=True)) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if "So far" in line)
        assert len(list(islice((line for line in lines if line.startswith(sign)), 2))) == 2


def test_events_that_have_no_frame_count_as_silence(server, upstream):
    call = ['<tool_call>{"name": "patch", "arguments": {"input": "', *["line "] * 40, '"}}</tool_call>']
    upstream.script(Reply(call, delay=0.02))
    with streaming(server, RESPONSES, tools=[{"type": "custom", "name": "patch"}]) as (_, events):
        types = [event["type"] for event in events]
    assert types.count("response.in_progress") >= 3
    assert types[-1] == "response.completed"


@every_api
@streamed_or_not
@pytest.mark.parametrize(("theirs", "ours"), [(400, 400), (429, 429), (500, 502)])
def test_an_upstream_refusal_has_an_http_status(server, upstream, path, stream, theirs, ours):
    upstream.script(Reply(status=theirs, error="no GPU today"))
    assert "no GPU today" in refusal(post(server, path, stream=stream), ours)


@every_api
@pytest.mark.parametrize(("message", "status"), [("Loading model", 503), ("The request queue is full.", 429)])
def test_an_upstream_that_loads_is_a_503_and_a_full_one_a_429(server, upstream, path, message, status):
    upstream.script(Reply(status=503, error=message))
    assert message in refusal(post(server, path), status)


@every_api
def test_an_upstream_that_dies_gives_the_text_and_then_an_error(server, upstream, path):
    upstream.script(Reply(STALLS.text, then="die"))
    with streaming(server, path) as (_, events):
        *events, last = events
    assert answer(events) == "So far "
    assert "upstream" in last.get("response", last)["error"]["message"]


def test_the_sdks_raise_when_the_upstream_dies(server, upstream):
    upstream.script(Reply(STALLS.text, then="die"))
    with pytest.raises(anthropic.APIStatusError, match="upstream"):
        list(claude(server).messages.create(**ASK, max_tokens=9, stream=True))
    with pytest.raises(openai.InternalServerError, match="upstream"):
        gpt(server).chat.completions.create(**ASK)


@every_api
def test_model_text_cannot_forge_a_frame(server, upstream, path):
    text = 'a\n\nevent: error\ndata: {"error": 1}\r\n\r\ndata: [DONE]\u2028data: {}\n\nid: 9\nz'
    upstream.script(Reply(["<think>Hm.</think>", text]))
    with streaming(server, path) as (id, events):
        assert answer(events) == text
    ours = list(frames(http.get(f"{server.url}/v1/streams/{id}/events").text.splitlines()))
    assert [event["type"] for event in ours] == ["reasoning_chunk", "content_chunk", "finished"]


@pytest.mark.parametrize("path", [*PATHS, f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"model": ', "JSON"),
        (b"", "JSON"),
        (b"[]", "object"),
        (b'{"model": 5}', "model"),
        (b"\xff{}", "JSON"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_cause(server, path, content, cause):
    assert cause in refusal(http.post(server.url + path, content=content), 400)


@every_api
def test_a_wrong_method_or_path_or_encoding_has_the_apis_error_body(server, path):
    wrong_method = http.put(server.url + path)
    assert f"PUT {path}" in refusal(wrong_method, 405)
    assert wrong_method.headers["allow"] == "POST"
    assert "Not Found" in refusal(http.post(f"{server.url}{path}/a/b/c"), 404)
    assert "compressed" in refusal(post(server, path, headers={"content-encoding": "br"}), 415)


def test_an_unknown_path_is_named_as_it_was_sent(server):
    assert "POST /v1/v1/x" in refusal(
        http.post(f"{server.url}/v1/v1/x", headers={"anthropic-version": "1"}), 404
    )


@every_api
@pytest.mark.parametrize(
    ("reply", "status", "code"),
    [
        (Reply(status=503, error="Loading model"), 503, "overloaded_error|server_error"),
        (Reply(status=429), 429, "rate_limit_"),
        (
            Reply(status=400, error="This model's maximum context length is 2 tokens"),
            400,
            "invalid_request|context_length",
        ),
    ],
    ids=["loading", "busy", "too long"],
)
def test_a_late_refusal_keeps_its_status_or_in_a_stream_its_kind(
    monkeypatch, start_app, upstream, path, reply, status, code
):
    monkeypatch.setattr("thinkroute.router.server.streams.ACCEPT_SECONDS", 0.001)
    upstream.script(replace(reply, wait=0.1))
    server = start_app()
    refusal(post(server, path), status)
    assert re.search(code, post(server, path, stream=True).text)


@every_api
def test_a_whole_reply_whose_upstream_dies_is_a_502(server, upstream, path):
    upstream.script(Reply("It is safe to take 10", then="die"))
    assert "upstream" in refusal(post(server, path), 502)


@every_api
def test_a_reply_names_the_model_that_answered_and_an_unloaded_adapter_is_a_404(tokenizer, monkeypatch, path):
    monkeypatch.setattr("thinkroute.router.engines.upstream.engine.RELIST_SECONDS", 0.02)
    cards = [{"id": "base", "owned_by": "vllm"}, {"id": "sql", "parent": "base"}]
    with Upstream(tokenizer, cards=cards) as upstream:
        model = Model(tokenizer, UpstreamEngine(upstream.url), name="smol", dialect="qwen3")
        with in_process(create_app(ServedModel(model, aliases=["fast"]))) as server:
            names = [post(server, path, model=name).json()["model"] for name in ("gpt-5", "fast", "sql")]
            assert names == ["smol", "fast", "sql"]
            upstream.script(Reply(status=404, error="The model `sql` does not exist."), "Hi")
            assert "'sql'" in refusal(post(server, path, model="sql"), 404)
            cards.pop()
            eventually(lambda: not model.engine.adapters)
            assert "'sql'" in refusal(post(server, path, model="sql"), 404)
    assert [body["model"] for body in upstream.requests] == ["base", "base", "sql", "sql"]
