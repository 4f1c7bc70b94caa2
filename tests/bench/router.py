"""The router against the best wiring by hand: `python -m tests.bench.router`.

The baseline runs the same parser inline, in the task that reads the source, and hands each event to an anyio
memory stream for each subscriber with `send_nowait`. It has no replay, limits, timeouts or cancellation.

A reply is real text, half reasoning and half answer, in the thinking model's own tokens. A source gives its
tokens at an engine's pace, or one for each step of the event loop, which saturates it. Every subscriber takes
one event at a time. Cost is CPU time, and is the least of the rounds, which alternate between the wirings.
"""

import argparse
import asyncio
import gc
import json
import math
import platform
import statistics
import time
import tracemalloc
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import anyio
from rich.console import Console
from rich.table import Table

from tests.support.hub import THINKING_MODEL, load_tokenizer
from tests.support.parsing import token_texts
from thinkroute.actors import Parser, fold, parse
from thinkroute.router import Router

PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n"
TOKENS = 400
RUNS = [(100, 0.01, 2), (100, 0, 5), (1000, 0, 1)]  # streams, seconds between tokens, rounds
SUBSCRIBERS = (1, 4)


class Reply:
    """One output from Python's reference manual, as texts or as ids."""

    def __init__(self, tokenizer, form, tokens=TOKENS):
        words = tokenizer.encode(topics["execmodel"], add_special_tokens=False)
        close = tokenizer.encode("\n</think>\n\n", add_special_tokens=False)
        ids = [*words[: tokens // 2], *close, *words[tokens // 2 :]][:tokens]
        self.items = [[id] for id in ids] if form == "ids" else token_texts(tokenizer, ids)
        self.tokenizer = tokenizer if form == "ids" else None
        self.turn = parse("qwen3", "".join(token_texts(tokenizer, ids)), prompt=PROMPT)

    def parser(self):
        """A new parser, and the method that takes this reply's items."""
        parser = Parser("qwen3", prompt=PROMPT, tokenizer=self.tokenizer)
        return parser, parser.feed if self.tokenizer is None else parser.feed_ids


async def routed(reply, sources, subscribers, consume, watch=None):
    async with anyio.create_task_group() as watchers, Router() as router, anyio.create_task_group() as tasks:
        if watch:
            watchers.start_soon(watch, router.watch())
        for number, source in enumerate(sources):
            stream = await router.open("qwen3", source=source, prompt=PROMPT, tokenizer=reply.tokenizer)
            for _ in range(subscribers):
                tasks.start_soon(consume, number, stream.events())


async def inline(reply, sources, subscribers, consume):
    async def publish(source, outlets):
        parser, feed = reply.parser()
        async for item in source:
            for event in feed(item):
                for outlet in outlets:
                    outlet.send_nowait(event)
        last = parser.finish()
        for outlet in outlets:
            with outlet:
                for event in last:
                    outlet.send_nowait(event)

    async def subscribe(number, events):
        with events:
            await consume(number, events)

    async with anyio.create_task_group() as tasks:
        for number, source in enumerate(sources):
            pairs = [anyio.create_memory_object_stream(math.inf) for _ in range(subscribers)]
            tasks.start_soon(publish, source, [outlet for outlet, _ in pairs])
            for _, events in pairs:
                tasks.start_soon(subscribe, number, events)


WIRINGS = {"router": routed, "inline": inline}


def cost(wiring, reply, streams, subscribers, gap=0):
    """CPU microseconds for each token, with opening and closing included."""
    logs = []

    async def source():
        for item in reply.items:
            await asyncio.sleep(gap)
            yield item

    async def consume(_, events):
        logs.append([event async for event in events])

    gc.collect()
    start = time.process_time()
    anyio.run(wiring, reply, [source() for _ in range(streams)], subscribers, consume)
    seconds = time.process_time() - start

    assert logs == [logs[0]] * (streams * subscribers), "the subscribers disagree"
    assert fold(logs[0]) == reply.turn, "the result is wrong"
    return seconds / (streams * len(reply.items)) * 1e6


def watcher_cost(reply, streams=100):
    """What one watcher of every event adds, as a ratio of CPU times."""
    counts = []

    async def watch(watcher):
        counts.append(sum([1 async for _ in watcher]))

    wirings = (partial(routed, watch=watch), routed)
    rounds = [[cost(wiring, reply, streams, 1) for wiring in wirings] for _ in range(5)]
    parser, feed = reply.parser()
    events = sum(len(feed(item)) for item in reply.items) + len(parser.finish())
    assert set(counts) == {streams * events}, "the watcher missed events"
    watched, alone = map(min, zip(*rounds, strict=True))
    return watched / alone


def delays(wiring, reply, streams, subscribers, gap):
    """Milliseconds from a source's yield to each subscriber. With no `gap`, the loop is saturated."""
    _, feed = reply.parser()
    causes = [index for index, item in enumerate(reply.items) for _ in feed(item)]
    sent, measured = [[] for _ in range(streams)], []

    async def source(number):
        await asyncio.sleep(gap * number / streams)
        for item in reply.items:
            await asyncio.sleep(gap)
            sent[number].append(time.perf_counter())
            yield item

    async def consume(number, events):
        # The events of the final flush have no token as their cause.
        remaining = iter(causes)
        async for _ in events:
            if (cause := next(remaining, None)) is not None:
                measured.append(time.perf_counter() - sent[number][cause])

    gc.collect()
    anyio.run(wiring, reply, [source(number) for number in range(streams)], subscribers, consume)
    assert len(measured) == streams * subscribers * len(causes), "an event is missing"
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


def pace(gap):
    return f"{1 / gap:.0f} tokens/s" if gap else "saturated"


def measure():
    tokenizer = load_tokenizer(THINKING_MODEL)
    replies = {form: Reply(tokenizer, form) for form in ("text", "ids")}
    throughput = []
    for streams, gap, rounds in RUNS:
        for form, reply in replies.items():
            for subscribers in SUBSCRIBERS:
                runs = [
                    [cost(wiring, reply, streams, subscribers, gap) for wiring in WIRINGS.values()]
                    for _ in range(rounds)
                ]
                ours, theirs = map(min, zip(*runs, strict=True))
                throughput.append(
                    {
                        "streams": streams,
                        "pace": pace(gap),
                        "fed": form,
                        "subscribers": subscribers,
                        "router_us_per_token": ours,
                        "inline_us_per_token": theirs,
                        "inline_over_router": theirs / ours,
                    }
                )
    short = Reply(tokenizer, "text", tokens=100)
    delay = [
        {"streams": 100, "subscribers": 4, "pace": pace(gap), "wiring": name}
        | delays(wiring, short, 100, 4, gap)
        for gap in (1 / 30, 0)
        for name, wiring in WIRINGS.items()
    ]
    return {
        "python": platform.python_version(),
        "throughput": throughput,
        "delay": delay,
        "with_watcher_over_without": watcher_cost(replies["text"]),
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
    console.print(
        f"A watcher of every event multiplies the cost by {figures['with_watcher_over_without']:.2f}."
    )
    console.print(f"An idle stream takes {figures['idle_stream_bytes']:,} bytes.")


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
