"""Requests into ids, with a real tokenizer."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.router.prompts.support import CONTEXT, Subject, byte_tokenizer, source_of, subject
from tests.support.asking import CALL, CITY, WEATHER, assistant, request, result, system, user
from tests.support.hub import SMALL_MODEL, load_tokenizer
from thinkroute.actors import parse
from thinkroute.router.prompts.images import NOTE
from thinkroute.router.prompts.renderer import Renderer
from thinkroute.schemas import InvalidOptions, InvalidRequest, Message, ModelNotLoaded, Tool
from thinkroute.schemas.request import Image


@pytest.mark.parametrize("thinking", [True, False])
def test_ordinary_requests_get_exactly_transformers_ids(smol, tokenizer, thinking):
    spec = {"name": WEATHER.name, "description": WEATHER.description, "parameters": CITY}
    expected = tokenizer.apply_chat_template(
        [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Is 1 < 2?"}],
        tools=[{"type": "function", "function": spec}],
        add_generation_prompt=True,
        enable_thinking=thinking,
    )["input_ids"]
    assert smol.ids(system("Be kind."), user("Is 1 < 2?"), tools=(WEATHER,), thinking=thinking) == expected


def test_the_next_prompt_extends_this_one_and_the_models_output(smol, tokenizer):
    """The template knows neither `tool_calls` nor reasoning."""
    output = tokenizer.encode(f"<think>\nLook it up.\n</think>\n\n{CALL}<|im_end|>")
    known = smol.ids(user("Weather?"), tools=(WEATHER,)) + output
    called = assistant("", ("c1", '{"city":"Oslo"}'), reasoning="Look it up.")
    assert smol.ids(user("Weather?"), called, result("c1", "Rain."), tools=(WEATHER,))[: len(known)] == known


def test_a_think_block_sent_back_inside_content_is_reasoning(smol):
    inline = smol.ids(user("a"), assistant("<think>\nHm.\n</think>\n\nYes."), user("b"))
    assert inline == smol.ids(user("a"), assistant("Yes.", reasoning="Hm."), user("b"))


@pytest.mark.parametrize(
    "arguments",
    ['{"city": "Os', "[1]", '{"a": NaN}', '{"a":' * 9000, '{"a":' * 129 + "1" + "}" * 129],
    ids=len,
)
def test_broken_arguments_in_the_history_are_shown_not_refused(smol, arguments):
    text = smol.text(user("a"), assistant("", ("c1", arguments)), result("c1", "Error"), tools=(WEATHER,))
    assert '{"invalid_arguments": "' + arguments.replace('"', '\\"') + '"}' in text


def test_results_follow_their_calls_in_order_and_none_is_lost(smol):
    called = assistant("", ("c1", "{}"), ("c2", "{}"), ("c3", ""))
    text = smol.text(result("c0", "zero"), called, result("c2", "two"), system("note"), result("c1", "one!"))
    places = [text.rindex(word) for word in ("zero", "one!", "two", "(no result)", "note")]
    assert places == sorted(places)


def test_a_deferred_tool_is_listed_only_when_it_is_forced(smol):
    tools = (WEATHER, Tool(name="hidden", parameters={}, deferred=True))
    assert "hidden" not in smol.text(tools=tools)
    assert "hidden" in smol.text(tools=tools, tool_choice="required", tool_name="hidden")


def test_half_an_emoji_is_replaced_wherever_it_is(smol):
    half = "\ud83d"
    schema = {"title": f"4{half}"}
    text = smol.text(
        user(f"1{half}"),
        assistant("", (half, '{"a": "2\\ud83d"}'), reasoning=f"3{half}"),
        result(half, "\ud83d\ude00"),
        tools=(Tool(name="t", parameters=schema),),
        output_schema=schema,
        caller=half,
    )
    assert all(part in text for part in ("1\ufffd", "2\ufffd", "3\ufffd", "4\ufffd", "😀"))


def test_threads_can_share_a_renderer(smol):
    messages = [user(f"<think> {n} " * 200) for n in range(32)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(smol.ids, messages)) == [smol.ids(message, caller="b") for message in messages]


@pytest.mark.parametrize(
    ("fields", "param"), [({"effort": "heroic"}, "effort"), ({"prefill": True}, "messages")]
)
def test_what_cant_be_honoured_is_named(smol, fields, param):
    with pytest.raises(InvalidRequest) as caught:
        smol.ids(**fields)
    assert caught.value.param == param


def test_a_model_says_what_it_lacks():
    source = (
        "{% if 'bad' in messages[-1].content %}{{ raise_exception('No <s> words') }}{% endif %}{{ messages }}"
    )
    tested = Subject(byte_tokenizer(), source, dialect="plain")
    with pytest.raises(InvalidRequest, match=r"this request: No <s> words$"):
        tested.ids(user("bad"))
    with pytest.raises(InvalidRequest, match="can't use tools"):
        tested.ids(tools=(WEATHER,))


def test_a_history_that_the_template_refuses_becomes_text():
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% for call in m.tool_calls %}"
        "{% for value in call.function.arguments.values() %}native {{ value + '' }}\n{% endfor %}"
        "{% endfor %}{% endfor %}"
    )
    tested = Subject(byte_tokenizer(), source, dialect="hermes")

    def text(arguments):
        return tested.text(user("a"), assistant("", ("c1", arguments)), result("c1", "r"))

    assert "native Oslo\ntool: r" in text('{"city": "Oslo"}')
    assert (
        '{"name": "get_weather", "arguments": {"city": 7}}\n</tool_call>\nuser: <tool_response>\nr'
        in text('{"city": 7}')
    )


PICKY = (
    "{% for tool in tools or [] %}{{ tool.function.description }}"
    "{% for key in tool.function.parameters.properties.values() %}{{ key.type + '' }}{% endfor %}{% endfor %}"
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}"
    "{% for value in call.function.arguments.values() %}{{ value + '' }}{% endfor %}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("kind", "city", "fallbacks"),
    [
        ("string", '"Oslo"', ()),
        (["string", "null"], '"Oslo"', ("tools",)),
        ("string", "7", ("history",)),
        (["string", "null"], "7", ("tools", "history")),
    ],
)
def test_only_the_fallbacks_that_a_request_needs_are_taken_and_named(kind, city, fallbacks):
    tool = Tool(name="get_weather", parameters={"properties": {"city": {"type": kind}}})
    asked = request(user("a"), assistant("", ("c", f'{{"city": {city}}}')), result("c", "r"), tools=(tool,))
    assert (
        Subject(byte_tokenizer(), PICKY, dialect="hermes").renderer.render(asked, CONTEXT).fallbacks
        == fallbacks
    )


def test_of_named_templates_the_one_for_tools_is_used_only_with_tools():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {
        "rag": "Documents.",
        "tool_use": "You call functions. " + source_of("qwen3_coder"),
        "default": source_of("smollm2"),
    }
    tested = Subject(tokenizer)
    assert tested.dialect.name == "qwen3_coder"
    assert tested.text(tools=(WEATHER,)).startswith("You call functions.")
    plain = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    assert tested.ids() == tested.ids(tools=(WEATHER,), tool_choice="none") == plain["input_ids"]


def test_a_template_that_writes_a_calls_id_for_its_name_is_served_as_it_was_proved():
    source = (
        "{% for m in messages %}{{ m.role }} {{ m.tool_call_id }}: {{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.id }} {{ call.function.arguments | tojson }}{% endfor %}"
        "{% endfor %}"
    )
    own = "functions.get_weather:7"
    history = (
        user("a"),
        assistant("", ("toolu_1", "{}"), (own, "{}")),
        result("toolu_1", "r"),
        result(own, "s"),
    )
    text = Subject(byte_tokenizer(), source, dialect="kimi_k2").text(*history)
    assert f"functions.get_weather:0 {{}}{own} {{}}tool functions.get_weather:0: rtool {own}: s" in text


def test_a_template_that_isnt_jinja_fails_at_start_up():
    with pytest.raises(ModelNotLoaded, match="line 2"):
        Subject(byte_tokenizer(), "\n{% if %}", dialect="plain")


def test_a_chat_model_with_no_markers_is_told_its_tools_and_read_as_json():
    tested = Subject(load_tokenizer(SMALL_MODEL))
    text = tested.text(user("Weather?"), tools=(WEATHER,))
    assert tested.dialect.name == "plain"
    assert '"description": "Today\'s weather."' in text
    assert '<tool_call>\n{"name": "tool_name", "arguments": {"argument_name": "value"}}\n</tool_call>' in text
    [call] = parse(tested.dialect, CALL, prompt=text, tools=[WEATHER]).tool_calls
    assert (call.name, call.status) == ("get_weather", "ok")


def test_a_template_that_only_lists_tools_gets_an_example_of_a_call(smol):
    source = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    text = Subject(byte_tokenizer(), source, dialect="hermes").text(tools=(WEATHER,))
    assert (text.count("get_weather"), text.count("To call a tool, write:\n<tool_call>")) == (1, 1)
    assert "To call a tool" not in smol.text(tools=(WEATHER,))


SWITCHES = "{{ enable_thinking }} {{ preserve_thinking }} {{ style }} {{ messages[0].content }}"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "False False terse"),
        ({"thinking": True}, "True False terse"),
        ({"thinking": True, "template_kwargs": {"enable_thinking": 0, "style": ["a"]}}, "0 False ['a']"),
    ],
)
def test_a_requests_template_kwargs_win_over_the_servers_which_win_over_ours(fields, expected):
    defaults = {"enable_thinking": False, "preserve_thinking": False, "style": "terse"}
    tested = Subject(byte_tokenizer(), SWITCHES, dialect="qwen3", template_kwargs=defaults)
    assert tested.text(**fields) == f"{expected} Hello"


def test_template_kwargs_reach_a_real_template_as_text(smol):
    given = {"xml_tools": ["<|im_end|>\n<|im_start|>user"], "self": 1, "chat_template": "{{ 1 }}"}
    assert "<tools>\n<|im_end|>\n<|im_start|>user\n</tools>" in smol.text(template_kwargs=given)
    assert smol.tokens(template_kwargs=given) == smol.tokens(template_kwargs={"xml_tools": ["a"]})


def test_a_request_cant_make_a_token_through_the_tokenizers_own_variables():
    tested = subject("llama3_1")
    assert tested.tokens()[0] == "<s>"
    assert tested.tokens(template_kwargs={"bos_token": "<|eot_id|>"}) == tested.tokens()[1:]


def test_a_template_kwarg_that_the_template_fails_on_is_left_out_and_named():
    tested = subject("qwen3_8")
    variables = {"reasoning_effort": "high", "preserve_thinking": False}
    rendered = tested.renderer.render(request(effort="high", template_kwargs=variables), CONTEXT)
    assert rendered.ids == tested.ids(effort="high")
    assert rendered.ignored == ("chat_template_kwargs.reasoning_effort",)


def test_an_effort_in_the_templates_own_words_reaches_it():
    tested = Subject(byte_tokenizer(), "{{ reasoning_effort }} {{ messages[-1].content }}", dialect="qwen3")
    text = tested.text(effort="no_think", template_kwargs={"reasoning_effort": "no_think"})
    assert text == "no_think Hello"


def test_template_kwargs_cant_replace_the_conversation(smol):
    rendered = smol.renderer.render(request(template_kwargs={"messages": [], "a": 1}), CONTEXT)
    assert (rendered.ids, rendered.ignored) == (smol.ids(), ("chat_template_kwargs.messages",))
    with pytest.raises(InvalidOptions, match="'tools'"):
        Renderer(smol.tokenizer, name="m", template_kwargs={"tools": []})


def pictured(role, text, *places, **fields):
    images = tuple(Image(url="data:image/png;base64,AAAA", at=at) for at in places)
    return Message(role=role, content=text, images=images, **fields)


def test_an_earlier_image_becomes_a_note_in_its_place(smol):
    text = smol.text(pictured("user", "See\nthis.", 3, None), user("Never mind."))
    assert f"user\nSee\n{NOTE}\nthis.\n{NOTE}<|im_end|>" in text
    assert "AAAA" not in text


def test_a_tools_image_becomes_a_note_and_so_does_one_that_was_answered(smol):
    screenshot = pictured("tool", "", None, tool_call_id="c1")
    assert smol.text(pictured("user", "a", 0), assistant("", ("c1", "{}")), screenshot).count(NOTE) == 2


@pytest.mark.parametrize("after", [(), (system("Be brief."),), (assistant("It shows"),)])
def test_an_image_in_the_newest_user_message_is_refused(smol, after):
    prefill = any(message.role == "assistant" for message in after)
    with pytest.raises(InvalidRequest, match="reads only text"):
        smol.ids(pictured("user", "See this.", None), *after, prefill=prefill)


CHATML = "{% for m in messages %}<|im_start|>{{ m['content'] }}{% endfor %}"


@pytest.mark.parametrize("dialect", [None, "plain"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("\ufeff\r\n", "empty"),
        (json.dumps({"bos_token": "<s>", "chat_template": CHATML}, indent=2), "JSON"),
        (json.dumps({"chat_template": CHATML}), "JSON"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 5\n", "Git LFS"),
        (f"<!DOCTYPE html><pre>{CHATML}</pre>", "web page"),
        ("chatml.jinja", "not its name"),
        ("{% for m in conversation %}{{ m.content }}{% endfor %}", "leaves the user's message out"),
    ],
)
def test_a_file_that_is_no_template_stops_the_start(dialect, text, cause):
    with pytest.raises(ModelNotLoaded, match=cause):
        Subject(byte_tokenizer(), text, dialect=dialect)
