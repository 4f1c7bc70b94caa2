"""Every example output, through the parser and each API, as the official SDKs read it."""

import json

import pytest

from tests.router.adapters.support import data_of, stream
from tests.support.cases import CASES, case_id, setup_of
from tests.support.parsing import even_chunks
from thinkroute.actors import Parser
from thinkroute.router.adapters import MESSAGES
from thinkroute.schemas import ReasoningChunk, ReasoningRetracted

ENDINGS = {
    "messages": {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"},
    "chat": {"stop": "stop", "calls": "tool_calls", "length": "length"},
    "responses": {
        "stop": "completed",
        "calls": "completed",
        "length": "incomplete",
        "cancelled": "cancelled",
        "error": "failed",
    },
}


def events_of(case):
    parser = Parser(case["dialect"], **setup_of(case), id="r")
    events = [event for chunk in even_chunks(case["output"], 11) for event in parser.feed(chunk)]
    return [*events, *parser.finish(case["finish"])]


def runnable(name, arguments):
    try:
        return [(name, json.loads(arguments))]
    except ValueError:
        return []


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_the_sdk_reads_the_expected_turn_streamed_and_not(clients, api, case):
    events, expect = events_of(case), case["expect"]
    good = [(call["name"], call["arguments"]) for call in expect["tool_calls"] if call["status"] == "ok"]
    statuses = {call["status"] for call in expect["tool_calls"]}
    reasoning = expect["reasoning"] or ""
    if ReasoningRetracted() in events:
        reasoning = "".join(event.text for event in events if isinstance(event, ReasoningChunk))
    # Chat Completions reports a malformed call too, so that the client can tell the model what was wrong.
    called = good or (api == "chat" and "malformed" in statuses)
    ending = ENDINGS[api].get("calls" if case["finish"] == "stop" and called else case["finish"])

    whole = clients.see(api, events, streamed=False)
    if api == "messages" and "malformed" in statuses:
        # The SDK raises on these arguments when they stream, and the whole reply shows them as text.
        with pytest.raises(ValueError, match="Unable to parse tool parameter"):
            clients.see(api, events, streamed=True)
        assert [call[1:] for call in whole.calls] == good
        assert whole.content
        return
    seen = clients.see(api, events, streamed=True)

    assert (seen.reasoning, seen.content) == (reasoning, expect["content"] or "")
    if api == "messages":
        assert [call[1:] for call in seen.calls[: len(good)]] == good
        # What follows them is a cut call, which the whole reply leaves out.
        for index in range(len(good), len(seen.calls)):
            assert not runnable("", sent_arguments(events)[index])
        del seen.calls[len(good) :]
    else:
        assert [found for _, *call in seen.calls for found in runnable(*call)] == good
    if ending:
        assert seen.ending == ending
        assert whole == seen
    else:
        assert seen.ending.startswith("raised")
        assert whole.ending == seen.ending


def sent_arguments(events):
    blocks = {}
    for data in data_of(stream(MESSAGES, events)):
        if "partial_json" in data.get("delta", {}):
            blocks[data["index"]] = blocks.get(data["index"], "") + data["delta"]["partial_json"]
    return list(blocks.values())
