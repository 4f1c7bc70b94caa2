"""An operator can hold every tool to its schema."""

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from tests.router.models.support import ScriptedEngine, Yields, tiny_model
from tests.support.asking import CALL, CLOCK, WEATHER, ask, request
from thinkroute import ChatModel, InvalidRequest, ToolCall

pytestmark = pytest.mark.anyio

WRONG = CALL.replace('"Oslo"', "7")
UNUSABLE = [
    {"type": "object", "properties": {"city": {"type": "text"}}},
    {"type": "object", "properties": {"city": {"$ref": "other.json"}}},
    {"type": "object", "properties": {"city": {"enum": list(range(60_000))}}},
]


@pytest.mark.parametrize(("strict", "status"), [(True, "malformed"), (False, "ok")])
async def test_a_tool_is_held_to_its_schema_only_if_the_operator_asks(strict, status):
    engine = ScriptedEngine(f"{WRONG}\n{CALL}")
    turn, _ = await ask(tiny_model(engine, strict_tools=strict), request(tools=(WEATHER,)))
    assert [call.status for call in turn.tool_calls] == [status, "ok"]
    assert (engine.jobs[0].calls is not None) == strict


async def test_the_engine_gets_what_a_clients_strict_tool_gives_it():
    ours, theirs = ScriptedEngine(CALL), ScriptedEngine(CALL)
    await ask(tiny_model(ours, strict_tools=True), request(tools=(WEATHER,)))
    await ask(tiny_model(theirs), request(tools=(replace(WEATHER, strict=True),)))
    assert ours.jobs == theirs.jobs


@pytest.mark.parametrize("schema", UNUSABLE, ids=["invalid", "remote", "too large"])
async def test_a_schema_that_cant_be_enforced_is_passed_over_and_logged(schema):
    model = tiny_model(
        ScriptedEngine(f"{WRONG.replace('weather', 'time')}\n{WRONG}"),
        strict_tools=True,
        context_length=10**6,
    )
    odd = replace(CLOCK, parameters=schema)
    with capture_logs() as logs:
        turn, _ = await ask(model, request(tools=(odd, WEATHER)))
    assert [call.status for call in turn.tool_calls] == ["ok", "malformed"]
    assert [line["tools"] for line in logs if line["event"] == "schemas not enforced"] == [["get_time"]]
    with pytest.raises(InvalidRequest, match="get_time"):
        model.prepare(request(tools=(replace(odd, strict=True),)))


async def test_a_chat_upstreams_calls_are_held_too():
    call = ToolCall(index=0, id="a", name="get_weather", arguments='{"city": 7}', status="ok")
    turn, _ = await ask(ChatModel(Yields(call), name="m", strict_tools=True), request(tools=(WEATHER,)))
    assert [call.status for call in turn.tool_calls] == ["malformed"]
