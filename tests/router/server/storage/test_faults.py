"""Whatever happens to Redis, a replica gives a true answer about a response, or 503."""

import pytest

from tests.router.server.storage.asking import delete, events, fetch, make
from tests.router.server.wire import (
    CHAT,
    MESSAGES,
    RESPONSES,
    STALLS,
    answer,
    frames,
    post,
    read_until,
    streaming,
)
from tests.support.redis import link_to
from tests.support.server import eventually, http
from tests.support.upstream import Reply

SLOW = Reply(["One", " two", " three"], delay=0.2)


@pytest.fixture
def link(redis):
    with link_to(redis) as link:
        yield link


@pytest.mark.parametrize("running", [False, True], ids=["ended", "running"])
@pytest.mark.parametrize("through", ["its owner", "another replica"])
def test_deleted_stays_deleted(start, redis, upstream, running, through):
    owner, other = start(redis), start(redis)
    upstream.script(STALLS if running else "So far")
    made = make(owner, "Quokka", background=running)
    eventually(lambda: "So far" in fetch(other, made).text)

    assert delete(owner if through == "its owner" else other, made).status_code == 200

    for server in (owner, other):
        assert [fetch(server, made).status_code, events(server, made).status_code] == [404, 404]
    eventually(lambda: upstream.active == 0)
    owner.stop()
    with redis.client() as client:
        assert client.keys(f"*{made['id']}") == [f"thinkroute:record:deleted:{made['id']}".encode()]


def test_a_replica_that_is_cut_off_refuses_only_what_needs_redis(start, redis, link, upstream):
    server = start(link)
    made = make(server)
    link.cut = True
    upstream.requests.clear()
    refused = [delete(server, made), fetch(server, made), events(server, made), post(server, RESPONSES)]
    assert ([reply.status_code for reply in refused], upstream.requests) == ([503] * 4, [])
    for path, fields in ((MESSAGES, {}), (CHAT, {}), (RESPONSES, {"store": False})):
        assert "Hello" in events(server, post(server, path, **fields).json()).text
    assert fetch(start(redis), made).json() == made


def test_what_doesnt_need_redis_never_waits_for_it(start, redis, monkeypatch):
    monkeypatch.setattr("thinkroute.router.stores.mirror.WAIT_SECONDS", 600)
    monkeypatch.setattr("thinkroute.router.stores.redis_client._TIMEOUT", 600)
    server = start(redis)
    with redis.frozen():
        for path, fields in ((MESSAGES, {}), (CHAT, {}), (RESPONSES, {"store": False})):
            assert post(server, path, **fields).status_code == 200


def test_a_slow_replicas_response_is_known_everywhere_from_its_first_event(start, redis, link, upstream):
    owner, other = start(link), start(redis)
    link.delay = 0.1
    upstream.script(STALLS)
    with streaming(owner, RESPONSES) as (id, _):
        assert fetch(other, {"id": id}).json()["status"] == "in_progress"
    with streaming(owner, CHAT) as (id, _), http.stream("GET", f"{other.url}/v1/streams/{id}/events") as log:
        assert log.status_code == 200


def test_a_reply_outlasts_an_outage_and_is_never_called_running_or_failed(start, redis, link, upstream):
    owner, other = start(link, lease=1.5), start(redis, lease=1.5)
    upstream.script(SLOW)
    with streaming(owner, RESPONSES) as (id, reply):
        seen = read_until(reply, "One")
        with http.stream("GET", f"{other.url}{RESPONSES}/{id}?stream=true") as resumed:
            link.cut = True
            seen += reply
            made = seen[-1]["response"]
            assert (answer(seen), made["status"]) == ("One two three", "completed")
            assert fetch(other, made).status_code == 503
            assert post(other, RESPONSES, previous_response_id=id).status_code == 503
            link.cut = False
            again = list(frames(resumed.iter_lines()))
    assert (answer(again), again[-1]) == ("One two three", seen[-1])
    assert fetch(other, made).json() == made


def test_a_response_whose_owner_stays_away_fails_and_cant_be_continued(start, redis, link, upstream):
    owner, other = start(link, lease=0.5), start(redis, lease=0.5)
    upstream.script(STALLS)
    made = make(owner, background=True)
    eventually(lambda: "So far" in fetch(other, made).text)
    with http.stream("GET", f"{other.url}{RESPONSES}/{made['id']}?stream=true") as resumed:
        link.cut = True
        seen = list(frames(resumed.iter_lines()))
    assert (answer(seen), seen[-1]["type"]) == ("So far", "response.failed")
    assert fetch(other, made).json() == seen[-1]["response"]
    continued = post(other, RESPONSES, previous_response_id=made["id"])
    assert continued.json()["error"]["code"] == "previous_response_not_found"
    link.cut = False


def test_a_resumed_stream_whose_response_is_deleted_ends_in_an_error(start, redis, upstream):
    owner, other = start(redis, lease=1), start(redis, lease=1)
    upstream.script(STALLS)
    made = make(owner, background=True)
    with http.stream("GET", f"{other.url}{RESPONSES}/{made['id']}?stream=true") as resumed:
        seen = frames(resumed.iter_lines())
        read_until(seen, "So far")
        delete(owner, made)
        assert list(seen)[-1]["type"] == "error"


def test_a_full_redis_takes_no_new_response_but_ends_serves_and_deletes_the_others(start, redis, upstream):
    owner, other = start(redis), start(redis)
    old = make(owner)
    upstream.script(STALLS)
    running = make(owner, background=True)
    eventually(lambda: "So far" in fetch(other, running).text)

    with redis.full():
        assert post(owner, RESPONSES).status_code == 503
        assert fetch(other, running, "/cancel", method="POST").json()["status"] == "cancelled"
        assert fetch(other, old).json() == old
        assert [delete(other, old).status_code, fetch(owner, old).status_code] == [200, 404]
    assert len(upstream.requests) == 2


def test_a_running_response_outlives_its_evicted_log_and_its_own_expiry(start, redis, upstream):
    owner, other = start(redis, lease=3, stored_seconds=1.5), start(redis, lease=3)
    upstream.script(STALLS)
    made = make(owner, background=True)
    eventually(lambda: "So far" in fetch(other, made).text)
    with redis.client() as client:
        client.delete(*client.keys("*:log:*"), *client.keys("*:meta:*"))
        assert fetch(other, made).json()["status"] == "in_progress"
        key = f"thinkroute:record:response:{made['id']}"
        client.pexpire(key, 1400)
        eventually(lambda: client.pttl(key) > 1400)


@pytest.mark.parametrize("path", [RESPONSES, CHAT])
def test_store_false_leaves_nothing_here_or_in_redis(start, redis, monkeypatch, path):
    monkeypatch.setattr("thinkroute.router.server.streams.TRANSIENT_SECONDS", 0.5)
    monkeypatch.setattr("thinkroute.router.server.routes.stored.MIRROR_SECONDS", 0)
    monkeypatch.setattr("thinkroute.router.stores.mirror._LEAST_RETENTION", 0.5)
    server = start(redis)
    made = post(server, path, store=False).json()
    with redis.client() as client:
        eventually(lambda: client.exists("thinkroute:streams") or events(server, made).status_code == 404)
        eventually(lambda: events(server, made).status_code == 404 and not client.keys(f"*{made['id']}"), 10)
