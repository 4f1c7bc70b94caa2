"""A derived dialect does all that a built-in one does in a served model."""

import pytest

from tests.router.models.support import ScriptedEngine, byte_tokenizer, decode
from tests.support.asking import WEATHER, ask, assistant, request, result, user
from tests.support.template_corpus import renamed
from tests.support.templates import SOURCES
from tests.support.writing import calls_of
from thinkroute.actors.parser.writing import close_reasoning, open_call, write_calls
from thinkroute.router import Router
from thinkroute.router.engines import Model, Recorder, Recording

pytestmark = pytest.mark.anyio

CALLS = [("get_weather", {"city": "Oslo"})]
HISTORY = (
    user("Lima?"),
    assistant("", ("call_1", '{"city": "Lima"}')),
    result("call_1", "Fog."),
    user("Oslo?"),
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("name", ["qwen3", "glm4_7", "gemma4", "gptoss", "muse_spark", "mistral_large_4"])
async def test_a_renamed_family_thinks_makes_a_forced_call_and_replays(name, tmp_path):
    model = Model(byte_tokenizer(), ScriptedEngine(), name="new", chat_template=renamed(SOURCES[name]))
    dialect = model.dialect
    assert dialect.name == "derived"
    opener = open_call(dialect, "get_weather", "undecided")

    def reply(job):
        prompt = decode(job.ids)
        if prompt.endswith(opener):
            return write_calls(dialect, CALLS).partition(opener)[2]
        opened = prompt.rstrip().endswith(dialect.think.open)
        return dialect.think.open * (not opened) + "Hm." + close_reasoning(dialect) + "Sunny."

    model.engine, recorder = ScriptedEngine(reply), Recorder()
    asked = request(
        *HISTORY, tools=(WEATHER,), tool_choice="required", tool_name="get_weather", thinking=True
    )
    turn, finished = await ask(model, asked, recorder=recorder)
    assert (turn.reasoning, turn.content, calls_of(turn)) == ("Hm.", None, CALLS)

    recorder.save(tmp_path / "stream.jsonl", finished)
    async with Router() as router:
        stream = await Recording.read(tmp_path / "stream.jsonl").open(router, longest_pause=0)
        assert await stream.result() == turn
