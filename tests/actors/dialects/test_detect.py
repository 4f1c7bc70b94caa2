"""Recognising a dialect from a template, a tokenizer, a folder or a model's name."""

import re

import pytest

from tests.support.hub import SMALL_MODEL, THINKING_MODEL, load_tokenizer, model_folder
from tests.support.templates import DETECTED, SOURCES
from tests.support.writing import FAMILIES, prompt_of, write_turn
from thinkroute.actors import detect_dialect, dialect_names, get_dialect
from thinkroute.schemas import Dialect, Markers, ModelNotLoaded, UnknownDialect

# By the name of trl's file, which detection never sees. The first that matches counts.
EXPECTED = {
    r"lfm2_v3|llama3_1_v2": None,  # variants without any call markers
    r"deepseekv3_v[56]": "deepseek_v31",
    r"deepseek_r1|deepseekv3": "deepseek_r1",
    r"deepseekv4_1": "deepseek_v41",
    r"gemma4|diffusion_gemma": "gemma4",
    r"glm4moe": "glm45",
    r"glm4_7|glm5": "glm47",
    r"gptoss": "gpt_oss",
    r"inkling": "inkling",
    r"lfm2": "lfm2",
    r"llama3_[12]": "llama3_json",
    r"mistral_(large_4|medium_3_5)": "mistral",
    r"nemotron_3": "nemotron3",
    r"olmo3": "olmo3",
    r"qwen3_([568]|coder)": "qwen3_coder",
    r"qwen3|qwen2_5(?!_vl)": "qwen3",
}


def test_every_real_template_gets_its_familys_dialect_or_none():
    for name in SOURCES:
        expected = next((dialect for start, dialect in EXPECTED.items() if re.match(start, name)), None)
        assert DETECTED.get(name) == expected, name
    assert len(DETECTED) > 100


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - set(DETECTED.values())))
def test_a_family_without_a_real_template_is_known_by_a_turn_of_its_own(name):
    turn = prompt_of(name) + write_turn(name, "{{ thought }}", "{{ text }}", [("f", {"a": 1})])
    assert detect_dialect(turn).name == name


def test_a_tokenizer_a_folder_and_a_name_all_work(tokenizer):
    for source in (tokenizer, tokenizer.chat_template, model_folder(THINKING_MODEL), THINKING_MODEL):
        assert detect_dialect(source) is get_dialect("qwen3")


def test_a_fine_tune_is_known_by_its_template_and_not_its_name(tmp_path):
    folder = tmp_path / "Qwen3-8B"
    load_tokenizer(SMALL_MODEL).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(SOURCES["glm4_7"], encoding="utf-8")
    assert detect_dialect(folder).name == "glm47"


def test_markers_in_a_comment_count_for_nothing():
    assert detect_dialect("{# was [TOOL_CALLS] #}" + SOURCES["qwen3"]).name == "qwen3"


def test_where_nothing_fits_the_dialects_are_listed():
    with pytest.raises(UnknownDialect, match=r"No dialect fits.*'plain'") as caught:
        detect_dialect(load_tokenizer(SMALL_MODEL))
    assert all(name in str(caught.value) for name in dialect_names())


def test_a_folder_that_holds_no_tokenizer_is_named(tmp_path):
    with pytest.raises(ModelNotLoaded, match=re.escape(tmp_path.name)):
        detect_dialect(tmp_path)


def test_your_own_dialect_is_tried_first():
    mine = Dialect(name="mine", think=Markers("<think>", "</think>"), signs=(("<think>",),))
    assert detect_dialect(SOURCES["qwen3"], dialects=[mine]) is mine
