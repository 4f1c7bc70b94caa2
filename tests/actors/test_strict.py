"""A call that breaks a strict tool's schema is never `ok`, wherever the tools are given."""

import pytest

from thinkroute import Router, Tool, ToolCall, parse
from thinkroute.schemas import InvalidTools

SCHEMA = {"properties": {"level": {"type": "integer", "maximum": 9}}}
FUNCTION = {"name": "zoom", "parameters": SCHEMA, "strict": True}
SPELLINGS = [
    Tool(**FUNCTION),
    {"type": "function", **FUNCTION},
    {"type": "function", "function": FUNCTION},
    {"type": "namespace", "name": "map", "tools": [FUNCTION]},
    {"name": "zoom", "input_schema": SCHEMA, "strict": True},
]


def written(level):
    return f'<tool_call>{{"name": "zoom", "arguments": {{"level": {level}}}}}</tool_call>'


@pytest.mark.anyio
@pytest.mark.parametrize("tool", SPELLINGS)
async def test_parsed_calls_and_ready_made_ones_are_checked(tool):
    ready_made = ToolCall(index=2, id="c", name="zoom", arguments='{"level": 10}', status="ok")
    async with Router() as router:
        stream = await router.open("qwen3", tools=[tool])
        for item in (written(9), written(10), ready_made):
            await stream.send(item)
        await stream.finish("stop")
        assert [call.status for call in (await stream.result()).tool_calls] == [
            "ok",
            "malformed",
            "malformed",
        ]


@pytest.mark.parametrize(("strict", "status"), [(True, "malformed"), (False, "ok")])
def test_parse_checks_only_a_strict_tool(strict, status):
    assert parse("qwen3", written(10), tools=[FUNCTION | {"strict": strict}]).tool_calls[0].status == status


def test_a_strict_schema_that_cant_be_compiled_is_refused():
    with pytest.raises(InvalidTools, match="'zoom' can't be compiled at /type"):
        parse("qwen3", "", tools=[FUNCTION | {"parameters": {"type": "dict"}}])
