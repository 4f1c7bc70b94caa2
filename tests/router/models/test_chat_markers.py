"""Markers that a chat upstream leaves in the content."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.asking import CALL, WEATHER
from thinkroute.actors import Parser, dialect_names, fold, get_dialect
from thinkroute.actors.parser.writing import close_reasoning, next_message, write_calls
from thinkroute.router.models import LeakedMarkers
from thinkroute.router.models.chat.sniffing import DialectSniffer
from thinkroute.schemas import ContentChunk, Finished, Messages, Options, ReasoningChunk

DIALECTS = [get_dialect(name) for name in dialect_names()]
ARGUMENTS = {"city": "Oslo " * 100 + "centre"}


def each(dialects):
    return pytest.mark.parametrize("dialect", dialects, ids=[dialect.name for dialect in dialects])


def read(pieces, dialect=None, finish="stop", **settings):
    policy = LeakedMarkers(dialect, **{"tools": [WEATHER], **settings})
    events = [event for piece in pieces if piece for event in policy.filter([ContentChunk(text=piece)])]
    return fold([*events, *policy.flush(finish), Finished(reason=finish)])


def is_marked(marker):
    return marker.startswith(("<", "[", "]", "◁")) and len(marker) > 3


@each(DIALECTS)
@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_clean_answer_stays_an_answer(dialect, finish):
    # Where the template opens the think block, a cut reply with no closing marker is still thinking.
    may_be_thinking = finish == "length" and dialect.start == "reasoning"
    for named in (None,) if may_be_thinking else (dialect, None):
        turn = read("Paris is <b>big</b>.", named, finish)
        assert (turn.reasoning, turn.content) == (None, "Paris is <b>big</b>.")


@each([one for one in DIALECTS if one.think and is_marked(one.think.open) and not one.inline_think])
def test_leaked_reasoning_is_split_with_or_without_the_dialects_name(dialect):
    text = f"{dialect.think.open}Hm.{close_reasoning(dialect)}Hi"
    for named in (dialect, None):
        turn = read(text, named)
        assert (turn.reasoning, turn.content) == ("Hm.", "Hi")


@each([one for one in DIALECTS if one.calls and not isinstance(one.calls, Messages)])
@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, ARGUMENTS], ids=["short", "long"])
def test_leaked_calls_are_read_with_or_without_the_dialects_name(dialect, arguments):
    calls = write_calls(dialect, [("get_weather", arguments)] * 2)
    opener = dialect.calls.block.open.strip()
    for named in (dialect, None) if is_marked(opener) and opener in calls else (dialect,):
        turn = read(calls, named)
        assert [(json.loads(call.arguments), call.status) for call in turn.tool_calls] == [
            (arguments, "ok")
        ] * 2
        assert turn.content is None


def test_a_turn_of_messages_is_recognised_by_its_first_header():
    harmony = get_dialect("gpt_oss")
    text = (
        f"{harmony.think.open}Hm.{next_message(harmony)}{write_calls(harmony, [('get_weather', ARGUMENTS)])}"
    )
    turn = read(text)
    assert (turn.reasoning, [call.status for call in turn.tool_calls]) == ("Hm.", ["ok"])


@pytest.mark.parametrize(
    "text",
    [
        "Models write <tool_call> tags, and close thoughts with </think> too.",
        f"Like this:\n```\n{CALL}\n```\nThat is all.",
        "<answer>42</answer>",
        "<s>gone</s>",
    ],
)
def test_text_that_only_looks_like_markers_stays(text):
    turn = read(text)
    assert (turn.content, turn.tool_calls) == (text, [])


def test_a_flood_of_openers_makes_no_more_parsers_than_a_few_do():
    def parsers_for(count):
        made = []

        def new_parser(dialect, thinking):
            made.append(dialect)
            return Parser(dialect, tools=[WEATHER])

        sniffer = DialectSniffer(new_parser, calls=True)
        text = "Write <tool_call> first. " * count + "Done."
        assert fold([*sniffer.feed(text), *sniffer.finish("stop")]).content == text
        return len(made)

    assert parsers_for(500) == parsers_for(20)


def test_without_tools_a_calls_markers_are_text_and_an_end_marker_is_dropped():
    assert read(f"{CALL}<|im_end|>", tools=None).content == CALL


@pytest.mark.parametrize(("dialect", "thinking"), [("deepseek_r1", None), ("qwen3_coder", True)])
def test_where_the_template_opens_the_block_the_closing_marker_is_enough(dialect, thinking):
    options = Options(thinking=thinking)
    turn = read("Hm.\n</think>\nHi", dialect, options=options)
    assert (turn.reasoning, turn.content) == ("Hm.", "Hi")
    assert read("Hi", dialect, options=options).content == "Hi"


@pytest.mark.parametrize(
    ("policy", "before"),
    [
        (LeakedMarkers(tools=[WEATHER]), []),
        (LeakedMarkers("qwen3"), []),
        (LeakedMarkers("deepseek_r1"), [ReasoningChunk(text="Hm.")]),
        (LeakedMarkers("deepseek_r1", options=Options(thinking=False)), []),
    ],
)
def test_an_answer_is_passed_on_as_it_comes(policy, before):
    assert policy.filter([*before, ContentChunk(text="Hi")]) == [*before, ContentChunk(text="Hi")]


PIECES = [
    "<think>",
    "</think>",
    "<th",
    "<tool_call>",
    "</tool_call>",
    "<tool",
    CALL,
    "[TOOL_CALLS]",
    "<function=",
]
PIECES += ["get_weather", '{"city": "', ">", "\n", " ", "word " * 50, "```", "<|im_end|>", "<|channel|>"]


@given(
    pieces=st.lists(st.sampled_from(PIECES), max_size=12),
    dialect=st.sampled_from([None, None, "deepseek_r1"]),
    finish=st.sampled_from(["stop", "length"]),
)
def test_chunk_borders_never_change_the_turn(pieces, dialect, finish):
    text = "".join(pieces)
    assert read(pieces, dialect, finish) == read([text], dialect, finish) == read(text, dialect, finish)
