"""Messages that go through a real chat template and then through the parser come back the same."""

import json
import random
from itertools import product

import pytest

from tests.support.parsing import random_chunks, streamed
from tests.support.templates import DETECTED, Said, abilities, write
from tests.support.writing import calls_of
from thinkroute.actors import parse

PROSE = [
    "a < b",
    "naïve 日本語 🎉",
    "`code`",
    "two\n\nlines",
    '{"a": [1]}',
    "<b>bold</b>",
    "[x]",
    "C:\\dir",
    "it's",
]
STRINGS = [
    *PROSE,
    "",
    " padded ",
    "\nline\n",
    "007",
    "12",
    "true",
    "null",
    "None",
    '"quoted"',
    "a, b=c)",
    "tab\there",
    "&amp; <tag/>",
    "def f():\n    return {'k': \"v\"}\n",
    "\\n is no newline",
]
SCALARS = [0, -3, 2**70, 1.5, -2.5e-9, True, False, None]
# These put a string between quotes as it is, so nobody could read back one with a quote or a backslash.
UNESCAPED = ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2")


def value(rng, strings, depth):
    kind = rng.choice(["string", "string", "scalar", *(["list", "object"] if depth < 2 else [])])
    if kind == "list":
        return [value(rng, STRINGS, depth + 1) for _ in range(rng.randrange(3))]
    if kind == "object":
        return members(rng, STRINGS, depth + 1)
    return rng.choice(strings if kind == "string" else SCALARS)


def members(rng, strings, depth=0):
    keys = rng.sample(["city", "n", "file_path", "é"], rng.randrange(4))
    return {key: value(rng, strings, depth) for key in keys}


def messages(rng, name, thinking):
    dialect = DETECTED[name]
    strings = [text for text in STRINGS if name not in UNESCAPED or not set(text) & set("'\"\\")]
    for has_text, count in [(True, 0), (False, 1), (True, 1), (False, 3), (True, 2)]:
        if dialect == "llama3_json" and count > 1:
            continue  # these templates raise
        if dialect == "gpt_oss" and has_text and count:
            continue  # this one files a call's preamble as reasoning
        reasoning = f"Qthought {rng.choice(PROSE)}." if thinking else None
        content = f"Qtext {rng.choice(PROSE)}." if has_text else None
        yield Said(reasoning, content, [(f"Qtool_{n}", members(rng, strings)) for n in range(count)])


FIRST_OF_EACH = {dialect: name for name, dialect in reversed(DETECTED.items())}.values()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in FIRST_OF_EACH else pytest.mark.heavy) for name in DETECTED],
)
def test_a_rendered_turn_parses_back(name):
    dialect, rng, checked = DETECTED[name], random.Random(name), set()
    for thinking, after_result in product([True, False], repeat=2):
        for said in messages(rng, name, thinking):
            prompt, output, tools = write(name, said, thinking=thinking, after_result=after_result)
            # A template may leave out a part, such as a finished turn's reasoning.
            reasoning = said.reasoning if "Qthought" in output else None
            content = said.content if "Qtext" in output else None
            calls = [call for call in said.calls if call[0] in output]
            turn = parse(dialect, output, prompt=prompt, tools=tools)
            assert (turn.reasoning, turn.content) == (reasoning, content), output
            # As text, so that 1, 1.0 and True differ.
            assert json.dumps(calls_of(turn), sort_keys=True) == json.dumps(calls, sort_keys=True), output
            assert streamed(dialect, random_chunks(output, rng), prompt=prompt, tools=tools) == turn
            checked |= {
                part for part, had in [("reasoning", reasoning), ("text", content), ("calls", calls)] if had
            }
    assert checked >= {"text", *abilities(name)}
