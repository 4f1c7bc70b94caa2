"""Real processes that share a real Redis, and the ways in which they stop."""

import signal
from contextlib import ExitStack

import httpx
import pytest

from tests.router.server.wire import (
    CHAT,
    MESSAGES,
    PATHS,
    RESPONSES,
    STALLS,
    answer,
    frames,
    gpt,
    http,
    read_until,
    streaming,
)
from tests.support.redis import redis_server
from tests.support.server import replicas
from tests.support.upstream import Reply

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def redis():
    with redis_server() as redis:
        yield redis


@pytest.fixture(scope="module")
def fleet(redis, shared_upstream):
    """Two replicas that stay, and two for the tests that stop one."""
    with replicas(4, "--upstream", shared_upstream.url, "--redis", redis.url, "--grace", 2) as servers:
        yield servers


@pytest.fixture
def one(fleet, upstream):
    return fleet[0]


@pytest.fixture
def other(fleet):
    return fleet[1]


def test_any_replica_gives_a_streams_events(one, other, upstream):
    upstream.script(Reply("<think>Let me see.</think>One, two, three.", delay=0.02))
    with streaming(one, MESSAGES) as (id, _):
        remote = http.get(f"{other.url}/v1/streams/{id}/events").text
    assert "three" in remote
    assert remote == http.get(f"{one.url}/v1/streams/{id}/events").text
    resumed = http.get(f"{other.url}/v1/streams/{id}/events", headers={"Last-Event-ID": "2"}).text
    assert resumed == remote.split("\n\n", 2)[2]


def test_the_owners_death_fails_its_responses_with_what_was_mirrored(fleet, other, upstream):
    doomed = fleet[2]
    upstream.script(STALLS)
    id = gpt(doomed).responses.create(model="m", input="Hi", background=True).id
    with (
        http.stream("GET", f"{other.url}{RESPONSES}/{id}?stream=true") as wire,
        http.stream("GET", f"{other.url}/v1/streams/{id}/events") as ours,
    ):
        events = frames(wire.iter_lines())
        read_until(events, "So far")
        doomed.process.send_signal(signal.SIGKILL)
        assert list(events)[-1]["type"] == "response.failed"
        assert list(frames(ours.iter_lines()))[-1]["reason"] == "error"

    stored = gpt(other).responses.retrieve(id)
    assert (stored.status, stored.output_text) == ("failed", "So far")
    # The owner's own clients may have seen more than it mirrored.
    *_, last = gpt(other).responses.retrieve(id, stream=True, starting_after=500)
    assert (last.type, last.sequence_number) == ("response.failed", 501)
    (last,) = frames(http.get(f"{other.url}/v1/streams/{id}/events?after=500").text.splitlines())
    assert last["reason"] == "error"


def test_sigterm_lets_streams_finish_and_then_ends_the_rest_properly(fleet, other, upstream):
    leaving = fleet[3]
    upstream.script(STALLS)
    background = gpt(leaving).responses.create(model="m", input="Hi", background=True).id
    with ExitStack() as stack:
        stalled = {path: stack.enter_context(streaming(leaving, path))[1] for path in PATHS}
        theirs, _ = stack.enter_context(streaming(other, CHAT))
        following = stack.enter_context(http.stream("GET", f"{leaving.url}/v1/streams/{theirs}/events"))
        upstream.script(Reply(["<think>Hm.</think>", "Nearly", " there."], delay=0.3))
        _, quick = stack.enter_context(streaming(leaving, MESSAGES))

        leaving.process.send_signal(signal.SIGTERM)

        quick = list(quick)
        assert (answer(quick), quick[-1]["type"]) == ("Nearly there.", "message_stop")
        with pytest.raises(httpx.ConnectError):
            http.get(f"{leaving.url}/health")
        ended = {path: list(events) for path, events in stalled.items()}
        assert [answer(events) for events in ended.values()] == ["So far "] * 3
        assert ended[MESSAGES][-1]["type"] == "error"
        assert ended[RESPONSES][-1]["response"]["status"] == "cancelled"
        assert "cancelled" in ended[CHAT][-1]["error"]["message"]
        assert "Reconnect" in list(frames(following.iter_lines()))[-1]["message"]
        assert leaving.process.wait(20) == 0
        assert other.metrics()["thinkroute_open_streams"] == 1

    stored = gpt(other).responses.retrieve(background)
    assert (stored.status, stored.output_text) == ("cancelled", "So far ")
    assert {line["level"] for line in leaving.lines()} == {"info"}
