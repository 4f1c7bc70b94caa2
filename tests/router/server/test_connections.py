"""What happens on one connection: offers of HTTP/2, pipelined requests and broken HTTP."""

import asyncio
import json
import re
import socket
from http.client import HTTPConnection

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from tests.router.server.wire import CHAT, STALLS, body, http, refusal, streamed_or_not
from tests.support.server import eventually, in_process
from tests.support.upstream import Reply
from thinkroute.router.server.http import connection
from thinkroute.router.server.http.connection import MAX_PIPELINED_BYTES, limited_protocol, watched

H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
sized_or_chunked = pytest.mark.parametrize(
    "framed", [bytes, lambda data: iter([data[:9], data[9:]])], ids=["sized", "chunked"]
)


def opened(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30)


def request(text="Hi", *headers, **more):
    data = json.dumps(body(CHAT, text, **more))
    lines = [f"POST {CHAT} HTTP/1.1", "Host: localhost", f"Content-Length: {len(data)}", *headers, "", data]
    return "\r\n".join(lines).encode()


def until_closed(client):
    with client.makefile("rb") as replies:
        return replies.read()


def statuses(replies):
    return re.findall(rb"HTTP/1.1 (\d+)", replies)


@sized_or_chunked
def test_an_offer_of_http_2_is_passed_over_on_a_kept_connection(server, upstream, framed):
    client, sockets = HTTPConnection("127.0.0.1", httpx.URL(server.url).port, timeout=30), set()
    for path, stream, status in [(CHAT, False, 200), ("/nowhere", False, 404), (CHAT, True, 200)] * 2:
        client.request("POST", path, framed(json.dumps(body(CHAT, stream=stream)).encode()), H2C)
        sockets.add(client.sock)
        reply = client.getresponse()
        assert (reply.status, b"Hello" in reply.read()) == (status, status == 200)
    client.close()
    assert len(sockets) == 1


def test_a_body_in_tiny_chunks_is_parsed_in_slices_and_arrives_whole(monkeypatch):
    parsed, parse = [], H11Protocol.data_received
    monkeypatch.setattr(
        H11Protocol, "data_received", lambda self, data: parsed.append(data) or parse(self, data)
    )

    async def echo(request):
        return Response(await request.body())

    app, text = Starlette(routes=[Route(CHAT, echo, methods=["POST"])]), bytes(range(256)) * 40
    chunked = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    chunked += b"".join(b"1\r\n%c\r\n" % byte for byte in text) + b"0\r\n\r\n"
    with in_process(watched(app), http=limited_protocol(30, set())) as server, opened(server) as client:
        client.sendall(chunked * 2 + request("Hi", "Connection: close"))
        replies = until_closed(client)
    assert (statuses(replies), replies.count(text)) == ([b"200"] * 3, 2)
    assert max(data.count(b"\n") for data in parsed) < 1000


def test_an_offer_with_no_body_is_not_blamed_for_it(server):
    assert "not valid JSON" in refusal(http.post(server.url + CHAT, headers=H2C), 400)


def test_a_host_whose_parser_drops_the_body_is_told_the_remedy(start_app):
    # The host closes the connection if the body comes apart from the headers, so they go in one piece.
    with opened(start_app()) as client:
        client.sendall(request("Hi", "Connection: Upgrade, close", "Upgrade: h2c"))
        reply = until_closed(client)
    assert statuses(reply) == [b"400"]
    assert b"--http h11" in reply


@streamed_or_not
@pytest.mark.parametrize("padding", [0, 3 * MAX_PIPELINED_BYTES], ids=["small", "large"])
@pytest.mark.parametrize("together", [True, False], ids=["together", "later"])
def test_a_disconnect_behind_a_pipelined_request_stops_the_engine(
    server, upstream, stream, padding, together
):
    upstream.script(STALLS)
    first, second = request(stream=stream), request(user="x" * padding)
    with opened(server) as client:
        client.sendall(first + second * together)
        eventually(lambda: upstream.active)
        client.sendall(second)
        # Unlike a close, this gives the server no failed write to notice.
        client.shutdown(socket.SHUT_WR)
        eventually(lambda: upstream.disconnects)
    assert len(upstream.requests) == 1


def test_pipelined_requests_are_answered_in_order(server, upstream):
    upstream.script(Reply(["First", "."], delay=0.1), "Second", "Third")
    second = request(stream=True)
    with opened(server) as client:
        client.sendall(request() + second[:30])
        eventually(lambda: upstream.requests)
        client.sendall(second[30:] + request("Hi", "Connection: close"))
        replies = until_closed(client)
    assert statuses(replies) == [b"200"] * 3
    assert re.findall(rb"First|Second|Third", replies) == [b"First", b"Second", b"Third"]


def test_a_client_that_pipelines_too_much_gets_its_reply_and_is_then_closed(monkeypatch):
    monkeypatch.setattr(connection, "MAX_PIPELINED_BYTES", 10)
    asked, released = [], asyncio.Event()

    async def slow(request):
        asked.append(await request.body())
        await released.wait()
        return Response("Done.")

    async def release(request):
        released.set()
        return Response()

    app = Starlette(routes=[Route(CHAT, slow, methods=["POST"]), Route("/release", release)])
    with in_process(watched(app), http=limited_protocol(30, set())) as server, opened(server) as client:
        client.sendall(request())
        eventually(lambda: asked)
        client.sendall(request())
        http.get(f"{server.url}/release")
        assert until_closed(client).endswith(b"Done.")
    assert len(asked) == 1


def test_broken_http_after_a_refusal_only_closes_the_connection(shared_server):
    seen = len(shared_server.lines())
    with opened(shared_server) as client:
        client.sendall(b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n")
        begun = client.recv(12)
        client.sendall(b"no chunk\r\n")
        assert statuses(begun + until_closed(client)) == [b"404"]
    assert [line for line in shared_server.lines()[seen:] if line["level"] == "error"] == []
