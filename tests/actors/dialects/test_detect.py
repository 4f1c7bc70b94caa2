"""Recognising a dialect from a template, a tokenizer, a folder or a model's name."""

import re
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.support.hub import SMALL_MODEL, THINKING_MODEL, load_tokenizer, model_folder
from tests.support.templates import SOURCES
from thinkroute.actors import detect_dialect, dialect_names, get_dialect, parse
from thinkroute.actors.parser.writing import write_calls
from thinkroute.schemas import Dialect, Markers, ModelNotLoaded, UnknownDialect


def test_a_tokenizer_a_folder_and_a_name_all_work(tokenizer):
    for source in (tokenizer, tokenizer.chat_template, model_folder(THINKING_MODEL), THINKING_MODEL):
        assert detect_dialect(source) is get_dialect("qwen3")


def test_a_fine_tune_is_known_by_its_template_and_not_its_name(tmp_path):
    folder = tmp_path / "Qwen3-8B"
    load_tokenizer(SMALL_MODEL).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(SOURCES["glm4_7"], encoding="utf-8")
    assert detect_dialect(folder).name == "glm47"


def test_a_template_can_replace_the_tokenizers(tokenizer):
    assert detect_dialect(tokenizer, template=SOURCES["glm4_7"]).name == "glm47"


def test_of_several_templates_the_one_for_tools_counts():
    templates = {"default": SOURCES["smollm2"], "tool_use": SOURCES["qwen3_coder"]}
    assert detect_dialect(SimpleNamespace(chat_template=templates)).name == "qwen3_coder"


@pytest.mark.parametrize("mention", ["{# was [TOOL_CALLS] #}", "{% set unused = '<function=' %}"])
def test_markers_that_the_template_never_writes_count_for_nothing(mention):
    assert detect_dialect(mention + SOURCES["qwen3"]).name == "qwen3"


def test_a_model_without_markers_is_plain_and_reads_json_calls():
    dialect = detect_dialect(load_tokenizer(SMALL_MODEL))
    assert (dialect.name, dialect.think) == ("plain", None)
    output = 'Wait.\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call><|im_end|>'
    turn = parse(dialect, output, prompt="<|im_start|>assistant\n", tools=[{"name": "now"}])
    assert (turn.content, [call.name for call in turn.tool_calls]) == ("Wait.", ["now"])


def test_lfm25_instruct_is_lfm2_though_its_template_has_no_call_markers():
    assert detect_dialect(SOURCES["lfm2_v3"]) is get_dialect("lfm2")


@pytest.mark.parametrize(("name", "gap"), [("laguna", "\n"), ("laguna_v3", "")])
def test_a_familys_calls_are_written_with_this_templates_whitespace(name, gap):
    dialect = detect_dialect(SOURCES[name])
    assert dialect.name == "poolside_v1"
    assert write_calls(dialect, [("f", {"a": 1})]).startswith(
        f"<tool_call>f{gap}<arg_key>a</arg_key>{gap}<arg"
    )


def test_a_folder_that_holds_no_tokenizer_is_named(tmp_path):
    with pytest.raises(ModelNotLoaded, match=re.escape(tmp_path.name)):
        detect_dialect(tmp_path)


def test_your_own_dialect_is_tried_first_with_or_without_signs():
    for signs in ((), (("<think>",),)):
        mine = replace(get_dialect("qwen3"), name="mine", signs=signs)
        assert detect_dialect(SOURCES["qwen3"], dialects=[mine]) is mine


def test_your_own_dialect_must_pass_too():
    without_calls = Dialect(name="mine", think=Markers("<think>", "</think>"), signs=(("<think>",),))
    assert detect_dialect(SOURCES["qwen3"], dialects=[without_calls]).name == "qwen3"


def test_a_template_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr("thinkroute.actors.detection.derivation.turns.MAX_SECONDS", 0.2)
    with pytest.raises(UnknownDialect, match="runs for over"):
        detect_dialect("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")


def test_an_excerpt_that_writes_no_turn_goes_by_its_signs():
    assert detect_dialect("{{ '<|im_start|>' }} ... <function=").name == "qwen3_coder"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("Just some words.", "doesn't write an assistant's answer"),
        ("<|im_start|><tool_call>\n\n{% if %}", "broken at line 3"),
        ("{{ raise_exception('No.') }} ", "raises TemplateError: No."),
        ("{{ ''.__class__.__mro__[1].__subclasses__() }} ", "raises SecurityError"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "raises RecursionError"),
        ("{{ 'word ' * 100000 }}", "writes over 256 KiB"),
        ("{{ messages[0].content }}{{ '<a>' * 9999 }}", "over 8 KiB around a one-word answer"),
        ("word " * 100_000, "longer than 256 KiB"),
        (SimpleNamespace(chat_template=None), "no chat template"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_gives_the_cause_and_lists_the_dialects(source, cause):
    with pytest.raises(UnknownDialect, match=re.escape(cause)) as caught:
        detect_dialect(source)
    assert all(name in str(caught.value) for name in dialect_names())
