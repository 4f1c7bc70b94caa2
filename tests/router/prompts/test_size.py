"""What can't fit is refused before the costly steps, and what fits is never refused."""

import json
import re
from functools import reduce

import pytest

from tests.router.prompts.support import Subject, byte_tokenizer, subject
from tests.support.asking import WEATHER, assistant, result, system, user
from thinkroute.router.prompts import conversation, renderer
from thinkroute.router.prompts.encoding import COUNTED_PAST_CONTEXT
from thinkroute.schemas import PromptTooLong, RequestTooLarge, Tool

CONTEXT = 65_536


def test_the_context_is_filled_to_the_last_token(smol):
    def words(count):
        return smol.ids(user("a" + " a" * count), context=4096)

    spare = 4095 - len(words(0))
    assert len(words(spare)) == 4095
    with pytest.raises(PromptTooLong, match="4096 tokens > 4095 maximum"):
        words(spare + 1)
    with pytest.raises(PromptTooLong, match="5095 tokens"):
        words(spare + 1000)


def called(arguments):
    return [user("a"), assistant("", ("c1", arguments)), result("c1", "r")]


def described(text):
    return {"tools": (Tool(name="t", description=text, parameters={}),)}


HUGE = {
    "arrays in arguments": lambda: (called('{"a": [' + "[]," * 5_000_000 + "1]}"), {}),
    "arrays in few characters": lambda: (called('{"a": [' + "[]," * 150_000 + "1]}"), {}),
    "markers in arguments": lambda: (called(json.dumps({"a": "<think>" * 2_000_000})), {}),
    "markers in a description": lambda: ([], described("<think>" * 4_000_000)),
    "values in a schema": lambda: ([], {"tools": (Tool(name="t", parameters={"enum": [0] * 300_000}),)}),
    "an output schema": lambda: ([], {"output_schema": {"title": "a " * 4_000_000}}),
    "spaces": lambda: ([user("a" + " " * 30_000_000 + "a")], {}),
    "messages": lambda: ([user("")] * 50_000, {}),
    "tools": lambda: ([], {"tools": (Tool(name="t", parameters={}),) * 40_000}),
}
LITTLE_PAST_THE_CONTEXT = {"arrays in few characters", "values in a schema"}


@pytest.fixture
def tokenized(smol, monkeypatch):
    """The sizes of all the texts that have been tokenized."""
    encoder, sizes = smol.renderer.encoder, []
    run = encoder._tokenize
    monkeypatch.setattr(encoder, "_tokenize", lambda texts: sizes.extend(map(len, texts)) or run(texts))
    return sizes


@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_request_is_refused_before_it_is_decoded_or_rendered(smol, monkeypatch, tokenized, kind):
    monkeypatch.setattr(conversation.ConversationWriter, "write", lambda *_: pytest.fail("it was rendered"))
    messages, fields = HUGE[kind]()
    with pytest.raises(PromptTooLong) as caught:
        smol.ids(*messages, context=CONTEXT, **fields)
    assert (caught.value.tokens > CONTEXT, caught.value.accuracy) == (True, "lower_bound")
    assert sum(tokenized) < (500_000 if kind in LITTLE_PAST_THE_CONTEXT else 100)


@pytest.mark.parametrize("count", [150_000, 2_000_000])
@pytest.mark.parametrize("where", ["message", "messages", "reasoning", "kwargs"])
def test_counting_stops_past_the_context_and_says_so(smol, tokenized, where, count):
    text = " word" * count
    messages = {
        "message": [user(text)],
        "messages": [user(f"{n}{text[: count // 20]}") for n in range(100)],
        "reasoning": [assistant("a", reasoning=text)],
    }.get(where, [])
    variables = {"xml_tools": [text]} if where == "kwargs" else {}
    with pytest.raises(
        PromptTooLong, match=r"^prompt is too long: \d+ tokens > 65535 maximum .*lower bound"
    ) as caught:
        smol.ids(*messages, context=CONTEXT, template_kwargs=variables)
    assert CONTEXT < caught.value.tokens <= count
    assert sum(tokenized) < 700_000


@pytest.mark.parametrize("past", [-1, 0, 1, 5000])
def test_a_count_is_exact_or_a_true_bound_whatever_the_cache_holds(smol, past):
    def messages(words):
        return [user(f"{n}" + " a" * (words // 10)) for n in range(10)] + [user("z" + " a" * (words % 10))]

    def refusal(caller):
        with pytest.raises(PromptTooLong) as caught:
            smol.ids(*asked, context=1000, caller=caller)
        return caught.value.tokens, caught.value.accuracy

    last_counted = 1000 + COUNTED_PAST_CONTEXT
    asked = messages(last_counted + past - len(smol.ids(*messages(0))))
    assert len(smol.ids(*asked, caller="warm")) == last_counted + past
    expected = (last_counted + 1, "lower_bound") if past > 0 else (last_counted + past, "exact")
    assert [refusal(caller) for caller in (f"cold {past}", f"cold {past}", "warm")] == [expected] * 3


TABLE = "".join(f"|{n:<400}|{'':-<400}|\n" for n in range(1200))


@pytest.mark.parametrize(
    "messages",
    [
        [user(TABLE)],
        called(json.dumps({"table": TABLE})),
        called(json.dumps({"text": "中国" * 60_000})),
        called(json.dumps({"rows": [[0]] * 12_000}, indent=40)),
    ],
    ids=["a padded table", "one in a call", "escapes", "indented JSON"],
)
def test_a_text_with_far_more_characters_than_tokens_is_counted_and_taken(smol, messages):
    assert smol.ids(*messages, context=CONTEXT) == smol.ids(*messages, context=10**7)


@pytest.mark.parametrize(
    "messages",
    [
        [user("a"), assistant("b")] * 1300,
        called(json.dumps({"table": ",,,,,,,," * 10_000})),
        called(json.dumps({"text": "中国" * 15_000})),
    ],
    ids=["short turns", "commas in a string", "escaped arguments"],
)
def test_what_looks_large_and_fits_is_taken(smol, messages):
    assert 9_000 < len(smol.ids(*messages, context=16_384)) < 16_384


@pytest.mark.parametrize("is_inline", [False, True])
def test_reasoning_that_the_template_drops_counts_for_nothing(is_inline):
    thought = "Hm. " * 200_000
    reply = assistant(f"<think>{thought}</think>b") if is_inline else assistant("b", reasoning=thought)
    messages = user("a"), reply, user("c")
    assert len(subject("qwen3").ids(*messages, context=1000)) < 100


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": (Tool(name="t", parameters=nested(65)),)}, "tools"),
        (
            {"tools": (Tool(name="t", parameters=reduce(lambda inner, _: {"a": inner}, range(5000), {})),)},
            "tools",
        ),
        ({"template_kwargs": nested(65)}, "chat_template_kwargs"),
    ],
)
def test_a_value_that_is_too_deep_is_named(smol, fields, param):
    with pytest.raises(RequestTooLarge, match="64 levels") as caught:
        smol.ids(**fields)
    assert caught.value.param == param


def test_a_list_in_template_kwargs_has_a_limit(smol):
    assert smol.text(template_kwargs={"xml_tools": ["Qt"] * 2048}).count("Qt") == 2048
    with pytest.raises(RequestTooLarge, match="2048 items"):
        smol.ids(template_kwargs={"xml_tools": ["Qt"] * 2049})


def test_schemas_at_the_limit_or_with_a_cycle_are_taken(smol):
    tools = Tool(name="t", parameters=nested(64)), Tool(name="u", parameters={"$ref": "#"})
    assert "$ref" in smol.text(tools=tools)


def test_a_template_that_runs_out_of_time_gives_prompt_is_too_long(monkeypatch):
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    source = f"{{% if messages[-1].content == 'Slow.' %}}{loop}{{% endif %}}{{{{ messages }}}}"
    tested = Subject(byte_tokenizer(), source, dialect="plain")
    monkeypatch.setattr(renderer, "MAX_RENDER_SECONDS", 0.05)
    with pytest.raises(PromptTooLong, match=r"^prompt is too long: \D+$"):
        tested.ids(user("Slow."))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    [
        "gptoss",
        "llama.cpp/CohereForAI-c4ai-command-r7b-12-2024-tool_use",
        "llama.cpp/deepseek-ai-DeepSeek-V3.2",
    ],
)
def test_a_long_session_keeps_its_turns_in_a_template_that_takes_quadratic_time(name):
    tested, history = subject(name), [system("W0x"), user("W1x")]
    for n in range(2, 2400, 2):
        history += [assistant("", (f"c{n}", f'{{"city": "W{n}x"}}')), result(f"c{n}", f"W{n + 1}x")]
    text = tested.text(*history, tools=(WEATHER,), context=10**7)
    assert re.findall(r"W(\d+)x", text) == list(map(str, range(2400)))
    # An old turn is written just as it is in a short session.
    short = tested.text(*history[:6], tools=(WEATHER,))
    assert text.startswith(short[: short.index("W4x")])


def test_one_message_of_millions_of_characters_is_never_tokenized_whole(smol, tokenized):
    with pytest.raises(RequestTooLarge, match="One message has more than 4,194,304 characters"):
        smol.ids(user(("a" + " " * 999) * 4200), context=2**17)
    assert max(tokenized) < 200_000
    assert sum(tokenized) < 3_000_000


@pytest.mark.heavy
def test_a_text_that_the_tokenizer_fails_on_is_refused_with_the_cause(smol):
    with pytest.raises(RequestTooLarge, match="millions of spaces"):
        smol.ids(user("a" + " " * 11_000_000 + "a"), context=2**20)
