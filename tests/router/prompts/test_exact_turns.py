"""Over the real templates, a returned turn keeps the ids that were sampled, or is rendered as ever."""

import random
from datetime import datetime
from types import SimpleNamespace

import pytest

from tests.router.prompts.loops import loop, model_of
from tests.router.prompts.support import QUICK, TEMPLATES, source_of
from thinkroute.actors.templates import sandbox

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def _stopped_clock(monkeypatch):
    """Some templates print the time of day."""
    now = datetime.now()
    monkeypatch.setattr(sandbox, "datetime", SimpleNamespace(now=lambda: now))


async def steps_of(name, loops):
    model, rng = model_of(name), random.Random(name)
    steps = [step for _ in range(loops) for step in await loop(model, rng)]
    assert all(step.says_all and (step.is_exact or step.is_as_before) for step in steps), name
    return [step.is_exact for step in steps if step.is_kept]


@pytest.mark.parametrize("name", QUICK)
async def test_each_prompt_starts_with_the_last_and_its_reply(name):
    assert set(await steps_of(name, loops=2)) == {True}


@pytest.mark.heavy
async def test_nearly_every_template_that_keeps_a_turn_is_exact():
    source_of("llama.cpp/Qwen3-Coder")  # skips unless the other collections are there
    results = {name: await steps_of(name, loops=6) for name in (case.values[0] for case in TEMPLATES)}
    keeping = {name: turns for name, turns in results.items() if turns}
    inexact = [name for name, turns in keeping.items() if not all(turns)]
    print(f"{len(results)} templates, {len(keeping)} keep a turn, and these aren't always exact: {inexact}")
    assert len(keeping) > 0.9 * len(results)
    assert len(inexact) <= 0.05 * len(keeping), inexact
