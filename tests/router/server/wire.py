"""Requests and replies of the three APIs, as plain HTTP."""

import json
import socket
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest

from tests.support.server import http
from tests.support.upstream import Reply

MESSAGES, RESPONSES, CHAT = "/v1/messages", "/v1/responses", "/v1/chat/completions"
PATHS = [MESSAGES, RESPONSES, CHAT]
every_api = pytest.mark.parametrize("path", PATHS)
streamed_or_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CALL = (
    "<think>Look it up.</think>On it."
    '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
)
# The space is held by the parser, so a client sees it only if the stream was flushed.
STALLS = Reply(["<think>Hm.</think>", "So far "], then="stall")


def claude(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=30)


def gpt(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=30)


def body(path, text="Hi", **more):
    messages = [{"role": "user", "content": text}]
    if path == RESPONSES:
        return {"model": "m", "input": messages, **more}
    return {"model": "m", "messages": messages, "max_tokens": 30_000, **more}


def post(server, path, text="Hi", headers=None, **more):
    return http.post(server.url + path, json=body(path, text, **more), headers=headers)


def connect(server, path, data, *headers, length=None):
    """A bare socket that has sent a POST, for what no HTTP client would do next."""
    client = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30)
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: localhost",
        f"Content-Length: {length or len(data)}",
        *headers,
        "",
        "",
    ]
    client.sendall("\r\n".join(lines).encode() + data)
    return client


def frames(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


@contextmanager
def streaming(server, path, headers=None, **more):
    """A streamed reply's id, and its frames as they come."""
    with http.stream(
        "POST", server.url + path, json=body(path, stream=True, **more), headers=headers
    ) as reply:
        assert reply.status_code == 200, reply.read()
        yield reply.headers["x-stream-id"], frames(reply.iter_lines())


def answer(frames):
    """The answer's text in any API's frames."""
    return "".join(map(_text, frames))


def _text(frame):
    if frame.get("choices"):
        return frame["choices"][0]["delta"].get("content") or ""
    if frame.get("type") == "content_block_delta":
        return frame["delta"].get("text", "")
    return frame["delta"] if frame.get("type") == "response.output_text.delta" else ""


def read_until(frames, text):
    seen = []
    while text not in answer(seen):
        seen.append(next(frames))
    return seen


def refusal(reply, status):
    """The message of an error, which must have its own API's body."""
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json"), reply.text
    found = reply.json()
    if reply.url.path.startswith(MESSAGES) or "anthropic-version" in reply.request.headers:
        assert found["type"] == "error"
        assert set(found["error"]) == {"type", "message"}
    else:
        assert set(found) == {"error"}
        assert set(found["error"]) == {"type", "message", "param", "code"}
    return found["error"]["message"]
