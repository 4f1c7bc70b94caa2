import json

import pytest

from tests.support.asking import CITY
from thinkroute.actors import dialect_names, get_dialect, parse
from thinkroute.router.prompts.notation import open_answer, write_calls, write_prefill
from thinkroute.schemas import Messages, Options

DIALECTS = [get_dialect(name) for name in dialect_names()]
BLOCKS = [dialect for dialect in DIALECTS if dialect.calls and not isinstance(dialect.calls, Messages)]
THINKING = [dialect for dialect in DIALECTS if dialect.think and not dialect.inline_think]


@pytest.mark.parametrize("dialect", BLOCKS, ids=lambda dialect: dialect.name)
def test_written_calls_parse_back(dialect):
    calls = [("get_weather", {"city": 'Å "b"\nc', "days": 3}), ("get_time", {})]
    tools = [{"name": name, "parameters": CITY} for name, _ in calls]
    turn = parse(dialect, write_calls(dialect, calls), tools=tools, options=Options(thinking=False))
    assert [(call.name, json.loads(call.arguments)) for call in turn.tool_calls] == calls
    assert turn.content is None


@pytest.mark.parametrize("dialect", THINKING, ids=lambda dialect: dialect.name)
def test_a_prefill_is_continued_in_its_own_part(dialect):
    def continued(reasoning, content, output):
        prompt = dialect.turn.open + write_prefill(dialect, "undecided", reasoning, content)
        turn = parse(dialect, output, prompt=prompt, finish="length")
        return turn.reasoning, turn.content

    assert continued(None, "The", " end") == continued("Hm", "The", " end") == (None, " end")
    assert continued("Hm", "", " so" + open_answer(dialect, "reasoning") + "Yes") == (" so", "Yes")
