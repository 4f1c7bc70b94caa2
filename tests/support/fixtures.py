"""Fixtures for the tests that run a `Model` on a scripted upstream."""

import pytest

from tests.support.upstream import Upstream
from thinkroute.router.engines import Model, UpstreamEngine


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def loaded(tokenizer):
    """Building a model takes a second or two, so tests share one and swap its engine."""
    return Model(tokenizer, UpstreamEngine("http://127.0.0.1:1/v1"), name="smol", context_length=4096)


@pytest.fixture
def upstream(tokenizer):
    with Upstream(tokenizer) as upstream:
        yield upstream


@pytest.fixture
async def model(loaded, upstream):
    loaded.engine = UpstreamEngine(upstream.url)
    async with loaded:
        yield loaded
