"""What each release wrote to Redis opens whole, and so does what a later release may write.

The fixtures were written by `thinkroute serve` at that release, together with what it answered about them.
"""

import json
from pathlib import Path

import msgspec
import pytest

from tests.router.server.storage.asking import delete, events, fetch, make
from tests.router.server.wire import frames, http
from tests.support.redis import redis_server, replica_app
from tests.support.server import in_process
from tests.support.streams import collect
from tests.support.upstream import Upstream
from thinkroute.schemas import Event

FIXTURES = Path(__file__).parent / "fixtures"
LOG = json.loads((FIXTURES / "redis-log-1.json").read_text())
STORED = json.loads((FIXTURES / "responses-1.json").read_text())
CHAIN = json.loads((FIXTURES / "responses-2.json").read_text(encoding="utf-8"))
TURNS = ["Weather in Oslo?", "On it.", "-3 and snow", "It snows ❄.", "And tomorrow?"]
LATER_EVENT = {"type": "citation", "url": "https://example.org"}


@pytest.fixture(scope="module")
def running(tokenizer):
    with (
        redis_server() as redis,
        redis.client() as client,
        Upstream(tokenizer) as upstream,
        in_process(replica_app(tokenizer, upstream, redis)) as server,
    ):
        yield server, client, upstream


def check_served(server, stored):
    assert fetch(server, stored).json() == stored["response"]
    assert fetch(server, stored, "?stream=true").text == stored["stream"]
    assert fetch(server, stored, "/input_items?order=asc").json()["data"] == stored["input_items"]


def check_order(prompt, *turns):
    places = [prompt.index(text) for text in turns]
    assert places == sorted(places)


def write_log(client, id, entries):
    client.hset(f"thinkroute:meta:{id}", mapping=LOG["meta"])
    for position, fields in entries.items():
        client.xadd(f"thinkroute:log:{id}", fields, id=position)


def test_a_log_of_version_1_opens_whole(running):
    server, client, _ = running
    write_log(client, LOG["id"], LOG["entries"])
    expected = msgspec.convert(LOG["events"], list[Event])
    assert server.run(server.app.router.snapshot(LOG["id"])) == expected
    assert msgspec.convert(list(frames(events(server, LOG).text.splitlines())), list[Event]) == expected


def test_unknown_events_and_fields_in_a_log_are_skipped_and_keep_their_positions(running):
    server, client, _ = running
    first, second, *_, last = [event | {"later": [1]} for event in LOG["events"]]
    written = [LATER_EVENT, first, LATER_EVENT, LATER_EVENT, second, last]
    write_log(client, "later", {"6-0": {"v": 1, "events": json.dumps(written), "later": ""}})
    router, expected = server.app.router, msgspec.convert([first, second, last], list[Event])

    async def read(after):
        return await collect(router.subscribe("later", after=after))

    assert server.run(router.snapshot("later")) == server.run(read(0)) == expected
    assert server.run(read(3)) == expected[1:]
    address = f"{server.url}/v1/streams/later/events"
    ids = [line for line in http.get(address).text.splitlines() if line.startswith("id:")]
    assert ids == ["id: 2", "id: 5", "id: 6"]
    assert http.get(f"{address}?after=6").status_code == 204


@pytest.mark.parametrize("stored", STORED, ids=["first turn", "second turn"])
def test_a_stored_response_of_version_1_is_served_as_it_was(running, stored):
    server, client, _ = running
    client.set(f"thinkroute:record:response:{stored['id']}", stored["record"])
    check_served(server, stored)


def test_it_is_continued_and_deleted_even_with_unknown_events_and_fields(running):
    server, client, upstream = running
    record = json.loads(STORED[1]["record"]) | {"id": "resp_later", "later": 1}
    record["events"].insert(1, LATER_EVENT)
    record["style"]["later"] = 1
    client.set("thinkroute:record:response:resp_later", json.dumps(record))

    third = make(server, "And tomorrow?", record)
    assert delete(server, record).status_code == 200
    make(server, "Thanks.", third)

    check_order(upstream.prompt(), *TURNS, "Thanks.")
    assert fetch(server, record).status_code == 404


def test_a_chain_of_version_2_is_served_as_it_was_and_continued(running):
    server, client, upstream = running
    client.mset(CHAIN["keys"])
    for stored in CHAIN["served"]:
        check_served(server, stored)
    assert delete(server, CHAIN["served"][0]).status_code == 200
    made = make(server, "Thanks.", CHAIN["served"][-1])
    check_order(upstream.prompt(), *TURNS, "Likely.", "Thanks.")
    assert json.loads(client.get(f"thinkroute:record:response:{made['id']}"))["version"] == 2


def test_a_stored_mark_of_deletion_is_honoured_and_a_later_version_is_refused(running):
    server, client, _ = running
    made = make(server)
    client.set(f"thinkroute:record:deleted:{made['id']}", "1")
    assert [events(server, made).status_code, fetch(server, made).status_code] == [404, 404]
    client.set("thinkroute:record:response:resp_3", '{"version": 3}')
    reply = fetch(server, {"id": "resp_3"})
    assert (reply.status_code, "format" in reply.text) == (503, True)


def test_an_old_chain_that_was_continued_no_longer_needs_its_replicas_links(running):
    server, client, upstream = running
    client.delete(*[f"thinkroute:record:deleted:{stored['id']}" for stored in CHAIN["served"]])
    client.mset(CHAIN["keys"])
    made = make(server, "Thanks.", CHAIN["served"][-1])
    client.delete(*CHAIN["keys"])
    make(server, "Bye.", made)
    check_order(upstream.prompt(), *TURNS, "Likely.", "Thanks.", "Bye.")
