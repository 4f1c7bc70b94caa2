"""Token ids and log-probabilities through the official SDKs: they are what the engine saw and wrote."""

from typing import NamedTuple

import pytest

from tests.router.models.support import ScriptedEngine, encode, logprob_of, tiny_model
from tests.router.server.wire import (
    CHAT,
    MESSAGES,
    RESPONSES,
    body,
    claude,
    every_api,
    frames,
    gpt,
    post,
    refusal,
)
from tests.support.asking import CALL, CITY
from tests.support.server import eventually, http, in_process
from thinkroute import EngineLost, Options, create_app
from thinkroute.router.models.tokens import steering
from thinkroute.router.server import ServedModel

THOUGHT = "<think>\nA 🌞.\n</think>\n\n"
END = "<|im_end|>"
INCLUDE = ["message.output_text.logprobs"]
LOGPROBS = {MESSAGES: {}, RESPONSES: {"include": INCLUDE}, CHAT: {"logprobs": True}}
WEATHER = {"name": "get_weather", "parameters": CITY}
FORCED = {
    MESSAGES: {"tools": [{"name": "get_weather", "input_schema": CITY}], "tool_choice": {"type": "any"}},
    RESPONSES: {"tools": [{"type": "function", **WEATHER}], "tool_choice": "required"},
    CHAT: {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required"},
}
SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": CITY}},
    "chat_template_kwargs": {"enable_thinking": True},
}
# For each way of steering: the engine's replies, and whether the server writes tokens for the model.
SCRIPTS = {
    "none": ([f"{THOUGHT}Héllo.{END}"], False),
    "budget": (["<think>\n" + "on and " * 20, f"Done.{END}"], True),
    "forced": ([f"{THOUGHT}No.{END}", CALL[CALL.index('{"city"') :] + END], True),
    "schema": ([f"{THOUGHT}Oslo{END}", '{"city": "Oslo"}' + END], True),
    "failover": ([(f"{THOUGHT}Hé", EngineLost("It died.")), f"llo.{END}"], False),
}


@pytest.fixture(scope="module")
def engine():
    return ScriptedEngine(batch=3)


@pytest.fixture(scope="module")
def server(engine):
    with in_process(create_app(tiny_model(engine), admin_key="admin")) as server:
        yield server


@pytest.fixture(scope="module")
def sdks(server):
    with claude(server) as anthropic, gpt(server) as openai:
        yield {MESSAGES: anthropic.messages, RESPONSES: openai.responses, CHAT: openai.chat.completions}


@pytest.fixture(autouse=True)
def script(engine, monkeypatch):
    monkeypatch.setattr(steering, "RETRY_PAUSES", (0,))
    engine.replies, engine.jobs = list(SCRIPTS["none"][0]), []


class Rollout(NamedTuple):
    prompt: list
    ids: list
    mask: list
    logprobs: list


def rollout(sdks, path, stream, **more):
    asked = LOGPROBS[path] | {"return_token_ids": True} | more
    reply = sdks[path].create(**body(path), stream=stream, extra_body=asked)
    pieces = [piece.to_dict() for piece in reply] if stream else [reply.to_dict()]
    if path == CHAT:
        choices = [piece["choices"][0] for piece in pieces]
        ids, mask = (
            [n for one in choices for n in one.get(name, ())] for name in ("token_ids", "sampled_mask")
        )
        entries = [entry for one in choices if "logprobs" in one for entry in one["logprobs"]["content"]]
        return Rollout(pieces[0]["prompt_token_ids"], ids, mask, entries)
    last = pieces[-1] if not stream else pieces[-2] if path == MESSAGES else pieces[-1]["response"]
    return Rollout(last["prompt_token_ids"], last["token_ids"], last["sampled_mask"], last.get("logprobs"))


@every_api
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_ids_are_the_last_jobs_prompt_and_output(sdks, engine, path, name):
    replies, is_written_for = SCRIPTS[name]
    more = {"budget": {"thinking_token_budget": 9}, "forced": FORCED[path], "schema": SCHEMA}.get(name, {})
    results = []
    for stream in (True, False):
        engine.replies, engine.jobs = list(replies), []
        results.append(rollout(sdks, path, stream, **more))
    streamed, whole = results
    assert streamed == whole
    prompt, ids, mask, entries = whole
    output = encode(replies[-1])
    assert (prompt, len(engine.jobs)) == (engine.jobs[0].ids, len(replies))
    assert prompt + ids == engine.jobs[-1].ids + output
    assert (len(mask), mask[-len(output) :], 0 in mask) == (len(ids), [1] * len(output), is_written_for)
    if path != MESSAGES:
        expected = [logprob_of(id) * sampled for id, sampled in zip(ids, mask, strict=True)]
        assert [entry["logprob"] for entry in entries] == expected


@pytest.mark.parametrize(
    ("output", "options"),
    [(f"{THOUGHT}Héllo.{END}", Options()), (f"<think>Héllo.{END}", Options(unclosed="content"))],
    ids=["after a thought", "in a thought that never closes"],
)
def test_logprobs_alone_spell_the_answer(engine, output, options):
    engine.replies = [output]
    with in_process(create_app(ServedModel(tiny_model(engine), options=options))) as server:
        asked = {"logprobs": True, "top_logprobs": 2}
        chat = post(server, CHAT, **asked).json()["choices"][0]
        chunks = frames(post(server, CHAT, stream=True, **asked).iter_lines())
        response = post(server, RESPONSES, top_logprobs=2).json()
        *_, last = frames(post(server, RESPONSES, stream=True, top_logprobs=2).iter_lines())
    entries = chat["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "Héllo."
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}
    logprobs = (chunk["choices"][0].get("logprobs") for chunk in chunks)
    assert [entry for one in logprobs if one for entry in one["content"]] == entries
    assert [one["output"][-1]["content"][0]["logprobs"] for one in (response, last["response"])] == [
        entries
    ] * 2
    assert "token_ids" not in chat | response


def test_a_stored_response_replays_its_tokens(server, engine):
    asked = {"return_token_ids": True, "include": INCLUDE}
    live = list(frames(post(server, RESPONSES, stream=True, **asked).iter_lines()))
    response = live[-1]["response"]
    url = f"{server.url}{RESPONSES}/{response['id']}"
    assert response["prompt_token_ids"] == engine.jobs[0].ids
    assert http.get(url).json() == response
    assert list(frames(http.get(f"{url}?stream=true&starting_after=7").iter_lines())) == live[8:]

    url = f"{server.url}{RESPONSES}/{post(server, RESPONSES, background=True, **asked).json()['id']}"
    eventually(lambda: http.get(url).json()["status"] == "completed")
    later = http.get(url).json()
    for name in ("prompt_token_ids", "token_ids", "sampled_mask", "logprobs"):
        assert later[name] == response[name]


def event_types(server, reply, headers=None):
    url = f"{server.url}/v1/streams/{reply.json()['id']}/events"
    return {event["type"] for event in frames(http.get(url, headers=headers).iter_lines())}


def test_a_streams_events_show_no_tokens_where_they_show_no_reasoning(server):
    assert "tokens" in event_types(server, post(server, CHAT, logprobs=True))
    reply = post(server, CHAT, logprobs=True, include_reasoning=False)
    assert event_types(server, reply) == {"content_chunk", "finished"}
    assert "tokens" in event_types(server, reply, {"x-api-key": "admin"})


@every_api
def test_a_client_that_leaves_reasoning_out_still_gets_every_id(sdks, path):
    assert rollout(sdks, path, False, include_reasoning=False).ids == encode(SCRIPTS["none"][0][0])


def test_reasoning_that_the_operator_hides_cant_be_read_from_tokens(engine):
    served = ServedModel(tiny_model(engine), options=Options(include_reasoning=False))
    with in_process(create_app(served)) as server:
        for path in LOGPROBS:
            assert refusal(post(server, path, return_token_ids=True), 400).startswith("return_token_ids: ")
        reply = post(server, CHAT, logprobs=True)
        assert event_types(server, reply) == {"content_chunk", "finished"}
    entries = reply.json()["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "Héllo."


def test_no_token_gets_past_a_step(engine):
    async def step(events):
        async for event in events:
            yield event

    served = ServedModel(tiny_model(engine), options=Options(tokens=True))
    with in_process(create_app(served, step=step)) as server:
        assert refusal(post(server, MESSAGES, return_token_ids=True), 400).startswith("return_token_ids: ")
        assert refusal(post(server, CHAT, logprobs=True), 400).startswith("logprobs: ")
        assert event_types(server, post(server, CHAT)) == {"reasoning_chunk", "content_chunk", "finished"}
