"""The fast path gives what the machine gives, and keeps nothing that it wouldn't."""

import itertools
import string
import tracemalloc

import pytest

from tests.support.parsing import SlowParser, by_feed, even_chunks, streamed
from tests.support.writing import (
    FAMILIES,
    SAMPLE,
    calls_of,
    calls_text,
    prompt_of,
    sampled,
    tools_for,
    write_turn,
)
from thinkroute.actors import Parser, get_dialect
from thinkroute.actors.parser import fastpath
from thinkroute.schemas import InvalidItem, Options, TagCalls


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_token_that_comes_again_is_read_for_where_it_stands(name, size):
    text = "if a < b:\n    say(\"[1, 2]\", '\\n')\n" * 3
    calls = [(tool, {"code": text, "rows": [text, [1, 2]], "again": text}) for tool in ("first", "second")]
    output = write_turn(name, None, text.strip(), calls)
    turn = streamed(name, even_chunks(output, size), prompt=prompt_of(name), tools=tools_for(calls))
    assert (turn.content, calls_of(turn)) == (text.strip(), calls)


@sampled(FAMILIES)
def test_most_tokens_take_the_fast_path_and_give_what_they_would_without_it(name):
    class Counting(Parser):
        resumed = 0

        def _advance(self, text, mask=""):
            self.resumed += 1
            return super()._advance(text, mask)

    text = "If a < b, say `x`:\n```\n{1: [2]}\n```\n" + "and then some more plain words. " * 40
    calls = [("write", {"text": text, "rows": [text]})]
    chunks = even_chunks(write_turn(name, text, text, calls), 4)
    fast, slow = (
        kind(name, prompt=prompt_of(name), tools=tools_for(calls)) for kind in (Counting, SlowParser)
    )
    assert by_feed(fast, chunks) == by_feed(slow, chunks)
    assert fast.resumed < len(chunks) / 5


@sampled(FAMILIES)
def test_a_parser_keeps_nothing_of_what_it_has_emitted(name):
    text = " ".join(map(str, range(4000)))
    # A raw string is kept until the turn ends (rule 20), so those dialects get a number.
    spec = get_dialect(name).calls
    calls = [("write", {"text": 7 if isinstance(spec, TagCalls) or getattr(spec, "delimiter", "") else text})]
    # Without a think block, which some dialects keep because it may turn out to be the answer.
    chunks = even_chunks(write_turn(name, None, text, calls), 4)

    def feed():
        parser = Parser(name, prompt=prompt_of(name), tools=tools_for(calls))
        for chunk in [*chunks, "\nDone", ".", " Yes"]:
            parser.feed(chunk)
        return parser

    feed()  # builds the dialect's tables, which are not the stream's
    tracemalloc.start()
    try:
        parser = feed()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert parser.finish()[-1].reason == "stop"
    assert kept < len(text)


@sampled(FAMILIES)
def test_streams_with_other_options_dont_get_each_others_steps(name):
    text = 'One, "two":\n\n  three. \n(four)'
    calls = [("first", {"text": text}), ("second", {"text": text, "rows": [text]})]
    output = write_turn(name, text, text, calls)
    flags = ("stream_reasoning", "include_reasoning", "force_nonempty_content")
    for whitespace, *values in itertools.product(("trim", "preserve"), *[(True, False)] * len(flags)):
        options = Options(whitespace=whitespace, **dict(zip(flags, values, strict=True)))
        setup = {"prompt": prompt_of(name), "tools": tools_for(calls), "options": options}
        assert by_feed(Parser(name, **setup), output) == by_feed(SlowParser(name, **setup), output)


def test_text_that_a_grammar_reads_twice_is_whole_the_second_time():
    call = ("grep", {"pattern": "[12345, 678]"})
    output = calls_text("lfm2", [("grep", {"pattern": [12345, 678]})])
    assert calls_of(streamed("lfm2", output, tools=tools_for([call]))) == [call]


def test_half_a_marker_that_begins_with_a_space_is_not_held_where_spaces_are_skipped():
    """Beam's calls open with " to=". A call in its reasoning is held until other text shows it as a draft."""
    chunks = ["Say", calls_text("beam", SAMPLE[:1]), " t", "hen"]
    setup = {"tools": tools_for(SAMPLE), "options": Options(thinking=True)}
    fast, slow = (by_feed(kind("beam", **setup), chunks) for kind in (Parser, SlowParser))
    assert fast == slow
    assert fast[2][0].text.endswith("<|call|> t")


def test_the_steps_that_streams_share_are_bounded_and_hold_no_word(monkeypatch):
    tables = {}
    monkeypatch.setattr(fastpath, "_steps_in", lambda *state: tables.setdefault(state, {}))
    signs = ["".join(three) for three in itertools.product(string.punctuation[:11], repeat=3)]
    secrets = [" secret", "secret.\n", 'secret"', "secret<", "secret`", "\nsecret\\", "secret</think>"]
    for start in ("<think>Hm", "Yes", "<tool_call>\n<function=f>\n<parameter=text>\nA"):
        parser = Parser("qwen3_coder", tools=tools_for([("f", {"text": ""})]))
        for token in (start, *signs, *secrets, "\n</parameter>secret"):
            parser.feed(token)
    assert len(signs) > fastpath._MAX_STEPS >= max(map(len, tables.values())) > 0
    assert "secret" not in repr(list(tables.values()))


@pytest.mark.parametrize("item", [b"word", ["word"], [1], None])
def test_what_is_not_text_is_refused_and_nothing_held_is_lost(item):
    parser = Parser("qwen3")
    events = [*parser.feed("One"), *parser.feed(" two ")]
    with pytest.raises(InvalidItem):
        parser.feed(item)
    events += parser.feed("three")
    assert "".join(event.text for event in events) == "One two three"
