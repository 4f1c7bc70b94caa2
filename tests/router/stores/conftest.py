from contextlib import AsyncExitStack

import pytest

from tests.support.redis import redis_server
from thinkroute.router import Router


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def redis():
    with redis_server() as server:
        yield server


@pytest.fixture
async def replica(redis):
    from thinkroute.router.stores.redis import RedisStore

    async with AsyncExitStack() as stack:

        async def start(*, url=redis.url, lease=6.0, ttl=3600.0, **limits):
            store = RedisStore(url, lease=lease, ttl=ttl)
            return await stack.enter_async_context(Router(store=store, **limits))

        yield start
