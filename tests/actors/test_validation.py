"""Checking JSON against a client's schema: right for honest ones, and bounded for any."""

import json

import pytest

from thinkroute.actors.parser.validation import compile_schemas
from thinkroute.schemas import InvalidRequest

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
EMAIL = r"^(?!\.)(?!.*\.\.)[\w.+-]+@(?:[a-z\d-]+\.)+[a-z]{2,}$"
KEYED = {"patternProperties": {"^x-": {"type": "integer"}}, "additionalProperties": False}


def accepts(schema, text):
    [validator] = compile_schemas({"The schema": schema}, "tools")
    return validator.accepts(text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\d{4}$"}, "2024", "2024\n"),
        ({"pattern": EMAIL}, "a.b@c.no", "a..b@c.no"),
        ({"pattern": r"^\p{Lu}[$[]\$$"}, "Å[$", "å[$"),
        ({"pattern": r"^(?<a>x){2}\u00e9$"}, "xxé", "xé"),
        ({"pattern": r"^[\u{1F600}-\u{1F64F}]\u{e9}$"}, "😀é", "aé"),
        ({"pattern": r"^[^]{2}[a-z]$"}, "\n]a", "ab"),
        ({"pattern": r"^[^\]]+$"}, "ab", "a]"),
        ({"pattern": r"^(?<a>.)\k<a>$"}, "xx", "xy"),
        ({"pattern": r"^\w+$"}, "e_1", "é"),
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
        (DRAFT_7 | {"type": "string", "format": "email"}, "no address", 1),
        ({"$schema": "https://example.invalid/own", "type": "string"}, "a", 1),
        ({"unevaluatedProperties": False, "patternProperties": {"^a": {}}}, {"ab": 1}, {"b": 1}),
    ],
)
def test_a_value_is_judged_by_its_schema(schema, good, bad):
    assert [accepts(schema, json.dumps(value)) for value in (good, bad)] == [True, False]


@pytest.mark.parametrize("text", ["", "NaN", "{} {}", "[" * 100_000, '"\ud800"'], ids=len)
def test_what_isnt_json_is_invalid(text):
    assert not accepts({}, text)


def node(kind):
    children = {"type": "array", "items": {"$ref": "#/$defs/node"}}
    return {"type": "object", "properties": {"children": children, "kind": {"const": kind}}}


UNION = {"$defs": {"node": {"anyOf": [*map(node, "abcd")]}}, "$ref": "#/$defs/node"}


@pytest.mark.parametrize(("depth", "width"), [(8, 1), (60, 1), (7, 3)])
def test_a_value_under_a_recursive_union_is_judged_however_deep_or_large(depth, width):
    """Each level is read once for each branch, which is exponential unless the validator remembers."""

    def tree(depth, leaf):
        return {"children": [tree(depth - 1, leaf)] * width, "kind": "d"} if depth else {"kind": leaf}

    assert [accepts(UNION, json.dumps(tree(depth, leaf))) for leaf in "de"] == [True, False]


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}
STUCK = "a" * 99 + "!"


@pytest.mark.timeout(60, method="thread")  # a signal can't interrupt the library
@pytest.mark.parametrize(
    ("schema", "value", "verdict"),
    [
        ({"$defs": DOUBLING, "$ref": "#/$defs/d0"}, 1, True),
        ({"unevaluatedProperties": False, "$defs": DOUBLING, "$ref": "#/$defs/d0"}, {"a": 1}, False),
        ({"unevaluatedItems": False, "$defs": DOUBLING, "$ref": "#/$defs/d0"}, [], True),
        ({"type": "string", "allOf": [{"$ref": "#"}]}, 1, False),
        ({"pattern": "^(a|aa)+$"}, STUCK, False),
        ({"not": {"pattern": "^(a|aa)+$"}}, STUCK, True),
        ({"pattern": r"^(a|aa)+\1$"}, STUCK, False),
        ({"not": {"pattern": r"^(a|aa)+\1$"}}, STUCK, False),  # past the bound, nothing passes
        ({"pattern": r"^(?:(?!xx)[\s\S])*$"}, "a b" * 50_000, True),
        ({"uniqueItems": True}, [{"a": n} for n in range(30_000)], True),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_check_that_could_be_endless_ends(schema, value, verdict):
    assert accepts(schema, json.dumps(value)) is verdict


LARGE_PATTERN = r"^\p{L}[\p{L} ]{0,63}$"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "strng"}}}, 'at /properties/a/type: "strng"'),
        ({"items": {"pattern": "("}}, "at /items/pattern"),
        ({"pattern": "(?:(?:a{999}){999}){999}"}, "too large"),
        ({"anyOf": [{"pattern": f"{LARGE_PATTERN}|{n}"} for n in range(1000)]}, "too large"),
        ({"$ref": "#/nowhere"}, "/nowhere"),
        ({"$ref": "other.json"}, "another document"),
        ({"const": "\ud800"}, "surrogate"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_schema_that_cant_be_compiled_is_refused_with_the_cause(schema, cause):
    with pytest.raises(InvalidRequest, match=f"^The schema .*{cause}") as caught:
        compile_schemas({"A good one": {}, "The schema": schema}, "tools")
    assert caught.value.param == "tools"


def test_hundreds_of_usual_patterns_and_a_few_large_ones_are_taken():
    assert accepts({"allOf": [{"pattern": f"{EMAIL}|{n}!"} for n in range(500)]}, '"a@b.no"')
    assert accepts({"allOf": [{"pattern": f"{LARGE_PATTERN}|{n}!"} for n in range(8)]}, '"Åse"')


def test_no_document_is_fetched(tmp_path):
    (other := tmp_path / "other.json").write_text('{"$defs": {"a": {"type": "string"}}}')
    for schema in ({"$dynamicRef": other.as_uri()}, {"$id": other.as_uri(), "$ref": "#/$defs/a"}):
        with pytest.raises(InvalidRequest, match="can't be compiled"):
            accepts(schema, '"a"')
