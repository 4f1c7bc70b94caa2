"""The bar for detection, on the real templates of trl, llama.cpp and vLLM."""

import re

import pytest

from tests.actors.dialects.table import CONFIRMED
from tests.support.template_corpus import corpus, misreading, renamed, writes_calls
from tests.support.templates import DETECTED
from thinkroute.actors import detect_dialect
from thinkroute.schemas import UnknownDialect

pytestmark = pytest.mark.heavy


def survey(change):
    """The dialect found for each changed template, and the share of those with calls that have one."""
    found, misread, with_calls = {}, {}, []
    for name, original in corpus().items():
        source = change(original)
        with_calls += [name] * writes_calls(source)
        try:
            found[name] = detect_dialect(source)
        except UnknownDialect:
            continue
        code = re.sub(r"(?s)\{#.*?#\}", "", original)
        think = (change("<think>"), change("</think>")) if "</think>" in code else None
        if fault := misreading(source, found[name], think):
            misread[name] = fault
    assert misread == {}
    assert len(with_calls) > 200
    refused = [name for name in with_calls if name not in found]
    print(f"{len(corpus())} templates; {len(with_calls)} write calls; refused: {refused}")
    return found, 1 - len(refused) / len(with_calls)


def test_real_templates_round_trip_and_known_families_keep_their_dialects():
    found, share = survey(str)
    assert share >= 0.95
    expected = {f"trl/{name}": dialect for name, dialect in DETECTED.items()} | {
        "llama.cpp/Kimi-K3": "kimi_k3",
        "llama.cpp/LFM2.5-Instruct": "lfm2",
        "llama.cpp/meetkai-functionary-medium-v3.1": "derived",
        "llama.cpp/openbmb-MiniCPM5-1B": "minicpm5",
        "llama.cpp/upstage-Solar-Open-100B": "solar_open",
        "trl/laguna": "poolside_v1",
        "trl/muse_spark": "muse",
        "trl/smollm2": "plain",
        "vllm/tool_chat_template_llama3.2_pythonic": "pythonic",
        "vllm/tool_chat_template_llama4_pythonic": "llama4_pythonic",
        "vllm/tool_chat_template_phi4_mini": "phi4_mini_json",
        "vllm/tool_chat_template_xlam_qwen": "xlam",
    }
    assert {name: found[name].name for name in expected} == expected
    assert {dialect.name for dialect in found.values()} - {"derived"} == CONFIRMED


@pytest.mark.parametrize("brackets", [False, True])
def test_real_templates_round_trip_with_their_markers_renamed(brackets):
    found, share = survey(lambda text: renamed(text, brackets=brackets))
    assert share >= 0.85
    assert not {"llama.cpp/Kimi-K2-Instruct", "llama.cpp/Kimi-K2-Thinking"} & set(
        found
    )  # They raise on a call.
    # Only a template whose markers have no letters to rename could still be a known family's.
    assert sum(dialect.name not in ("derived", "plain") for dialect in found.values()) < 3
