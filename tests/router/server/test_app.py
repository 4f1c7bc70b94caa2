"""`create_app` inside a host's own application: mounted, wrapped, with a step, and with CORS."""

import anyio
import httpx
import pytest
from fastapi import FastAPI
from starlette.middleware.gzip import GZipMiddleware
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.router.server.wire import (
    CALL,
    CHAT,
    MESSAGES,
    RESPONSES,
    SCHEMA,
    STALLS,
    answer,
    body,
    claude,
    every_api,
    gpt,
    http,
    post,
    read_until,
    refusal,
    streamed_or_not,
    streaming,
)
from tests.support.server import eventually, in_process
from tests.support.upstream import Reply
from thinkroute.router.server import Settings, create_app
from thinkroute.schemas import ContentChunk, Finished, InvalidOptions, ToolCall

KEY = {"x-api-key": "sesame"}


def test_a_host_mounts_the_app_under_a_prefix(model, upstream):
    app = create_app(model, api_keys=["sesame"], admin_key="boss")
    host = FastAPI(lifespan=app.lifespan)
    host.get("/mine")(lambda: "the host's")
    host.mount("/messages/llm", app)
    with in_process(host) as server:
        assert http.get(f"{server.url}/mine").json() == "the host's"
        server.url += "/messages/llm"
        assert gpt(server, "sesame").responses.create(model="m", input="Hi").output_text == "Hello."
        assert http.get(f"{server.url}/health").status_code == 200
        assert set(http.get(f"{server.url}/v1/models").json()) == {"error"}
        assert http.get(f"{server.url}/v1/streams", headers=KEY).status_code == 403
        with pytest.raises(InvalidStatus, match="426"):
            connect(server.url.replace("http", "ws") + RESPONSES, additional_headers=KEY, proxy=None)


def test_a_host_that_never_starts_the_app_is_told_how(model):
    host = FastAPI()
    host.mount("/", create_app(model))
    with in_process(host) as server:
        assert "app.lifespan" in refusal(post(server, CHAT), 503)


def test_middleware_wraps_the_app(model, upstream):
    with in_process(GZipMiddleware(create_app(model), minimum_size=1)) as server:
        reply = post(server, CHAT)
    assert reply.headers["content-encoding"] == "gzip"
    assert reply.json()["choices"][0]["message"]["content"] == "Hello."


def test_a_host_watches_the_router_and_its_own_error_comes_out_as_it_is(model, upstream):
    async def host():
        async with create_app(model) as app, httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            watch = app.router.watch(types=(Finished,))
            reply = await client.post(f"http://app{CHAT}", json=body(CHAT))
            envelope = await anext(watch)
            assert envelope.stream_id == reply.json()["id"]
            assert envelope.labels == {"model": "smol", "request_id": reply.headers["x-request-id"]}
            raise LookupError

    with pytest.raises(LookupError):
        anyio.run(host)


def test_stopping_the_app_ends_and_records_a_background_response(model, upstream, tmp_path):
    upstream.script(STALLS)
    with in_process(create_app(model, settings=Settings(record=tmp_path))) as server:
        id = post(server, RESPONSES, background=True).json()["id"]
        eventually(lambda: upstream.active)
    assert "cancelled" in (tmp_path / f"{id}.jsonl").read_text()
    eventually(lambda: upstream.disconnects)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"settings": Settings(keep_alive=0)}, "keep_alive"),
        ({"settings": Settings(max_request_bytes="1 MB")}, "max_request_bytes"),
        ({"settings": Settings(cors_origin="example.com")}, "example.com"),
        ({"api_keys": [" "]}, "empty"),
        ({"api_keys": {"a": "same", "b": "same\n"}}, "same key"),
        ({"admin_key": ""}, "empty"),
        ({"default_model": "large"}, "smol"),
    ],
)
def test_a_bad_argument_is_named(model, options, cause):
    with pytest.raises(InvalidOptions, match=cause):
        create_app(model, **options)


async def moderate(events):
    async for event in events:
        if isinstance(event, ContentChunk) and "forbidden" in event.text:
            yield Finished(reason="cancelled", cause="filtered")
        yield event


@every_api
@streamed_or_not
def test_what_a_step_holds_back_reaches_nobody(start_app, upstream, path, stream):
    server = start_app(step=moderate, admin_key="boss")
    upstream.script(Reply(["<think>Hm.</think>", "Fine", " forbidden", " words"], then="stall"))
    with http.stream("GET", f"{server.url}/v1/events", headers={"x-api-key": "boss"}) as watching:
        reply = post(server, path, stream=stream)
        watched = []
        for line in watching.iter_lines():
            watched.append(line)
            if line.startswith("data") and "finished" in line:
                break

    id = reply.headers["x-stream-id"]
    copies = [reply.text, "".join(watched), http.get(f"{server.url}/v1/streams/{id}/events").text]
    if path == RESPONSES:
        copies.append(http.get(f"{server.url}{RESPONSES}/{id}").text)
    assert [("Fine" in text, "forbidden" in text) for text in copies] == [(True, False)] * len(copies)
    assert ("refusal" if path == MESSAGES else "content_filter") in reply.text
    eventually(lambda: upstream.disconnects)


def test_a_step_that_passes_everything_changes_no_reply_and_no_count(start_app, upstream, tokenizer):
    server = start_app(step=moderate)
    upstream.script(CALL)
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    with claude(server).messages.stream(**body(MESSAGES), tools=tools) as events:
        message = events.get_final_message()

    thought, text, call = message.content
    assert (thought.thinking, text.text, call.input) == ("Look it up.", "On it.", {"city": "Oslo"})
    assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", len(tokenizer.encode(CALL)))
    metrics = server.metrics()
    assert metrics["thinkroute_streams_ended_total{reason=stop}"] == 1
    assert metrics["thinkroute_tool_calls_total{status=ok}"] == 1
    assert metrics["thinkroute_tokens_total{kind=output}"] == message.usage.output_tokens


def test_a_step_that_drops_the_ending_does_not_hide_a_cut(start_app, upstream):
    async def only_text(events):
        async for event in events:
            if not isinstance(event, Finished | ToolCall):
                yield event

    upstream.script("<think>Hm.</think>" + "word " * 50)
    reply = post(start_app(step=only_text), CHAT, max_tokens=20).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 20)


def test_a_step_that_raises_fails_its_reply_and_stops_the_engine(start_app, upstream):
    async def broken(events):
        yield await anext(events)
        raise RuntimeError("a secret")

    upstream.script(STALLS)
    assert "secret" not in refusal(post(start_app(step=broken), CHAT), 502)
    eventually(lambda: upstream.disconnects)


def test_behind_a_step_a_refusal_keeps_its_status_and_a_disconnect_stops_the_engine(start_app, upstream):
    server = start_app(step=moderate)
    upstream.script(Reply(status=429), STALLS)
    assert post(server, CHAT, stream=True).status_code == 429
    with streaming(server, CHAT) as (_, events):
        assert answer(read_until(events, "So far")) == "So far"
    eventually(lambda: upstream.disconnects)


def preflight(server, origin):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key,x-other"}
    return http.options(server.url + MESSAGES, headers={"origin": origin, **asks})


def test_cors_lets_in_only_the_origins_that_were_named(start_app):
    server = start_app(api_keys=["sesame"], settings=Settings(cors_origin=["https://App.example/"]))
    allowed = preflight(server, "https://app.example")
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (
        200,
        "https://app.example",
    )
    assert "x-api-key" in allowed.headers["access-control-allow-headers"]
    assert "x-request-id" in allowed.headers
    assert "access-control-allow-origin" not in preflight(server, "https://other.example").headers
    for key, status in (("sesame", 200), ("wrong", 401)):
        reply = post(
            server, MESSAGES, headers={"origin": "https://app.example", "x-api-key": key}, stream=True
        )
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
            status,
            "https://app.example",
        )
        assert "x-stream-id" in reply.headers["access-control-expose-headers"]


def test_cors_is_off_by_default(server):
    assert "access-control-allow-origin" not in preflight(server, "https://app.example").headers
    assert (
        "access-control-allow-origin"
        not in post(server, CHAT, headers={"origin": "https://a.example"}).headers
    )
