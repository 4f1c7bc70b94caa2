"""A reply goes on without a grammar that its engine refuses, and is still checked."""

import pytest
from msgspec.structs import replace

from tests.router.models.support import ScriptedEngine, tiny_model
from tests.router.models.test_guarantees import ANSWER, OPENER, REST, STRICT, THOUGHT, TURN, calls
from tests.support import asking
from tests.support.asking import CALL, CITY, ask
from thinkroute.schemas import InvalidRequest, OutputGrammar, PromptTooLong

pytestmark = pytest.mark.anyio


@pytest.fixture
def fresh(request):
    """Makes requests of a caller for whom the shared model remembers nothing."""
    return lambda **fields: replace(asking.request(**fields), caller=request.node.name)


def without_grammars(*replies):
    replies = list(replies)

    def reply(job):
        if job.schema is not None or job.calls is not None:
            return InvalidRequest("No such grammar.")
        return replies.pop(0) if len(replies) > 1 else replies[0]

    return ScriptedEngine(reply)


def had_grammar(engine):
    return [job.schema is not None or job.calls is not None for job in engine.jobs]


@pytest.mark.parametrize(("text", "reason"), [(ANSWER, "stop"), ("Oslo", "error")])
async def test_an_answer(fresh, text, reason):
    engine = without_grammars(text)
    turn, _ = await ask(tiny_model(engine), fresh(output_schema=CITY))
    assert (turn.content, turn.finish, had_grammar(engine)) == (text, reason, [True, False])
    assert engine.jobs[0].ids == engine.jobs[1].ids


async def test_an_answer_that_is_written_again(fresh):
    engine = without_grammars(THOUGHT + "Oslo", ANSWER)
    turn, _ = await ask(tiny_model(engine), fresh(output_schema=CITY, thinking=True))
    assert (turn.reasoning, turn.content, had_grammar(engine)) == ("Hm.", ANSWER, [False, True, False])


async def test_a_strict_call(fresh):
    engine = without_grammars(CALL + CALL.replace('"Oslo"', "7"))
    turn, _ = await ask(tiny_model(engine), fresh(tools=(STRICT,)))
    assert [status for _, status in calls(turn)] == ["ok", "malformed"]


@pytest.mark.parametrize("thinks", [True, False])
async def test_a_forced_call_gets_its_opener(fresh, thinks):
    engine = without_grammars(*[THOUGHT + "No."][:thinks], REST)
    turn, _ = await ask(tiny_model(engine), fresh(tools=(STRICT,), tool_choice="required", thinking=thinks))
    assert (turn.content, calls(turn), turn.finish) == (None, [("get_weather", "ok")], "stop")
    assert had_grammar(engine) == [True, False] * (1 + thinks)
    assert engine.written() == TURN + (THOUGHT if thinks else "<think>\n\n</think>\n\n") + OPENER


async def test_it_is_remembered_for_the_same_grammar_and_caller(fresh):
    engine = without_grammars(ANSWER)
    same = fresh(output_schema=CITY)
    for asked in (
        same,
        same,
        replace(same, caller="another"),
        replace(same, output_schema={"type": "object"}),
    ):
        await ask(tiny_model(engine), asked)
    assert had_grammar(engine) == [True, False, False, True, False, True, False]


async def test_a_refusal_with_another_cause_stands_and_is_not_remembered(fresh):
    engine = ScriptedEngine(InvalidRequest("Grammar?"), InvalidRequest("Bad seed."), ANSWER)
    with pytest.raises(InvalidRequest, match="Bad seed"):
        await ask(tiny_model(engine), fresh(output_schema=CITY))
    await ask(tiny_model(engine), fresh(output_schema=CITY))
    assert had_grammar(engine) == [True, False, True]


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (PromptTooLong(9, 5), {"output_schema": CITY}),
        (InvalidRequest("No."), {"output_grammar": OutputGrammar(regex="a")}),
    ],
    ids=["a known cause", "a client's own grammar, which we can't check"],
)
async def test_what_is_refused_at_once(fresh, error, fields):
    engine = ScriptedEngine(error, ANSWER)
    with pytest.raises(type(error)):
        await ask(tiny_model(engine), fresh(**fields))
    assert len(engine.jobs) == 1
