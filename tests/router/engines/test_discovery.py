"""What an upstream engine learns at start, and how it reaches the upstream."""

import asyncio
import re
from base64 import b64encode
from contextlib import asynccontextmanager

import pytest

from tests.support.asking import until
from tests.support.upstream import Reply, Upstream, chunk
from thinkroute.router.engines import UpstreamEngine
from thinkroute.router.engines.pool import EnginePool
from thinkroute.router.engines.upstream import engine as upstream_module
from thinkroute.router.engines.upstream.discovery import PROBE_TEXT
from thinkroute.router.engines.upstream.engine import served_model
from thinkroute.router.models.engine import ModelProfile, TokenJob
from thinkroute.schemas import EngineError, EngineUnavailable, InvalidOptions, ModelNotLoaded, PromptTooLong

pytestmark = pytest.mark.anyio

JOB = TokenJob(ids=[1, 2, 3], max_tokens=9)


def card(id, length=None, **fields):
    return {"id": id, "max_model_len": length, **fields}


@asynccontextmanager
async def matched(upstream, tokenizer=None, name="org/Smol-3B", **settings):
    async with UpstreamEngine(upstream.url, **settings) as engine:
        await engine.match(ModelProfile(name=name, tokenizer=tokenizer))
        yield engine


async def run(engine, job=JOB):
    async with engine.generate(job) as items:
        return [item async for item in items]


@pytest.mark.parametrize(
    ("cards", "given", "used", "length"),
    [
        ([card("a", 10), card("org/Smol-3B", 20)], None, "org/Smol-3B", 20),
        ([card("a", 10), card("b", 20, root="/models/smol-3b")], None, "b", 20),
        ([card("a", 10), card("x/Smol-3B-GGUF", meta={"n_ctx": 20})], None, "x/Smol-3B-GGUF", 20),
        ([card("a", 10), card("org/Smol-3B")], None, "org/Smol-3B", None),
        ([card("a", 10, root="r"), card("b", 10, root="r")], None, "a", 10),
        ([card("lora", parent="a"), card("a", 10)], None, "a", 10),
        ([card("a", 10), card("lora", parent="a")], "lora", "lora", 10),
        ([card("a", 10), card("b", 20)], "b", "b", 20),
        ([card("a", 10)], "other", "other", 10),
        ([], None, "org/Smol-3B", None),
    ],
)
async def test_the_right_models_limit_is_used(cards, given, used, length):
    with Upstream(cards=cards) as upstream:
        async with matched(upstream, model=given) as engine:
            await run(engine)
    assert (upstream.requests[0]["model"], engine.context_length) == (used, length)


@pytest.mark.parametrize("settings", [{}, {"model": "other"}, {"protocol": "chat"}])
async def test_none_of_several_models_is_guessed_at(settings):
    with (
        Upstream(cards=[card("a"), card("b")]) as upstream,
        pytest.raises(ModelNotLoaded, match="serves a, b"),
    ):
        async with matched(upstream, **settings):
            pass


async def test_nor_is_one_when_the_upstream_comes_up_later():
    with Upstream(cards=503) as upstream:
        async with matched(upstream) as engine:
            upstream.cards = [card("a"), card("b")]
            with pytest.raises(EngineError, match="serves a, b"):
                await run(engine)
    assert upstream.requests == []


@pytest.mark.parametrize(
    ("cards", "ids", "cause"),
    [([card("m")], [1, 2], "doesn't match"), ([card("new")], None, r"serves new\. It served m before")],
)
async def test_an_idle_upstream_that_was_restarted_with_another_model_gets_no_prompt(
    tokenizer, cards, ids, cause
):
    right = {"tokens": tokenizer.encode(PROBE_TEXT + tokenizer.eos_token)}
    with Upstream(cards=[card("m", 99)], routes={"/tokenize": right}) as upstream:
        async with matched(upstream, tokenizer) as engine:
            await run(engine)
            upstream.cards, upstream.routes["/tokenize"] = cards, {"tokens": ids or right["tokens"]}
            await asyncio.sleep(upstream_module.RESTART_SECONDS + 0.05)
            with pytest.raises(EngineError, match=cause):
                await run(engine)
            assert len(upstream.requests) == 1
            upstream.cards, upstream.routes["/tokenize"] = [card("m", 50)], right
            await run(engine)
            assert engine.context_length == 50


async def test_a_pool_learns_a_new_context_without_any_job(monkeypatch):
    monkeypatch.setattr(upstream_module, "RELIST_SECONDS", 0.01)
    with Upstream(cards=[card("m", 99, owned_by="llamacpp")]) as upstream:
        async with EnginePool([UpstreamEngine(upstream.url)]) as pool:
            upstream.cards = [card("m", 200, owned_by="llamacpp")]
            await until(lambda: pool.context_length == 200)


@pytest.mark.parametrize("key", ["x", "maximum", "topsecret1"])
async def test_a_key_is_hidden_only_after_the_error_has_been_read(key):
    shown = "Invalid key [key] in context"
    with Upstream() as upstream:
        too_long = Reply(status=400, error="This model's maximum context length is 2 tokens.")
        upstream.script(too_long, Reply(status=500, error=shown.replace("[key]", key)))
        async with UpstreamEngine(upstream.url, api_key=key) as engine:
            with pytest.raises(PromptTooLong):
                await run(engine)
            with pytest.raises(EngineError, match=re.escape(shown)):
                await run(engine)


@pytest.mark.parametrize(("owner", "sent"), [("vllm", "sql"), ("sglang", "base:sql")])
async def test_an_adapter_is_reached_by_its_name_once_the_upstream_lists_it(monkeypatch, owner, sent):
    monkeypatch.setattr(upstream_module, "RELIST_SECONDS", 0.01)
    with Upstream(cards=[card("base", owned_by=owner)]) as upstream:
        async with matched(upstream) as engine:
            upstream.cards += [card("sql", parent="base"), card("foreign", parent="another")]
            await until(lambda: engine.adapters == ("sql",))
            for name in ("sql", "foreign"):
                await run(engine, TokenJob(ids=[1], max_tokens=9, model=name))
    assert [body["model"] for body in upstream.requests] == [sent, "base"]


@pytest.mark.parametrize("fault", ["size", "other words", "unknown ids", "no end token"])
async def test_another_tokenizer_is_caught_at_start(tokenizer, fault):
    right = tokenizer.encode(PROBE_TEXT + tokenizer.eos_token)
    spelled = [*right[:-1], *(id for letter in tokenizer.eos_token for id in tokenizer.encode(letter))]
    wrong = {"other words": [id + 1 for id in right], "unknown ids": [10**6], "no end token": spelled}
    cards = [card("m", meta={"n_vocab": 49152 if fault == "size" else None})]
    with (
        Upstream(cards=cards, routes={"/tokenize": {"tokens": wrong.get(fault, right)}}) as upstream,
        pytest.raises(ModelNotLoaded, match="tokenizer of org/Smol-3B doesn't match the upstream's model m"),
    ):
        async with matched(upstream, tokenizer):
            pass


async def test_padding_a_first_token_and_other_cuts_are_no_mismatch(tokenizer):
    ids = [128000, *(id for letter in PROBE_TEXT for id in tokenizer.encode(letter)), tokenizer.eos_token_id]
    cards = [card("m", meta={"n_vocab": len(tokenizer) + 512})]
    with Upstream(cards=cards, routes={"/tokenize": {"tokens": ids}}) as upstream:
        async with matched(upstream, tokenizer) as engine:
            assert (await run(engine))[-1].reason == "stop"


async def test_an_upstream_that_comes_back_with_another_model_gets_no_prompt(tokenizer):
    with Upstream(cards=[card("m", 99)]) as upstream:
        upstream.script(Reply("Hi", then="die"))
        async with matched(upstream, tokenizer) as engine:
            with pytest.raises(EngineError, match="ended before"):
                await run(engine)
            upstream.cards = [card("m", meta={"n_vocab": 1000})]
            with pytest.raises(EngineError, match="doesn't match"):
                await run(engine)
    assert len(upstream.requests) == 1


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_list_that_fails_is_asked_for_again_and_erases_nothing(status):
    with Upstream(cards=status) as upstream:
        upstream.script("Hi", Reply(status=503, error="Loading model"), "Hi")
        async with matched(upstream) as engine:
            upstream.cards = [card("m", 99)]
            await run(engine)
            upstream.cards = status
            with pytest.raises(EngineUnavailable):
                await run(engine)
            await run(engine)
    assert ([body["model"] for body in upstream.requests], engine.context_length) == (["m"] * 3, 99)


async def test_ollama_is_sent_to_the_chat_protocol(tokenizer):
    with (
        Upstream(routes={"/api/version": {"version": "0.13.0"}}) as upstream,
        pytest.raises(ModelNotLoaded, match="--upstream-protocol chat"),
    ):
        async with matched(upstream, tokenizer):
            pass


@pytest.mark.parametrize(
    ("owner", "routes", "in_files", "sees"),
    [
        ("vllm", {}, True, True),
        ("vllm", {}, False, False),
        ("llamacpp", {"/props": {"modalities": {"vision": False}}}, True, False),
        ("sglang", {"/model_info": {"tokenizer_path": "", "has_image_understanding": True}}, False, True),
    ],
)
async def test_the_upstreams_word_on_images_wins_over_the_models_files(owner, routes, in_files, sees):
    with Upstream(cards=[card("m", owned_by=owner)], routes=routes) as upstream:
        async with UpstreamEngine(upstream.url) as engine:
            await engine.match(ModelProfile(name="m", tokenizer=None, sees=in_files))
    assert engine.images == sees


async def test_the_served_model_is_found_only_where_there_is_one():
    info = {"/model_info": {"tokenizer_path": "/models/sgl"}}
    with Upstream(cards=[card("m", root="org/real"), card("lora", parent="m")], routes=info) as upstream:
        assert await served_model(upstream.url) == "org/real"
        upstream.cards = [card("m", root="m", owned_by="sglang")]
        assert await served_model(upstream.url) == "/models/sgl"
        upstream.cards = [card("a"), card("b")]
        assert await served_model(upstream.url, model="b") == "b"
        with pytest.raises(ModelNotLoaded, match=r"--model\. The upstream serves a, b"):
            await served_model(upstream.url)
    with pytest.raises(ModelNotLoaded, match="start the upstream"):
        await served_model(upstream.url)


@asynccontextmanager
async def listener():
    """A server that keeps each request's head, and answers every POST with one word. It forwards nothing."""
    heads = []

    async def answer(reader, writer):
        heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
        if head.startswith("POST"):
            await reader.readexactly(int(head.split("Content-Length: ")[1].split()[0]))
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + chunk("Hi", finish="stop"))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


async def test_credentials_and_the_query_go_with_every_request():
    async with (
        listener() as (host, heads),
        UpstreamEngine(f"http://me:p%40ss@{host}/api/v1/?key=a%2Fb&v=1") as engine,
    ):
        await run(
            engine, TokenJob(ids=[1], max_tokens=1, conversation="c1", headers={"traceparent": "00-ab-cd-01"})
        )
    assert {head.split()[1].replace("%2F", "/") for head in heads} == {
        "/api/v1/models?key=a/b&v=1",
        "/api/v1/completions?key=a/b&v=1",
    }
    assert all(f"Authorization: Basic {b64encode(b'me:p@ss').decode()}\r\n" in head for head in heads)
    assert "traceparent: 00-ab-cd-01\r\n" in heads[-1]
    assert "X-Session-ID: c1\r\n" in heads[-1]
    assert engine.url == f"http://{host}/api/v1"


async def test_no_credential_of_the_url_is_shown(upstream):
    upstream.script(Reply(status=500, error="hunter2 and topsecret1 on /v1"))
    async with UpstreamEngine(upstream.url.replace("//", "//me:hunter2@") + "?key=topsecret1&v=1") as engine:
        with pytest.raises(EngineError, match=r"\[key\] and \[key\] on /v1"):
            await run(engine)


def test_credentials_and_a_key_together_are_refused():
    with pytest.raises(InvalidOptions, match="one Authorization header"):
        UpstreamEngine("http://me:pw@127.0.0.1:8001/v1", api_key="key")


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
async def test_proxy_variables_are_obeyed(monkeypatch, variable):
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    async with listener() as (proxy, proxied), listener() as (host, direct):
        monkeypatch.setenv(variable, f"http://u:p@{proxy}")
        async with UpstreamEngine(f"http://{host}", api_key="key") as engine:
            await run(engine)
        assert (proxied[-1].split()[1], direct) == (f"http://{host}/v1/completions", [])
        assert "Proxy-Authorization: Basic dTpw\r\n" in proxied[-1]
        assert "\nAuthorization: Bearer key\r\n" in proxied[-1]
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        proxied.clear()
        async with UpstreamEngine(f"http://{host}") as engine:
            await run(engine)
        assert (proxied, direct[-1].split()[1]) == ([], "/v1/completions")
