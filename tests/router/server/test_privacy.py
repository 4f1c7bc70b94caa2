"""What web pages, other keys and the log can learn, with default settings."""

from contextlib import contextmanager

import pytest
from structlog.testing import capture_logs

from tests.router.server.wire import CHAT, every_api, frames, post, refusal
from tests.support.server import http, in_process, launch, serve
from tests.support.upstream import Reply, Upstream
from thinkroute import Model, UpstreamEngine, create_app
from thinkroute.router.engines.pool import EnginePool
from thinkroute.router.server import Settings

KEYS = {"alice": "a", "bob": "b"}
ALICE, BOB, ADMIN = ({"x-api-key": key} for key in ("a", "b", "admin"))


@every_api
@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"origin": "https://evil.example", "content-type": "text/plain"}, "--cors-origin"),
        ({"origin": "null"}, "--cors-origin"),
        ({"origin": "http://127.0.0.1:1"}, "--cors-origin"),
        ({"host": "evil.example:8000", "origin": "http://evil.example:8000"}, "--allowed-host"),
        ({"host": "127.0.0.1.evil.example"}, "--allowed-host"),
        ({"host": "evil.example/.localhost"}, "--allowed-host"),
    ],
)
def test_a_foreign_page_cant_use_a_keyless_server(server, upstream, path, headers, flag):
    assert flag in refusal(post(server, path, headers=headers), 403)
    assert upstream.requests == []


def test_local_names_our_own_origin_and_those_that_were_allowed_pass(start_app):
    server = start_app(settings=Settings(allowed_host="LLM.example", cors_origin="https://app.example"))
    hosts = [{"host": name} for name in ("localhost:1", "[::1]:1", "a.localhost", "llm.example.:443")]
    for headers in [*hosts, {"origin": server.url}, {"origin": "https://app.example"}]:
        assert post(server, CHAT, headers=headers).status_code == 200, headers


def test_a_key_is_enough_from_anywhere(start_app):
    headers = ALICE | {"host": "llm.example", "origin": "https://app.example"}
    assert post(start_app(api_keys=KEYS), CHAT, headers=headers).status_code == 200


def test_a_keyless_server_on_another_address_doesnt_start(upstream):
    """It is refused before it listens."""
    with launch("--upstream", upstream.url, "--host", "0.0.0.0") as server:
        assert server.process.wait(60) != 0
        assert "--no-api-key" in server.log()


@every_api
def test_each_key_has_a_salt_that_no_other_can_send(start_app, upstream, path):
    server = start_app(api_keys=KEYS)

    def salt(key, **more):
        assert "x-ignored-fields" not in post(server, path, headers=key, **more).raise_for_status().headers
        return upstream.requests[-1]["cache_salt"]

    own = salt(ALICE)
    assert salt(ALICE) == own
    assert (
        len(
            {
                own,
                salt(BOB),
                salt(BOB, cache_salt=own),
                salt(ALICE, cache_salt="x"),
                salt(BOB, cache_salt="x"),
            }
        )
        == 5
    )


def test_the_flag_shares_the_cache(upstream):
    with serve("--upstream", upstream.url, "--api-key", "a", "--share-prefix-cache") as server:
        post(server, CHAT, headers=ALICE)
        post(server, CHAT, headers=ALICE, cache_salt="x")
    assert [body.get("cache_salt") for body in upstream.requests] == [None, "x"]


@contextmanager
def serving(tokenizer, engine, **options):
    with in_process(create_app(Model(tokenizer, engine, name="m", dialect="qwen3"), **options)) as server:
        yield server


@pytest.mark.parametrize("owner", ["llamacpp", "a server that refuses the field"])
def test_where_caches_cant_be_kept_apart_no_hit_is_shown_and_a_clients_salt_is_refused(tokenizer, owner):
    with Upstream(tokenizer, cards=[{"id": "m", "owned_by": owner}]) as upstream:
        refused = Reply(status=400, error="Unknown field cache_salt")
        upstream.respond = lambda body: refused if "cache_salt" in body else Reply("Hi", cached=3)
        with serving(tokenizer, UpstreamEngine(upstream.url), api_keys=KEYS) as server:
            usage = post(server, CHAT, headers=ALICE).json()["usage"]
            assert usage["prompt_tokens_details"] == {"cached_tokens": 0}
            assert "cache_salt" in refusal(post(server, CHAT, headers=ALICE, cache_salt="x"), 400)


def test_a_key_reads_only_its_own_usage(start_app):
    server = start_app(api_keys=KEYS, admin_key="admin")
    post(server, CHAT, headers=ALICE)
    seen = [http.get(f"{server.url}/metrics", headers=key).text for key in (ALICE, BOB, ADMIN)]
    assert [("alice" in text, "bob" in text) for text in seen] == [(True, False), (False, True), (True, True)]
    assert ['upstream="http' in text for text in seen] == [False, False, True]


def test_a_server_without_keys_shows_its_upstreams_state(start_app, upstream):
    assert start_app().metrics()[f"thinkroute_upstream_up{{upstream={upstream.url}}}"] == 1


@every_api
def test_hidden_reasoning_is_only_the_operators_to_read(start_app, path):
    server = start_app(api_keys=KEYS, admin_key="admin")
    reply = post(server, path, headers=ALICE, include_reasoning=False)
    url = f"{server.url}/v1/streams/{reply.json()['id']}/events"
    own, operators = (
        [one["type"] for one in frames(http.get(url, headers=key).iter_lines())] for key in (ALICE, ADMIN)
    )
    assert "Hm" not in reply.text
    assert own == [kind for kind in operators if kind != "reasoning_chunk"] != operators


def test_an_upstreams_words_stay_out_of_the_log(tokenizer, upstream):
    upstream.script(Reply(status=500, error="Failed on: my secret plan"))
    with capture_logs() as lines, serving(tokenizer, EnginePool([UpstreamEngine(upstream.url)])) as server:
        assert "secret plan" in refusal(post(server, CHAT), 502)
    assert "upstream passed over" in [line["event"] for line in lines]
    assert "secret" not in str(lines)
