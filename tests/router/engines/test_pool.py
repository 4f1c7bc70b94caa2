"""Several upstreams as one engine."""

from collections import Counter
from contextlib import AsyncExitStack, ExitStack

import anyio
import pytest

from tests.support.upstream import Reply, Upstream
from thinkroute.router.engines import UpstreamEngine
from thinkroute.router.engines.pool import SPARE_JOBS, EnginePool
from thinkroute.router.models.engine import TokenJob, conversation_of
from thinkroute.schemas import EngineBusy, EngineLost, InvalidOptions, InvalidRequest, Message, Request

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def upstreams():
    """Three, each of which answers with its own letter."""
    with ExitStack() as stack:
        upstreams = {name: stack.enter_context(Upstream(context_length=4096)) for name in "ABC"}
        for name, upstream in upstreams.items():
            upstream.script(name)
        yield upstreams


def pool_of(upstreams, names="ABC", **options):
    return EnginePool([UpstreamEngine(upstreams[name].url) for name in names], **options)


def job(conversation, **more):
    return TokenJob(ids=[1], conversation=str(conversation), **{"max_tokens": 9} | more)


async def ask(pool, conversation, **more):
    async with pool.generate(job(conversation, **more)) as items:
        return "".join([item async for item in items if isinstance(item, str)])


async def test_replicas_agree_and_a_lost_member_moves_only_its_own_conversations(upstreams):
    async with pool_of(upstreams) as one, pool_of(upstreams, "CBA") as two, pool_of(upstreams, "AB") as fewer:
        homes = [await ask(one, number) for number in range(60)]
        assert [await ask(two, number) for number in range(60)] == homes
        assert set(homes) == set("ABC")
        for number, home in enumerate(homes):
            assert await ask(fewer, number) == home or home == "C"


def test_a_conversation_is_named_by_how_the_user_opened_it():
    def name(*texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [Message(role=role, content=text) for role, text in zip(roles, texts, strict=False)]
        return conversation_of(Request(model="m", messages=tuple(messages)))

    assert name("Rules", "Hi") == name("Rules of today", "Hi", "Hello", "More") != name("Rules", "Ho")


@pytest.mark.parametrize("status", [429, 502, 503])
async def test_a_member_that_refuses_is_passed_over_and_tried_again_later(upstreams, status):
    async with pool_of(upstreams, retry_seconds=1) as pool:
        home = await ask(pool, "talk")
        upstreams[home].script(Reply(status=status), home)
        stand_in = await ask(pool, "talk")
        assert stand_in == await ask(pool, "talk") != home
        await anyio.sleep(1)
        assert await ask(pool, "talk") == await ask(pool, "talk") == home


async def test_a_member_that_dies_in_mid_reply_is_not_given_the_continuation(upstreams):
    async with pool_of(upstreams) as pool:
        home = await ask(pool, "talk")
        upstreams[home].script(Reply("So far", then="die"), home)
        with pytest.raises(EngineLost):
            await ask(pool, "talk")
        assert await ask(pool, "talk") != home


async def test_a_member_that_is_down_from_the_start_is_passed_over(upstreams):
    with Upstream() as upstreams["D"]:
        pass
    async with pool_of(upstreams, "DA") as pool:
        assert {await ask(pool, number) for number in range(20)} == {"A"}
        assert pool.context_length == 4096


async def test_a_member_with_far_more_jobs_than_the_others_is_passed_over(upstreams):
    for name, upstream in upstreams.items():
        upstream.script(Reply(name, then="stall"))
    async with pool_of(upstreams, "AB") as pool, AsyncExitStack() as running:
        takers = [
            await anext(await running.enter_async_context(pool.generate(job("the same prompt"))))
            for _ in range(SPARE_JOBS + 3)
        ]
    assert len(set(takers[:SPARE_JOBS])) == 1
    assert sorted(Counter(takers).values()) == [1, SPARE_JOBS + 2]


async def test_when_all_fail_the_client_hears_of_the_busy_one_and_all_are_still_tried(upstreams):
    upstreams["A"].script(Reply(status=502), "A")
    upstreams["B"].script(Reply(status=429))
    async with pool_of(upstreams, "AB") as pool:
        with pytest.raises(EngineBusy):
            await ask(pool, "talk")
        assert await ask(pool, "talk") == "A"


async def test_a_bad_request_goes_to_one_member_only(upstreams):
    for upstream in upstreams.values():
        upstream.script(Reply(status=400))
    async with pool_of(upstreams) as pool:
        with pytest.raises(InvalidRequest):
            await ask(pool, "talk")
    assert sum(len(upstream.requests) for upstream in upstreams.values()) == 1


async def test_an_adapter_goes_to_the_members_that_have_it(upstreams):
    engines = [UpstreamEngine(upstream.url) for upstream in upstreams.values()]
    async with EnginePool(engines) as pool:
        engines[1].adapters = ("sql",)
        assert {await ask(pool, number, model="sql") for number in range(12)} == {"B"}
        assert pool.adapters == ("sql",)


def test_a_pool_needs_distinct_members(upstreams):
    for names, cause in (("", "at least one"), ("ABA", "twice")):
        with pytest.raises(InvalidOptions, match=cause):
            pool_of(upstreams, names)
