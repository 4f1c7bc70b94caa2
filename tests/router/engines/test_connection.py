"""Requests to an upstream share connections, and none fails for that."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager, suppress

import pytest

from tests.router.engines.test_upstream import JOB
from tests.support.upstream import chunk
from thinkroute.router.engines import UpstreamEngine
from thinkroute.router.engines.upstream.connection import REQUESTS_PER_CONNECTION
from thinkroute.schemas import End, EngineLost

pytestmark = pytest.mark.anyio

EVENTS = chunk("a", [7], "stop") + b"data: [DONE]\n\n"
REPLY = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(EVENTS), EVENTS)
END = b"0\r\n\r\n"


@asynccontextmanager
async def engine_on(writes):
    """An engine, and the jobs that each connection brought. `writes(n)` answers a connection's nth job."""
    jobs = Counter()

    async def answer(reader, writer):
        with suppress(asyncio.IncompleteReadError):
            while (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"POST"):
                await reader.readexactly(int(head.split(b"Content-Length: ")[1].split()[0]))
                jobs[writer] += 1
                for data in (written := writes(jobs[writer])):
                    writer.write(data)
                    await asyncio.sleep(0)
                    await asyncio.sleep(0)
                if not written or b"Connection: close" in head:
                    break
            else:
                writer.write(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n")
        writer.close()

    async with (
        await asyncio.start_server(answer, "127.0.0.1", 0) as server,
        UpstreamEngine(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as engine,
    ):
        yield engine, jobs


async def run(engine, times):
    for _ in range(times):
        async with engine.generate(JOB) as items:
            assert [item async for item in items] == [[7], End("stop")]


@pytest.mark.parametrize("writes", [[REPLY + END], [REPLY, b"", END]], ids=["ends at once", "ends late"])
async def test_jobs_share_a_connection_but_not_for_ever(writes):
    async with engine_on(lambda _: writes) as (engine, jobs):
        await run(engine, 2 * REQUESTS_PER_CONNECTION)
    assert REQUESTS_PER_CONNECTION // 2 <= max(jobs.values()) <= REQUESTS_PER_CONNECTION


async def test_a_body_that_never_ends_doesnt_hold_up_its_reply():
    async with engine_on(lambda _: [REPLY]) as (engine, jobs), asyncio.timeout(20):
        await run(engine, 3)
    assert list(jobs.values()) == [1, 1, 1]


async def test_a_job_is_sent_again_if_the_upstream_drops_an_old_connection():
    async with engine_on(lambda number: [REPLY + END] if number == 1 else []) as (engine, jobs):
        await run(engine, 3)
    assert list(jobs.values()) == [2, 1, 1]


async def test_a_job_that_is_read_and_dropped_is_sent_twice_however_many_connections_are_idle():
    is_deadly = False
    async with engine_on(lambda _: [] if is_deadly else [REPLY + END]) as (engine, jobs):
        await asyncio.gather(*(run(engine, 1) for _ in range(11)))
        assert len(jobs) > 2
        is_deadly = True
        with pytest.raises(EngineLost):
            await run(engine, 1)
    assert jobs.total() <= 11 + 2


async def test_a_job_is_not_sent_again_if_the_upstream_drops_a_new_connection():
    async with engine_on(lambda _: []) as (engine, jobs):
        with pytest.raises(EngineLost, match="can't be reached"):
            await run(engine, 1)
    assert list(jobs.values()) == [1]
