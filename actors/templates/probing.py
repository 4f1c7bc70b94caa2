"""Finds out what a chat template can be given, by trying it.

Templates differ in what they accept, and many drop what they don't understand without a word. Each probe is a
small conversation in which every word like `Qa1` must come out again. Nothing here depends on a model's name.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from thinkroute.actors.templates.capabilities import Capabilities
from thinkroute.actors.templates.sandbox import TemplateFailed
from thinkroute.actors.templates.spelling import TemplateCall, TemplateMessage, spell
from thinkroute.schemas import Message, PastCall, Tool
from thinkroute.schemas.wire.common import Json

M = TypeVar("M", Message, TemplateMessage)

Render: TypeAlias = Callable[[Json], str]
"""Runs the template on these variables, or raises `TemplateFailed`."""


def find_spelling(render: Render) -> Capabilities:
    """How the template wants its variables spelled. That is all that detection needs."""
    return _run(_SPELLING_PROBES, Capabilities(), render, spell)


def find_capabilities(
    render: Render, write: Callable[[Capabilities, Sequence[Message], Sequence[Tool]], Json]
) -> Capabilities:
    """That, and which conversations it takes. `write` fits one to the capabilities, and spells it."""
    return _run(_HISTORY_PROBES, find_spelling(render), render, write)


class _Probe(Struct, Generic[M], frozen=True):
    choices: list[Json]
    """Changes to `Capabilities`, of which the first that loses nothing is taken."""
    messages: list[M]
    tools: tuple[Tool, ...] = ()
    otherwise: Json = {}
    """The change to make if no choice passes."""
    in_order: bool = False
    prompts: bool = True
    """Whether the template is asked to open the assistant's next turn."""

    def passes(self, text: str) -> bool:
        words = re.findall(r"Q[a-z]\d", repr((self.messages, self.tools)))
        places = [text.rfind(word) for word in words]
        is_mangled = any(sign in text for sign in _MANGLED)
        return -1 not in places and not is_mangled and (not self.in_order or places == sorted(places))


# These come out when a template prints a value of a type that it didn't expect.
_MANGLED = (
    "{'type': 't",
    '{"type": "text',
    '{"type": "think',
    "{'blocks",
    '{"blocks',
    "{'key': 'Q",
    '\\"key\\',
)


def _run(
    probes: Sequence[_Probe[M]],
    found: Capabilities,
    render: Render,
    write: Callable[[Capabilities, Sequence[M], Sequence[Tool]], Json],
) -> Capabilities:
    def passes(probe: _Probe[M], choice: Json) -> bool:
        variables = write(replace(found, **choice), probe.messages, probe.tools)
        with suppress(TemplateFailed):
            return probe.passes(render(variables | {"add_generation_prompt": probe.prompts}))
        return False

    for probe in probes:
        found = replace(found, **next((one for one in probe.choices if passes(probe, one)), probe.otherwise))
    return found


def _either(capability: str) -> list[Json]:
    return [{capability: True}, {capability: False}]


def _tools(description: str) -> tuple[Tool, ...]:
    properties = {"key": {"type": "string", "description": "A key."}}
    return (
        Tool(name="find", description=description, parameters={"type": "object", "properties": properties}),
    )


_TOOLS = _tools("Finds.")
_LISTED_TOOLS = _tools("Qt1")  # these must come out too
_QUESTION = TemplateMessage("user", "Qu1")
_CALL = TemplateCall("call00001", "Qn1", {"key": "Qv1"})

# Each probe relies on what the ones before it have found.
_SPELLING_PROBES = [
    _Probe(
        [
            {"parts": parts, **tools}
            for tools in ({}, {"empty_tools": True}, {"tools": "functions"})
            for parts in (False, True)
        ],
        [_QUESTION, TemplateMessage("assistant", "Qa1"), TemplateMessage("user", "Qu2")],
    ),
    _Probe(
        [{}, {"tools": "flat"}, {"tools_need_system": True}, {"tools": "functions"}],
        [_QUESTION],
        _LISTED_TOOLS,
        otherwise={"lists_tools": False},
    ),
    # One that doesn't list the tools still gets them, unless it fails on them. It may explain calls then.
    _Probe([{}, {"tools": "none"}], [_QUESTION], _TOOLS),
    _Probe(
        [
            {**form, "null_content": null, "text_arguments": text}
            for form in ({}, {"flat_calls": True}, {"named_ids": True})
            for null in (False, True)
            for text in (False, True)
        ],
        [_QUESTION, TemplateMessage("assistant", calls=[_CALL])],
        _TOOLS,
        prompts=False,
    ),
    _Probe(
        [{"reasoning": place} for place in ("field", "part", "blocks")],
        [_QUESTION, TemplateMessage("assistant", "Qa1", reasoning="Qw1")],
        _TOOLS,
        prompts=False,
    ),
]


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

_HISTORY_PROBES = [
    _Probe(_either("repeats"), [_ASK, _user("Qu2"), _assistant("Qa1"), _assistant("Qa2"), _user("Qu3")]),
    _Probe(_either("assistant_first"), [_assistant("Qa1"), _ASK]),
    _Probe(_either("system"), [_system("Qs1"), _ASK]),
    # The templates that need `null_content` also lose the turn's opener after their first call. So their
    # calls fail this probe, and are written as text.
    _Probe(
        [
            {"calls": calls, "results": results, "null_content": False}
            for results in (True, False)
            for calls in (True, False)
        ],
        [_ASK, *_round(1), *_round(2), _assistant("Qa1"), _user("Qu2")],
        _LISTED_TOOLS,
    ),
    _Probe(_either("parallel"), [_ASK, *_round(1, 2)], _LISTED_TOOLS),
    _Probe(
        [{"past_reasoning": "native"}, {"past_reasoning": "inline"}],
        [_ASK, *_round(1, reasoning="Qw1")],
        _LISTED_TOOLS,
        otherwise={"past_reasoning": "dropped"},
    ),
    _Probe(
        [{"preamble": place} for place in ("together", "apart", "result")],
        [_ASK, *_round(1, content="Qa1", reasoning="Hm."), _assistant("Qa2"), _user("Qu2")],
        _LISTED_TOOLS,
    ),
    # A template may get the first call of a conversation right, and no later one.
    _Probe([{}, {"calls": False}], [_ASK, *_round(1), *_round(2, content="Qa1")], _LISTED_TOOLS),
    _Probe([{}, {"calls_need_tools": True}], [_ASK, *_round(1)]),
    _Probe(_either("user_after_result"), [_ASK, *_round(1), _user("Qu2")], _LISTED_TOOLS),
    _Probe([{}, {"needs_user": True}], _round(1), _LISTED_TOOLS),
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
