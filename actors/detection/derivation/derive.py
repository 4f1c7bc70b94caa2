"""Puts a template's frame and its calls together into the dialects that it may be."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from thinkroute.actors.detection.derivation.calls import guess_calls
from thinkroute.actors.detection.derivation.frame import (
    Frame,
    calls_alone,
    find_end_after_calls,
    find_result_end,
)
from thinkroute.actors.detection.derivation.markers import MARKER, gaps
from thinkroute.actors.detection.derivation.messages import guess_messages
from thinkroute.actors.detection.derivation.turns import (
    EOS,
    IDS,
    NAME,
    ONE_CALL,
    THOUGHT,
    VALUE,
    TurnRenderer,
    Utterance,
)
from thinkroute.actors.dialects.families import with_json_calls
from thinkroute.schemas import Dialect, InvalidDialect, JsonCalls, Markers, Messages
from thinkroute.schemas.dialect import CallSpec, Layout

# Instructions that show a call: a marker, then an object that begins with the name.
_EXAMPLE_CALL = re.compile(
    rf'(?P<open>{MARKER.pattern})(?P<gap>\s*)(?P<array>\[\s*)?\{{\s*"name"\s*:[^\n]{{0,200}}?"(?P<key>arguments|parameters)"'
)


def derive(template: TurnRenderer, frame: Frame, eos: str) -> Iterator[Dialect]:
    """The dialects that the template may write, the likeliest first.

    Args:
        eos: the tokenizer's end-of-sequence token, or an empty string if it is unknown.
    """
    in_messages = bool(frame.message_close)
    default_prompt = template.prompt(None) or ""
    fields: dict[str, Any] = {
        "think": frame.think,
        "result_end": find_result_end(template, frame),
        "start": "undecided" if frame.think else "content",
        "answer": (frame.answer,) if frame.answer.open and not in_messages else (),
        "call_ends_reasoning": _call_ends_reasoning(template, frame),
        "id_length": _id_length(template),
    }
    if frame.preamble.open:  # With two wrappers listed, neither is written for the model.
        fields["answer"] = (frame.answer, frame.preamble)
    if not in_messages and frame.state_after(default_prompt) == "reasoning":
        fields["start"] = "reasoning"

    for calls, end in _formats(template, frame):
        written = (text.replace(EOS, eos).strip() for text in (*frame.ends, end))
        close, *other_ends = list(dict.fromkeys(filter(None, written))) or [""]
        with suppress(InvalidDialect):
            yield with_json_calls(
                Dialect(
                    name="derived" if calls or frame.think else "plain",
                    turn=Markers(frame.opener, close),
                    other_ends=tuple(other_ends),
                    calls=calls,
                    **fields,
                )
            )


def _formats(template: TurnRenderer, frame: Frame) -> Iterator[tuple[CallSpec | Messages | None, str]]:
    """Each way that the template may write calls, with any end-of-turn marker that only follows calls."""
    write = partial(calls_alone, template, frame)
    if frame.message_close:
        yield from guess_messages(template, frame)
    elif NAME in (write(ONE_CALL) or ""):
        ended = frame.split(template.turn(Utterance(calls=ONE_CALL)) or "")[1].rstrip().endswith(frame.ends)
        for calls, end in guess_calls(write):
            if isinstance(calls, JsonCalls) and template.prints_dicts:
                calls = replace(calls, literals=True)  # Its model may have been trained on those.
            yield calls, end or ("" if ended else find_end_after_calls(template))
    elif VALUE not in (write(ONE_CALL) or ""):
        yield _described_calls(template), ""


def _described_calls(template: TurnRenderer) -> JsonCalls | None:
    """The calls that the template's instructions ask for, where it never writes one itself."""
    instructions = template.instructions(tools=True)
    for found in _EXAMPLE_CALL.finditer(instructions):
        rest = instructions[found.end() : found.end() + 400]
        if NAME not in found[0]:  # Otherwise this is the list of tools.
            closer = re.match(rf"[^\n]*\}}[\s\].]*(?P<close>{MARKER.pattern})", rest)
            return JsonCalls(
                block=Markers(found["open"], closer["close"] if closer else ""),
                array=bool(found["array"]),
                argument_keys=tuple(dict.fromkeys([found["key"], "arguments", "parameters"])),
                layout=Layout(gap=found["gap"], between="\n"),
            )
    return None


def _call_ends_reasoning(template: TurnRenderer, frame: Frame) -> bool:
    found = gaps(template.turn(Utterance(THOUGHT, calls=ONE_CALL)), THOUGHT, NAME)
    return bool(found and frame.think and frame.think.close not in found[1])


def _id_length(template: TurnRenderer) -> int | None:
    """The length of our test ids, if the template takes those and refuses one of the usual kind."""
    picky = (
        template.prompt_after_result() is not None
        and template.prompt_after_result("call_" + IDS[0] * 3) is None
    )
    return len(IDS[0]) if picky else None
