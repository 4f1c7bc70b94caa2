"""A conversation made with `previous_response_id` stores each turn once, and outlives its early turns."""

import re

import pytest

from tests.router.server.storage.asking import delete, fetch, make, stored_bytes
from tests.router.server.wire import RESPONSES, SCHEMA, post
from tests.support.server import eventually

FILLER = " word" * 100


def turns_in(prompt):
    return list(map(int, re.findall(r"Turn (\d+)", prompt)))


def record_bytes(redis):
    with redis.client() as client:
        return sum(client.strlen(key) for key in client.keys("*:record:*"))


def test_ten_times_the_turns_take_ten_times_the_room(start, redis, upstream):
    upstream.script('<think>Hm.</think><tool_call>{"name": "weather", "arguments": {}}</tool_call>')
    server, made, sizes = start(redis), None, {}
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    for turn in range(1, 51):
        items = [{"role": "user", "content": f"Turn {turn}"}]
        if made:
            items.insert(0, {"type": "function_call_output", "call_id": made["output"][-1]["call_id"]})
            items[0]["output"] = "Snow."
        made = make(server, after=made, input=items, tools=tools)
        if turn in (5, 50):
            eventually(lambda: server.metrics()["thinkroute_open_streams"] == 0)
            sizes[turn] = (stored_bytes(server), record_bytes(redis))
    assert turns_in(upstream.prompt()) == list(range(1, 51))
    assert [9 < late / early < 11.5 for early, late in zip(sizes[5], sizes[50], strict=True)] == [True, True]


def test_a_chain_survives_eviction_deletion_and_the_replicas_that_began_it(start, redis, upstream):
    one, two = start(redis, max_stored_bytes=20_000), start(redis, max_stored_bytes=20_000)
    chain = [make(one, f"Turn 0{FILLER}")]
    for turn in range(1, 12):
        chain.append(make([one, two][turn % 2], f"Turn {turn}{FILLER}", chain[-1]))
    assert fetch(two, chain[0]).status_code == 404
    assert delete(one, chain[-2]).status_code == 200
    assert max(stored_bytes(one), stored_bytes(two)) <= 20_000
    one.stop()
    two.stop()

    three = start(redis)
    last = make(three, "Turn 12", chain[-1])
    assert turns_in(upstream.prompt()) == list(range(13))
    assert turns_in(fetch(three, last, "/input_items?order=asc&limit=100").text) == list(range(13))


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "with Redis"])
def test_branches_share_their_past_which_goes_with_the_last_of_them(start, redis, upstream, shared):
    server = start(redis if shared else None)
    root = make(server, "Turn 0" + FILLER * 100)
    left = make(server, "Turn 1", root)
    before = stored_bytes(server)
    right = make(server, "Turn 2", root)
    assert turns_in(upstream.prompt()) == [0, 2]
    assert stored_bytes(server) - before < 5000

    for made in (root, right):
        delete(server, made)
    deeper = make(server, "Turn 3", left)
    assert turns_in(upstream.prompt()) == [0, 1, 3]
    for made in (left, deeper):
        delete(server, made)
    assert stored_bytes(server) < 2000
    eventually(lambda: record_bytes(redis) <= 4)


def test_a_link_that_redis_evicts_is_written_again_and_never_skipped(start, redis, upstream):
    one, two = start(redis), start(redis)
    second = make(one, "Turn 1", make(one, "Turn 0"))
    with redis.client() as client:
        (link,) = client.keys("*:link:*")
        client.delete(link)
        make(two, "Turn 2", second)
        assert turns_in(upstream.prompt()) == [0, 1, 2]

        one.stop()
        client.delete(link)
    reply = post(start(redis), RESPONSES, previous_response_id=second["id"])
    assert reply.json()["error"]["code"] == "previous_response_not_found"


def test_a_history_that_cannot_fit_is_refused_and_evicts_nothing(start):
    server = start(max_stored_bytes=20_000)
    first = make(server, FILLER * 24)
    assert post(server, RESPONSES, FILLER * 24, previous_response_id=first["id"]).status_code == 413
    assert fetch(server, first).json() == first


@pytest.mark.parametrize("junk", [[0] * 120_000, "x" * 20_000_000], ids=["values", "bytes"])
def test_a_chain_has_the_limits_of_one_body_even_in_fields_that_nobody_reads(start, junk):
    server, items = start(), [{"role": "user", "content": "Hi", "junk": junk}]
    first = make(server, input=items)
    reply = post(server, RESPONSES, input=items, previous_response_id=first["id"])
    assert (reply.status_code, reply.json()["error"]["param"]) == (413, "previous_response_id")
    assert make(server, "Go on.", first)["status"] == "completed"
