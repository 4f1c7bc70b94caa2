"""A call that Markdown only shows never runs, in any dialect (rule 18)."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.parsing import SlowParser, by_feed, even_chunks, streamed
from tests.support.writing import CALLERS, SHOWN, calls_of, calls_text, prompt_of, sampled, shown, tools_for
from thinkroute.actors import Parser, get_dialect, parse
from thinkroute.actors.parser.writing import next_message, open_answer
from thinkroute.schemas import Options, ToolCallStart

REMOVE = ("shell", {"cmd": "rm -rf build"})
LIST = ("shell", {"cmd": "ls"})
TOOLS = tools_for([REMOVE])


def setup_of(name):
    dialect = get_dialect(name)
    opener = open_answer(dialect, "undecided")
    return {"prompt": prompt_of(name) + opener, "tools": TOOLS, "options": Options(thinking=False)}


def read(name, output, finish="stop"):
    turn = parse(name, output, finish=finish, **setup_of(name))
    for size in (1, 3):
        assert streamed(name, even_chunks(output, size), finish, **setup_of(name)) == turn
    return turn.content, calls_of(turn)


def real(name, call):
    """A call as it follows the answer's text."""
    return (next_message(get_dialect(name)) or "") + calls_text(name, [call])


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("form", SHOWN)
def test_a_shown_call_is_text(name, form):
    for calls in ([REMOVE], [REMOVE, LIST]):
        text = shown(name, form, calls)
        assert read(name, text) == (text, [])
        assert read(name, text, "length") == (text, [])
        assert read(name, f"{text}\n\n{real(name, LIST)}") == (text, [LIST])


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize(
    "before", ["Running `ls` now.", "Run `ls`", "A stray ` mark.", "> Hm.", "So:\n\n    x"]
)
def test_a_call_that_ends_the_turn_is_real_whatever_came_before(name, before):
    if not real(name, LIST).startswith(("[s", "[{", "{")):  # With no opener, a call must start a line.
        assert read(name, before + real(name, LIST)) == (before, [LIST])
    assert read(name, f"{before}\n{real(name, LIST)}") == (before, [LIST])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "gpt_oss"])
@pytest.mark.parametrize(
    "before", ["Running `ls` and ``a`b`` now.", "> Hm.\n    x `\n\nNow.", "```\n`\n```\nNow."]
)
def test_after_an_example_has_closed_a_call_starts_at_once(name, before):
    parser = Parser(name, **setup_of(name))
    output = before + real(name, LIST)
    events = [event for char in output[: output.rindex("ls")] for event in parser.feed(char)]
    assert ToolCallStart in map(type, events)


def test_the_start_of_a_call_in_inline_code_takes_nothing_with_it():
    text = 'It begins `<tool_call>{"name": "shell", "arguments": {"cmd": "` and goes on.'
    assert read("qwen3", text) == (text, [])


@pytest.mark.parametrize("last", ["    x = 1", "> so", "a ` b", "```\ncode"])
def test_a_message_ends_whatever_its_last_line_is(last):
    output = (
        f"<|channel|>analysis<|message|>Hm.\n\n{last}<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    )
    turn = streamed("gpt_oss", output, tools=TOOLS)
    assert (turn.reasoning, turn.content) == (f"Hm.\n\n{last}", "Yes.")


MARKDOWN = ["word", " so", "`", "``", "```", "~~~", "\n", "\n\n", "\nnext", " ", "  ", "    ", "\t", ">", "."]


@sampled(["qwen3", "glm47", "gpt_oss", "llama3_json", "inkling", "muse"])
@settings(max_examples=300)
@example(chunks=["\n", "    ", "word", " so", "\n", "    ", ">", " so", "\nnext"], preserve=False)
@given(chunks=st.lists(st.sampled_from(MARKDOWN), max_size=14), preserve=st.booleans())
def test_the_fast_path_misses_no_markdown(name, chunks, preserve):
    setup = setup_of(name) | {
        "options": Options(thinking=False, whitespace="preserve" if preserve else "trim")
    }
    chunks = ["So", " it", *chunks, real(name, LIST), " and", " more"]
    assert by_feed(Parser(name, **setup), chunks) == by_feed(SlowParser(name, **setup), chunks)
    assert streamed(name, chunks, **setup) == parse(name, "".join(chunks), **setup)
