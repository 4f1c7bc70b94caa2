"""What an operator sees of rescues, and the flags for those and for strict tools."""

import json

import pytest

from tests.router.server.wire import CHAT, post
from tests.support.asking import CALL, CITY
from tests.support.server import eventually, serve

pytestmark = pytest.mark.heavy

TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
WRONG = CALL.replace('"Oslo"', "7")


def message_of(server, **fields):
    return post(server, CHAT, **fields).json()["choices"][0]["message"]


def test_a_rescue_is_on_by_default_and_leaves_its_traces(upstream, tmp_path):
    with serve("--upstream", upstream.url, "--record", tmp_path) as server:
        upstream.script("<think>\nHm.", "Yes.", WRONG)
        assert message_of(server)["content"] == "Yes."
        assert server.metrics()["thinkroute_rescues_total{cause=early_end}"] == 1
        assert eventually(lambda: '"rescued": "early_end"' in server.log())
        [recording] = tmp_path.iterdir()
        assert '"rescued":"early_end"' in recording.read_text()
        assert json.loads(message_of(server, tools=TOOLS)["tool_calls"][0]["function"]["arguments"]) == {
            "city": 7
        }


def test_the_flags_turn_rescues_off_and_strict_tools_on(upstream):
    with serve("--upstream", upstream.url, "--no-rescue", "--strict-tools") as server:
        upstream.script("<think>\nHm.", WRONG)
        assert message_of(server)["content"] is None
        assert message_of(server, tools=TOOLS)["tool_calls"][0]["function"]["arguments"].endswith("]")
