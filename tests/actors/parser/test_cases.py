import random

import pytest

from tests.support.cases import CASES, case_id, expected, setup_of, summary
from tests.support.parsing import random_chunks, streamed
from thinkroute.actors import get_dialect, parse

pytestmark = pytest.mark.parametrize("case", CASES, ids=case_id)


def test_a_case_reads_as_expected_in_any_chunking(case):
    dialect, output, finish, setup = case["dialect"], case["output"], case["finish"], setup_of(case)
    whole = parse(dialect, output, finish=finish, **setup)
    assert summary(whole) == expected(case, whole)
    assert streamed(dialect, output, finish, **setup) == whole
    rng = random.Random(case["id"])
    for _ in range(3):
        assert streamed(dialect, random_chunks(output, rng), finish, **setup) == whole


@pytest.mark.heavy
def test_a_cut_at_any_position_is_the_same_streamed_and_whole(case):
    dialect, setup, rng = case["dialect"], setup_of(case), random.Random(case["id"])
    for size in range(len(case["output"])):
        output, finish = case["output"][:size], rng.choice(["stop", "length", "cancelled"])
        whole = parse(dialect, output, finish=finish, **setup)
        assert streamed(dialect, random_chunks(output, rng), finish, **setup) == whole


@pytest.mark.heavy
def test_a_cut_never_invents_a_call(case):
    """Whatever a cut calls `ok`, the whole output has too, with the same arguments."""
    dialect, setup = case["dialect"], setup_of(case)
    final = parse(dialect, case["output"], finish=case["finish"], **setup).tool_calls
    for size in range(len(case["output"]) if final else 1):
        calls = parse(dialect, case["output"][:size], finish="length", **setup).tool_calls
        assert all(call in final for call in calls if call.status == "ok")


def test_the_end_of_turn_marker_is_optional_and_turns_length_into_stop(case):
    dialect, setup = get_dialect(case["dialect"]), setup_of(case)
    output = case["output"]
    for end in dialect.ends:
        output = output.removesuffix(end)
    for size in range(len(output), -1, -23):
        bare = parse(dialect, output[:size], **setup)
        if not output[:size].endswith(dialect.ends):
            assert parse(dialect, output[:size] + dialect.ends[-1], finish="length", **setup) == bare
