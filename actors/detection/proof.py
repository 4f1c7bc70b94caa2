"""Proves a dialect on a chat template: test turns are rendered through it, and parsed back.

The test turns are made before any dialect is considered, so every dialect faces the same ones.
This module uses the parser as any caller does.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from thinkroute.actors.detection.derivation.frame import Frame
from thinkroute.actors.detection.derivation.markers import gaps
from thinkroute.actors.detection.derivation.turns import (
    ANSWER,
    EOS,
    KEY,
    NAME,
    ONE_CALL,
    OTHER_KEY,
    OTHER_NAME,
    RESULT,
    THOUGHT,
    TOOLS,
    VALUE,
    SampleCall,
    TurnRenderer,
    Utterance,
)
from thinkroute.actors.parser import parse
from thinkroute.schemas import Dialect, Options

_PROSE = " a < b, `c` and\n\n日本語 {x}."
_THOUGHT, _ANSWER = THOUGHT + _PROSE, ANSWER + _PROSE
_TYPED = {KEY: VALUE, "zqcount": -12, "zqflag": True, "zqlist": ["x", "y z"], "zqobject": {"zqinner": 1.5}}
_MARKUP = VALUE + " <b>é & 日本</b>\n  (1, [2]) = {3}."
_QUOTES = VALUE + " \"double\", 'single' and C:\\new."
# These differ from the ids that derivation saw, in case it took one for a part of a marker.
_IDS = ("a1B2c3D4e", "f5G6h7I8j")
_PADDED = f"\n  {VALUE} \n"


class Sample(NamedTuple):
    """A turn as the template writes it, and what it should parse to."""

    title: str
    prompt: str
    output: str
    expected: Utterance


class Trial(NamedTuple):
    sample: Sample
    parsed: Utterance

    @property
    def passed(self) -> bool:
        # As JSON, so that 1, 1.0 and true all differ.
        return json.dumps(self.parsed, sort_keys=True) == json.dumps(self.sample.expected, sort_keys=True)


def try_on(dialect: Dialect, samples: Sequence[Sample], *, repairs: bool) -> list[Trial]:
    """Parse the samples, up to and including the first that comes out wrong."""
    trials = []
    for sample in samples:
        turn = parse(
            dialect, sample.output, prompt=sample.prompt, tools=TOOLS, options=Options(repairs=repairs)
        )
        calls = [
            SampleCall(
                call.name,
                json.loads(call.arguments) if call.status == "ok" else {call.status: call.arguments},
            )
            for call in turn.tool_calls
        ]
        trials.append(Trial(sample, Utterance(turn.reasoning or "", turn.content or "", calls)))
        if not trials[-1].passed:
            break
    return trials


def make_samples(template: TurnRenderer, frame: Frame) -> list[Sample]:
    return [*_rendered(template, frame), *_continued(template, frame)]


def _rendered(template: TurnRenderer, frame: Frame) -> Iterator[Sample]:
    """Finished turns. A part that the template leaves out isn't expected back."""
    replies = {
        "one call": Utterance(calls=ONE_CALL),
        "an answer": Utterance(content=_ANSWER),
        "reasoning and an answer": Utterance(_THOUGHT, _ANSWER),
        "reasoning and a call": Utterance(_THOUGHT, calls=ONE_CALL),
        "two calls": Utterance(
            calls=[SampleCall(NAME, {KEY: VALUE, OTHER_KEY: "x"}), SampleCall(OTHER_NAME, {})]
        ),
        "values of every type": Utterance(calls=[SampleCall(NAME, _TYPED)]),
    }
    if _writes_text_before_calls(template):
        replies["text and a call"] = Utterance(content=_ANSWER, calls=ONE_CALL)
    for title, text in _awkward_strings(template).items():
        replies[title] = Utterance(calls=[SampleCall(NAME, {KEY: text})])

    for title, reply in replies.items():
        if (turn := template.turn(reply, _IDS)) is None:
            continue
        prompt, output = frame.split(turn)
        output = output.partition(EOS)[0]
        if frame.think and not frame.message_close and _expects_inline_reasoning(output, frame):
            continue
        if THOUGHT in output and frame.think and frame.think.open.strip() not in output:
            prompt += frame.think.open  # Only the generation prompt has the opener.
        expected = Utterance(
            reply.reasoning * (THOUGHT in output),
            reply.content * (ANSWER in output),
            [SampleCall(name, _written(given, output)) for name, given in reply.calls if name in output],
        )
        if (NAME if reply.calls else ANSWER) in output:
            yield Sample(title, prompt, output, expected)


def _written(arguments: dict[str, Any], output: str) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key in output}


def _expects_inline_reasoning(output: str, frame: Frame) -> bool:
    """Some templates open the think block and then write the content, which they expect to close it."""
    assert frame.think
    return frame.think.open in output and frame.think.close not in output and THOUGHT not in output


def _writes_text_before_calls(template: TurnRenderer) -> bool:
    """Others file a calling turn's text as its reasoning, or put it after the results."""
    with_text = template.turn(Utterance(content=ANSWER, calls=ONE_CALL))
    with_reasoning = template.turn(Utterance(THOUGHT, calls=ONE_CALL)) or ""
    return bool(gaps(with_text, ANSWER, NAME)) and with_text != with_reasoning.replace(THOUGHT, ANSWER)


def _awkward_strings(template: TurnRenderer) -> dict[str, str]:
    """Strings that trip parsers, less those that the template writes so that nobody could read them back."""
    found = gaps(template.turn(Utterance(calls=ONE_CALL)), KEY, VALUE)
    if not found or (found[1].strip() in ("=", ":") and found[2][:1] in ")}"):
        return {}  # A string has nothing around it.

    def verbatim(text: str) -> bool:
        return text in (template.turn(Utterance(calls=[SampleCall(NAME, {KEY: text})])) or "")

    quote = found[1][-1:]
    quoted = quote in ("'", '"') and found[2].startswith(quote)
    strings = {"a string with markup": _MARKUP, "a string of digits": "12"}
    if not (quoted and verbatim(_QUOTES)):
        strings["a string with quotes"] = _QUOTES
    if verbatim(_PADDED):
        strings["a string with whitespace around it"] = _PADDED
    return strings


def _continued(template: TurnRenderer, frame: Frame) -> Iterator[Sample]:
    """Each real generation prompt, continued as the frame says that a model would.

    This tests reasoning even where the template drops it from finished turns.
    """
    prompts = {
        "the prompt with thinking on": (template.prompt(True), True),
        "the prompt with thinking off": (template.prompt(False), False),
        "the prompt after a tool's result": (template.prompt_after_result(), True),
    }
    think = frame.think
    for title, (prompt, thinking) in prompts.items():
        if prompt is None or ("result" in title and RESULT not in prompt):
            continue
        state = frame.state_after(prompt)
        reasoning, output = "", ""
        if think and (state == "reasoning" or (state == "undecided" and thinking)):
            reasoning = _THOUGHT
            output = (think.open + "\n") * (state == "undecided") + reasoning + think.close
            output += frame.opener * bool(frame.message_close)
        output += _rest_of(frame.answer.open, prompt + output) + _ANSWER
        yield Sample(title, prompt, output, Utterance(reasoning, _ANSWER, []))


def _rest_of(marker: str, written: str) -> str:
    """What is left to write of a marker, where the prompt may have written some or all of it."""
    written = written.rstrip()
    size = next((size for size in range(len(marker), 2, -1) if written.endswith(marker[:size])), 0)
    return marker[size:] + "\n" * bool(marker)
