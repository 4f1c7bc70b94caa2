"""A server with a key, a recording folder and tight limits, all set through the environment."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack

import anthropic
import httpx
import openai
import pytest

from tests.router.server.wire import (
    CALL,
    CHAT,
    MESSAGES,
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
    read_until,
    refusal,
    streaming,
)
from tests.support.server import COMMAND, eventually, serve
from tests.support.upstream import Reply

KEY = {"x-api-key": "sesame"}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "recordings"


@pytest.fixture(scope="module")
def configured(shared_upstream, recordings):
    settings = {
        "UPSTREAM": shared_upstream.url,
        "API_KEY": "sesame\n",
        "RECORD": recordings,
        "MAX_STREAMS": 2,
        "MAX_STREAM_BYTES": 12_000_000,
        "MAX_REQUEST_BYTES": 60_000,
        "MAX_PENDING_BYTES": 100_000,
        "MAX_STORED_BYTES": 30_000,
        "CLIENT_TIMEOUT": 1,
        "IDLE_TIMEOUT": 2,
        "RETENTION": 0,
        "THINKING_BUDGET": 20,
    }
    with serve(env={f"THINKROUTE_{name}": str(value) for name, value in settings.items()}) as server:
        yield server


@pytest.fixture
def server(configured, upstream):
    eventually(lambda: configured.metrics(KEY)["thinkroute_open_streams"] == 0)
    return configured


@pytest.mark.parametrize(
    "route",
    [
        *(f"POST {path}" for path in (MESSAGES, RESPONSES, CHAT, f"{MESSAGES}/count_tokens")),
        *(f"{method} {RESPONSES}/a" for method in ("GET", "DELETE")),
        f"POST {RESPONSES}/a/cancel",
        *(f"GET {path}" for path in ("/v1/streams/a/events", "/v1/models", "/metrics", "/", "/health/x")),
    ],
)
def test_every_route_but_health_needs_the_key(server, route):
    method, path = route.split()
    for headers in (
        {},
        {"x-api-key": "sesam"},
        {"authorization": "Basic sesame"},
        {"x-api-key": b"s\xe9same"},
    ):
        assert "API key" in refusal(http.request(method, server.url + path, headers=headers), 401)
    for headers in (KEY, {"authorization": "bearer sesame"}, {"authorization": "Bearer another", **KEY}):
        assert http.request(method, server.url + path, headers=headers).status_code != 401
    assert http.get(f"{server.url}/health").status_code == 200
    assert "sesam" not in server.log()


def test_both_sdks_send_the_key(server):
    for client, error in ((claude, anthropic.AuthenticationError), (gpt, openai.AuthenticationError)):
        assert list(client(server, "sesame").models.list())
        with pytest.raises(error):
            client(server, "wrong").models.list()


def test_route_replays_what_was_recorded(server, upstream, recordings):
    upstream.script(CALL, STALLS)
    whole = post(server, MESSAGES, headers=KEY, tools=[{"name": "weather", "input_schema": SCHEMA}]).json()
    with streaming(server, CHAT, KEY) as (cut, events):
        read_until(events, "So far")
    files = [recordings / f"{id}.jsonl" for id in (whole["id"], cut)]
    eventually(lambda: files[1].exists() and files[1].read_text().endswith("\n"))

    printed = subprocess.check_output([*COMMAND[:-1], "route", "--json", *files], text=True)

    turns = {turn["finish"]: turn for turn in map(json.loads, printed.splitlines())}
    assert (turns["stop"]["content"], turns["cancelled"]["content"]) == ("On it.", "So far ")
    assert turns["stop"]["tool_calls"][0]["id"] == whole["content"][-1]["id"]
    assert recordings.stat().st_mode & 0o077 == 0


def test_a_recording_that_cannot_be_written_fails_no_reply(server, recordings):
    aside = recordings.rename(recordings.with_name("aside"))
    recordings.touch()
    try:
        assert post(server, MESSAGES, headers=KEY).status_code == 200
        assert server.lines("stream not kept")
    finally:
        recordings.unlink()
        aside.rename(recordings)


def test_the_default_thinking_budget_applies(server, upstream):
    upstream.script("<think>" + "hm " * 200, "Forty-two.")
    reply = post(server, CHAT, headers=KEY).json()
    assert reply["choices"][0]["message"]["content"] == "Forty-two."
    assert reply["usage"]["completion_tokens"] < 40


def test_a_stream_past_max_streams_is_a_429(server, upstream):
    upstream.script(STALLS)
    with streaming(server, CHAT, KEY), streaming(server, CHAT, KEY):
        for path in (MESSAGES, RESPONSES, CHAT):
            reply = post(server, path, headers=KEY)
            assert "max_streams" in refusal(reply, 429)
            assert reply.headers["retry-after"] == "1"
    assert len(upstream.requests) == 2


def test_a_silent_upstream_ends_its_stream_with_the_text_so_far(server, upstream):
    upstream.script(STALLS)
    with streaming(server, MESSAGES, KEY) as (_, events):
        *events, last = events
    assert answer(events) == "So far "
    assert "2 s" in last["error"]["message"]


def test_an_output_past_max_stream_bytes_ends_with_an_error(server, upstream):
    upstream.script(Reply(["</think>", *["x" * 1_000_000] * 13]))
    assert "max_stream_bytes" in refusal(post(server, CHAT, headers=KEY), 502)


def test_a_client_that_stops_reading_is_dropped(server, upstream):
    upstream.script(Reply(["</think>", *["x" * 1_000_000] * 8]))
    idle = server.metrics(KEY)["thinkroute_tasks"]
    with connect(server, CHAT, json.dumps(body(CHAT, stream=True)).encode(), "x-api-key: sesame") as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: server.metrics(KEY)["thinkroute_tasks"] <= idle)


@pytest.mark.parametrize(
    "start",
    [
        b"",
        b"POST /v1/messages HTTP/1.1\r\nx-slow: ",
        b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\nGET /health HTTP/1.1\r\nx-slow: ",
    ],
    ids=["silent", "first request", "second request"],
)
def test_a_client_that_never_finishes_its_headers_is_dropped(server, start):
    def is_dropped():
        try:
            client.sendall(b"x" if start else b"")
            return client.recv(1000) == b""
        except (TimeoutError, ConnectionError) as error:
            return isinstance(error, ConnectionError)

    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=0.1) as client:
        client.sendall(start)
        eventually(is_dropped)


def test_the_client_timeout_spares_a_long_reply_and_an_idle_connection(server, upstream):
    upstream.script(Reply(["</think>", *"slowly"], delay=0.2))
    with httpx.Client(base_url=server.url, headers=KEY) as client:
        slow = client.post(CHAT, json=body(CHAT, stream=True))
        assert answer(frames(slow.text.splitlines())) == "slowly"
        time.sleep(1.2)
        assert client.get("/health").extensions["network_stream"] is slow.extensions["network_stream"]


def test_a_body_that_stalls_is_a_408_and_too_many_pending_are_a_429(server):
    with ExitStack() as stack:
        clients = [
            stack.enter_context(connect(server, CHAT, b" " * 49_990, "x-api-key: sesame", length=50_000))
            for _ in range(2)
        ]
        assert "--max-pending-bytes" in refusal(post(server, CHAT, headers=KEY), 429)
        assert [client.recv(12, socket.MSG_WAITALL) for client in clients] == [b"HTTP/1.1 408"] * 2
    assert post(server, CHAT, headers=KEY).status_code == 200


@every_api
def test_a_body_at_the_limit_is_read_and_one_byte_more_is_not(server, path):
    data = json.dumps(body(path)).encode().ljust(60_000)
    assert http.post(server.url + path, content=data, headers=KEY).status_code == 200
    assert "60000" in refusal(http.post(server.url + path, content=data + b" ", headers=KEY), 413)


def test_stored_responses_outlive_their_logs_and_the_oldest_make_room(server):
    responses = gpt(server, "sesame").responses
    ids = [responses.create(model="m", input="word " * 1000).id for _ in range(8)]

    assert list(responses.retrieve(ids[-1], stream=True))[-1].response.output_text == "Hello."
    assert http.get(f"{server.url}/v1/streams/{ids[-1]}/events", headers=KEY).status_code == 404
    assert "No response" in refusal(http.get(f"{server.url}{RESPONSES}/{ids[0]}", headers=KEY), 404)
    assert 20_000 < server.metrics(KEY)["thinkroute_stored_bytes"] <= 30_000
    assert "store: false" in refusal(post(server, RESPONSES, "word " * 7000, KEY), 413)
    assert post(server, RESPONSES, "word " * 7000, KEY, store=False).status_code == 200
