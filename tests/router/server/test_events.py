"""GET /v1/streams/{id}/events, the log and /metrics."""

import msgspec
import pytest

from tests.router.server.wire import (
    CALL,
    MESSAGES,
    SCHEMA,
    STALLS,
    every_api,
    frames,
    http,
    post,
    refusal,
    streaming,
)
from tests.support.server import eventually
from thinkroute.actors import fold
from thinkroute.schemas import Event


def url(server, id):
    return f"{server.url}/v1/streams/{id}/events"


@every_api
def test_a_subscriber_follows_a_stream_and_leaves_without_ending_it(server, upstream, path):
    upstream.script(STALLS)
    with streaming(server, path) as (id, _):
        with http.stream("GET", url(server, id)) as first:
            assert ": keep-alive" in first.iter_lines()
        with http.stream("GET", url(server, id)) as second:
            assert ": keep-alive" in second.iter_lines()
        assert upstream.disconnects == []

    turn = fold(msgspec.convert(list(frames(http.get(url(server, id)).text.splitlines())), list[Event]))
    assert (turn.reasoning, turn.content, turn.finish) == ("Hm.", "So far ", "cancelled")


def test_last_event_id_resumes_at_any_event(server):
    address = url(server, post(server, MESSAGES, stream=True).headers["x-stream-id"])
    whole = http.get(address).text.split("\n\n")[:-1]
    assert len(whole) > 3
    for index, frame in enumerate(whole[:-1]):
        id = frame.splitlines()[0].removeprefix("id: ")
        assert (
            http.get(f"{address}?after=0", headers={"Last-Event-ID": id}).text.split("\n\n")[:-1]
            == whole[index + 1 :]
        )
    assert http.get(f"{address}?after={len(whole)}").status_code == 204


@pytest.mark.parametrize("value", ["x", "-1", "1.5", "9" * 5000], ids=lambda value: value[:5])
def test_a_bad_last_event_id_is_a_400(server, value):
    assert "Last-Event-ID" in refusal(http.get(url(server, "a"), headers={"Last-Event-ID": value}), 400)


def test_an_unknown_stream_is_a_404(server):
    assert "No stream" in refusal(http.get(url(server, "msg_0")), 404)


def test_a_stream_leaves_one_json_line_and_no_text(server, upstream):
    upstream.script("<think>Periwinkle.</think>Marzipan.")
    id = post(server, MESSAGES, "Quokka?").json()["id"]
    (line,) = eventually(lambda: [line for line in server.lines() if line.get("id") == id])
    assert (line["event"], line["dialect"], line["reason"]) == ("stream ended", "qwen3", "stop")
    assert line["output_tokens"] > line["reasoning_tokens"] > 0
    assert line["duration"] >= line["first_event"] > 0
    assert not any(word in server.log() for word in ("Periwinkle", "Marzipan", "Quokka"))


def test_metrics_count_streams_endings_calls_and_errors(server, upstream):
    upstream.script(CALL, CALL[:-18], STALLS)
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    before = server.metrics()
    post(server, MESSAGES, tools=tools)
    post(server, MESSAGES, tools=tools)
    post(server, MESSAGES, max_tokens="many")
    with streaming(server, MESSAGES):
        now = server.metrics()

    def grown(name):
        return now[f"thinkroute_{name}"] - before.get(f"thinkroute_{name}", 0)

    assert now["thinkroute_open_streams"] == 1
    assert grown("streams_ended_total{reason=stop}") == grown("time_to_first_event_seconds_count") == 2
    assert grown("tool_calls_total{status=ok}") == grown("tool_calls_total{status=malformed}") == 1
    assert grown("http_errors_total{status=400}") == 1
    eventually(lambda: server.metrics()["thinkroute_open_streams"] == 0)
