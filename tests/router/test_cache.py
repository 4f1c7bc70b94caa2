"""The bounded cache behind finished logs and stored responses."""

import pytest

from tests.support.streams import until
from thinkroute.actors.loop import running_loop
from thinkroute.router.cache import ExpiringCache

pytestmark = pytest.mark.anyio


def cache_of(seconds):
    evicted = []
    cache = ExpiringCache(
        running_loop(), seconds=seconds, max_bytes=4, size_of=len, on_evict=lambda key, _: evicted.append(key)
    )
    return cache, evicted


async def test_the_least_recently_used_goes_and_one_too_large_evicts_nothing():
    cache, evicted = cache_of(60)
    cache.add("a", "xx")
    cache.add("b", "xx")
    assert cache.get("a") == "xx"
    cache.add("huge", "xxxxx")
    cache.add("c", "x")
    assert (sorted(cache), evicted) == (["a", "c"], ["b"])
    cache.close()


async def test_what_expires_is_freed_while_nobody_uses_the_cache():
    cache, evicted = cache_of(0.01)
    for count in (1, 2):
        cache.add("a", "x")
        await until(lambda count=count: len(evicted) == count)
    assert evicted == ["a", "a"]
