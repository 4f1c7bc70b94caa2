"""Bodies that real clients send, through the server and a real chat template to a scripted upstream."""

import gzip
import json
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import httpx
import pytest

from tests.support.server import in_process
from tests.support.templates import SOURCES
from tests.support.upstream import Upstream
from thinkroute.router.engines import Model, UpstreamEngine
from thinkroute.router.server import create_app

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def cases_in(name):
    lines = (Path(__file__).parent / "clients" / name).read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))


COMPRESS = {"identity": bytes, "gzip": gzip.compress, "zstd": zstd.compress}


def as_messages(body):
    """A Chat Completions body in the spelling of Messages."""
    messages = []
    for entry in body["messages"]:
        if entry["role"] == "tool":
            result = {
                "type": "tool_result",
                "tool_use_id": entry["tool_call_id"],
                "content": entry["content"],
            }
            entry = {"role": "user", "content": [result]}
        elif calls := entry.get("tool_calls"):
            uses = [
                {"type": "tool_use", "id": call["id"], "name": (named := call["function"])["name"]}
                | {"input": json.loads(named["arguments"])}
                for call in calls
            ]
            entry = {"role": "assistant", "content": [{"type": "text", "text": entry["content"]}, *uses]}
        messages.append(entry)
    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        for tool in (entry["function"] for entry in body.get("tools", []))
    ]
    return {"model": "local", "max_tokens": 200, "messages": messages, "tools": tools}


def as_responses(body):
    """A Chat Completions body in the spelling of Responses."""
    items = []
    for entry in body["messages"]:
        if entry["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": entry["tool_call_id"], "output": entry["content"]}
            )
        else:
            items.append({"role": entry["role"], "content": entry["content"]})
        items += [
            {"type": "function_call", "call_id": c["id"], **c["function"]}
            for c in entry.get("tool_calls", [])
        ]
    return {
        "input": items,
        "tools": [{"type": "function", **tool["function"]} for tool in body.get("tools", [])],
    }


def on_every_api(case):
    """The case, and the same conversation on the other APIs where it can be spelled there."""
    yield case
    body = case["body"]
    if case["route"] == "/v1/chat/completions":
        # In Messages a thinking block is our own reply's, and stays in the prompt.
        expect = case["expect"] | {"prompt_lacks": []}
        yield case | {"route": "/v1/messages", "body": as_messages(body), "expect": expect}
        yield case | {"route": "/v1/responses", "body": as_responses(body)}
        yield case | {"id": f"{case['id']}-as-messages", "body": as_messages(body), "expect": expect}
        yield case | {"id": f"{case['id']}-as-responses", "body": as_responses(body)}
    elif case["route"] == "/v1/messages":
        # The other readers take the blocks of Messages as they are.
        yield case | {"route": "/v1/chat/completions", "body": {"model": "m", "messages": body["messages"]}}
        yield case | {"route": "/v1/responses", "body": {"input": body["messages"]}}
    elif "encoding" in case:
        body = {"model": "m", "max_tokens": 200, "messages": [{"role": "user", "content": body["input"]}]}
        yield case | {"route": "/v1/chat/completions", "body": body}
        yield case | {"route": "/v1/messages", "body": body, "encoding": "gzip"}


@pytest.fixture(scope="module")
def upstream(tokenizer):
    with Upstream(tokenizer) as upstream:
        yield upstream


@pytest.fixture(scope="module")
def server_for(tokenizer, upstream):
    with ExitStack() as servers:

        @cache
        def server_for(template):
            source = SOURCES[template.removesuffix(".jinja")]
            model = Model(tokenizer, UpstreamEngine(upstream.url), name="local", chat_template=source)
            return servers.enter_context(in_process(create_app(model)))

        yield server_for


@pytest.mark.parametrize(
    "case",
    [each for case in cases_in("requests.jsonl") for each in on_every_api(case)] + cases_in("clients.jsonl"),
    ids=lambda case: f"{case['id']}-{case['route'].split('/')[-1]}",
)
def test_a_request_reaches_the_model_and_is_answered(server_for, upstream, case):
    url = server_for(case["template"]).url + case["route"]
    body, expect = json.dumps(case["body"]), case["expect"]
    if "before" in case:
        upstream.script(case["before_output"])
        for index, item in enumerate(httpx.post(url, json=case["before"], timeout=60).json()["output"]):
            body = body.replace(f"$ITEM{index}", item["id"])
    upstream.script(case["model_output"])
    encoding = case.get("encoding", "identity")

    reply = httpx.post(
        url, content=COMPRESS[encoding](body.encode()), headers={"Content-Encoding": encoding}, timeout=60
    )

    assert reply.status_code == expect["status"], reply.text
    prompt = upstream.prompt()
    assert [text for text in expect["prompt_contains"] if text not in prompt] == []
    assert [text for text in expect["prompt_lacks"] if text in prompt] == []
    assert [text for text in expect["reply_contains"] if text not in reply.text] == []
