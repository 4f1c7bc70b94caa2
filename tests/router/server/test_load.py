"""A thousand clients at once, some slow and some vanishing."""

import asyncio
import random

import aiohttp
import psutil
import pytest

from tests.router.server.wire import PATHS, STALLS, answer, body, frames
from tests.support.server import eventually
from tests.support.upstream import Reply
from thinkroute.router.server.http.listener import raise_file_limit

pytestmark = pytest.mark.heavy

CLIENTS = {"prompt": 600, "slow": 145, "swamped": 5, "vanishing": 250}
WORDS = ["Go", *(f" word{n}" for n in range(12))]
# More than the kernel buffers for a connection, so that the server has to wait for its reader.
FLOOD = ["x" * 100_000] * 60


def reply_to(habit):
    if habit == "vanishing":
        return STALLS
    return Reply(["<think>Hm.</think>", *(FLOOD if habit == "swamped" else WORDS)], delay=0.01)


async def client(session, url, path, habit, together):
    async with session.post(url + path, json=body(path, f"I am {habit}.", stream=True)) as reply:
        assert reply.status == 200
        await together.wait()
        if habit == "vanishing":
            await reply.content.readuntil(b"So far")
            return reply.close()
        await asyncio.sleep(2 if habit == "swamped" else 0)
        data = b""
        while habit == "slow" and len(data) < 1500:
            data += await reply.content.read(100)
            await asyncio.sleep(0.1)
        data += await reply.content.read()
        assert answer(frames(data.decode().splitlines())) == "".join(reply_to(habit).text[1:])


async def crowd(server, release):
    habits = [habit for habit, count in CLIENTS.items() for _ in range(count)]
    random.Random(0).shuffle(habits)
    together = asyncio.Barrier(len(habits) + 1)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as tasks:
        for n, habit in enumerate(habits):
            tasks.create_task(client(session, server.url, PATHS[n % 3], habit, together))
        await together.wait()
        assert server.metrics()["thinkroute_open_streams"] == 1000
        release()


def test_a_thousand_clients_leave_no_socket_or_task_behind(server, upstream, monkeypatch):
    raise_file_limit()
    send, everyone_is_in = upstream._send, asyncio.Event()

    async def held(request, body, _):
        await everyone_is_in.wait()
        prompt = upstream.prompt(body)
        return await send(request, body, reply_to(next(h for h in CLIENTS if f"I am {h}." in prompt)))

    monkeypatch.setattr(upstream, "_send", held)
    process = psutil.Process(server.process.pid)
    before, sockets = server.metrics(), len(process.net_connections())

    asyncio.run(crowd(server, lambda: upstream._loop.call_soon_threadsafe(everyone_is_in.set)))

    eventually(lambda: server.metrics()["thinkroute_tasks"] <= before["thinkroute_tasks"])
    eventually(lambda: len(process.net_connections()) <= sockets)
    after = server.metrics()
    for reason, count in [("cancelled", 250), ("stop", 750)]:
        name = f"thinkroute_streams_ended_total{{reason={reason}}}"
        assert after[name] - before[name] == count
    assert (after["thinkroute_open_streams"], len(upstream.disconnects)) == (0, 250)
