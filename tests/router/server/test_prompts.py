"""What a client sees of a prompt that is hard to render, to count or to check."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.router.prompts.test_renderer import PICKY
from tests.router.server.wire import CHAT, MESSAGES, RESPONSES, every_api, post, refusal
from tests.support.server import in_process
from thinkroute.router.engines import Model, UpstreamEngine
from thinkroute.router.server import create_app


def tools(path, schema, **more):
    if path == MESSAGES:
        return [{"name": "zoom", "input_schema": schema, **more}]
    function = {"name": "zoom", "parameters": schema, **more}
    return [{"type": "function", **({"function": function} if path == CHAT else function)}]


def test_a_fallback_is_named_in_a_header(tokenizer, upstream):
    model = Model(tokenizer, UpstreamEngine(upstream.url), dialect="hermes", chat_template=PICKY)
    with in_process(create_app(model)) as server:
        for path in (MESSAGES, RESPONSES, CHAT):
            for kind, named in (("string", None), (["string", "null"], "tools")):
                reply = post(server, path, tools=tools(path, {"properties": {"level": {"type": kind}}}))
                assert (reply.status_code, reply.headers.get("x-template-fallbacks")) == (200, named)


@every_api
def test_a_schema_that_cant_be_compiled_is_refused_before_the_engine_starts(server, upstream, path):
    schema = {"type": "object", "properties": {"level": {"type": "int"}}}
    message = refusal(post(server, path, tools=tools(path, schema, strict=True), stream=True), 400)
    assert "'zoom' can't be compiled at /properties/level/type" in message
    assert "output schema" in refusal(post(server, path, structured_outputs={"json": schema}), 400)
    assert upstream.requests == []


@pytest.mark.parametrize("path", [f"{MESSAGES}/count_tokens", f"{RESPONSES}/input_tokens"])
def test_a_count_is_true_or_marked_as_a_lower_bound(server, path):
    def count(words):
        text = "a" + " a" * words
        return post(server, path, text, input=text).json()

    empty = count(0)["input_tokens"]
    assert count(70_000).items() - {("object", "response.input_tokens")} == {("input_tokens", empty + 70_000)}
    far = count(300_000)
    assert (far["lower_bound"], far["estimated"]) == (True, True)
    assert 65_536 < far["input_tokens"] < 300_000


def test_slow_prompts_dont_hold_up_the_others_for_long(start_app, model, monkeypatch):
    finish, waiting = threading.Event(), threading.Semaphore(0)

    def prepare(request, usual=model.prepare):
        if request.messages[0].content == "Slow.":
            waiting.release()
            finish.wait(60)
        return usual(request)

    monkeypatch.setattr(model, "prepare", prepare)
    monkeypatch.setattr("thinkroute.router.server.http.intake._TURN_SECONDS", 0.05)
    server = start_app()
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(post, server, CHAT, "Slow.") for _ in range(3)]
        try:
            assert all(waiting.acquire(timeout=20) for _ in slow)
            assert post(server, CHAT).status_code == 200
        finally:
            finish.set()
        assert [reply.result().status_code for reply in slow] == [200] * 3
