"""Checking JSON against a client's schema: right for honest ones, and bounded for any."""

import gc
import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinkroute.actors.policies.patterns import compile_pattern
from thinkroute.actors.policies.validation import validate
from thinkroute.actors.time_limit import TimeLimit

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
EMAIL = r"^(?!\.)(?!.*\.\.)[\w.+-]+@(?:[a-z\d-]+\.)+[a-z]{2,}$"
KEYED = {"patternProperties": {"^x-": {"type": "integer"}}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\d{4}$"}, "2024", "2024\n"),
        ({"pattern": EMAIL}, "a.b@c.no", "a..b@c.no"),
        ({"pattern": r"^\p{Lu}[$[]\$$"}, "Å[$", "å[$"),
        ({"pattern": r"^(?<a>x){2}\u00e9$"}, "xxé", "xé"),
        ({"pattern": r"^[\u{1F600}-\u{1F64F}]\u{e9}$"}, "😀é", "aé"),
        ({"pattern": r"^[^]{2}[a-z]$"}, "\n]a", "ab"),
        ({"pattern": r"^[^]]+$"}, "ab", "a]"),
        ({"pattern": r"^(?<a>.)\k<a>$"}, "xx", "xy"),
        ({"pattern": r"(?u)^\w+$"}, "é", "-"),
        ({"propertyNames": {"pattern": "^[a-z]+$"}}, {"a": 1}, {"A": 1}),
        (KEYED, {"x-a": 1}, {"x-a": "1"}),
        (KEYED, {}, {"y": 1}),
        ({"properties": {"a": {}}, "additionalProperties": {"type": "null"}}, {"a": 1, "b": None}, {"b": 1}),
        ({"properties": {"pattern": {"type": "string"}}}, {"pattern": "("}, {"pattern": 1}),
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"uniqueItems": True}, [1, True, {"a": [0]}, {"a": [False]}], [{"a": 1}, {"a": 1.0}]),
        ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]], [[1]]),
        (DRAFT_7 | {"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"type": "integer", "format": "int32"}, 10**30, 1.5),
    ],
)
def test_a_value_is_judged_by_its_schema(schema, good, bad):
    assert [validate(json.dumps(value), schema, TimeLimit(5)) for value in (good, bad)] == [
        "valid",
        "invalid",
    ]


@pytest.mark.parametrize("text", ["", "NaN", "{} {}", "[" * 100_000, '"\ud800"'])
def test_what_isnt_json_is_invalid(text):
    assert validate(text, {}, TimeLimit(5)) == "invalid"


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}
SLOW, STUCK = "^(a|aa)+$", "a" * 99 + "!"


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$defs": DOUBLING, "$ref": "#/$defs/d0"}, 1),
        ({"unevaluatedProperties": False, "$defs": DOUBLING, "$ref": "#/$defs/d0"}, {}),
        ({"unevaluatedItems": False, "$defs": DOUBLING, "$ref": "#/$defs/d0"}, []),
        (DRAFT_7 | {"$ref": "#"}, 1),
        ({"pattern": SLOW}, STUCK),
        ({"not": {"pattern": SLOW}}, STUCK),
        ({"items": DRAFT_7 | {"pattern": SLOW}}, [STUCK]),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {STUCK: 1}),
        ({"unevaluatedProperties": False, "patternProperties": {SLOW: {}}}, {STUCK: 1}),
        ({"pattern": "(?:(?:a{999}){999}){999}"}, "a"),
        ({"pattern": "(" * 40 + "a" + ")+" * 40}, "a"),
        ({"pattern": "(?x)(a{999}) {999} {999}"}, "a"),
        ({"type": "strng"}, 1),
        ({"$ref": "#/nowhere"}, 1),
    ],
)
def test_a_schema_that_is_broken_or_endless_gives_no_verdict(schema, value):
    assert validate(json.dumps(value), schema, TimeLimit(0.05)) == "unknown"


def test_many_unique_objects_are_checked_in_linear_time():
    assert (
        validate(json.dumps([{"a": n} for n in range(30_000)]), {"uniqueItems": True}, TimeLimit(5))
        == "valid"
    )


def test_a_slow_garbage_collection_is_not_held_against_a_check():
    class Slow:
        def __del__(self):
            until = time.thread_time() + 0.1
            while time.thread_time() < until:
                pass

    limit = TimeLimit(0.05)
    with limit:
        garbage = Slow()
        garbage.cycle = garbage
        del garbage
        gc.collect()
        assert limit.left() > 0


PIECES = [
    "a",
    "b",
    "(",
    "(?:",
    ")",
    "|",
    "*",
    "+?",
    "{2}",
    "{1,2}",
    "[ab]",
    "[^]a]",
    r"\(",
    "^",
    "$",
    "(?!a)",
]


@given(pattern=st.lists(st.sampled_from(PIECES), max_size=6).map("".join), text=st.text("ab(]", max_size=5))
def test_a_pattern_matches_as_it_does_in_the_standard_library(pattern, text):
    try:
        expected = re.search(pattern, text)
    except re.error:
        return
    assert bool(compile_pattern(pattern).search(text)) == bool(expected)
