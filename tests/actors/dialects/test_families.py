"""The families beyond the catalog, on outputs as their templates and the engines' parsers have them."""

import json
import re
from pathlib import Path

import pytest

from tests.support.parsing import streamed
from tests.support.writing import calls_of, tools_for
from thinkroute.actors import get_dialect, parse
from thinkroute.actors.dialects.families import FAMILIES
from thinkroute.actors.dialects.names import BUILT_IN, REFUSED
from thinkroute.actors.parser.writing import write_calls

ROOT = Path(__file__).parents[3]
CASES = [json.loads(line) for line in (ROOT / "tests/cases/families.jsonl").read_text("utf-8").splitlines()]
CALLS = [("get_weather", {"city": "Oslo", "days": 3}), ("now", {})]
TOOLS = tools_for(CALLS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["dialect"])
def test_an_output_parses_whole_and_by_character(case):
    turn = parse(case["dialect"], case["output"], tools=TOOLS)
    assert (turn.reasoning, turn.content) == (case["reasoning"], case["content"])
    assert [list(call) for call in calls_of(turn)] == case["calls"]
    assert streamed(case["dialect"], case["output"], tools=TOOLS) == turn


def test_every_family_has_a_case():
    assert {get_dialect(case["dialect"]) for case in CASES} == set(FAMILIES)


@pytest.mark.parametrize(
    "dialect", [family for family in FAMILIES if family.calls], ids=lambda family: family.name
)
def test_a_family_reads_the_calls_that_it_writes(dialect):
    prompt = dialect.turn.open if dialect.start == "undecided" else dialect.think and dialect.think.close
    assert calls_of(parse(dialect, write_calls(dialect, CALLS), prompt=prompt, tools=TOOLS)) == CALLS


def test_no_two_dialects_share_a_name():
    names = [name for dialect in BUILT_IN for name in (dialect.name, *dialect.aliases)]
    assert len({*names, *REFUSED}) == len(names) + len(REFUSED)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("path", "entry"),
    [
        ("vllm/tool_parsers/__init__.py", r'(?m)^    "([\w-]+)": \('),
        ("vllm/reasoning/__init__.py", r'(?m)^    "([\w-]+)": \('),
        ("sglang/srt/function_call/function_call_parser.py", r'(?m)^        "([\w-]+)": \w+Detector,'),
        ("sglang/srt/parser/reasoning_parser.py", r'(?m)^        "([\w-]+)": \w+Detector,'),
    ],
)
def test_every_parser_name_of_the_engines_is_accepted_or_explained(path, entry):
    if not (found := list(ROOT.glob(f".cache/engines/lib/*/site-packages/{path}"))):
        pytest.skip("needs vLLM and SGLang in .cache/engines")
    names = {name.replace("-", "_") for name in re.findall(entry, found[0].read_text("utf-8"))}
    assert len(names) > 30
    assert all(get_dialect(name) for name in names - set(REFUSED))
    page = (ROOT / "docs/dialects.md").read_text("utf-8")
    assert all(f"`{name}`" in page for name in names)
