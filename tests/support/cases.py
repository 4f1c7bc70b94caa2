"""The examples in tests/cases: an output, and what it means."""

import json
from pathlib import Path

from thinkroute.schemas import Options

FILES = [
    Path(__file__).parents[1] / f"cases/{name}.jsonl"
    for name in ("core", "dialects", "reports", "slips", "readings")
]
CASES = [json.loads(line) for path in FILES for line in path.read_text(encoding="utf-8").splitlines()]


def case_id(case):
    return case["id"]


def setup_of(case):
    """The keyword arguments that `Parser`, `parse` and `Router.open` take for a case."""
    return {
        "prompt": case["prompt"],
        "tools": case.get("tools"),
        "options": Options(**case.get("options", {})),
    }


def summary(turn):
    """A turn in the form of a case's `expect`."""
    calls = [
        {
            "name": call.name,
            "arguments": json.loads(call.arguments) if call.status == "ok" else None,
            "status": call.status,
        }
        for call in turn.tool_calls
    ]
    fragment = {"fragment": turn.fragment} if turn.fragment else {}
    return {"reasoning": turn.reasoning, "content": turn.content, "tool_calls": calls, **fragment}


def expected(case, turn):
    """What the case expects of this turn. One that `may_lose` has two readings, so its call may be bad."""
    lost = [
        {"name": call["name"], "arguments": None, "status": "malformed"}
        for call in case["expect"]["tool_calls"]
    ]
    is_lost = case.get("may_lose") and summary(turn)["tool_calls"] == lost
    return case["expect"] | ({"tool_calls": lost} if is_lost else {})
