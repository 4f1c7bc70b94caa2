"""Small conversations that show what a chat template keeps. Each word like `Qa1` must come out again."""

import re
from typing import Any

from msgspec import Struct

from thinkroute.schemas import Message, PastCall, Tool


class Probe(Struct, frozen=True):
    choices: list[dict[str, Any]]
    """Changes to `Habits`, the template's own way first."""
    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    in_order: bool = False

    def passes(self, text: str) -> bool:
        words = re.findall(r"Q[a-z]\d", repr((self.messages, self.tools)))
        places = [text.rfind(word) for word in words]
        # These come out when a template prints a value of a type that it didn't expect.
        mangled = re.search(r"\{'type': 'text'|\{'key': 'Q|\\\"key\\\"", text)
        return -1 not in places and not mangled and (not self.in_order or places == sorted(places))


def _either(habit: str) -> list[dict[str, Any]]:
    return [{habit: True}, {habit: False}]


def _system(text: str) -> Message:
    return Message(role="system", content=text)


def _user(text: str) -> Message:
    return Message(role="user", content=text)


def _assistant(text: str) -> Message:
    return Message(role="assistant", content=text)


def _round(*numbers: int, content: str = "", reasoning: str | None = None) -> list[Message]:
    calls = tuple(PastCall(id=f"call0000{n}", name="find", arguments=f'{{"key": "Qv{n}"}}') for n in numbers)
    results = [Message(role="tool", content=f"Qr{n}", tool_call_id=f"call0000{n}") for n in numbers]
    return [Message(role="assistant", content=content, reasoning=reasoning, tool_calls=calls), *results]


_ASK = _user("Qu1")
_KEY = {"type": "string", "description": "A key."}
_TOOLS = (Tool(name="find", description="Qt1", parameters={"type": "object", "properties": {"key": _KEY}}),)

# Each probe relies on what the ones before it have found.
PROBES = [
    Probe([{"parts": False}, {"parts": True}], [_ASK, _assistant("Qa1"), _user("Qu2")]),
    Probe(_either("repeats"), [_ASK, _user("Qu2"), _assistant("Qa1"), _assistant("Qa2"), _user("Qu3")]),
    Probe(_either("assistant_first"), [_assistant("Qa1"), _ASK]),
    Probe(_either("system"), [_system("Qs1"), _ASK]),
    Probe(_either("tools"), [_ASK], _TOOLS),
    Probe(
        [
            {"calls": calls, "results": results}
            for results in (True, False)
            for calls in ("object", "string", "text")
        ],
        [_ASK, *_round(1), *_round(2), _assistant("Qa1"), _user("Qu2")],
        _TOOLS,
    ),
    Probe(_either("parallel"), [_ASK, *_round(1, 2)], _TOOLS),
    Probe(
        [
            {"reasoning": key}
            for key in ("reasoning_content", "reasoning", "thinking", "tool_plan", "content")
        ],
        [_ASK, *_round(1, reasoning="Qw1")],
        _TOOLS,
    ),
    Probe(
        [{"preamble": place} for place in ("together", "apart", "result")],
        [_ASK, *_round(1, content="Qa1", reasoning="Hm."), _assistant("Qa2"), _user("Qu2")],
        _TOOLS,
    ),
    # A template may get the first call of a conversation right, and no later one.
    Probe([{}, {"calls": "text"}], [_ASK, *_round(1), *_round(2, content="Qa1")], _TOOLS),
    Probe(_either("user_after_result"), [_ASK, *_round(1), _user("Qu2")], _TOOLS),
    Probe(
        _either("late_system"),
        [
            _system("Qs1"),
            _ASK,
            _system("Qs2"),
            _assistant("Qa1"),
            _system("Qs3"),
            _user("Qu2"),
            *_round(1),
            _system("Qs4"),
        ],
        in_order=True,
    ),
]
