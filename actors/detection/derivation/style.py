"""Fills in the fields that matter only when we write for the model or prompt it, not when we read.

These are the whitespace of calls and of the think block, and the template's own switches. They are
settled once a dialect has been proved.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

from msgspec.structs import replace

from thinkroute.actors.detection.derivation.frame import Frame, calls_alone
from thinkroute.actors.detection.derivation.markers import gaps
from thinkroute.actors.detection.derivation.turns import (
    ANSWER,
    KEY,
    NAME,
    OTHER_NAME,
    THOUGHT,
    VALUE,
    SampleCall,
    TurnRenderer,
    Utterance,
)
from thinkroute.actors.parser.writing import write_calls
from thinkroute.schemas import Dialect, Markers, Messages
from thinkroute.schemas.dialect import Layout, TemplateHints

_CALLS = (SampleCall(NAME, {KEY: VALUE, "zqflag": True, "zqlist": ["x", "y"]}), SampleCall(OTHER_NAME, {}))
_SPACES = ("gap", "between", "after_name", "after_key", "after_value", "no_arguments")
_SWITCH = re.compile(r"\b[a-z_]*(?:think|thought|reason)[a-z_]*\b")
_MAX_SWITCHES = 12


def with_style(dialect: Dialect, template: TurnRenderer, frame: Frame) -> Dialect:
    """The dialect, writing as this template does."""
    dialect = replace(dialect, template=_hints(template, dialect))
    if dialect.think and (
        found := gaps(template.turn(Utterance(THOUGHT, ANSWER)), THOUGHT, dialect.think.close)
    ):
        before, after = (re.match(r"\s*", text) for text in found[1:])
        assert before and after
        dialect = replace(dialect, think_padding=Markers(before[0], after[0]))
    for calls in (_CALLS, _CALLS[:1]):
        text = calls_alone(template, frame, calls)
        if text and all(call.name in text for call in calls):
            return _fit_layout(dialect, calls, text.strip())
    return dialect


def _fit_layout(dialect: Dialect, calls: tuple[SampleCall, ...], text: str) -> Dialect:
    """Change one field at a time, for as long as that brings our writer closer to the template."""
    wanted = _trigrams(text)
    spaces = ["", *dict.fromkeys(re.findall(r"\s+", text))][:6]

    def distance(layout: Layout) -> int:
        written = _trigrams(write_calls(_with_layout(dialect, layout), calls).strip())
        return (written - wanted).total() + (wanted - written).total()

    spec = dialect.calls.envelope if isinstance(dialect.calls, Messages) else dialect.calls
    best = spec.layout if spec else Layout()
    while (better := min(_neighbours(best, spaces), key=distance)) != best:
        best = better
    return _with_layout(dialect, best)


def _trigrams(text: str) -> Counter[str]:
    return Counter(text[place : place + 3] for place in range(len(text)))


def _neighbours(layout: Layout, spaces: list[str]) -> Iterator[Layout]:
    """The layout itself, which wins a tie, and each that differs from it in one field."""
    yield layout
    choices: dict[str, Any] = dict.fromkeys(_SPACES, spaces)
    choices |= {
        "one_block": (True,),
        "compact": (True,),
        "values": get_args(get_type_hints(Layout)["values"]),
    }
    for field, values in choices.items():
        yield from (replace(layout, **{field: value}) for value in values if value != getattr(layout, field))


def _with_layout(dialect: Dialect, layout: Layout) -> Dialect:
    spec = dialect.calls
    if isinstance(spec, Messages):
        return replace(
            dialect, calls=replace(spec, envelope=spec.envelope and replace(spec.envelope, layout=layout))
        )
    return replace(dialect, calls=spec and replace(spec, layout=layout))


def _hints(template: TurnRenderer, dialect: Dialect) -> TemplateHints:
    """Try each variable whose name speaks of thinking, and see what it does."""
    hints = dialect.template
    if not dialect.think:
        return hints
    # A budget of 0 turns thinking off too, but a budget of 1 is no way to turn it on.
    found = dict.fromkeys(_SWITCH.findall(template.source))
    names = [name for name in found if "_" in name and "budget" not in name][:_MAX_SWITCHES]

    def keeps(**variables: bool) -> bool:
        return THOUGHT in (template.earlier_turn(Utterance(THOUGHT, ANSWER), **variables) or "")

    if not keeps():
        keep = ((name, value) for name in names for value in (True, False) if keeps(**{name: value}))
        hints = replace(hints, keep_reasoning=tuple(keep)[:1])
    if template.prompt(True) == template.prompt(False):
        for name in names:
            on, off = (template.prompt(None, **{name: value}) or "" for value in (True, False))
            if dialect.think.close in off and dialect.think.close not in on and on:
                return replace(hints, thinking=(name,))
    return hints
