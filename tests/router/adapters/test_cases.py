"""Every example output, through the parser and each API, as the official SDKs read it."""

import json

import pytest

from tests.support.cases import CASES, case_id, expected, setup_of
from tests.support.parsing import even_chunks
from thinkroute.actors import Parser, fold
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
    events = events_of(case)
    expect = expected(case, fold(events))
    good = [(call["name"], call["arguments"]) for call in expect["tool_calls"] if call["status"] == "ok"]
    statuses = {call["status"] for call in expect["tool_calls"]}
    reasoning = expect["reasoning"] or ""
    if ReasoningRetracted() in events:
        reasoning = "".join(event.text for event in events if isinstance(event, ReasoningChunk))
    # A malformed call is reported too, so that the client can tell the model what was wrong.
    called = good or "malformed" in statuses
    ending = ENDINGS[api].get("calls" if case["finish"] == "stop" and called else case["finish"])

    whole, seen = (clients.see(api, events, streamed=streamed) for streamed in (False, True))

    assert (seen.reasoning, seen.content) == (reasoning, expect["content"] or "")
    if api == "messages":
        assert [call[1:] for call in seen.calls if call[2] != []] == good
    else:
        assert [found for _, *call in seen.calls for found in runnable(*call)] == good
    assert seen.ending == ending if ending else seen.ending.startswith("raised")
    if case["finish"] in ("cancelled", "error"):
        assert whole.ending.startswith("raised")
    elif api == "messages" and "malformed" in statuses:
        # A whole reply shows those arguments as text.
        assert [call[1:] for call in whole.calls] == good
        assert whole.content
    else:
        assert whole == seen
