"""What a chat template can be given, which is found out by trying it.

Templates differ in what they accept, and many drop what they don't understand without a word. Each probe is a
small conversation in which every word like `Qa1` must come out again. Nothing here depends on a model's name.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from thinkroute.schemas import Message, PastCall, Tool


class Capabilities(Struct, frozen=True, kw_only=True):
    """What a template can be given. Whatever it can't is written into a message's text instead."""

    parts: bool = False
    """Content is a list of typed parts, not a string."""
    empty_tools: bool = False
    """With no tools, the variable `tools` must be an empty list, not `None`."""
    system: bool = True
    """The first message may be a system message."""
    late_system: bool = True
    """A system message may follow the first message."""
    repeats: bool = True
    """Two user messages, or two assistant messages, may follow each other."""
    assistant_first: bool = True
    """The assistant may speak before any user has."""
    tools: Literal["wrapped", "flat", "text"] = "wrapped"
    """Whether a tool's definition is under the key `function`, or `text` if the template lists no tools."""
    tools_need_system: bool = False
    """The tools are listed only as a part of a system message."""
    calls: Literal["object", "string", "text"] = "object"
    """How a call's arguments are passed, or `text` if the template writes no calls."""
    shows_calls: bool = True
    """False if the template lists tools, but neither writes calls nor says how they are written."""
    calls_need_tools: bool = False
    """Earlier calls and their results are written only if the request has tools."""
    results: bool = True
    """There is a `tool` role."""
    parallel: bool = True
    """One message may hold several calls."""
    reasoning: str | None = None
    """The key of a message's reasoning, or `content` if it goes there, inside think markers."""
    preamble: Literal["together", "apart", "result"] = "together"
    """Where the text before a call goes: in the call's message, in one of its own, or after the result."""
    user_after_result: bool = True
    """A user message may directly follow a tool's result."""


def find_capabilities(
    render: Callable[[Capabilities, Sequence[Message], Sequence[Tool]], str | None],
) -> Capabilities:
    """Take the first choice of each probe under which nothing is lost. `render` gives `None` on an error."""
    found = Capabilities()
    for probe in _PROBES:
        for choice in probe.choices:
            tried = replace(found, **choice)
            text = render(tried, probe.messages, probe.tools)
            if text is not None and probe.passes(text):
                found = tried
                break
    return found


class _Probe(Struct, frozen=True):
    choices: list[dict[str, Any]]
    """Changes to `Capabilities`, with the template's own way first."""
    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    in_order: bool = False

    def passes(self, text: str) -> bool:
        words = re.findall(r"Q[a-z]\d", repr((self.messages, self.tools)))
        places = [text.rfind(word) for word in words]
        # These come out when a template prints a value of a type that it didn't expect.
        mangled = re.search(r"\{'type': 'text'|\{'key': 'Q|\\\"key\\\"", text)
        return -1 not in places and not mangled and (not self.in_order or places == sorted(places))


def _either(capability: str) -> list[dict[str, Any]]:
    return [{capability: True}, {capability: False}]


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
_PROBES = [
    _Probe(
        [{"parts": parts, "empty_tools": empty} for empty in (False, True) for parts in (False, True)],
        [_ASK, _assistant("Qa1"), _user("Qu2")],
    ),
    _Probe(_either("repeats"), [_ASK, _user("Qu2"), _assistant("Qa1"), _assistant("Qa2"), _user("Qu3")]),
    _Probe(_either("assistant_first"), [_assistant("Qa1"), _ASK]),
    _Probe(_either("system"), [_system("Qs1"), _ASK]),
    _Probe([{}, {"tools": "flat"}, {"tools_need_system": True}, {"tools": "text"}], [_ASK], _TOOLS),
    _Probe(
        [
            {"calls": calls, "results": results}
            for results in (True, False)
            for calls in ("object", "string", "text")
        ],
        [_ASK, *_round(1), *_round(2), _assistant("Qa1"), _user("Qu2")],
        _TOOLS,
    ),
    _Probe(_either("parallel"), [_ASK, *_round(1, 2)], _TOOLS),
    _Probe(
        [
            {"reasoning": key}
            for key in ("reasoning_content", "reasoning", "thinking", "tool_plan", "content")
        ],
        [_ASK, *_round(1, reasoning="Qw1")],
        _TOOLS,
    ),
    _Probe(
        [{"preamble": place} for place in ("together", "apart", "result")],
        [_ASK, *_round(1, content="Qa1", reasoning="Hm."), _assistant("Qa2"), _user("Qu2")],
        _TOOLS,
    ),
    # A template may get the first call of a conversation right, and no later one.
    _Probe([{}, {"calls": "text"}], [_ASK, *_round(1), *_round(2, content="Qa1")], _TOOLS),
    _Probe([{}, {"calls_need_tools": True}], [_ASK, *_round(1)]),
    _Probe(_either("user_after_result"), [_ASK, *_round(1), _user("Qu2")], _TOOLS),
    _Probe(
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
