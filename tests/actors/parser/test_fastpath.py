"""The parser's shortcuts give what the machine gives, and keep nothing that it wouldn't."""

import tracemalloc

import pytest

from tests.support.parsing import even_chunks, streamed
from tests.support.writing import FAMILIES, calls_of, prompt_of, tools_for, write_turn
from thinkroute.actors import Parser
from thinkroute.schemas import InvalidItem


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_token_that_comes_again_is_read_for_where_it_stands(name, size):
    text = "if a < b:\n    say(\"[1, 2]\", '\\n')\n" * 3
    calls = [(tool, {"code": text, "rows": [text, [1, 2]], "again": text}) for tool in ("first", "second")]
    output = write_turn(name, None, text.strip(), calls)
    turn = streamed(name, even_chunks(output, size), prompt=prompt_of(name), tools=tools_for(calls))
    assert (turn.content, calls_of(turn)) == (text.strip(), calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_parser_keeps_nothing_of_what_it_has_emitted(name):
    text = " ".join(map(str, range(4000)))
    calls = [("write", {"text": text})]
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


@pytest.mark.parametrize("item", [b"word", ["word"], [1], None])
def test_what_is_not_text_is_refused_and_nothing_held_is_lost(item):
    parser = Parser("qwen3")
    events = [*parser.feed("One"), *parser.feed(" two ")]
    with pytest.raises(InvalidItem):
        parser.feed(item)
    events += parser.feed("three")
    assert "".join(event.text for event in events) == "One two three"
