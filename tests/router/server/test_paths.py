"""The many spellings of a path reach one route, and pass the same checks."""

from http.client import HTTPConnection

import httpx
import openai
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.router.server.wire import CHAT, MESSAGES, PATHS, RESPONSES, body, http, refusal
from tests.support.server import in_process
from thinkroute.router.server import ServedModel, create_app

KEY, ADMIN = {"x-api-key": "sesame"}, {"x-api-key": "boss"}


def spellings(path):
    bare = path.removeprefix("/v1")
    heads = ("", "/v1", "/v1/v1", "//v1", "/v1/", "/v1//v1/", "/%761", "/v1%2F")
    return [head + bare + tail for head in heads for tail in ("", "/", "//")] + [path.replace("/", "//")]


def status(server, target, headers, method="GET"):
    """The status for exactly this target, which httpx would tidy. The reply's body isn't awaited."""
    url = httpx.URL(server.url)
    client = HTTPConnection(url.host, url.port, timeout=30)
    try:
        client.request(method, url.path.rstrip("/") + target, headers=headers)
        return client.getresponse().status
    finally:
        client.close()


@pytest.fixture(params=["", "/llm", "/v1"], ids=lambda prefix: f"under {prefix or 'no prefix'}")
def guarded(request, model, upstream):
    app = create_app(model, api_keys=["sesame"], admin_key="boss")
    host = Starlette(routes=[Mount(request.param, app)], lifespan=app.lifespan) if request.param else app
    with in_process(host) as server:
        server.url += request.param
        yield server


def test_every_spelling_reaches_its_route(guarded):
    for path in PATHS:
        for spelt in spellings(path)[::4]:
            reply = http.post(guarded.url + spelt, json=body(path), headers=KEY)
            assert (reply.status_code, "Hello." in reply.text) == (200, True), spelt
    id = http.post(guarded.url + RESPONSES, json=body(RESPONSES), headers=KEY).json()["id"]
    paths = ("/v1/models", "/v1/models/smol", "/metrics", f"{RESPONSES}/{id}", f"/v1/streams/{id}/events")
    assert [one for path in paths for one in spellings(path) if status(guarded, one, KEY) != 200] == []
    assert {status(guarded, one, {}) for one in spellings("/health")} == {200}


def test_no_spelling_gets_round_a_key(guarded):
    for path in ("/v1/streams", "/v1/events"):
        for headers, expected in (({}, 401), (KEY, 403), (ADMIN, 200)):
            assert {status(guarded, one, headers) for one in spellings(path)} == {expected}
    for headers in ({}, ADMIN):
        assert {status(guarded, one, headers, "POST") for one in spellings(CHAT)} == {401}
    assert {status(guarded, one, {}) for one in spellings("/metrics")} == {401}


def test_dots_and_other_near_spellings_lead_nowhere(guarded):
    for target in ("/health/../v1/streams", "/v1/./streams", "/V1/streams", "/v1/streams;"):
        assert (status(guarded, target, {}), status(guarded, target, KEY)) == (401, 404), target
    # A pattern's `$` also matches before a final newline.
    assert status(guarded, "/v1/streams%0A", KEY) == 404
    assert status(guarded, "/v1/streams/../chat/completions", ADMIN, "POST") == 404


def test_a_whole_url_is_read_as_its_path(server):
    assert status(server, f"{server.url}/v1/models", {}) == 200


def test_a_models_name_keeps_its_slashes(model, upstream):
    names = ["/srv/smol/", "org/smol"]
    with in_process(create_app(ServedModel(model, "smol", names))) as server:
        client = openai.OpenAI(base_url=server.url, api_key="none")
        assert [client.models.retrieve(name).id for name in names] == names
        assert http.get(f"{server.url}/models/org/smol/").json()["id"] == "org/smol"


def test_an_error_has_the_shape_of_the_route_that_was_meant(server):
    assert http.post(f"{server.url}/messages/", json={}).json()["type"] == "error"
    assert "max_tokens" in refusal(
        http.post(server.url + MESSAGES + "/", json=body(MESSAGES, max_tokens=0)), 400
    )


@pytest.mark.parametrize("path", ["/v1/completions", "/completions/", "/v1/embeddings", "/tokenize"])
def test_the_engines_own_routes_say_whose_they_are(server, path):
    message = refusal(http.post(server.url + path, json={"model": "m", "prompt": "Hi"}), 404)
    assert f"POST {path}." in message and "stays the engine's" in message
    assert set(http.post(server.url + path, headers={"anthropic-version": "1"}).json()) == {"error"}
