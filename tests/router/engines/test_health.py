"""An upstream that falls silent is probed, and is lost only if it fails the probe."""

from contextlib import ExitStack

import anyio
import pytest
from structlog.testing import capture_logs

from tests.router.engines.test_pool import ask as ask_pool
from tests.router.engines.test_pool import job
from tests.support.asking import ask, request, until
from tests.support.chat import STALL, ChatUpstream, says
from tests.support.upstream import Reply, Upstream
from thinkroute.router.engines import EnginePool, UpstreamEngine
from thinkroute.router.engines.upstream import connection, health
from thinkroute.router.models import ChatModel

pytestmark = pytest.mark.anyio

VLLM = [{"id": "m", "owned_by": "vllm"}]


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(health, "SILENCE_SECONDS", 0.03)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "QUERY_SECONDS", 1.0)


@pytest.fixture
def pair(tokenizer):
    with ExitStack() as stack:
        yield [stack.enter_context(Upstream(tokenizer, cards=VLLM, routes={"/health": 200})) for _ in "ab"]


def pool_of(upstreams, **settings):
    """It forgets a failed job at once, so that only an upstream's state keeps jobs away."""
    return EnginePool([UpstreamEngine(one.url, **settings) for one in upstreams], retry_seconds=0)


def hang(upstream):
    upstream.hung = True


def lose_engine(upstream):
    upstream.routes["/health"] = 503


def lose_list(upstream):
    upstream.cards = 502


@pytest.mark.parametrize("fail", [pytest.param(hang, marks=pytest.mark.heavy), lose_engine, lose_list])
@pytest.mark.parametrize("reply", [Reply("One", then="stall"), Reply("", then="stall"), Reply(wait=600)])
async def test_a_silent_reply_continues_elsewhere_and_its_upstream_is_passed_over(
    loaded, pair, impatient, fail, reply
):
    loaded.engine = pool = pool_of(pair)
    async with loaded:
        await ask(loaded, request())
        home, other = pair if pair[0].requests else pair[::-1]
        home.script(reply)
        other.script(" two.")
        with capture_logs() as logs:
            async with anyio.create_task_group() as tasks:

                async def fail_when_asked():
                    await until(lambda: home.active)
                    fail(home)

                tasks.start_soon(fail_when_asked)
                turn, _ = await ask(loaded, request())
        assert (turn.content, turn.finish) == (f"{reply.text} two.".strip(), "stop")
        assert home.url in [line["upstream"] for line in logs if line["event"] == "upstream is down"]
        await until(lambda: pool.upstream_states() == {home.url: False, other.url: True})

        await ask(loaded, request())
        assert len(home.requests) == 2

        home.hung, home.cards, home.routes["/health"] = False, VLLM, 200
        home.script("Back.")
        await until(lambda: all(pool.upstream_states().values()))
        assert (await ask(loaded, request()))[0].content == "Back."


@pytest.mark.parametrize("cards", [VLLM, 429, 404])
async def test_a_long_prefill_on_an_upstream_that_answers_its_probes_is_no_stall(pair, cards):
    pair[0].script(Reply("Hi", wait=0.4))
    async with pool_of(pair[:1]) as pool:
        pair[0].cards = cards
        async with pool.generate(job("talk")) as items:
            assert [item async for item in items][-1].reason == "stop"
        assert pool.upstream_states() == {pair[0].url: True}


async def test_an_upstream_whose_list_has_never_worked_keeps_its_silent_replies():
    with Upstream(cards=500) as upstream:
        upstream.script(Reply("Hi", wait=0.4))
        async with pool_of([upstream]) as pool:
            assert await ask_pool(pool, "talk") == "Hi"


@pytest.mark.heavy
async def test_an_upstream_that_is_slow_to_answer_but_writes_other_replies_is_only_busy(
    impatient, monkeypatch
):
    monkeypatch.setattr(health, "SILENCE_SECONDS", 0.5)
    with Upstream() as upstream:
        upstream.script(Reply("a " * 9999, delay=0.01), Reply("Hi", wait=4))
        async with pool_of([upstream]) as pool, pool.generate(job("long", max_tokens=9999)) as items:

            async def read():
                async for _ in items:
                    pass

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(read)
                upstream.hung = True
                assert await ask_pool(pool, "queued") == "Hi"
                tasks.cancel_scope.cancel()


async def test_after_a_stall_the_retry_goes_elsewhere_although_the_probes_pass():
    with Upstream() as one, Upstream() as two:
        async with pool_of([one, two], timeout=1) as pool:
            await ask_pool(pool, "talk")
            home, other = (one, two) if one.requests else (two, one)
            home.script(Reply("So far", then="stall"))
            other.script("Other")
            async with pool.generate(job("talk")):
                await anyio.sleep(0.95)  # The stream's own idle timeout comes a moment before the engine's.
            await anyio.sleep(0.1)
            assert await ask_pool(pool, "talk") == "Other"


async def test_a_chat_request_moves_on_from_a_hung_upstream(impatient):
    with ChatUpstream() as one, ChatUpstream() as two:
        async with ChatModel(pool_of([one, two], protocol="chat")) as model:
            await ask(model, request())
            home, other = (one, two) if one.requests else (two, one)
            home.script([STALL])
            other.script(says("Other"))
            home.hung = True
            assert (await ask(model, request()))[0].content == "Other"


async def test_an_upstream_that_is_down_at_start_is_named_without_its_credentials():
    with Upstream() as dead:
        pass
    with capture_logs() as logs:
        async with UpstreamEngine(dead.url.replace("//", "//me:hunter2@")) as engine:
            assert engine.upstream_states() == {dead.url: False}
    assert [(line["event"], line["upstream"]) for line in logs] == [("upstream is down", dead.url)]
