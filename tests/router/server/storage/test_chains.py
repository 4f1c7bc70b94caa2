"""A conversation made with `previous_response_id` stores each turn once, and outlives its early turns."""

import re

import pytest

from tests.router.server.storage.asking import delete, fetch, make, stored_bytes
from tests.router.server.wire import RESPONSES, SCHEMA, post

FILLER = " word" * 100


def turns_in(prompt):
    return list(map(int, re.findall(r"Turn (\d+)", prompt)))


def record_bytes(redis):
    with redis.client() as client:
        return sum(
            len(client.dump(key)) if b":users:" in key else client.strlen(key)
            for key in client.keys("*:record:*")
        )


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "with Redis"])
def test_ten_times_the_turns_take_ten_times_the_room(start, redis, upstream, shared):
    upstream.script('<think>Hm.</think><tool_call>{"name": "weather", "arguments": {}}</tool_call>')
    server, made, sizes = start(redis if shared else None), None, {}
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    for turn in range(1, 51):
        items = [{"role": "user", "content": f"Turn {turn}"}]
        if made:
            items.insert(0, {"type": "function_call_output", "call_id": made["output"][-1]["call_id"]})
            items[0]["output"] = "Snow."
        made = make(server, after=made, input=items, tools=tools)
        if turn in (5, 50):
            sizes[turn] = stored_bytes(server) + record_bytes(redis)
    assert turns_in(upstream.prompt()) == list(range(1, 51))
    assert 9 < sizes[50] / sizes[5] < 11.5


def test_in_memory_a_chain_survives_the_eviction_of_its_early_responses(start, upstream):
    server = start(max_stored_bytes=20_000)
    chain = [make(server, f"Turn 0{FILLER}")]
    for turn in range(1, 12):
        chain.append(make(server, f"Turn {turn}{FILLER}", chain[-1]))
    assert (fetch(server, chain[0]).status_code, turns_in(upstream.prompt())) == (404, list(range(12)))
    assert stored_bytes(server) <= 20_000


def test_a_chain_survives_deletion_and_the_replicas_that_began_it(start, redis, upstream):
    one, two = start(redis, stored_seconds=100), start(redis, stored_seconds=100)
    chain = [make(one, "Turn 0")]
    for turn in range(1, 12):
        chain.append(make([one, two][turn % 2], f"Turn {turn}", chain[-1]))
    assert {delete(one, made).status_code for made in chain[:-1]} == {200}
    one.stop()
    two.stop()

    three = start(redis)
    last = make(three, "Turn 12", chain[-1])
    assert turns_in(upstream.prompt()) == list(range(13))
    assert turns_in(fetch(three, last, "/input_items?order=asc&limit=100").text) == list(range(13))
    with redis.client() as client:
        assert [client.ttl(key) > 100 for key in client.keys("*:link:*")] == [True] * 12


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "with Redis"])
def test_branches_share_their_past_which_goes_with_the_last_of_them(start, redis, upstream, shared):
    server = start(redis if shared else None)
    root = make(server, "Turn 0" + FILLER * 100)
    left = make(server, "Turn 1", root)
    before = stored_bytes(server) + record_bytes(redis)
    right = make(server, "Turn 2", root)
    assert turns_in(upstream.prompt()) == [0, 2]
    assert stored_bytes(server) + record_bytes(redis) - before < 5000

    for made in (root, right):
        delete(server, made)
    deeper = make(server, "Turn 3", left)
    assert turns_in(upstream.prompt()) == [0, 1, 3]
    for made in (left, deeper):
        delete(server, made)
    assert stored_bytes(server) + record_bytes(redis) <= 4  # the marks of the deletions


@pytest.mark.parametrize("lost", [0, 1])
def test_a_link_that_redis_evicts_is_never_skipped(start, redis, lost):
    server, chain = start(redis), [None]
    for turn in range(3):
        chain.append(make(server, f"Turn {turn}", chain[-1]))
    with redis.client() as client:
        assert client.delete(f"thinkroute:record:link:shared:{chain[1 + lost]['id']}") == 1
    reply = post(server, RESPONSES, previous_response_id=chain[-1]["id"])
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
