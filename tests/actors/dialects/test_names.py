"""Dialects by their own names, and by the names of vLLM's and SGLang's parsers."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.support.parsing import streamed
from tests.support.writing import CALLS, FAMILIES, calls_of, tools_for
from thinkroute.actors import dialect_names, get_dialect, parse
from thinkroute.schemas import Dialect, HeadedCalls, InvalidDialect, Markers, UnknownDialect

PEERS_NAMES = {
    "qwen3": "qwen3 qwen qwen25 hermes qwen3_json",
    "qwen3_thinking": "qwen3-thinking",
    "qwen3_coder": "qwen3_coder qwen3_xml",
    "deepseek_r1": "deepseek-r1 deepseekv3",
    "deepseek_v31": "deepseekv31 deepseek_v31",
    "deepseek_v32": "deepseekv32 deepseek_v32",
    "deepseek_v4": "deepseek-v4 deepseekv4",
    "deepseek_v41": "deepseek-v41 deepseekv41",
    "glm45": "glm45 glm",
    "minimax_m2": "minimax minimax-m2",
    "minimax_m2_append_think": "minimax-append-think minimax_m2_append_think",
    "minimax_m3": "minimax-m3",
    "nemotron3": "nemotron_3 nemotron_v3",
    "cohere_command4": "cohere_command4 cohere_command3",
    "gpt_oss": "gpt-oss openai_gptoss openai",
    "apertus": "apertus apertus2509",
    "llama3_json": "llama3 llama3_json llama4_json",
}


def test_every_family_has_a_writer_in_the_tests():
    assert sorted(CALLS) == FAMILIES


@pytest.mark.parametrize(("dialect", "names"), PEERS_NAMES.items())
def test_a_peers_name_works_in_any_case_and_with_either_separator(dialect, names):
    for name in names.split():
        for spelling in (name, name.upper(), name.replace("-", "_"), name.replace("_", "-").title()):
            assert get_dialect(spelling).name == dialect


@pytest.mark.parametrize("name", ["deepseek_v3", "DeepSeek-V3"])
def test_a_name_with_several_meanings_lists_them(name):
    with pytest.raises(UnknownDialect, match=r"deepseek_r1.*deepseek_v31.*deepseek_v32"):
        get_dialect(name)


def test_an_unknown_name_gets_the_nearest_and_the_list():
    with pytest.raises(UnknownDialect, match="Did you mean 'qwen3_coder'") as caught:
        get_dialect("qwen3coder")
    assert all(name in str(caught.value) for name in dialect_names())


def test_append_think_leaves_the_block_in_the_content_and_still_reads_calls():
    calls = [("get", {"city": "Oslo"})]
    output = "Hm.\n</think>\n\nSure.\n" + CALLS["minimax_m2"](calls)
    for prompt in (None, "]~b]ai\n<think>\n"):
        turn = streamed("minimax-append-think", output, prompt=prompt, tools=tools_for(calls))
        assert (turn.reasoning, turn.content) == (None, "<think>Hm.\n</think>\n\nSure.")
        assert calls_of(turn) == calls


def test_plain_takes_every_marker_for_text():
    output = '<think>a</think><tool_call>{"name": "get"}</tool_call>'
    assert parse("plain", output, tools=[{"name": "get"}]).content == output


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"think": Markers("<t>")}, "closing marker"),
        ({"start": "reasoning"}, "needs think markers"),
        ({"start": "answer"}, "start must be"),
        ({"calls": HeadedCalls(Markers(""), ">", Markers(">"))}, "opening marker"),
        ({"other_ends": ["<eos>"]}, "tuples"),
    ],
)
def test_a_dialect_that_cannot_work_is_refused_when_it_is_made(fields, cause):
    with pytest.raises(InvalidDialect, match=cause):
        Dialect(name="mine", **fields)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_parser_goes_by_a_dialects_data_and_not_its_name(name):
    calls = [("get", {"city": "Oslo"})]
    renamed = replace(get_dialect(name), name="other", models="", signs=())
    assert (
        calls_of(parse(renamed, CALLS[name](calls), prompt=renamed.turn.open, tools=tools_for(calls)))
        == calls
    )


def test_the_parsers_source_names_no_model():
    families = {re.match("[a-z]+", name)[0] for name in FAMILIES} | {"hermes", "harmony"}
    paths = list((Path(__file__).parents[3] / "actors/parser").rglob("*.py"))
    assert paths
    for path in paths:
        assert not families & set(re.findall("[a-z]+", path.read_text(encoding="utf-8").lower())), path
