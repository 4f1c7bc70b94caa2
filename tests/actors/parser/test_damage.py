"""Good calls with one marker dropped or doubled never give a wrong call, and mostly give the right ones."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.damage import STRINGS, damage, damaged, read, recovery, wrong_calls
from tests.support.parsing import even_chunks, streamed
from tests.support.writing import CALLERS, calls_text, prompt_of, sampled, tools_for
from thinkroute.actors import parse
from thinkroute.schemas import Options

LEAVES = st.sampled_from([*STRINGS, 0, -7, 2.5, True])
VALUES = (
    LEAVES | st.lists(LEAVES, max_size=2) | st.dictionaries(st.sampled_from(["k", "v"]), LEAVES, min_size=1)
)
ARGUMENTS = st.dictionaries(st.sampled_from(["path", "limit", "text", "mode"]), VALUES, max_size=3)


@sampled(CALLERS)
@settings(max_examples=8)
@given(arguments=st.lists(ARGUMENTS, min_size=1, max_size=2), size=st.sampled_from([3, 11]))
def test_damage_never_gives_a_wrong_call(name, arguments, size):
    calls = list(zip(["read", "run"], arguments, strict=False))
    setup = {"prompt": prompt_of(name), "tools": tools_for(calls)}
    for number, (output, exempt) in enumerate(damage(name, calls_text(name, calls))):
        turn = parse(name, output, **setup)
        assert exempt or not wrong_calls(turn, calls), output
        if number % 8 == size % 8:
            assert streamed(name, even_chunks(output, size), **setup) == turn


def test_nine_in_ten_damaged_outputs_give_the_original_calls():
    counts = sum(map(recovery, CALLERS), Counter())
    assert counts[False, True] >= 0.9 * (counts[False, True] + counts[False, False]) > 0


@sampled(CALLERS)
def test_without_repairs_no_call_is_repaired_and_none_is_wrong(name):
    for case in list(damaged(name))[::3]:
        turn = read(name, case.output, options=Options(repairs=False))
        assert not any(call.repaired for call in turn.tool_calls)
        assert case.exempt or not wrong_calls(turn, case.calls), case.output
