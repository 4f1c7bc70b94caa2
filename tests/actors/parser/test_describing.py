"""A description of calls, run by llguidance, admits good calls and refuses those that break a schema."""

import json

import pytest

from tests.support.writing import CALLERS, CALLS, FAMILIES
from thinkroute.actors import get_dialect
from thinkroute.actors.parser.writing import describe_calls, write_calls
from thinkroute.router.engines.constraints.lark import lark, text_vocabulary
from thinkroute.schemas import Tool

pytestmark = pytest.mark.heavy

SPAN = {"type": "object", "properties": {"end": {"type": "integer"}}, "required": ["end"]}
PARAMETERS = {
    "type": "object",
    "properties": {
        "dry": {"type": "boolean"},
        "limit": {"type": "integer", "maximum": 9},
        "mode": {"enum": ["fast", "slow"]},
        "path": {"type": "string"},
        "span": {"$ref": "#/$defs/span"},
        "tags": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["limit", "path"],
    "additionalProperties": False,
    "$defs": {"span": SPAN},
}
LEAST = {"limit": 3, "path": "a b.txt"}
MOST = {"dry": True, "limit": 3, "mode": "slow", "path": "a", "span": {"end": 2}, "tags": [1, 2]}
BROKEN = [
    {"path": "a"},
    LEAST | {"limit": 10},
    LEAST | {"limit": "x"},
    MOST | {"mode": "odd"},
    LEAST | {"zone": 1},
]
NOW = Tool(
    name="now", parameters={"type": "object", "properties": {}, "additionalProperties": False}, strict=True
)


def tools(*, strict):
    return [Tool(name="read", parameters=PARAMETERS, strict=strict), NOW]


@pytest.fixture(scope="module")
def misjudged(tokenizer):
    """Gives the texts that a description judges otherwise than expected."""
    llguidance = pytest.importorskip("llguidance")
    vocabulary = text_vocabulary(
        llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id)
    )

    def judge(calls, good, bad):
        matcher = llguidance.LLMatcher(vocabulary, lark(calls), log_level=0)
        assert not matcher.is_error(), matcher.get_error()

        def admits(text):
            copy = matcher.deep_copy()
            return (
                copy.consume_tokens(tokenizer.encode(text, add_special_tokens=False)) and copy.is_accepting()
            )

        return [text for text in good if not admits(text)] + [text for text in bad if admits(text)]

    return judge


def written(name, *calls):
    """The calls as the model writes them, but with the spacing and quotes that a JSON schema demands."""
    text = write_calls(get_dialect(name), calls).replace("'", '"')
    for _, given in calls:
        text = text.replace(json.dumps(given, separators=(",", ":")), json.dumps(given))
    return text


@pytest.mark.parametrize("name", CALLERS)
def test_a_required_strict_call_is_held_to_its_tool(name, misjudged):
    calls = describe_calls(get_dialect(name), tools(strict=True), required=True, parallel=False)

    def block(*pairs):
        text = written(name, *pairs)
        return text[text.index(calls.opener) :]  # a tool's name before an envelope is optional

    good = [block(call) for call in (("read", LEAST), ("read", MOST), ("now", {}))]
    bad = [
        *(block(("read", given)) for given in BROKEN),
        block(("other", {})),
        block(("now", {}), ("now", {})),
    ]
    assert misjudged(calls, good, bad) == []


@pytest.mark.parametrize("name", FAMILIES)
def test_optional_calls_leave_text_free_and_a_lax_tools_schema_unenforced(name, misjudged):
    calls = describe_calls(get_dialect(name), tools(strict=False), required=False, parallel=True)
    good = ["No call.", "On it." + written(name, ("read", {"limit": 10}), ("now", {}))]
    good += [CALLS[name]([("read", LEAST)])] * (name == "gpt_oss")  # its models order a header in two ways
    assert misjudged(calls, good, ["On it." + CALLS[name]([("other", {})])]) == []


def test_there_is_no_description_where_no_marker_opens_an_optional_call():
    assert describe_calls(get_dialect("xlam"), [NOW], required=False, parallel=True) is None
    assert describe_calls(get_dialect("plain"), [NOW], required=True, parallel=True) is None
