"""Any interleaving of sends and endings gives `parse()` of what was accepted."""

import math

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.streams import OUTPUT, TOOLS, collect
from thinkroute.actors import fold, parse
from thinkroute.router import Router
from thinkroute.schemas import ChannelFull, Finished, Options, StreamClosed

PIECES = st.sampled_from([*OUTPUT, "<think>", "</think>", " ", "`", "<", "<|im_end|>"])
SENDS = st.tuples(st.sampled_from(["send", "send_nowait", "thread", "source"]), PIECES)
OTHERS = st.tuples(st.sampled_from(["step", "subscribe"]), st.none())
ENDINGS = st.tuples(st.sampled_from(["cancel", "finish", "fail", "run out", "shut down"]), st.none())
SCRIPTS = st.builds(
    lambda first, rest: first + rest,
    st.lists(SENDS | OTHERS, max_size=25),
    st.lists(SENDS | OTHERS | ENDINGS, max_size=8),
)


class Model:
    """What the stream should do, from the order of the calls alone."""

    def __init__(self, limit):
        self.accepted, self.limit = [], limit
        self.reason = "length" if limit == 0 else None

    def accept(self, text):
        assert self.reason is None
        self.accepted.append(text)
        if len(self.accepted) == self.limit:
            self.end("length")

    def end(self, reason):
        self.reason = self.reason or reason


async def play(script, limit, options):
    model, logs = Model(limit), []
    to_source, orders = anyio.create_memory_object_stream(math.inf)

    async def source():
        async for action, text in orders:
            if action != "source":
                model.end("error" if action == "fail" else "stop")
                if action == "fail":
                    raise RuntimeError
                return
            if model.reason is None:
                model.accept(text)
            yield text

    async def watch(events):
        logs.append(await collect(events))

    async def push(action, text):
        try:
            if action == "send":
                await stream.send(text)
            else:
                (stream.send_nowait if action == "send_nowait" else stream.threadsafe().send)(text)
        except StreamClosed:
            assert model.reason is not None
        except ChannelFull:
            assert model.reason is None
        else:
            model.accept(text)

    with to_source, orders:
        async with anyio.create_task_group() as tasks, Router(channel_size=3) as router:
            setup = {"id": "s", "tools": TOOLS, "options": options}
            stream = await router.open("qwen3", source=source(), max_tokens=limit, **setup)
            tasks.start_soon(watch, stream.events())
            for action, text in script:
                if action == "shut down":
                    break
                elif action in ("source", "fail", "run out"):
                    to_source.send_nowait((action, text))
                elif action == "step":
                    await anyio.lowlevel.checkpoint()
                elif action == "subscribe":
                    tasks.start_soon(watch, router.subscribe("s"))
                elif action == "cancel":
                    model.end("cancelled")
                    await router.cancel("s")
                elif action == "finish":
                    model.end("stop")
                    await stream.finish()
                else:
                    await push(action, text)
            model.end("cancelled")

    assert await stream.result() == parse("qwen3", "".join(model.accepted), finish=model.reason, **setup)
    assert logs == [logs[0]] * len(logs)
    assert fold(logs[0]) == await stream.result()
    assert [type(event) for event in logs[0]].index(Finished) == len(logs[0]) - 1


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=300)
@given(script=SCRIPTS, limit=st.none() | st.integers(0, 12), stream_reasoning=st.booleans())
def test_any_interleaving_gives_the_parse_of_what_was_accepted(backend, script, limit, stream_reasoning):
    anyio.run(play, script, limit, Options(stream_reasoning=stream_reasoning), backend=backend)
