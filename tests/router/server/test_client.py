"""Writing a stream's frames to a client that may lag, fail or leave."""

import asyncio
import gc
import random
import weakref

import anyio
import pytest

from tests.router.server.wire import CALL, SCHEMA
from tests.support.asking import until
from thinkroute.router import Router
from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES, Style
from thinkroute.router.server.http.responses import Client
from thinkroute.router.server.storage.responses import events_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def router():
    async with Router() as router:
        yield router


class Reader:
    """A client of one stream. A write waits for as long as `ready` isn't set."""

    def __init__(self, stream, adapter=CHAT, keep_alive=60, **style):
        self.new_writer = lambda: adapter.writer(Style(model="m", **style), id="s")
        self.data, self.ready, self.failure = b"", asyncio.Event(), None
        self.ready.set()
        self._keep_alive = keep_alive
        self.done = asyncio.create_task(self._read(Client({}, None, self._send, keep_alive, {}), stream))

    async def _read(self, client, stream):
        writer = self.new_writer()
        await client.write(writer.start())
        finished = await client.relay(stream.events().batches(keepalive=self._keep_alive), writer)
        await client.end(writer.feed(finished))

    async def _send(self, message):
        await self.ready.wait()
        if self.failure:
            raise self.failure
        self.data += message["body"]

    async def has_all_of(self, stream):
        await self.done
        return self.data == b"".join(self.new_writer().frames(await events_of(stream)))


@pytest.mark.parametrize("adapter", [CHAT, MESSAGES, RESPONSES], ids=["chat", "messages", "responses"])
@pytest.mark.parametrize("seed", range(8))
async def test_every_frame_arrives_once_however_tokens_come_and_clients_lag(router, adapter, seed):
    rng = random.Random(seed)
    stream = await router.open("qwen3", tools=[{"name": "weather", "parameters": SCHEMA}])
    readers = [Reader(stream, adapter)]
    for char in CALL:
        stream.send_nowait(char)
        if rng.random() < 0.05:
            readers.append(Reader(stream, adapter))
        for reader in readers[1:]:
            reader.ready.clear() if rng.random() < 0.05 else reader.ready.set()
        for _ in range(rng.randrange(4)):
            await anyio.sleep(0)
    await stream.finish(rng.choice(["stop", "length", "error"]))
    for reader in [*readers, Reader(stream, adapter)]:
        reader.ready.set()
        assert await reader.has_all_of(stream)


@pytest.mark.parametrize("trouble", ["lags", "fails", "leaves"])
async def test_one_clients_trouble_reaches_no_other(router, trouble):
    stream = await router.open("plain")
    troubled, other = Reader(stream), Reader(stream)
    await stream.send("One")
    await until(lambda: b"One" in troubled.data)
    if trouble == "lags":
        troubled.ready.clear()
    elif trouble == "fails":
        troubled.failure = OSError("broken")
    else:
        troubled.done.cancel()
    for word in (" two", " three"):
        await stream.send(word)
        await until(lambda word=word: word.encode() in other.data)
    await stream.finish()
    assert await other.has_all_of(stream)
    assert b"two" not in troubled.data
    troubled.done.cancel()
    with pytest.raises(OSError if trouble == "fails" else asyncio.CancelledError):
        await troubled.done


@pytest.mark.parametrize("thinks", [False, True], ids=["no tokens", "omitted thinking"])
async def test_a_silent_reply_gets_keep_alives(router, thinks):
    stream = await router.open("qwen3")
    reader = Reader(stream, keep_alive=0.02, hide_reasoning=True)
    await stream.send("<think>")
    with anyio.fail_after(20):
        while reader.data.count(b": keep-alive") < 3:
            await stream.send(" Hm" * thinks)
            await anyio.sleep(0.002)
    await stream.finish()
    await reader.done
    written = reader.data
    await anyio.sleep(0.05)
    assert reader.data == written
    assert b"Hm" not in written


@pytest.mark.parametrize("is_late", [False, True])
async def test_a_retained_stream_doesnt_keep_its_client_alive(router, is_late):
    stream = await router.open("plain")
    if is_late:
        await stream.finish()
    reader = Reader(stream)
    await until(lambda: reader.data)  # noqa: F821
    await stream.finish()
    await reader.done
    left = weakref.ref(reader)
    del reader
    await anyio.sleep(0)
    gc.collect()
    assert left() is None
