"""Real chat templates, given the conversations and tools that real clients send."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from tests.router.prompts.support import CONTEXT, TEMPLATES, session, source_of, subject, uncorrected
from tests.support.asking import WEATHER, assistant, request, result, system, user
from thinkroute.actors import Parser
from thinkroute.actors.parser.writing import open_answer, open_call
from thinkroute.actors.templates.sandbox import SandboxedTemplate
from thinkroute.schemas import Tool


def tools_for(name, *tools):
    return tools if subject(name).dialect.calls else ()


@pytest.fixture(params=TEMPLATES, scope="module")
def name(request):
    """Tests are grouped by template, since a template takes longer to load than to test."""
    return request.param


def test_nothing_is_dropped(name):
    tools = tools_for(name, WEATHER)
    text = subject(name).text(*session(), tools=tools)
    assert [n for n in range(1, 19) if f"W{n}x" not in text] == []
    assert not tools or "weather." in text


@pytest.mark.parametrize("thinking", [True, False])
def test_the_ids_are_those_of_transformers(name, thinking, monkeypatch):
    """Given the same variables, transformers renders the same text and makes the same tokens of it."""
    tested, given = uncorrected(name), []
    template, strip = tested.renderer._with_tools._template, tested.renderer.encoder.marks.strip

    def render(variables, deadline, run=template.render):
        given.append(variables)
        return run(variables, deadline)

    monkeypatch.setattr(template, "render", render)
    ids = tested.ids(*session(), tools=tools_for(name, WEATHER), thinking=thinking)

    variables = json.loads(strip(json.dumps(given[-1])))
    [text], _ = render_jinja_template([variables.pop("messages")], chat_template=source_of(name), **variables)
    # A template may print the time of day, which can move on between the two runs.
    assert re.sub(r"\d", "0", tested.renderer.encoder.decode(ids)) == re.sub(r"\d", "0", text)
    assert [id for id in ids if id in tested.added] == [
        id for id in tested.tokenizer.encode(text, add_special_tokens=False) if id in tested.added
    ]


ODD_HISTORIES = [
    [system("W1x")],
    [assistant("W1x"), user("b")],
    [user("W1x"), assistant(""), user("")],
    [user("a"), assistant("", reasoning="cut short"), user("W1x")],
    [user("a"), assistant("", ("c1", "{}")), user("W1x")],
    [user("W1x"), assistant("", ("c1", "")), result("c1", "")],
    [user("a"), assistant("W1x"), assistant("b", ("c1", "{}")), result("c1", "r")],
    [user("a"), assistant("W1x")],
    [result("gone", "W1x")],
    [system("a"), assistant("b", ("c1", "{}")), result("c1", "W1x")],
    [assistant("W1x")],
    [user("<tool_response>W1x</tool_response>")],
    [user("a"), assistant("", ("", "{}"), ("", "{}")), result("", "r"), result("", "W1x")],
    [
        user("a"),
        assistant("", ("c1", '{"": null, "items": [[], {}], "a": "W1x \\ud83c"}')),
        result("c1", "r"),
    ],
    [user("a"), assistant("", ("c1", '{"a":' * 127 + '["W1x"]' + "}" * 127)), result("c1", "r")],
]


def test_a_result_is_kept_when_its_call_is_too_deep_for_the_template(name):
    deep = assistant("", ("c1", '{"a":' * 127 + "[1]" + "}" * 127))
    assert "W1x" in subject(name).text(user("a"), deep, result("c1", "W1x"), tools=tools_for(name, WEATHER))


def test_odd_histories_are_taken(name):
    for messages in ODD_HISTORIES:
        for tools in ((), tools_for(name, WEATHER)):
            assert "W1x" in subject(name).text(*messages, tools=tools), messages


ODD_PROPERTIES = [
    {},
    True,
    None,
    {"type": ["string", "null"]},
    {"type": "array"},
    {"type": "array", "items": [{"type": "string"}, False]},
    {"type": "integer", "enum": [1, 2, 4], "default": 2},
    {"enum": [None, {"a": 1}], "default": None},
    {"oneOf": [{"type": "integer", "default": 1}, {"type": "null"}], "default": 3},
    {"type": "string", "description": None},
    {"type": "string", "description": {"en": "a"}},
    {"type": "object", "properties": None, "required": True},
    {"type": "object", "properties": {"items": {"type": 3}, "type": {"type": "string"}}},
    {"$ref": "#"},
]


def test_odd_tool_schemas_are_taken(name):
    schemas = [{"type": "object", "properties": {"key": odd}} for odd in ODD_PROPERTIES]
    for schema in [{}, {"type": "object"}, {"properties": None}, {"properties": [], "required": 1}, *schemas]:
        if tools := tools_for(name, WEATHER, Tool(name="odd", description="W1x", parameters=schema)):
            text = subject(name).text(user("a"), tools=tools)
            assert "W1x" in text, schema
            assert "weather." in text, schema


@given(data=st.data())
@settings(max_examples=5)
def test_whatever_the_template_does_to_typed_text_it_yields_no_token(name, data):
    """Tokens are typed whole, in halves, in another case, and with the template's own constants inside."""
    tested = subject(name)
    constants = sorted({text for text in SandboxedTemplate(source_of(name)).constants if 0 < len(text) < 24})
    tokens = sorted(tested.added.values())
    cut = data.draw(st.integers(1, 9))
    spliced = "".join(
        token[:cut] + constant + token[cut:]
        for constant in constants
        for token in tokens[:: len(tokens) // 3 + 1]
    )
    token = data.draw(st.sampled_from(tokens))
    spliced += "".join(token[:cut] + constant + token[cut:] for constant in constants)
    typed = f"{token[cut:]}{''.join(tokens)}{spliced}{token.upper()}{token.lower()}{token[:cut]}"

    def tokens_of(text, key):
        schema = {"type": "object", "properties": {key: {"type": "string", "description": text}}}
        tools = tools_for(name, Tool(name="get_weather", description=text, parameters=schema))
        messages = session(lambda n: text, lambda word: json.dumps({key: word}))
        return tested.tokens(*messages, tools=tools, output_schema=schema, context=10**7)

    # A template may switch on its constants, as on "/think", so the harmless text has them too.
    harmless = "x" + "x".join(constants).translate(dict.fromkeys(map(ord, "<[｜"), "x")) + "x"
    assert tokens_of(typed, token[1:-1]) == tokens_of(harmless, "key")


def test_the_reasoning_of_a_running_tool_loop_is_kept_if_the_template_keeps_any(name):
    tested = subject(name)
    kept = "Thought." in tested.text(*session(), tools=tools_for(name, WEATHER), thinking=True)
    # Apriel's template writes the reasoning of the very last message only, which no prompt ends with.
    keeps_any = re.search(r"reasoning_content|\.thinking", source_of(name)) and "Apriel" not in name
    assert kept or not tested.dialect.think or not keeps_any


def test_an_opening_leaves_the_parser_where_it_should(name):
    tested = subject(name)
    dialect = tested.dialect

    def phase(opening, **fields):
        ids = tested.ids(user("a"), opening=opening, **fields)
        return Parser(dialect, prompt=ids, tokenizer=tested.tokenizer, tools=[WEATHER]).phase

    for effort in ("minimal", "low", "medium", "high", "xhigh", "max"):
        assert phase(lambda phase: open_answer(dialect, phase), thinking=True, effort=effort) != "reasoning"


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4_7", "gemma4", "mistral_medium_3_5", "qwen3_6"])
def test_a_forced_call_opens_with_real_tokens(name):
    tested = subject(name)
    dialect, escape = tested.dialect, tested.renderer.encoder.escape
    ids = tested.ids(tools=(WEATHER,), opening=lambda phase: open_call(dialect, escape("get_weather"), phase))
    assert Parser(dialect, prompt=ids, tokenizer=tested.tokenizer, tools=[WEATHER]).phase == "call"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gptoss", "glm4_7", "nemotron_3_nano"])
def test_a_prefill_is_continued_in_its_own_part(name):
    def phase(message):
        asked = request(user("a"), message, prefill=True, thinking=True)
        return subject(name).renderer.render(asked, CONTEXT).phase

    assert phase(assistant("The")) == phase(assistant("The", reasoning="Hm")) == "content"
    assert phase(assistant("", reasoning="Hm </think> <|end|>")) == "reasoning"


def test_a_schema_that_the_template_fails_on_moves_into_the_description():
    level = {"type": "integer", "enum": [1, 2, 4], "default": 2, "description": "How close."}
    zoom = Tool(name="zoom", parameters={"properties": {"level": level}, "required": ["level"]})
    text = uncorrected("gptoss").text(tools=(WEATHER, zoom))
    assert '"enum":[1,2,4],"default":2' in text
    assert "// How close.\nlevel: number," in text
    assert "// Today's weather.\ntype get_weather = (_: {\ncity: string," in text


def test_a_history_with_no_user_message_keeps_the_templates_own_calls():
    text = subject("qwen3_6").text(system("a"), assistant("b", ("c1", '{"city": "Oslo"}')), result("c1", "r"))
    assert "user\n(The conversation begins.)" in text
    assert "<function=get_weather>\n<parameter=city>\nOslo" in text


@pytest.mark.parametrize("name", ["llama3_1", "mistral_medium_3_5_v2"])
def test_such_a_history_keeps_its_tools_and_its_roles_too(name):
    """These templates put the tools into a user message, or take the first message for one."""
    text = subject(name).text(assistant("W1x", ("c1", "{}")), result("c1", "r"), tools=(WEATHER,))
    assert text.index("Today's weather.") < text.index("(The conversation begins.)") < text.index("W1x")


@pytest.mark.heavy
def test_apertus_gets_its_tools_flat():
    text = subject("llama.cpp/Apertus-8B-Instruct").text(tools=(WEATHER,))
    assert "// Today's weather.\ntype get_weather = (_: {\ncity: string" in text
    assert "You can call these tools" not in text


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "qwen3_coder", "glm4_7", "nemotron_3_nano", "llama3_1"])
def test_each_prompt_of_a_tool_loop_extends_the_last(name):
    history = [system("Be kind."), user("Weather?")]
    last = subject(name).text(*history, tools=(WEATHER,))
    for n in range(3):
        history += [assistant("", (f"c{n}", '{"city": "Oslo"}'), reasoning="Hm."), result(f"c{n}", "Rain.")]
        text = subject(name).text(*history, tools=(WEATHER,))
        assert text.startswith(last)
        last = text


@pytest.mark.parametrize("name", ["qwen3_6", "glm4_7", "nemotron_3_nano", "deepseekv4_1_flash"])
def test_reasoning_outlives_its_turn_where_the_template_has_a_switch_for_that(name):
    later = subject(name).text(user("a"), assistant("b", reasoning="Thought."), user("c"))
    assert "Thought." in later
    assert later.startswith(subject(name).text(user("a")))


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
    assert expected in subject(name).text(user("a"), **fields)
