"""What every route shares: request ids, ignored fields, compressed bodies and upgrade requests."""

import gzip
import json
import socket
import tracemalloc
import zlib

import httpx
import pytest

from tests.router.server.wire import (
    CHAT,
    MESSAGES,
    RESPONSES,
    body,
    claude,
    every_api,
    gpt,
    http,
    post,
    refusal,
)
from tests.support.server import eventually
from thinkroute.router.server import Settings
from thinkroute.router.server.http.compression import MAX_FRAMES, expand, zstd

COMPRESS = {"gzip": gzip.compress, "zstd": zstd.compress, "deflate": zlib.compress}
every_encoding = pytest.mark.parametrize("encoding", COMPRESS)


def send(server, data, encoding, path=CHAT):
    return http.post(server.url + path, content=data, headers={"content-encoding": encoding})


def test_every_reply_has_a_request_id_of_its_own(server):
    replies = [post(server, CHAT), post(server, MESSAGES, stream=True), post(server, CHAT, messages=5)]
    replies += [http.get(server.url + path) for path in ("/health", "/metrics", "/nowhere", "/v1/models")]
    assert len({reply.headers["x-request-id"] for reply in replies}) == len(replies)
    assert all(reply.headers["request-id"] == reply.headers["x-request-id"] for reply in replies)


def test_both_sdks_find_the_request_id_that_the_log_has(server):
    ours = claude(server).messages.create(**body(MESSAGES, max_tokens=99))
    theirs = gpt(server).responses.create(model="m", input="Hi")
    for reply in (ours, theirs):
        eventually(lambda reply=reply: reply._request_id in server.log())


@pytest.mark.parametrize(("sent", "kept"), [("lb-7f3a:2", True), ("a b", False), ("x" * 129, False)])
def test_a_request_id_from_a_proxy_is_kept_if_it_is_plain(server, sent, kept):
    assert (post(server, CHAT, headers={"x-request-id": sent}).headers["x-request-id"] == sent) is kept


@every_api
@pytest.mark.parametrize("stream", [True, False])
def test_a_field_that_nothing_honours_is_named_in_a_header_and_the_log(server, path, stream):
    assert "x-ignored-fields" not in post(server, path, stream=stream).headers
    reply = post(server, path, stream=stream, mirostat=2)
    assert (reply.status_code, reply.headers["x-ignored-fields"]) == (200, "mirostat")
    logged = {line["id"]: line["fields"] for line in server.lines("fields ignored")}
    assert logged[reply.headers["x-stream-id"]] == ["mirostat"]


def test_a_fields_name_cannot_forge_or_flood_a_header(server):
    reply = post(server, CHAT, **{"a, b\r\nset-cookie: é": 1})
    assert reply.headers["x-ignored-fields"] == "a%2C%20b%0D%0Aset-cookie:%20%C3%A9"
    flood = post(server, CHAT, **{f"{n}{'😀' * 60}": 1 for n in range(100)}).headers["x-ignored-fields"]
    assert len(flood) < 1100
    assert flood.endswith(", ...")


@every_api
@every_encoding
def test_a_compressed_body_gives_the_same_prompt(server, upstream, path, encoding):
    data = json.dumps(body(path, "Zażółć " * 500)).encode()
    assert send(server, COMPRESS[encoding](data), encoding.upper(), path).status_code == 200
    assert upstream.prompt().count("Zażółć") == 500


@every_encoding
def test_a_body_in_several_frames_is_read_whole(encoding):
    parts = [bytes(range(256)) * 700, b"", b"the end"]
    assert expand(b"".join(map(COMPRESS[encoding], parts)), encoding, 10**6) == b"".join(parts)


@every_encoding
def test_the_size_limit_applies_to_what_a_body_expands_to(start_app, encoding):
    server = start_app(settings=Settings(max_request_bytes=60_000))
    data = json.dumps(body(CHAT)).encode().ljust(60_000)
    assert send(server, COMPRESS[encoding](data), encoding).status_code == 200
    assert "--max-request-bytes" in refusal(send(server, COMPRESS[encoding](data + b" "), encoding), 413)


@every_encoding
def test_a_body_is_expanded_no_further_than_the_limit(encoding):
    bomb = COMPRESS[encoding](bytes(20_000_000)) * 500
    tracemalloc.start()
    size, peak = len(expand(bomb, encoding, 100_000)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 100_000
    assert peak < 2_000_000


@every_encoding
def test_damaged_compression_is_named(server, encoding):
    plain = json.dumps(body(CHAT)).encode()
    packed = COMPRESS[encoding](plain)
    assert f"isn't valid {encoding}" in refusal(send(server, plain, encoding), 400)
    assert f"isn't valid {encoding}" in refusal(send(server, packed + b"trailing words", encoding), 400)
    assert "middle" in refusal(send(server, packed[:-3], encoding), 400)
    assert "frames" in refusal(send(server, COMPRESS[encoding](b"") * (MAX_FRAMES + 1), encoding), 413)


def test_a_websocket_upgrade_is_a_426(server):
    upgrade = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    assert "WebSocket" in refusal(http.get(server.url + RESPONSES, headers=upgrade), 426)


def test_a_body_that_is_joined_in_a_thread_is_read_whole(server):
    assert post(server, CHAT, user="a" * 5_000_000).status_code == 200


def test_headers_without_end_are_cut_off_and_long_ones_are_not(shared_server, upstream):
    server = shared_server  # It logs a warning, which the `server` fixture doesn't allow.
    assert post(server, CHAT, "word " * 20_000, headers={"cookie": "x" * 50_000}).status_code == 200
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nx-long: ")
        with pytest.raises(ConnectionError):
            for _ in range(500):
                client.sendall(b"x" * 100_000)
