"""The server's CPU per token against a bare proxy's, and what a long prompt costs other streams.

    python -m tests.bench.server [--json FILE]

The upstream, the proxy, the server and the clients are four processes. The upstream is paced, one
token a chunk, as a real engine is. In the last row it isn't, so chunks pile up and share a write.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import aiohttp
import psutil
import uvloop

from tests.support.hub import THINKING_MODEL, load_tokenizer, model_folder
from tests.support.redis import redis_server
from tests.support.server import serve
from tests.support.upstream import upstream_process

CLIENTS = 200
DELAY = 0.03
THOUGHT = " ".join(f"Step {n}: the tide is higher when the moon is new." for n in range(48))
ANSWER = " ".join(f"On day {n} the boats leave the harbour early." for n in range(28))
OUTPUT = f"<think>\n{THOUGHT}\n</think>\n{ANSWER}"
QUESTION = [{"role": "user", "content": "When do the boats leave?"}]

APIS = ("messages", "responses", "chat")
REQUESTS = {
    "proxy": ("/v1/completions", {"prompt": [1] * 250, "max_tokens": 4096, "return_token_ids": True}),
    "messages": ("/v1/messages", {"messages": QUESTION, "max_tokens": 4096}),
    "responses": ("/v1/responses", {"input": QUESTION}),
    "chat": ("/v1/chat/completions", {"messages": QUESTION}),
}


def text_of(name, frame):
    if name == "responses":
        return frame.get("delta", "")
    if name == "messages":
        return frame.get("delta", {}).get("thinking") or frame.get("delta", {}).get("text", "")
    choice = frame["choices"][0] if frame["choices"] else {}
    if name == "proxy":
        return choice.get("text", "")
    return choice.get("delta", {}).get("reasoning_content") or choice.get("delta", {}).get("content") or ""


def check(name, body):
    frames = [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]
    text = "".join(text_of(name, frame) for frame in frames)
    assert text == (OUTPUT if name == "proxy" else THOUGHT + ANSWER), (name, text)


async def read(session, url, name, *, wait=0.0):
    """One streamed reply, as its chunks and the time of each."""
    await asyncio.sleep(wait)
    path, body = REQUESTS[name]
    async with session.post(url + path, json={"model": "m", "stream": True, **body}) as response:
        response.raise_for_status()
        return [(time.perf_counter(), chunk) async for chunk in response.content.iter_any()]


async def cpu_of_round(url, pid, name, clients):
    process = psutil.Process(pid)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before = sum(process.cpu_times()[:2])
        # Real clients don't arrive in step, and in step their tokens would share wake-ups.
        replies = await asyncio.gather(*(read(session, url, name, wait=n / 400) for n in range(clients)))
        seconds = sum(process.cpu_times()[:2]) - before
    for reply in replies:
        check(name, b"".join(chunk for _, chunk in reply))
    return seconds, sum(map(len, replies))


async def measure_cpu(baseline, server, name, tokens):
    """The proxy and the server run at the same time, so that a busy spell hits both alike."""
    count = CLIENTS * tokens
    (theirs, _), (ours, reads) = await asyncio.gather(
        cpu_of_round(*baseline, "proxy", CLIENTS), cpu_of_round(server.url, server.process.pid, name, CLIENTS)
    )
    return {
        "proxy_us_per_token": round(theirs / count * 1e6, 1),
        "us_per_token": round(ours / count * 1e6, 1),
        "ratio": round(ours / theirs, 2),
        "tokens_per_read": round(count / reads, 2),
    }


async def measure_stall(url):
    """The longest gap in 20 running streams, before and while a long conversation is prepared."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"{n}. {THOUGHT}"} for n in range(701)]
    body = json.dumps({"model": "m", "messages": turns}).encode()
    async with aiohttp.ClientSession() as session:
        streams = asyncio.gather(*(read(session, url, "messages") for _ in range(20)))
        await asyncio.sleep(2.5)
        start = time.perf_counter()
        async with session.post(f"{url}/v1/messages/count_tokens", data=aiohttp.BytesPayload(body)) as reply:
            tokens = (await reply.json())["input_tokens"]
        end = time.perf_counter()
        gaps = [(a, b) for reply in await streams for (a, _), (b, _) in pairwise(reply[2:])]
    assert max(b for _, b in gaps) > end, "the streams ended before the prompt was ready"
    return {
        "prompt_tokens": tokens,
        "prepare_ms": round((end - start) * 1e3),
        "token_every_ms": round(DELAY * 1e3),
        "worst_gap_before_ms": round(max(b - a for a, b in gaps if b < start) * 1e3),
        "worst_gap_during_ms": round(max(b - a for a, b in gaps if b >= start and a <= end) * 1e3),
    }


@contextmanager
def proxy(upstream):
    command = [sys.executable, "-m", "tests.bench.proxy", upstream]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process.pid
        finally:
            process.kill()


@contextmanager
def side_by_side(delay, *flags):
    with (
        upstream_process(OUTPUT, tokenizer=model_folder(THINKING_MODEL), delay=delay) as upstream,
        proxy(upstream) as baseline,
        serve("--upstream", upstream, *flags) as server,
    ):
        yield baseline, server


def main():
    arguments = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    arguments.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    path = arguments.parse_args().json

    tokens = len(load_tokenizer(THINKING_MODEL).encode(OUTPUT, add_special_tokens=False))
    with side_by_side(DELAY, "--context-length", 2**20) as (baseline, server):
        cpu = {name: uvloop.run(measure_cpu(baseline, server, name, tokens)) for name in APIS}
        stall = uvloop.run(measure_stall(server.url))
    if shutil.which("redis-server"):
        with redis_server() as redis, side_by_side(DELAY, "--redis", redis.url) as pair:
            cpu["with Redis"] = uvloop.run(measure_cpu(*pair, "messages", tokens))
    with side_by_side(0) as pair:
        cpu["unpaced"] = uvloop.run(measure_cpu(*pair, "messages", tokens))

    print(f"{CLIENTS} clients, {tokens} tokens each, one every {DELAY * 1e3:.0f} ms")
    print(f"{'':10} {'proxy µs/token':>15}{'our µs/token':>15}{'ratio':>15}{'tokens/read':>15}")
    for name, row in cpu.items():
        print(f"{name:10}", "".join(f"{figure:15.2f}" for figure in row.values()))
    print(f"A prompt of {stall['prompt_tokens']:,} tokens took {stall['prepare_ms']} ms to prepare.")
    during, before = stall["worst_gap_during_ms"], stall["worst_gap_before_ms"]
    print(f"The worst gap in other streams was {during} ms meanwhile, and {before} ms before.")
    if path:
        path.write_text(
            json.dumps({"clients": CLIENTS, "tokens": tokens, "cpu": cpu, "stall": stall}, indent=2)
        )


if __name__ == "__main__":
    main()
