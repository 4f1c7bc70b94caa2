"""Input past the default limits, sent to a server whose memory and CPU time are capped."""

import json
import sys

import psutil
import pytest

from tests.router.server.wire import CHAT, MESSAGES, RESPONSES, body, connect, every_api, http, post, refusal
from thinkroute.router.server.http.compression import zstd

pytestmark = pytest.mark.heavy

MIB = 2**20


@pytest.fixture(autouse=True)
def capped(server):
    """Past either cap the kernel fails the allocation or ends the process, and so the test."""
    if sys.platform != "linux":
        pytest.skip("needs Linux to cap a running process")
    process = psutil.Process(server.process.pid)
    caps = {
        psutil.RLIMIT_DATA: process.memory_info().data + 600 * MIB,
        psutil.RLIMIT_CPU: int(sum(process.cpu_times()[:2])) + 10,
    }
    before = {kind: process.rlimit(kind) for kind in caps}
    for kind, cap in caps.items():
        process.rlimit(kind, (cap, before[kind][1]))
    yield
    assert post(server, CHAT).status_code == 200
    for kind, limits in before.items():
        process.rlimit(kind, limits)


def with_tool(server, schema):
    return post(server, MESSAGES, tools=[{"name": "f", "input_schema": schema}])


def test_a_declared_length_past_the_limit_is_refused_before_the_body_comes(server):
    with connect(server, MESSAGES, b"", length=10**12) as client:
        assert client.recv(12) == b"HTTP/1.1 413"


@every_api
def test_a_chunked_body_past_the_limit_is_a_413(server, path):
    chunks = (b" " * MIB for _ in range(40))
    assert "--max-request-bytes" in refusal(http.post(server.url + path, content=chunks), 413)


@every_api
@pytest.mark.parametrize("words", [70_000, 6_500_000])
def test_a_prompt_past_the_context_is_a_400(server, path, words):
    assert refusal(post(server, path, "word " * words), 400).startswith("prompt is too long: ")


def test_a_body_of_32_megabytes_is_served(server):
    assert post(server, RESPONSES, unknown_field="x" * 32_000_000).status_code == 200


@pytest.mark.parametrize("piece", [b"[],", b"{},", b"0,", b'{"a":[1]},', b'"",'])
def test_a_body_of_millions_of_values_is_a_413(server, piece):
    data = b'{"model":"m","messages":[%b0]}' % (piece * (31 * MIB // len(piece)))
    assert "JSON values" in refusal(http.post(server.url + CHAT, content=data), 413)


def test_commas_and_brackets_inside_a_string_are_no_values(server):
    assert post(server, CHAT, unknown_field='\\"[{,' * 2_000_000).status_code == 200


def test_very_many_messages_are_too_long(server):
    messages = [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(19_001)]
    assert "too long" in refusal(post(server, MESSAGES, messages=messages), 400)


@every_api
def test_a_deeply_nested_body_is_a_400(server, path):
    data = json.dumps(body(path, tools="@")).replace('"@"', "[" * 100_000 + "]" * 100_000)
    assert "deep" in refusal(http.post(server.url + path, content=data), 400)


def test_a_deep_schema_is_a_413(server):
    schema = {"type": "string"}
    for _ in range(95):
        schema = {"type": "object", "properties": {"a": schema}}
    assert "deep" in refusal(with_tool(server, schema), 413)


@pytest.mark.parametrize("last", [{"type": "integer"}, {"$ref": "#/$defs/0"}], ids=["exponential", "cyclic"])
def test_a_schema_whose_references_never_end_is_served(server, upstream, last):
    upstream.script('<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>')
    definitions = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": last}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": definitions}
    assert with_tool(server, schema).json()["content"][0]["input"] == {"a": 1}


def test_millions_of_values_inside_an_earlier_calls_arguments_are_too_long(server):
    function = {"name": "f", "arguments": '{"a": [' + "[]," * 5_000_000 + "0]}"}
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "Done."},
    ]
    assert "too long" in refusal(post(server, CHAT, messages=messages), 400)


def test_millions_of_markers_in_a_tools_description_are_too_long(server):
    tools = [{"name": "f", "description": "<think>" * 4_000_000, "input_schema": {"type": "object"}}]
    assert "too long" in refusal(post(server, MESSAGES, tools=tools), 400)


def test_a_body_that_expands_to_gigabytes_is_a_413(server):
    bomb = zstd.compress(bytes(64 * MIB)) * 1000
    reply = http.post(server.url + CHAT, content=bomb, headers={"content-encoding": "zstd"})
    assert "--max-request-bytes" in refusal(reply, 413)


def test_too_many_stop_sequences_are_a_400(server):
    assert "stop" in refusal(post(server, MESSAGES, stop_sequences=list(map(str, range(100_000)))), 400)
