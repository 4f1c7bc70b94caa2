"""The server beside smg and vLLM's frontends: CPU for a token and for an agent's turn, and memory.

    python -m tests.bench.server [--only tokens|vllm|turns|stalls] [--json FILE]

Each server is real, and runs over a scripted model that sends one token a message unless it is asked for
more. A figure is the CPU time of the server's own process, with the set-up of its requests, so no model or
engine core is counted. Servers take turns, and a figure is the median of its rounds. Every reply is checked.
"""

import argparse
import asyncio
import json
import shutil
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from io import BytesIO
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import psutil
import uvloop
from tokenizers import Tokenizer

from tests.bench.server_traffic import (
    LONG_TURN,
    SHORT_TURN,
    agent_step,
    check,
    heavy_requests,
    prose,
    receive,
    request,
    source_pieces,
)
from tests.support.engines import MODEL_FOLDER, engine_server, launch_engine
from tests.support.plugin import installed_plugin, parser_flags
from tests.support.redis import redis_server
from tests.support.server import serve
from tests.support.upstream import upstream_process

CLIENTS = 100
TOKEN_SECONDS = 0.03
ROUNDS = 3
HISTORY_TOKENS = 50_000
# A tool result of this many characters is about 300 tokens.
RESULT_CHARACTERS = 1300
NEXT_TURNS = 12
TRAINER = {"logprobs": True, "return_token_ids": True}


warmed_up = set()


class Contender(NamedTuple):
    url: str
    process: psutil.Process

    def cpu(self):
        return sum(self.process.cpu_times()[:2])

    def megabytes(self):
        return round(self.process.memory_info().rss / 1e6)


def count_tokens(texts):
    tokenizer = Tokenizer.from_file(str(MODEL_FOLDER / "tokenizer.json"))
    return (len(tokenizer.encode(text, add_special_tokens=False).ids) for text in texts)


@contextmanager
def thinkroute(turn, delay, *flags):
    with (
        upstream_process(turn.output, tokenizer=MODEL_FOLDER, delay=delay) as upstream,
        serve("--upstream", upstream, *flags, model=MODEL_FOLDER) as server,
    ):
        yield Contender(server.url, psutil.Process(server.process.pid))


@contextmanager
def smg(turn, delay):
    with launch_engine("smg-worker") as worker:
        worker.script(turn.output, delay=delay)
        with engine_server("smg", "--worker-urls", f"grpc://127.0.0.1:{worker.port}") as gateway:
            yield Contender(gateway.url.removesuffix("/v1"), gateway.processes()[0])


@contextmanager
def vllm(kind, *flags, env=None):
    with engine_server(kind, *flags, env=env) as server:
        server.script(LONG_TURN.output, delay=TOKEN_SECONDS)
        yield Contender(server.url.removesuffix("/v1"), server.processes()[0])


def session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


def question(api, number, **fields):
    return request(api, [{"role": "user", "content": f"Task {number}. {prose('import', 60)}"}], **fields)


async def crowd(http, url, api, clients, **fields):
    """Real clients don't arrive in step, and in step their tokens would share wake-ups."""
    asking = (receive(http, url, api, question(api, n, **fields), after=n / 97) for n in range(clients))
    return await asyncio.gather(*asking)


async def token_round(contender, api, tokens, **fields):
    """One row of the table. A server that falls behind joins tokens into one frame, which saves it CPU."""
    async with session() as http:
        # A server's first reply pays for lazy imports, and the scripted model's for tokenizing its text.
        if contender.process not in warmed_up:
            warmed_up.add(contender.process)
            await crowd(http, contender.url, api, 1)
        before = contender.cpu()
        replies = await crowd(http, contender.url, api, CLIENTS, **fields)
        seconds = contender.cpu() - before
    if fields.get("logprobs") and any(reply.logprobs() != tokens for reply in replies):
        raise SystemExit("a reply lacks log-probabilities")
    return {
        "us": round(seconds / (CLIENTS * tokens) * 1e6, 1),
        "mb": contender.megabytes(),
        "first_ms": round(median(reply.first_token() for reply in replies) * 1e3, 0),
        "frames": round(median(len(reply.frames()) for reply in replies)),
        "wrong": sum(not reply.is_right(LONG_TURN) for reply in replies),
    }


def measure_tokens(tokens):
    rounds = defaultdict(list)
    with ExitStack() as stack:
        theirs = stack.enter_context(smg(LONG_TURN, TOKEN_SECONDS))
        ours = stack.enter_context(thinkroute(LONG_TURN, TOKEN_SECONDS))
        batched = stack.enter_context(thinkroute(LONG_TURN, TOKEN_SECONDS, "--stream-interval", 4))
        scored = stack.enter_context(thinkroute(LONG_TURN, TOKEN_SECONDS))
        runs = ROUNDS * [
            ("smg", theirs, "chat", {}),
            ("thinkroute", ours, "chat", {}),
            ("thinkroute, interval 4", batched, "chat", {}),
            ("thinkroute, not streamed", ours, "chat", {"stream": False}),
            ("thinkroute, logprobs", scored, "chat", TRAINER),
            ("thinkroute, whole logprobs", scored, "chat", TRAINER | {"stream": False}),
        ]
        runs += [(f"thinkroute, {api.title()}", ours, api, {}) for api in ("messages", "responses")]
        if shutil.which("redis-server"):
            redis = stack.enter_context(redis_server())
            mirrored = stack.enter_context(thinkroute(LONG_TURN, TOKEN_SECONDS, "--redis", redis.url))
            runs.append(("thinkroute, with Redis", mirrored, "chat", {}))
        for name, contender, api, fields in runs:
            rounds[name].append(uvloop.run(token_round(contender, api, tokens, **fields)))
    return {
        name: rows[-1] | {"us": median(row["us"] for row in rows), "wrong": sum(row["wrong"] for row in rows)}
        for name, rows in rounds.items()
    }


def measure_vllm(tokens):
    rows = {}
    with installed_plugin() as env:
        servers = {
            "vLLM, Rust frontend": vllm(
                "vllm-rs", "--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"
            ),
            "vLLM, its own parsers": vllm("vllm", *parser_flags("vllm", "qwen3", "hermes")),
            "vLLM, thinkroute plug-in": vllm("vllm", *parser_flags("vllm"), env=env),
        }
        for name, server in servers.items():
            with server as contender:
                rows[name] = uvloop.run(token_round(contender, "chat", tokens))
    return rows


def conversations(count):
    """Agents' sessions, each as the bodies of its requests. The first already has the long history."""
    pieces = list(islice(source_pieces(RESULT_CHARACTERS), 300 * count))
    steps = zip(pieces, count_tokens(text for _, text in pieces), strict=True)
    for number in range(count):
        messages, size, bodies = [{"role": "user", "content": f"Review project {number}."}], 0, []
        while len(bodies) <= NEXT_TURNS:
            piece, tokens = next(steps)
            messages += agent_step(len(messages), *piece)
            size += tokens + 20
            if size >= HISTORY_TOKENS:
                bodies.append(request("chat", messages))
        yield bodies


async def turn_round(contender, bodies):
    """Milliseconds of CPU for each of these requests, sent one after another, and their last prompt."""
    async with session() as http:
        before = contender.cpu()
        replies = [await receive(http, contender.url, "chat", body) for body in bodies]
        cost = (contender.cpu() - before) / len(bodies) * 1e3
    return cost, check(replies, SHORT_TURN)[-1].prompt_tokens()


def measure_turns():
    """The kernel counts CPU time in steps of 10 ms, so each figure is the mean of many requests."""
    warm_up, *sessions = conversations(9)
    first, later, prompts = defaultdict(list), defaultdict(list), {}
    with smg(SHORT_TURN, 0) as theirs, thinkroute(SHORT_TURN, 0) as ours:
        for bodies in (warm_up, *sessions):
            for name, contender in (("smg", theirs), ("thinkroute", ours)):
                first[name].append(uvloop.run(turn_round(contender, bodies[:1]))[0])
                cost, prompts[name] = uvloop.run(turn_round(contender, bodies[1:]))
                later[name].append(cost)
    # This model's template leaves earlier calls out. We write them in, so our prompt is a little longer.
    if not 1 <= prompts["thinkroute"] / prompts["smg"] < 1.1:
        raise SystemExit(f"the servers rendered different prompts: {prompts}")
    return {
        name: {
            "first_ms": round(sum(first[name][1:]) / len(sessions), 1),
            "next_ms": round(sum(later[name][1:]) / len(sessions), 1),
            "prompt_tokens": prompts[name],
        }
        for name in prompts
    }


async def measure_stalls(contender):
    """For each heavy request, its status and CPU time, and the longest gap in 10 other streams meanwhile."""
    rows = {}
    async with session() as http:
        bodies = heavy_requests()
        streams = asyncio.ensure_future(crowd(http, contender.url, "chat", 10))
        await asyncio.sleep(0.5)
        start = time.perf_counter()
        await asyncio.sleep(1)
        periods = {"none": (start, time.perf_counter())}
        for name, (path, body) in bodies.items():
            start, before = time.perf_counter(), contender.cpu()
            async with http.post(contender.url + path, data=BytesIO(body)) as reply:
                await reply.read()
            rows[name] = {"status": reply.status, "cpu_ms": round((contender.cpu() - before) * 1e3)}
            periods[name] = start, time.perf_counter()
        gaps = [gap for reply in check(await streams, LONG_TURN) for gap in pairwise(reply.times)]
    if max(b for _, b in gaps) < max(end for _, end in periods.values()):
        raise SystemExit("the streams ended before the heavy requests did")
    for name, (start, end) in periods.items():
        worst = max(b - a for a, b in gaps if b >= start and a <= end)
        rows[name] = rows.get(name, {}) | {"worst_gap_ms": round(worst * 1e3)}
    return rows


def print_tokens(rows, tokens):
    print(f"{CLIENTS} clients, {tokens} tokens each, one every {TOKEN_SECONDS * 1e3:.0f} ms")
    base = next(iter(rows))
    rest = f"{'MB':>8}{'first text, ms':>16}{'frames':>8}{'wrong':>8}"
    print(f"{'':26}{'µs a token':>12}{'÷ ' + base.split(',')[0]:>12}{rest}")
    for name, row in rows.items():
        ratio = row["us"] / rows[base]["us"]
        rest = f"{row['mb']:8}{row['first_ms']:16.0f}{row['frames']:8}{row['wrong']:8}"
        print(f"{name:26}{row['us']:12.1f}{ratio:12.2f}{rest}")
    # A peer's wrong replies are a finding. Ours fail the run.
    if any(row["wrong"] for name, row in rows.items() if "thinkroute" in name):
        raise SystemExit("thinkroute gave wrong replies")


def print_turns(rows):
    print(f"An agent's turn, in ms of CPU\n{'':26}{'first':>12}{'next':>12}{'next ÷ smg':>12}{'tokens':>10}")
    for name, row in rows.items():
        ratio = row["next_ms"] / rows["smg"]["next_ms"]
        print(
            f"{name:26}{row['first_ms']:12.1f}{row['next_ms']:12.1f}{ratio:12.2f}{row['prompt_tokens']:10,}"
        )


def print_stalls(rows):
    print(f"{'Beside a heavy request':42}{'status':>8}{'ms of CPU':>12}{'longest gap in other streams':>30}")
    for name, row in rows.items():
        print(f"{name:42}{row.get('status', ''):>8}{row.get('cpu_ms', ''):>12}{row['worst_gap_ms']:27} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["tokens", "vllm", "turns", "stalls"], help="run one part")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    if not MODEL_FOLDER.exists():
        raise SystemExit("This needs the engines: run tests/support/engines/setup.sh .cache/engines")

    (tokens,) = count_tokens([LONG_TURN.output])
    figures = {"tokens": {}}
    if arguments.only in (None, "tokens"):
        figures["tokens"] |= measure_tokens(tokens)
    if arguments.only in (None, "vllm"):
        figures["tokens"] |= measure_vllm(tokens)
    if figures["tokens"]:
        print_tokens(figures["tokens"], tokens)
    if arguments.only in (None, "turns"):
        figures["turns"] = measure_turns()
        print_turns(figures["turns"])
    if arguments.only in (None, "stalls"):
        with thinkroute(LONG_TURN, TOKEN_SECONDS, "--context-length", 2**19) as ours:
            figures["stalls"] = uvloop.run(measure_stalls(ours))
        print_stalls(figures["stalls"])
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
