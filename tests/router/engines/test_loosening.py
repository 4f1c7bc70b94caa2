"""A grammar admits every value that its schema does, as the libraries and the server that read it see it."""

import json
import subprocess

import httpx
import jsonschema_rs
import pytest

from tests.support.engines import PYTHON
from tests.support.hub import SMALL_MODEL, load_tokenizer
from tests.support.llama import llama_server
from tests.support.schemas import cases
from thinkroute.actors import get_dialect
from thinkroute.actors.parser.writing import describe_calls, write_calls
from thinkroute.router.engines.constraints.gbnf import answer_gbnf, gbnf
from thinkroute.router.engines.constraints.lark import guidance_schema, lark
from thinkroute.router.engines.constraints.loosening import loosened
from thinkroute.router.engines.constraints.structural_tag import structural_tag
from thinkroute.schemas import Tool

CASES = list(cases(400))
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
TREE = {"type": "array", "items": {"$ref": "#"}, "$id": "urn:tree"}
VALID = [
    ({"type": "string", "minLength": 1}, 'a\n"b'),
    ({"type": "string", "maxLength": 1000}, "é\n"),
    ({"type": "string", "pattern": "^https://"}, "https://a.b"),
    ({"type": "string", "pattern": r"^\p{L}+$"}, "Zoé"),
    ({"type": "string", "pattern": r"^(on|off|)\/[\w.\-]+$"}, "/a-b"),
    ({"type": "string", "format": "email"}, "é@a.b"),
    ({"type": "number", "minimum": 0, "maximum": 1}, 0.1234567),
    ({"type": "integer", "maximum": 2**64 - 1}, 1234567890),
    ({"type": "integer", "minimum": -120, "maximum": -8}, -103),
    ({"type": "object", "properties": {}}, {"a": 1}),
    ({"type": "object", "properties": {"a": {}, "b": False}}, {"a": 1, "c": 2}),
    ({"$schema": DRAFT_7, "type": "array", "items": [{"type": "integer"}]}, [1, "a"]),
    ({"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 1000}, [1, 2]),
    (TREE, [[]]),
]
# What the engines get right is still enforced.
INVALID = [
    ({"type": "string"}, 5),
    ({"enum": ["a", 0.5]}, "b"),
    ({"type": "string", "pattern": r"^\d{4}$"}, "123"),
    ({"type": "string", "pattern": r"^(?:a|b)\.$"}, "ax"),
    ({"type": "string", "format": "date"}, "today"),
    ({"type": "integer", "minimum": 8, "exclusiveMaximum": 121}, 7),
    ({"type": "integer", "minimum": 8, "exclusiveMaximum": 121}, 130),
    ({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}, {"b": 1}),
    ({"type": "object", "properties": {}, "additionalProperties": False}, {"b": 1}),
    ({"type": "array", "items": {"type": "integer"}, "maxItems": 1}, [1, 2]),
    ({"oneOf": [{"type": "null"}, {"allOf": [{"type": "boolean"}]}]}, 1),
    (TREE, [1]),
]
TABLE = [(*row, True) for row in VALID] + [(*row, False) for row in INVALID]
ROWS = TABLE + [(*case, True) for case in CASES]


def text(value):
    return json.dumps(value, ensure_ascii=False)


def misjudged(rows, verdicts):
    return [(*row[:2], got) for row, got in zip(rows, verdicts, strict=True) if got != row[2]][:3]


def call_rows(name):
    """Each case as a strict tool's call: its description, and the call as the dialect writes it."""
    dialect = get_dialect(name)
    for schema, value in CASES[:150]:
        tool = Tool(name="f", parameters=schema, strict=True)
        yield (
            describe_calls(dialect, [tool], required=True, parallel=False),
            write_calls(dialect, [("f", value)]),
        )


# JSON, raw values between tags, and typed tags.
dialects = pytest.mark.parametrize("name", ["qwen3", "glm47", "deepseek_v32"])


def test_the_cases_are_right_and_the_loosened_schemas_agree():
    for change in (dict, loosened):
        verdicts = [jsonschema_rs.is_valid(change(schema), value) for schema, value, _ in ROWS]
        # A format is only a note to this validator.
        assert [row[1] for row in misjudged(ROWS, verdicts)] == ["today"]


def test_a_schema_that_every_engine_gets_right_is_left_as_it_is():
    unit = {"type": "string", "enum": ["C", "F"], "description": "A unit."}
    days = {"type": ["integer", "null"], "minimum": 1, "default": 3}
    schema = {
        "title": "Ask",
        "type": "object",
        "properties": {"unit": {"$ref": "#/$defs/Unit"}, "days": days},
    }
    schema |= {"required": ["unit"], "additionalProperties": False, "$defs": {"Unit": unit}}
    assert loosened(schema, noted=True) == schema


@pytest.mark.parametrize(
    "schema",
    [
        {"type": 5, "enum": "a", "properties": [], "required": [1], "items": 3},
        {"type": ["string", {}], "pattern": 1, "format": [], "minLength": "1"},
        {"type": "integer", "minimum": float("inf"), "maximum": "9"},
        {"anyOf": [{"$ref": "#/nowhere"}, {"$ref": "#anchor"}, {"$ref": "#/anyOf"}, 7]},
        json.loads('{"items":' * 500 + "{}" + "}" * 500),
    ],
)
def test_a_broken_schema_of_a_tool_that_isnt_strict_gives_a_valid_one(schema):
    assert jsonschema_rs.meta.is_valid(loosened(schema, noted=True))


def llguidance_verdicts(rows):
    """Each row is a grammar and a text. A token is a byte."""
    llguidance = pytest.importorskip("llguidance")

    class Bytes:
        eos_token_id, bos_token_id, special_token_ids = 256, None, (256,)
        tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

        def __call__(self, data):
            return list(data)

    vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))
    for grammar, written in rows:
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        yield matcher.get_error() or (
            matcher.consume_tokens(list(written.encode())) and matcher.is_accepting()
        )


def test_llguidance_on_answers():
    rows = [(f"start: %json {guidance_schema(schema)}", text(value)) for schema, value, _ in ROWS]
    assert misjudged(ROWS, llguidance_verdicts(rows)) == []


@dialects
def test_llguidance_on_calls(name):
    rows = [(lark(calls), written, True) for calls, written in call_rows(name)]
    assert misjudged(rows, llguidance_verdicts(row[:2] for row in rows)) == []


XGRAMMAR = """
import json, sys
from xgrammar import Grammar
from xgrammar.testing import _is_grammar_accept_string as accepts
rows = json.load(sys.stdin)
print(json.dumps([accepts(getattr(Grammar, kind)(source), text) for kind, source, text in rows]))
"""


def xgrammar_verdicts(rows):
    if not PYTHON.exists():
        pytest.skip("needs the engines' environment, which .ci/run builds")
    done = subprocess.run([PYTHON, "-c", XGRAMMAR], input=json.dumps(rows), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


@pytest.mark.heavy
@pytest.mark.parametrize(("kind", "translate"), [("from_json_schema", loosened), ("from_ebnf", answer_gbnf)])
def test_xgrammar_on_answers(kind, translate):
    """xgrammar reads GBNF too, and is far quicker to ask than llama-server."""
    rows = [(kind, translate(schema), text(value)) for schema, value, _ in ROWS]
    assert misjudged(ROWS, xgrammar_verdicts(rows)) == []


@pytest.mark.heavy
@dialects
def test_xgrammar_on_calls(name):
    translations = {"from_structural_tag": structural_tag, "from_ebnf": gbnf}
    rows = [
        (kind, make(calls), call) for calls, call in call_rows(name) for kind, make in translations.items()
    ]
    assert misjudged([(*row[1:], True) for row in rows], xgrammar_verdicts(rows)) == []


@pytest.mark.heavy
def test_a_range_of_integers_in_gbnf_is_exact():
    ranges = [(8, 120), (-120, -8), (-9, 0), (0, 0), (95, None), (None, -15), (None, 40), (-33, None)]
    rows = []
    for least, most in ranges:
        grammar = answer_gbnf({"type": "integer", "minimum": least, "maximum": most})
        for number in [*range(-130, 131), 10**20, -(10**20)]:
            is_inside = (least is None or number >= least) and (most is None or number <= most)
            rows.append((grammar, str(number), is_inside))
    assert misjudged(rows, xgrammar_verdicts([("from_ebnf", *row[:2]) for row in rows])) == []


def distinct_tokens(vocabulary, rest, used=()):
    """A way to spell a text in which no token comes twice."""
    for size in range(1, len(rest) + 1):
        token = vocabulary.get(rest[:size])
        if token not in (None, *used) and (found := distinct_tokens(vocabulary, rest[size:], (*used, token))):
            return found
    return None if rest else used


@pytest.mark.heavy
def test_llama_server_lets_the_model_write_what_the_table_admits():
    """Biases make the model want the value's tokens in their order, and a penalty makes it want each once."""
    tokenizer = load_tokenizer(SMALL_MODEL)
    vocabulary = {tokenizer.decode([id]): id for id in range(len(tokenizer))}
    with llama_server() as url:

        def writes(schema, value):
            if isinstance(value, str):  # Its two quotes are different tokens only beside brackets.
                schema, value = {"type": "array", "items": schema}, [value]
            wanted = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
            tokens = [*distinct_tokens(vocabulary, wanted), tokenizer.eos_token_id]
            asked = {
                "prompt": [20_000],
                "grammar": answer_gbnf(schema),
                "logit_bias": [[token, 100 * (len(tokens) - place)] for place, token in enumerate(tokens)],
                "presence_penalty": 10_000,
                "temperature": 0,
                "max_tokens": len(tokens),
            }
            reply = httpx.post(f"{url}/completions", json=asked, timeout=300).raise_for_status().json()
            return (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (wanted, "stop")

        assert misjudged(TABLE, [writes(schema, value) for schema, value, _ in TABLE]) == []
