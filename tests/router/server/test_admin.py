"""Keys and whose streams they reach, the admin routes, and `thinkroute watch`."""

import os
import pty
import signal
import subprocess
from contextlib import contextmanager
from itertools import islice

import msgspec
import pytest

from tests.router.server.wire import (
    CALL,
    CHAT,
    MESSAGES,
    RESPONSES,
    SCHEMA,
    STALLS,
    frames,
    http,
    post,
    read_until,
    refusal,
    streaming,
)
from tests.support.server import COMMAND, environment, eventually
from tests.support.upstream import Reply
from thinkroute.router.server import Settings
from thinkroute.router.server.keys import name_of
from thinkroute.schemas import Envelope

ALICE, BOB, ADMIN = ({"x-api-key": key} for key in ("alices-key", "bobs-key", "boss"))
TOOLS = [{"name": "weather", "input_schema": SCHEMA}]


@pytest.fixture
def server(start_app):
    keys = {"alice": "alices-key", "bob": "bobs-key"}
    return start_app(api_keys=keys, admin_key="boss", settings=Settings(keep_alive=0.3))


@contextmanager
def watching(server, query=""):
    with http.stream("GET", f"{server.url}/v1/events{query}", headers=ADMIN) as reply:
        assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
        yield (msgspec.convert(frame, Envelope) for frame in frames(reply.iter_lines()))


@pytest.mark.parametrize("route", ["/v1/events", "/v1/streams"])
def test_the_admin_routes_are_for_the_admin_key_alone(server, route):
    assert "admin key" in refusal(http.get(server.url + route), 401)
    assert "admin key" in refusal(http.get(server.url + route, headers={"x-api-key": "bos"}), 401)
    assert "admin key" in refusal(http.get(server.url + route, headers=ALICE), 403)
    for spelling in (route + "/", route.replace("/v1/", "/v1//"), route.replace("s", "%73"), route + "%0A"):
        assert http.get(server.url + spelling, headers=ALICE).status_code in (403, 404)


@pytest.mark.parametrize("route", ["/v1/events", "/v1/streams"])
@pytest.mark.parametrize(("admin_key", "status"), [(None, 404), ("boss", 401)])
def test_a_server_without_api_keys_does_not_open_the_admin_routes(start_app, route, admin_key, status):
    server = start_app(admin_key=admin_key)
    assert http.get(server.url + route).status_code == status
    assert post(server, CHAT).status_code == 200


def test_the_admin_key_does_not_run_the_model(server):
    assert "API key" in refusal(post(server, CHAT, headers=ADMIN), 401)


def test_a_response_and_its_stream_belong_to_the_key_that_made_them(server):
    id = post(server, RESPONSES, headers=ALICE).json()["id"]
    events, stored = f"{server.url}/v1/streams/{id}/events", f"{server.url}{RESPONSES}/{id}"
    assert [http.get(events, headers=key).status_code for key in (ALICE, BOB, ADMIN)] == [200, 404, 200]
    assert [http.get(stored, headers=key).status_code for key in (ALICE, BOB)] == [200, 404]
    assert post(server, RESPONSES, headers=BOB, previous_response_id=id).status_code == 400
    assert post(server, RESPONSES, headers=ALICE, previous_response_id=id).status_code == 200


def test_a_key_without_a_name_gets_one_that_stays_and_does_not_show_it():
    # Stored responses hold this name, so a later release must give the same one.
    assert name_of("sesame") == name_of("sesame\n") == "key-6f2a25324464"
    assert name_of("sesame2") != name_of("sesame")


def test_metrics_carry_the_model_and_the_keys_name(server):
    post(server, CHAT, headers=BOB, model="whatever the client says")
    metrics = server.metrics(ADMIN, by=["model", "key"])
    ended = {name: count for name, count in metrics.items() if "streams_ended_total" in name}
    assert ended.pop("thinkroute_streams_ended_total{key=bob}{model=smol}{reason=stop}") == 1
    assert list(ended.values()) == [0] * 7


def test_the_open_streams_are_listed_with_their_labels(server, upstream):
    upstream.script(STALLS)
    with streaming(server, CHAT, ALICE) as (hers, events), streaming(server, MESSAGES, BOB) as (his, _):
        read_until(events, "So far")
        listed = http.get(f"{server.url}/v1/streams", headers=ADMIN).json()["data"]
        (only,) = http.get(f"{server.url}/v1/streams?label=key:alice", headers=ADMIN).json()["data"]
    assert [(one["id"], one["labels"]["key"]) for one in listed] == [(hers, "alice"), (his, "bob")]
    assert (only["id"], only["labels"]["model"], only["phase"]) == (hers, "smol", "content")
    eventually(lambda: http.get(f"{server.url}/v1/streams", headers=ADMIN).json()["data"] == [])


def test_a_watcher_gets_an_open_stream_from_its_start_and_a_position_that_resumes_it(server, upstream):
    upstream.script(STALLS)
    with streaming(server, CHAT, ALICE) as (id, events):
        read_until(events, "So far")
        with watching(server) as envelopes:
            first, second = islice(envelopes, 2)
    assert [(one.stream_id, one.position, one.event.text) for one in (first, second)] == [
        (id, 1, "Hm."),
        (id, 2, "So far"),
    ]
    rest = http.get(f"{server.url}/v1/streams/{id}/events?after={first.position}", headers=ADMIN)
    assert next(frames(rest.text.splitlines()))["text"] == "So far"


def test_a_watcher_filters_by_type_and_label(server, upstream):
    upstream.script(CALL)
    with watching(server, "?type=tool_call&type=finished&label=key:bob&label=model:smol") as envelopes:
        post(server, MESSAGES, headers=ALICE, tools=TOOLS)
        id = post(server, MESSAGES, headers=BOB, tools=TOOLS).json()["id"]
        seen = [(one.stream_id, one.event.type) for one in islice(envelopes, 2)]
    assert seen == [(id, "tool_call"), (id, "finished")]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("type=call", "tool_call_start"),
        ("label=red", "NAME:VALUE"),
        ("label=a:1&label=a:2", "one value"),
        (f"label={'a' * 200}:1", "128"),
    ],
)
def test_a_bad_filter_is_a_400(server, query, cause):
    assert cause in refusal(http.get(f"{server.url}/v1/events?{query}", headers=ADMIN), 400)


def test_on_shutdown_a_watcher_gets_each_ending_and_is_told_to_reconnect(server, upstream):
    upstream.script(STALLS)
    with (
        http.stream("GET", f"{server.url}/v1/events?type=finished", headers=ADMIN) as reply,
        streaming(server, CHAT, ALICE),
    ):
        server.run(server.app.drain(0))
        ending, notice = frames(reply.iter_lines())
    assert ending["event"]["reason"] == "cancelled"
    assert "Reconnect" in notice["message"]


@contextmanager
def watch_command(*arguments, stdout=subprocess.PIPE, key="boss"):
    env = environment(THINKROUTE_ADMIN_KEY=key, TERM="xterm", COLUMNS="100", LINES="30")
    command = [*COMMAND[:-1], "watch", *arguments]
    with subprocess.Popen(command, env=env, stdout=stdout, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_watch_draws_a_stream_while_it_runs_and_obeys_none_of_its_text(server, upstream):
    upstream.script(Reply(["<think>Hm.</think>", "\x1b]0;owned\x07[red]So far"], then="stall"))
    ours, theirs = pty.openpty()
    with streaming(server, CHAT, ALICE), watch_command(server.url, stdout=theirs) as process:
        os.close(theirs)
        screen = b""
        while b"[red]So far" not in screen:
            screen += os.read(ours, 65536)
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (0, "")
    os.close(ours)
    assert b"key:alice" in screen
    assert b"\x1b]0;" not in screen


def test_in_a_pipe_watch_prints_each_stream_at_its_end_and_says_why_it_stops(server, upstream):
    upstream.script(STALLS)
    idle = server.metrics(ADMIN)["thinkroute_tasks"]
    with watch_command(f"{server.url}/v1/", "--label", "key:bob") as process:
        eventually(lambda: server.metrics(ADMIN)["thinkroute_tasks"] > idle + 1, 60)
        with streaming(server, CHAT, ALICE), streaming(server, CHAT, BOB) as (id, events):
            read_until(events, "So far")
            server.run(server.app.drain(0))
        printed, said = process.communicate(timeout=30)
    assert printed == f"== {id}: model:smol key:bob\nthinking: Hm.\nanswer: So far \nfinish: cancelled\n\n"
    assert (process.returncode, "shutting down" in said) == (1, True)


def test_watch_names_a_wrong_key(server):
    with watch_command(server.url, key="wrong") as process:
        assert "HTTP 401. Check the URL, and that the server was started with" in process.communicate()[1]
