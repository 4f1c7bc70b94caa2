"""Every real chat template that `trl` ships, given the conversations that real clients send."""

import re
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.asking import CITY, WEATHER, assistant, request, result, system, user
from tests.support.templates import DETECTED, SOURCES
from thinkroute.actors import Parser
from thinkroute.router.engines import Engine, Model
from thinkroute.schemas import Tool

NAMES = [name for name in SOURCES if "training" not in name]


class Idle(Engine):
    generate = None
    grammars = True


@cache
def model_for(name):
    """The template, on a tokenizer of single bytes, with whatever looks like a tag as a special token."""
    from transformers import PreTrainedTokenizerFast

    source = SOURCES[name]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(
        sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|</?think>|\[/?[A-Z_]{4,}\]", source)))
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return Model(tokenizer, Idle(), name=name, dialect=DETECTED.get(name, "plain"), chat_template=source)


def render(name, *messages, **fields):
    model = model_for(name)
    if model.dialect.calls is None:
        fields.pop("tools", None)
    return model.tokenizer.decode(model.prepare(request(*messages, **fields)).ids)


def session(word=lambda n: f"W{n}x"):
    """An agent's work, with 18 words that must all reach the model."""
    return [
        system(word(1)),
        user(word(2)),
        system(word(3)),
        assistant(word(4), ("toolu_01", f'{{"city": "{word(5)}"}}'), ("call_2", f'{{"city": "{word(6)}"}}')),
        result("toolu_01", word(7)),
        result("call_2", word(8)),
        user(word(9)),
        assistant(word(10)),
        user(word(11)),
        user(word(12)),
        assistant("", ("c3", f"{{broken {word(13)}")),
        system(word(14)),
        result("c3", word(15)),
        assistant(word(16), ("c4", f'{{"a": [1, {{"b": null}}], "c": "{word(17)}"}}'), reasoning="Thought."),
        result("c4", word(18)),
    ]


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_dropped(name):
    text = render(name, *session(), tools=(WEATHER,))
    assert [n for n in range(1, 19) if f"W{n}x" not in text] == []
    assert model_for(name).dialect.calls is None or WEATHER.description in text


@pytest.mark.parametrize("name", NAMES)
def test_odd_conversations_are_taken(name):
    bare = Tool(name="bare", parameters={"type": "object"})
    loose = {
        "a": {},
        "b": {"type": ["string", "null"]},
        "c": {"type": "array"},
        "d": {"$ref": "#"},
    }
    tools = (bare, Tool(name="loose", parameters={"type": "object", "properties": loose}))
    for messages in [
        [system("W1x")],
        [assistant("W1x"), user("b")],
        [user("W1x"), assistant(""), user("")],
        [user("a"), assistant("", reasoning="cut short"), user("W1x")],
        [user("a"), assistant("", ("c1", "{}")), user("W1x")],
        [user("W1x"), assistant("", ("c1", "")), result("c1", "")],
        [user("a"), assistant("W1x"), assistant("b", ("c1", "{}")), result("c1", "r")],
        [user("a"), assistant("W1x")],
        [result("gone", "W1x")],
    ]:
        assert "W1x" in render(name, *messages, tools=tools), messages


@pytest.mark.parametrize("name", NAMES)
def test_typed_special_tokens_stay_text(name):
    model = model_for(name)
    added = model.tokenizer.added_tokens_decoder
    tools = (WEATHER,) if model.dialect.calls else ()

    def specials(typed):
        prompt = model.prepare(request(*session(lambda n: f"{n}{typed}"), tools=tools))
        return [id for id in prompt.ids if id in added]

    assert specials("".join(token.content for token in added.values())) == specials("x")


@pytest.mark.parametrize("name", NAMES)
def test_the_reasoning_of_a_running_tool_loop_is_kept_if_the_template_keeps_any(name):
    source = SOURCES[name]
    kept = "Thought." in render(name, *session(), tools=(WEATHER,), thinking=True)
    assert (
        kept
        or model_for(name).dialect.name == "plain"
        or not re.search(r"reasoning_content|\.thinking", source)
    )


@pytest.mark.parametrize("name", NAMES)
def test_switches_forced_calls_and_schemas_leave_the_parser_where_they_should(name):
    dialect = model_for(name).dialect

    def phase(**fields):
        return Parser(
            dialect, prompt=render(name, user("a"), **fields), tools=[{"name": "get_weather"}]
        ).phase

    assert phase(thinking=False) != "reasoning"
    assert phase(output_schema=CITY) != "reasoning"
    for effort in ("minimal", "low", "medium", "high", "xhigh", "max"):
        render(name, user("a"), thinking=True, effort=effort)
    if dialect.calls:
        assert phase(tools=(WEATHER,), tool_choice="required", tool_name="get_weather") == "call"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "qwen3_coder", "glm4_7", "nemotron_3_nano", "llama3_1"])
def test_each_prompt_of_a_tool_loop_extends_the_last(name):
    history = [system("Be kind."), user("Weather?")]
    last = render(name, *history, tools=(WEATHER,))
    for n in range(3):
        history += [assistant("", (f"c{n}", '{"city": "Oslo"}'), reasoning="Hm."), result(f"c{n}", "Rain.")]
        text = render(name, *history, tools=(WEATHER,))
        assert text.startswith(last)
        last = text


@pytest.mark.parametrize("name", ["qwen3_6", "glm4_7", "nemotron_3_nano", "deepseekv4_1_flash"])
def test_reasoning_outlives_its_turn_where_the_template_has_a_switch_for_that(name):
    later = render(name, user("a"), assistant("b", reasoning="Thought."), user("c"))
    assert "Thought." in later
    assert later.startswith(render(name, user("a")))


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("gptoss", {"effort": "max"}, "Reasoning: high"),
        ("gptoss", {"thinking": False}, "Reasoning: low"),
        ("qwen3_8", {"effort": "max"}, "xhigh"),
        ("mistral_medium_3_5", {"thinking": True}, '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", {"thinking": False}, '"reasoning_effort": "none"'),
        ("gemma4", {"thinking": True}, "<|think|>"),
    ],
)
def test_effort_becomes_the_nearest_that_the_template_knows(name, fields, expected):
    assert expected in render(name, user("a"), **fields)
