"""The translations of a call format, run by the libraries and the server that read them."""

import json
import re
import subprocess

import httpx
import pytest

from tests.support.commands import ROOT
from tests.support.llama import llama_server
from thinkroute.router.engines.constraints.gbnf import gbnf
from thinkroute.router.engines.constraints.lark import lark, text_vocabulary
from thinkroute.router.engines.constraints.structural_tag import structural_tag
from thinkroute.schemas.constraint import (
    CallFormat,
    Characters,
    Exact,
    JsonValue,
    Many,
    Maybe,
    OneOf,
    Raw,
    Series,
)

TREE = {
    "type": "object",
    "properties": {
        "note": {"type": ["string", "null"]},
        "unit": {"enum": ["C", "é"]},
        "kids": {"type": "array", "items": {"$ref": "#"}},
        "size": {"anyOf": [{"type": "integer"}, {"type": "boolean"}]},
    },
    "required": ["unit"],
    "additionalProperties": False,
}
BLOCK = Series(
    (
        Exact("\n"),
        OneOf(
            (
                Series((Exact("tree:"), Characters("ab-]", 2, 3), JsonValue(TREE))),
                Series(
                    (Exact("text"), Maybe(Exact("\n<note>")), Many(Series((Exact("\n<v>"), Raw("<</v>")))))
                ),
                Series(()),
            )
        ),
        Exact("\n"),
        Exact("</tool_call>"),
    )
)


def call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


GOOD = [
    "",
    'tree:a-{"unit": "C"}',
    'tree:]ab{"note": null, "unit": "é", "kids": [{"unit": "C", "size": 3}, {"unit": "C"}], "size": true}',
    r'tree:ab{"note": "Troms\u00f8 \ud83d\ude00", "unit": "C"}',
    "text",
    "text\n<note>\n<v>a </v> <tool_call>\n😀<<</v>\n<v><</v>",
]
BAD = [
    'tree:a{"unit": "C"}',
    'tree:ac{"unit": "C"}',
    'tree:ab{"unit": "F"}',
    'tree:ab{"note": "x"}',
    'tree:ab{"unit": "C", "more": 1}',
    'tree:ab{"unit": "C", "kids": [{"unit": "C", "size": 1.5}]}',
    "text\n<v>a<</v>b<</v>",
    "other",
]
ONE = call("text")
FREE = CallFormat(opener="<tool_call>", block=BLOCK)
REQUIRED = CallFormat(opener="<tool_call>", block=BLOCK, required=True, separator="\n")
# Each row is a format, an output, and whether the format admits the output.
ROWS = [
    *[(calls, call(body), body in GOOD) for calls in (FREE, REQUIRED) for body in GOOD + BAD],
    (FREE, "<think>Hm <tool.</think>No call. <", True),
    (FREE, f"<think>Hm.</think><{ONE} and {ONE}.", True),
    (FREE, f"<<tool_{call('other')}", False),
    (FREE, ONE.removesuffix("</tool_call>"), False),
    (REQUIRED, f"{ONE}\n{ONE}", True),
    (REQUIRED, f"Hi {ONE}", False),
    (REQUIRED, "", False),
    (CallFormat(opener="<tool_call>", block=BLOCK, repeats=False), f"Hi {ONE}", True),
    (CallFormat(opener="<tool_call>", block=BLOCK, repeats=False), ONE + ONE, False),
    (CallFormat(opener="<tool_call>", block=BLOCK, repeats=False, required=True), ONE + ONE, False),
]


def wrong(rows, verdicts):
    return [
        (calls.required, text) for (calls, text, good), got in zip(rows, verdicts, strict=True) if got != good
    ]


def llguidance_verdicts(rows, tokenizer):
    llguidance = pytest.importorskip("llguidance")
    vocabulary = text_vocabulary(
        llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id)
    )
    for calls, text, _ in rows:
        matcher = llguidance.LLMatcher(vocabulary, lark(calls), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        yield (
            matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False))
            and matcher.is_accepting()
        )


def test_llguidance_admits_what_the_format_does(tokenizer):
    assert wrong(ROWS, llguidance_verdicts(ROWS, tokenizer)) == []


XGRAMMAR = """
import json, sys, xgrammar
from xgrammar.testing import _is_grammar_accept_string as accepts
read = {"structural_tag": xgrammar.Grammar.from_structural_tag, "gbnf": xgrammar.Grammar.from_ebnf}
print(json.dumps([accepts(read[kind](grammar), text) for kind, grammar, text in json.load(sys.stdin)]))
"""


@pytest.mark.heavy
@pytest.mark.parametrize("translate", [structural_tag, gbnf])
def test_xgrammar_admits_what_the_format_does(translate):
    """xgrammar reads GBNF too, and unlike llama-server it can be asked about a given text."""
    python = ROOT / ".cache/engines/bin/python"
    if not python.exists():
        pytest.skip("needs the engines' environment, which .ci/run builds")
    asked = [(translate.__name__, translate(calls), text) for calls, text, _ in ROWS]
    done = subprocess.run([python, "-c", XGRAMMAR], input=json.dumps(asked), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert wrong(ROWS, json.loads(done.stdout)) == []


@pytest.mark.heavy
def test_llama_server_writes_what_the_format_admits():
    """Left alone, the small model would answer this prompt in prose."""
    block = Series(
        (Exact("tree:"), Characters("ab-]", 2, 3), JsonValue(TREE), Raw("."), Exact("</tool_call>"))
    )
    asked = {"prompt": "Once upon a time", "max_tokens": 30, "temperature": 0}
    with llama_server() as url:

        def write(calls):
            reply = httpx.post(f"{url}/completions", json=asked | {"grammar": gbnf(calls)}, timeout=300)
            return reply.raise_for_status().json()["choices"][0]["text"]

        forced = write(CallFormat(opener="<tool_call>", block=block, required=True))
        assert re.match(r'<tool_call>tree:[]ab-]{2,3}{"(note|unit)":', forced)
        assert re.fullmatch(r"[^<]{20,}", write(FREE))
