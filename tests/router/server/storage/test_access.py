"""Who may see a response, and how its items are found by their ids."""

import pytest

from tests.router.server.storage.asking import bearer, delete, events, fetch, make
from tests.router.server.wire import CHAT, RESPONSES, post

KEYS = {"api_keys": {"red": "red-secret", "blue": "blue-secret"}, "admin_key": "admin-secret"}


def referring_to(made, how="item_reference"):
    items = [{"type": how, "id": item["id"]} for item in made["output"]]
    if how == "reasoning":
        items = [{**items[0], "summary": []}, made["output"][1]]
    return [{"role": "user", "content": "Pick one."}, *items, {"role": "user", "content": "Why?"}]


@pytest.mark.parametrize("where", ["its own replica", "another"])
def test_a_response_and_a_stream_belong_to_the_key_that_made_them(start, redis, upstream, where):
    owner = start(redis, **KEYS)
    server = owner if where == "its own replica" else start(redis, **KEYS)
    upstream.script("Turquoise.", "Turquoise.", "Hello.")
    made = make(owner, key="red-secret", background=True)
    assert "Turquoise" in fetch(server, made, "?stream=true", key="red-secret").text
    made = fetch(owner, made, key="red-secret").json()
    chat = post(owner, CHAT, headers=bearer("red-secret")).json()

    unknown = fetch(server, {"id": "resp_0"}, key="blue-secret")
    for suffix, method in [
        ("", "GET"),
        ("?stream=true", "GET"),
        ("/input_items", "GET"),
        ("/cancel", "POST"),
    ]:
        reply = fetch(server, made, suffix, "blue-secret", method)
        assert (reply.status_code, reply.json()) == (404, unknown.json())
    assert delete(server, made, "blue-secret").status_code == 404
    continued = post(server, RESPONSES, headers=bearer("blue-secret"), previous_response_id=made["id"])
    assert continued.json()["error"]["code"] == "previous_response_not_found"
    for key, sees in (("blue-secret", False), ("red-secret", True)):
        make(server, key=key, input=referring_to(made))
        assert ("Turquoise" in upstream.prompt()) == sees
    for stream in (made, chat):
        statuses = [events(server, stream, f"{name}-secret").status_code for name in ("blue", "red", "admin")]
        assert statuses == [404, 200, 200]


@pytest.mark.parametrize("how", ["item_reference", "reasoning"])
def test_an_item_is_found_by_its_id_on_any_replica_until_it_is_deleted(start, redis, upstream, how):
    one, two = start(redis), start(redis)
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    upstream.script(f"<think>Periwinkle.</think>{call}", "Hello.")
    tools = [{"type": "function", "name": "f", "parameters": {"type": "object"}}]
    made = make(one, tools=tools)
    result = {"type": "function_call_output", "call_id": made["output"][1]["call_id"], "output": "Done."}
    items = [*referring_to(made, how)[:-1], result]

    second = make(two, input=items, tools=tools)
    assert "Periwinkle" in fetch(one, second, "/input_items").text
    delete(two, made)
    third = make(two, input=items, tools=tools)
    assert "Periwinkle" not in fetch(one, third, "/input_items").text


def test_an_input_item_is_found_by_the_id_that_it_is_listed_with(start, redis, upstream):
    one, two = start(redis, **KEYS), start(redis, **KEYS)
    made = make(one, "Ochre", make(one, "Mauve", key="red-secret"), key="red-secret")
    first, *_, last = fetch(one, made, "/input_items?order=asc", "red-secret").json()["data"]
    items = [{"type": "item_reference", "id": item["id"]} for item in (last, first)]

    make(two, input=items, key="red-secret")
    assert "Ochre\n\nMauve" in upstream.prompt()
    make(two, input=[*items, {"role": "user", "content": "Why?"}], key="blue-secret")
    assert "Ochre" not in upstream.prompt()
