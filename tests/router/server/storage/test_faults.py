"""Whatever happens to Redis, a replica gives a true answer about a response, or 503."""

import pytest

from tests.router.server.storage.asking import delete, events, fetch, make
from tests.router.server.wire import RESPONSES, STALLS, post
from tests.support.server import eventually
from thinkroute.router.stores import health


@pytest.mark.parametrize("running", [False, True], ids=["ended", "running"])
@pytest.mark.parametrize("through", ["its owner", "another replica"])
def test_deleted_stays_deleted(start, redis, upstream, running, through):
    owner, other = start(redis), start(redis)
    upstream.script(STALLS if running else "So far")
    made = make(owner, "Quokka", background=running)
    eventually(lambda: "So far" in fetch(other, made).text)

    assert delete(owner if through == "its owner" else other, made).status_code == 200
    redis.stop(save=True)

    assert [fetch(owner, made).status_code, events(owner, made).status_code] == [404, 404]
    assert post(owner, RESPONSES, previous_response_id=made["id"]).status_code == 400
    eventually(lambda: upstream.active == 0)
    redis.start()
    with redis.client() as client:
        eventually(
            lambda: client.keys(f"*{made['id']}") == [f"thinkroute:record:deleted:{made['id']}".encode()]
        )
        client.flushall()
    for server in (owner, other):
        assert [fetch(server, made).status_code, events(server, made).status_code] == [404, 404]


@pytest.mark.parametrize("deleted", ["before", "during"])
def test_an_older_save_brings_no_deleted_response_back(start, redis, deleted):
    owner, other = start(redis), start(redis)
    made = make(owner)
    assert fetch(other, made).json() == made
    eventually(lambda: events(other, made).status_code == 200)
    redis.save()
    assert fetch(other, made).status_code == 200
    if deleted == "before":
        delete(owner, made)
    redis.stop()
    if deleted == "during":
        assert delete(owner, made).status_code == 200
    redis.start()
    assert {fetch(other, made).status_code, events(other, made).status_code} <= {404, 503}
    with redis.client() as client:
        eventually(lambda: not client.keys("*:log:*") + client.keys("*:response:*"))


def test_a_full_redis_gives_503_and_then_the_truth(start, redis, upstream, monkeypatch):
    owner, other = start(redis), start(redis)
    old = make(owner)
    upstream.script(STALLS, "Hello.")
    running = make(owner, background=True)
    eventually(lambda: "So far" in fetch(other, running).text)

    with redis.full(), monkeypatch.context() as patch:
        patch.setattr(health, "DOUBT_SECONDS", 0.1)
        ended = fetch(owner, running, "/cancel", method="POST").json()
        new = make(owner)
        assert [fetch(other, made).status_code for made in (running, new)] == [503, 503]
        assert post(other, RESPONSES, previous_response_id=new["id"]).status_code == 503
        assert fetch(other, old).json() == old
        assert delete(other, old).status_code == 200
        assert fetch(owner, old).status_code == 404

    eventually(lambda: [fetch(other, made).json() for made in (ended, new)] == [ended, new])


def test_after_an_empty_restart_every_response_is_found_again(start, redis, upstream):
    owner, other = start(redis), start(redis)
    ended = make(owner, "Grass?", make(owner, "Sky?"))
    upstream.script(STALLS, "Hello.")
    running = make(owner, background=True)
    eventually(lambda: "So far" in fetch(other, running).text)

    redis.stop()
    redis.start()

    while (reply := fetch(other, running)).status_code == 503:
        pass
    assert (reply.json()["status"], "So far" in reply.text) == ("in_progress", True)
    make(other, "Sand?", ended)
    assert "Sky?" in upstream.prompt()
    assert fetch(other, running, "/cancel", method="POST").json()["status"] == "cancelled"


def test_a_running_response_whose_log_was_evicted_is_not_called_failed(start, redis, upstream):
    owner, other = start(redis), start(redis)
    upstream.script(STALLS)
    made = make(owner, background=True)
    eventually(lambda: "So far" in fetch(other, made).text)
    with redis.client() as client:
        client.delete(*client.keys("*:log:*"), *client.keys("*:meta:*"))
    while (reply := fetch(other, made)).status_code == 503:
        pass
    assert reply.json()["status"] == "in_progress"


def test_once_redis_is_seen_to_be_paused_no_turn_waits_for_it(start, redis, upstream, monkeypatch):
    server = start(redis)
    made = make(server)
    with redis.frozen():
        made = make(server, after=made)
        # From here on, a turn that waited for Redis would outlast the HTTP client's patience.
        for module in ("stores.mirror", "server.storage.cache"):
            monkeypatch.setattr(f"thinkroute.router.{module}.WAIT_SECONDS", 600)
        asked, store = [], server.app.router.store
        monkeypatch.setattr(store, "get_many", lambda keys: asked.append(keys))
        for _ in range(3):
            made = make(server, after=made)
        assert not server.app.router.replication.mirror.responsive
        assert asked == []
    monkeypatch.undo()
    other = start(redis)
    eventually(lambda: fetch(other, made).json() == made)


def test_a_response_of_a_replica_that_has_left_is_deleted_without_waiting_for_it(start, redis):
    owner, other = start(redis), start(redis)
    made = make(owner)
    owner.stop()
    assert delete(other, made).status_code == 200
    with redis.client() as client:
        eventually(lambda: not client.keys("*:log:*") + client.keys("*:response:*"))
