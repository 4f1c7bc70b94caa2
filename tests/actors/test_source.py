"""Pulled sources: how they are told of the end, and how they are kept apart."""

import asyncio
import itertools
import re

import anyio
import pytest

from tests.support.streams import collect, paced, ready, stalling, until
from thinkroute.router import Router
from thinkroute.schemas import ContentChunk, End, EngineError, Finished

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Source:
    """Notes which tasks use it."""

    def __init__(self, items):
        self.items, self.tasks, self.closes = list(items), set(), 0

    def __aiter__(self):
        return self

    async def __anext__(self):
        self.tasks.add(anyio.get_current_task().id)
        if not self.items:
            await anyio.sleep_forever()
        return self.items.pop(0)

    async def aclose(self):
        self.tasks.add(anyio.get_current_task().id)
        await anyio.sleep(0.01)
        self.closes += 1


@pytest.mark.parametrize("ending", ["cancel", "cancel at once", "max_tokens", "End", "idle", "router"])
async def test_one_task_iterates_the_source_and_closes_it(ending):
    source = Source(["a", End("stop")] if ending == "End" else ["a"])
    setup = {"max_tokens": {"max_tokens": 1}, "idle": {"idle_timeout": 0.02}}.get(ending, {})
    async with Router() as router:
        stream = await router.open("qwen3", source=source, **setup)
        if ending != "cancel at once":
            await anext(stream.events())
        if ending.startswith("cancel"):
            await stream.cancel()
        if ending != "router":
            await stream.wait()
    assert source.closes == 1
    assert len(source.tasks) == 1


async def test_no_item_is_pulled_past_the_limit():
    source = Source("abcd")
    async with Router() as router:
        await (await router.open("qwen3", source=source, max_tokens=2)).wait()
    assert source.items == ["c", "d"]


@asyncio_only
@pytest.mark.parametrize("ending", ["cancel", "idle", "router cancelled"])
async def test_an_engine_can_await_its_abort(ending):
    steps = []

    async def engine():
        try:
            yield "a"
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            for step in range(3):
                await asyncio.sleep(0.01)
                steps.append(step)
            raise

    with anyio.CancelScope() as scope:
        async with Router(idle_timeout=0.02 if ending == "idle" else None) as router:
            stream = await router.open("qwen3", source=engine())
            await anext(stream.events())
            if ending == "cancel":
                await stream.cancel()
            elif ending == "router cancelled":
                scope.cancel()
            await stream.wait()
            assert steps == []
    assert steps == [0, 1, 2]


async def test_finished_does_not_wait_for_the_clean_up_and_the_grace_bounds_it():
    class Stuck(Source):
        async def aclose(self):
            self.closes += 1
            await anyio.sleep_forever()

    source = Stuck("a")
    with anyio.fail_after(10):
        async with Router(source_grace=0.05) as router:
            stream = await router.open("qwen3", source=source, max_tokens=1)
            assert (await stream.wait()).reason == "length"
    assert source.closes == 1


async def test_a_source_that_ignores_cancellation_does_not_hold_the_router():
    released, left = anyio.Event(), anyio.Event()

    async def deaf():
        yield "a"
        with anyio.CancelScope(shield=True):
            while not released.is_set():
                try:  # noqa: SIM105
                    await released.wait()
                except asyncio.CancelledError:
                    pass
        left.set()
        yield "late"

    with anyio.fail_after(10):
        async with Router(source_grace=0.05) as router:
            stream = await router.open("qwen3", source=deaf())
            await anext(stream.events())
    assert not left.is_set()
    released.set()
    await left.wait()
    assert (await stream.result()).content == "a"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("secret"), "The token source failed."),
        (asyncio.CancelledError(), "The token source failed."),
        (EngineError("The upstream died."), "The upstream died."),
    ],
)
async def test_a_failing_source_ends_only_its_stream(error, message):
    async def failing():
        yield "held "
        raise error

    async with Router() as router:
        other = await router.open("qwen3", source=paced("abc"))
        stream = await router.open("qwen3", source=failing())
        assert await stream.wait() == Finished(reason="error", error=message)
        assert (await stream.result()).content == "held "
        assert (await other.result()).content == "abc"


async def test_a_source_that_yields_nonsense_is_told_so():
    async with Router() as router:
        finished = await (await router.open("qwen3", source=ready(["a", 7]))).wait()
    assert finished.reason == "error"
    assert "this int isn't" in finished.error


@asyncio_only
@pytest.mark.parametrize("started", [False, True])
async def test_the_router_ends_a_stream_whose_task_died(started):
    async with Router() as router:
        before = asyncio.all_tasks()
        stream = await router.open("qwen3", source=stalling([]))
        stream.send_nowait("held ")
        (task,) = asyncio.all_tasks() - before
        if started:
            await anyio.wait_all_tasks_blocked()
        task.cancel()
        turn = await stream.result()
    assert (turn.content, turn.finish) == ("held ", "error")


async def test_a_source_that_is_always_ready_lets_others_run():
    async with Router() as router:
        greedy = await router.open("qwen3", source=ready(itertools.repeat("a")))
        other = await router.open("qwen3", source=paced("abc"))
        assert (await other.result()).content == "abc"
        assert greedy.output_tokens < 1000


async def test_a_source_may_cancel_its_own_stream():
    cleaned = []

    async def source():
        try:
            yield "a"
            await stream.cancel()
            yield "b"
        finally:
            await anyio.sleep(0)
            cleaned.append(True)

    async with Router() as router:
        stream = await router.open("qwen3", source=source())
        assert await collect(stream.events()) == [ContentChunk(text="a"), Finished(reason="cancelled")]
    assert cleaned


async def test_a_source_outlives_the_scope_that_opened_it():
    async with Router() as router:
        with anyio.CancelScope() as scope:
            stream = await router.open("qwen3", source=paced("abc"))
            scope.cancel()
        assert (await stream.result()).content == "abc"


async def test_the_idle_timeout_counts_from_the_last_item():
    async with Router(idle_timeout=0.5) as router:
        stream = await router.open("qwen3")
        patient = await router.open("qwen3", idle_timeout=None)
        for _ in range(35):
            await stream.send("a ")
            await anyio.sleep(0.02)
        await until(lambda: stream.closed)
        assert not patient.closed
    assert "idle_timeout" in (await stream.wait()).error
    assert (await stream.result()).content == "a " * 35


@pytest.mark.parametrize(("causes", "logged"), [([], []), ([KeyError, OSError], ["OSError"])])
@pytest.mark.parametrize("circular", [False, True])
async def test_a_failure_logs_its_root_cause_even_if_the_causes_form_a_circle(
    causes, logged, circular, caplog
):
    chain = [ValueError(), *(kind() for kind in causes)]
    for error, cause in itertools.pairwise([*chain, chain[0] if circular else None]):
        error.__cause__ = cause

    async def source():
        yield "a"
        raise chain[0]

    async with Router() as router:
        turn = await (await router.open("qwen3", source=source())).result()
    assert (turn.content, turn.finish) == ("a", "error")
    assert "source failed" in caplog.text
    assert re.findall(r"cause='(\w+)'", caplog.text) == logged
