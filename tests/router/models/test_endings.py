"""However a request is steered, and wherever it is cut, the client gets all that the engine wrote."""

from contextlib import asynccontextmanager

import anyio
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.router.models.support import ScriptedEngine, decode, tiny_model
from tests.support.asking import CALL, CITY, WEATHER, request
from tests.support.streams import assert_ordered, collect
from thinkroute.actors import fold, get_dialect, parse
from thinkroute.actors.parser.writing import open_call
from thinkroute.router import Router
from thinkroute.router.engines import Recorder, Recording
from thinkroute.schemas import End, EngineError, EngineLost, Options

TURN = "<|im_start|>assistant\n"
THOUGHT = "<think>\nIs it 🌞? END\n</think>\n\n"
OPENER = open_call(get_dialect("qwen3"), "get_weather", "content")
ANSWERS = [
    '{"city": "Oslo"}',
    '{"city": "the END"}',
    "It is EN sunny END now.",
    CALL,
    f"I'll see.\n{CALL}",
    "",
]
CAUSES = ["cancel", "shut down", "idle", "error", "lost", "length", "max_tokens", "between jobs"]


class CutEngine(ScriptedEngine):
    """Acts like a model, and is cut by `cause` when it has written `limit` tokens in all."""

    def __init__(self, answer, cause, limit):
        super().__init__(self.reply)
        self.answer, self.cause, self.left = answer, cause, limit
        self.turns = []
        """For each job, the assistant's turn as far as that job brought it."""
        self.stalled = anyio.Event()

    def reply(self, job):
        begun = self.written().removeprefix(TURN)
        if self.cause == "lost" and self.left == -1:
            return EngineLost("Gone.")
        self.turns.append(begun)
        if job.schema:
            return '{"city": "Bergen"}'
        if begun.endswith(OPENER):
            return CALL.removeprefix(OPENER)
        return self.answer if begun else THOUGHT + self.answer

    @asynccontextmanager
    async def generate(self, job):
        async with super().generate(job) as items:
            yield items
        if self.cause == "between jobs":
            await self.stall()

    async def items(self, job, text, error):
        begun, ids = self.turns[-1], []
        async for item in super().items(job, text, error):
            if self.left == 0 and self.cause not in ("max_tokens", "between jobs"):
                self.left = -1
                if self.cause == "length":
                    yield End("length")
                elif self.cause in ("error", "lost"):
                    raise (EngineLost if self.cause == "lost" else EngineError)("Gone.")
                await self.stall()
            if isinstance(item, list):
                self.left -= 1
                ids += item
                self.turns[-1] = begun + decode(ids)
            yield item

    async def stall(self):
        self.stalled.set()
        await anyio.sleep_forever()


async def serve(asked, answer, cause, limit, stream_reasoning, path):
    engine, recorder = CutEngine(answer, cause, limit), Recorder()
    model = tiny_model(engine, retries=1)
    if cause == "max_tokens":
        asked = replace(asked, sampling=replace(asked.sampling, max_tokens=limit + 1))
    async with Router() as router:
        options = Options(stream_reasoning=stream_reasoning)
        settings = {"id": "s", "options": options, "recorder": recorder, "wait": 0}
        stream = await model.open(
            router, model.prepare(asked), on_end=lambda _: engine.stalled.set(), **settings
        )
        await engine.stalled.wait()
        if cause == "idle" and not stream.closed:
            stream._actor.end_when_idle(0.001)
            await stream.wait()
        elif cause != "shut down":
            await stream.cancel()
    events = await collect(stream.events())
    recorder.save(path, events[-1])
    async with Router() as router:
        replayed = await (await Recording.read(path).open(router)).result()
    return events, engine.turns, replayed


def visible(turn):
    """A turn's text and calls. A cut keeps trailing whitespace, and may leave half a character."""
    parts = [(text or "").rstrip("\ufffd \n") for text in (turn.reasoning, turn.content)]
    return *parts, [call.arguments.strip() for call in turn.tool_calls]


REQUESTS = st.builds(
    lambda calling, **fields: request(**calling, **fields),
    calling=st.sampled_from(
        [
            {},
            {"tools": (WEATHER,)},
            {"tools": (WEATHER,), "tool_choice": "required"},
            {"tools": (replace(WEATHER, strict=True),), "tool_choice": "required", "parallel_calls": False},
        ]
    ),
    output_schema=st.sampled_from([CITY, None]),
    thinking=st.sampled_from([True, None, False]),
    thinking_budget=st.sampled_from([None, 4, 10, 100]),
    stop=st.sampled_from([(), ("END",)]),
)


@settings(max_examples=400)
@given(
    backend=st.sampled_from(["asyncio", "trio"]),
    asked=REQUESTS,
    answer=st.sampled_from(ANSWERS),
    cause=st.sampled_from(CAUSES),
    limit=st.sampled_from([*range(60), *range(60, 130, 5)]),
    stream_reasoning=st.booleans(),
)
def test_a_cut_delivers_all_that_the_engine_wrote(
    tmp_path, backend, asked, answer, cause, limit, stream_reasoning
):
    path = tmp_path / "recording.jsonl"
    events, turns, replayed = anyio.run(
        serve, asked, answer, cause, limit, stream_reasoning, path, backend=backend
    )
    assert_ordered(events)
    turn = fold(events)

    def read(text):
        ending = "stop" if turn.finish == "stop" else "cancelled"
        return visible(parse("qwen3", text, prompt=TURN, tools=asked.tools, finish=ending))

    reasoning, content, calls = read(turns[-1])
    # An answer that was being written again stands until something replaces it.
    for earlier in reversed(turns):
        if not (content or calls):
            _, content, calls = read(earlier)
    if asked.stop:
        content, stopped, _ = content.partition("END")
        content, calls = content.rstrip(), [] if stopped else calls
    assert visible(turn) == (reasoning, content, calls)
    assert (visible(replayed), replayed.finish, replayed.usage) == (visible(turn), turn.finish, turn.usage)
