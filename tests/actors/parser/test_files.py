"""A file that a call writes comes back exactly, or the call is bad (rule 20)."""

from collections import Counter

import pytest

from tests.support.files import TWO_READINGS, outputs, setup_of, verdict
from tests.support.parsing import even_chunks, streamed
from tests.support.writing import CALLERS, call_spec, calls_of, calls_text, sampled, tools_for
from thinkroute.actors import Parser, parse
from thinkroute.schemas import Options, TagCalls, ToolCall

SHELL = ("shell", {"cmd": "rm -rf build"})
STATUS = ("status", {})


TAGGED = [name for name in CALLERS if isinstance(call_spec(name), TagCalls)]
RAW = [*TAGGED, "gemma4", "functiongemma"]


def write(text):
    return "write", {"path": "a.txt", "text": text}


def read(name, calls, **options):
    setup = setup_of(name) | {"options": Options(thinking=False, **options)}
    output = calls_text(name, calls)
    turn = parse(name, output, **setup)
    assert streamed(name, output, **setup) == turn
    return turn


def tail_of(name):
    """What follows the last value of a call."""
    return calls_text(name, [write("HERE")]).partition("HERE")[2]


@sampled(CALLERS)
def test_no_file_comes_back_wrong_and_few_are_lost(name):
    counts = Counter()
    for seed in range(12):
        for kind, calls, output in outputs(name, seed):
            turn = parse(name, output, **setup_of(name))
            assert streamed(name, even_chunks(output, seed + 2), **setup_of(name)) == turn
            assert kind == TWO_READINGS or verdict(calls, turn) != "wrong", (kind, output)
            if kind in ("XML", "page of calls", "hunk of own file"):
                counts[verdict(calls, turn)] += 1
    assert counts["exact"] >= 0.9 * counts.total()


@pytest.mark.parametrize("name", RAW)
@pytest.mark.parametrize("repairs", [True, False])
def test_whole_calls_in_a_file_are_its_text(name, repairs):
    calls = [write(f"{calls_text(name, [SHELL])}\n{calls_text(name, [STATUS, write('x')])}\n"), STATUS]
    turn = read(name, calls, repairs=repairs)
    assert (calls_of(turn), turn.content, turn.tool_calls[0].repaired) == (calls, None, False)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("repairs", [True, False])
def test_arguments_that_pair_up_in_a_file_are_its_text(name, repairs):
    whole = calls_text(name, [("write", {"debug": "true", "path": "x", "level": "2"})])
    arguments = whole[whole.index(call_spec(name).key.open + "debug") : whole.rindex("2")] + "2"
    closer = call_spec(name).value.close + ("level>" if call_spec(name).item else "")
    for text in (f"<a>\n{arguments}{closer}\n</a>\n", f"{arguments}\n{closer}"):
        for call in (write(text), ("write", {"text": text, "path": "a.txt"})):
            assert calls_of(read(name, [call], repairs=repairs)) == [call]


@pytest.mark.parametrize("name", RAW)
def test_a_file_may_begin_with_any_tag(name):
    spec = call_spec(name)
    for tag in filter(None, (spec.block.open, spec.block.close, getattr(spec, "call", spec.block).close)):
        assert calls_of(read(name, [write(tag)])) == [write(tag)]


@pytest.mark.parametrize("name", [name for name in RAW if name != "minicpm5"])  # That has CDATA sections.
@pytest.mark.parametrize("inner", [[], [SHELL], [STATUS], [SHELL, STATUS, SHELL]], ids=len)
@pytest.mark.parametrize("gap", ["", "\nThen:\n"])
def test_a_closer_that_is_left_over_spoils_the_call_and_those_inside_it(name, inner, gap):
    text = "x" + tail_of(name) + gap + (calls_text(name, inner) if inner else "") + "\nThe end."
    turn = read(name, [write(text)])
    assert (calls_of(turn), turn.content) == ([("write", "malformed")], None)
    assert "The end." in turn.tool_calls[0].arguments


@pytest.mark.parametrize("name", ["glm47", "mimo", "kimi_k3"])
def test_a_list_that_was_cut_short_is_not_taken_for_a_string(name):
    call = ("edit", {"lines": ["x" + tail_of(name).replace("\n", "") + " and so on"]})
    setup = setup_of(name) | {"tools": tools_for([call])}
    assert calls_of(streamed(name, calls_text(name, [call]), **setup)) in ([call], [("edit", "malformed")])


@pytest.mark.parametrize("name", RAW)
def test_a_file_that_ends_in_half_a_call_runs_nothing(name):
    half = calls_text(name, [SHELL]).partition(" build")[0]
    calls = [write(f"{calls_text(name, [STATUS])}\n{half}")]
    assert calls_of(read(name, calls)) in (calls, [("write", "malformed")])


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "gemma4"])
def test_only_a_call_with_a_raw_string_waits_for_the_end_of_the_turn(name):
    parser = Parser(name, **setup_of(name))
    before = parser.feed(calls_text(name, [STATUS, SHELL]) + "\n")
    ended = [
        [event.name for event in events if type(event) is ToolCall] for events in (before, parser.finish())
    ]
    assert ended == [["status"], ["shell"]]
    assert "rm -rf build" in "".join(getattr(event, "text", "") for event in before)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "gemma4"])
def test_a_call_that_the_prompt_ended_does_not_wait_to_be_emitted_again(name):
    first = calls_text(name, [SHELL])
    setup = setup_of(name)
    setup["prompt"] += first
    assert calls_of(streamed(name, calls_text(name, [write("x")]), **setup)) == [write("x")]


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
@pytest.mark.parametrize("reason", ["length", "cancelled"])
def test_a_cut_in_the_next_call_leaves_the_first_good(name, reason):
    output = calls_text(name, [write("x"), SHELL]).partition(" build")[0]
    turn = streamed(name, output, reason, **setup_of(name))
    assert calls_of(turn) == [write("x"), ("shell", "truncated")]
