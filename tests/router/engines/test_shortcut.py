"""Tokens that skip the stream's task give the same reply as those that don't."""

import random

import pytest
from msgspec.structs import replace

from tests.router.engines.test_upstream import JOB, raw_upstream
from tests.support.asking import CALL, WEATHER, ask, request
from tests.support.upstream import Reply, chunk, frame
from thinkroute.actors.actor import Actor
from thinkroute.router.engines import UpstreamEngine
from thinkroute.schemas import End

pytestmark = pytest.mark.anyio

TEXT = f"<think>\nHm, the sun 🌞 is out.\n</think>\n\nI will look it up first.\n{CALL}<|im_end|>"


@pytest.fixture
def taken(monkeypatch):
    """The ids that have taken the shortcut."""
    ids, accept = [], Actor.accept_id
    monkeypatch.setattr(Actor, "accept_id", lambda actor, id: accept(actor, id) and not ids.append(id))
    return ids


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 20}, {"stop": ("it up",)}], ids=str)
async def test_the_turn_and_its_usage_are_the_same(model, upstream, taken, fields):
    async def reply(**how):
        upstream.script(Reply(TEXT, **how))
        return await ask(model, request(tools=(WEATHER,), **fields), id="s")

    expected = await reply(per_chunk=1000)
    assert len(taken) == 0
    assert await reply(delay=0.01) == expected
    assert len(taken) > 5


async def test_a_reply_is_continued_from_exactly_the_tokens_that_were_taken(model, upstream, taken):
    begun = "<think>\nOne, two, three, four, five, six"
    upstream.script(Reply(begun, delay=0.01, then="die"), Reply(".\n</think>\n\nSix."))
    turn, _ = await ask(model, request())
    assert (turn.reasoning, turn.content) == ("One, two, three, four, five, six.", "Six.")
    assert upstream.prompt() == upstream.prompt(0) + begun
    assert len(taken) > 5


@pytest.mark.parametrize("seed", range(5))
async def test_ids_stay_in_order_whichever_are_taken_and_however_events_are_cut(seed):
    rng, writes, seen, offered = random.Random(seed), [], [], []
    for id in range(300):
        event = rng.choice([chunk("a", [id])] * 6 + [b": ping\n\n" + chunk("a", [id])])
        cut = rng.choice([0] * 6 + [rng.randrange(len(event))])
        writes += [event[:cut], event[cut:], *[b""] * rng.randrange(6)]
    writes += [chunk("a", [300], "length"), frame({"choices": [], "usage": {"completion_tokens": 301}})]

    def offer(id):
        if is_taken := id % 5 != 0:
            seen.append(id)
            offered.append(id)
        return is_taken

    async with (
        raw_upstream(*writes) as url,
        UpstreamEngine(url) as engine,
        engine.generate(replace(JOB, offer=offer)) as source,
    ):
        async for item in source:
            seen += [item] if isinstance(item, End) else item
    end = seen.pop()
    assert (seen, end.reason, end.usage.output_tokens) == (list(range(301)), "length", 301)
    assert offered
