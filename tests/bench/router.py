"""The router against the same parser wired with anyio memory streams: `python -m tests.bench.router`.

Every source gives one token for each step of the event loop, and every
subscriber takes one event at a time. Throughput is by CPU time, and the best
of the rounds, which alternate between the wirings.
"""

import argparse
import asyncio
import gc
import json
import platform
import statistics
import time
import tracemalloc
from pathlib import Path

import anyio
from rich.console import Console
from rich.table import Table

from thinkroute.actors import Parser, fold, parse
from thinkroute.router import Router
from thinkroute.router.limits import CHANNEL_SIZE
from thinkroute.schemas import Finished

PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n"
RUNS = {100: (100, 3), 2000: (16, 1)}  # streams: (tokens in each, rounds)
TARGETS = {1: 2, 4: 3, 8: 3}


def output_of(length):
    words = [f" word{number}" for number in range(length - 1)]
    return [*words[: length // 2], "</think>", *words[length // 2 :]]


async def routed(sources, subscribers, consume):
    async with Router() as router, anyio.create_task_group() as tasks:
        for number, source in enumerate(sources):
            stream = await router.open("qwen3", source=source, prompt=PROMPT)
            for _ in range(subscribers):
                tasks.start_soon(consume, number, stream.events())


async def wired(sources, subscribers, consume):
    """One bounded memory stream in, and one out for each subscriber."""

    async def feed(source, inlet):
        with inlet:
            async for token in source:
                await inlet.send(token)

    async def act(tokens, outlets):
        parser = Parser("qwen3", prompt=PROMPT)
        with tokens:
            async for token in tokens:
                for event in parser.feed(token):
                    for outlet in outlets:
                        await outlet.send(event)
        last = parser.finish()
        for outlet in outlets:
            with outlet:
                for event in last:
                    await outlet.send(event)

    async def subscribe(number, events):
        with events:
            await consume(number, events)

    async with anyio.create_task_group() as tasks:
        for number, source in enumerate(sources):
            inlet, tokens = anyio.create_memory_object_stream(CHANNEL_SIZE)
            pairs = [anyio.create_memory_object_stream(CHANNEL_SIZE) for _ in range(subscribers)]
            tasks.start_soon(feed, source, inlet)
            tasks.start_soon(act, tokens, [outlet for outlet, _ in pairs])
            for _, events in pairs:
                tasks.start_soon(subscribe, number, events)


WIRINGS = {"router": routed, "memory_streams": wired}


def cost(wiring, streams, subscribers, length):
    """CPU microseconds for each token, with opening and closing included."""
    tokens, logs = output_of(length), []

    async def source():
        for token in tokens:
            await asyncio.sleep(0)
            yield token

    async def consume(_, events):
        logs.append([event async for event in events])

    gc.collect()
    start = time.process_time()
    anyio.run(wiring, [source() for _ in range(streams)], subscribers, consume)
    seconds = time.process_time() - start

    assert logs == [logs[0]] * (streams * subscribers), "the subscribers disagree"
    assert fold(logs[0]) == parse("qwen3", "".join(tokens), prompt=PROMPT), "the result is wrong"
    return seconds / (streams * len(tokens)) * 1e6


def delays(wiring, streams, subscribers, length, gap):
    """Milliseconds from a source's yield to each subscriber. With no `gap`, the loop is saturated."""
    tokens = [f" word{number}" for number in range(length)]
    sent, measured = [[] for _ in range(streams)], []

    async def source(number):
        await asyncio.sleep(gap * number / streams)
        for token in tokens:
            await asyncio.sleep(gap)
            sent[number].append(time.perf_counter())
            yield token

    async def consume(number, events):
        times = iter(sent[number])
        async for event in events:
            if not isinstance(event, Finished):
                measured.append(time.perf_counter() - next(times))

    gc.collect()
    anyio.run(wiring, [source(number) for number in range(streams)], subscribers, consume)
    assert len(measured) == streams * subscribers * len(tokens), "each token should give one event"
    cuts = statistics.quantiles(measured, n=100)
    return {"p50_ms": cuts[49] * 1e3, "p99_ms": cuts[98] * 1e3}


async def idle_bytes(streams=2000):
    """What Python allocates for a stream that has a waiting source and a waiting subscriber."""

    async def source():
        yield "word"
        await asyncio.Future()

    async def consume(events):
        async for _ in events:
            pass

    async with anyio.create_task_group() as tasks, Router() as router:
        gc.collect()
        tracemalloc.start()
        for _ in range(streams):
            stream = await router.open("qwen3", source=source(), prompt=PROMPT)
            tasks.start_soon(consume, stream.events())
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert router.open_streams == streams
    return size / streams


def measure():
    throughput = []
    for streams, (length, rounds) in RUNS.items():
        for subscribers, target in TARGETS.items():
            runs = [
                [cost(run, streams, subscribers, length) for run in WIRINGS.values()] for _ in range(rounds)
            ]
            ours, theirs = map(min, zip(*runs, strict=True))
            throughput.append(
                {
                    "streams": streams,
                    "subscribers": subscribers,
                    "router_us_per_token": ours,
                    "memory_streams_us_per_token": theirs,
                    "ratio": theirs / ours,
                    "target": target,
                    "met": theirs / ours >= target,
                }
            )
    delay = [
        {
            "streams": streams,
            "subscribers": 4,
            "pace": f"{1 / gap:g} tokens/s" if gap else "saturated",
            "wiring": name,
        }
        | delays(wiring, streams, 4, length, gap)
        for streams, length, gap in [(100, 40, 0.05), (100, 20, 0), (2000, 5, 0)]
        for name, wiring in WIRINGS.items()
    ]
    return {
        "python": platform.python_version(),
        "throughput": throughput,
        "delay": delay,
        "idle_stream_bytes": round(anyio.run(idle_bytes)),
    }


def show(figures):
    console = Console()
    for rows in (figures["throughput"], figures["delay"]):
        table = Table(*(name.replace("_", " ") for name in rows[0]))
        for row in rows:
            table.add_row(
                *(f"{value:.2f}" if isinstance(value, float) else str(value) for value in row.values())
            )
        console.print(table)
    console.print(f"An idle stream takes {figures['idle_stream_bytes']:,} bytes (target: at most 20,000).")


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--json", type=Path, metavar="FILE", help="write the figures here")
    options = arguments.parse_args()
    figures = measure()
    show(figures)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
