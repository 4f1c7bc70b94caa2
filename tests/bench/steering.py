"""What the check for loops adds to a token: `python -m tests.bench.steering`.

A served token's cost drifts by more than that check takes. So this leaves out HTTP and the upstream, and
times only a `Model`'s stream and the Chat writer. The reply is real prose, nearly all of it reasoning, which
is where the check runs. Cost is CPU time, and is the least of the rounds, which take turns.
"""

import gc
import time
from contextlib import asynccontextmanager
from pydoc_data.topics import topics

import anyio

from tests.support.hub import THINKING_MODEL, load_tokenizer
from thinkroute import End, Engine, Model, Router
from thinkroute.router.adapters import CHAT

TOKENS = 8000
STREAMS = 4
ROUNDS = 15
BODY = b'{"model": "m", "messages": [{"role": "user", "content": "Explain."}]}'


class Replay(Engine):
    def __init__(self, ids, batch):
        self.items = [ids[start : start + batch] for start in range(0, len(ids), batch)]

    @asynccontextmanager
    async def generate(self, job):
        async def items():
            for item in self.items:
                await anyio.lowlevel.checkpoint()
                yield item
            yield End("stop")

        yield items()


async def cost(model):
    """CPU microseconds for each token."""
    exchange = CHAT.read(BODY)
    prompt = model.prepare(exchange.request)
    async with Router() as router:
        gc.collect()
        start = time.process_time()
        for _ in range(STREAMS):
            stream, writer = await model.open(router, prompt), CHAT.writer(exchange.style, id="a")
            async for batch in stream.events().batches():
                b"".join(map(writer.feed, batch))
        seconds = time.process_time() - start
        if (await stream.result()).content != "Done.":
            raise SystemExit("wrong reply")
    return seconds / (STREAMS * TOKENS) * 1e6


def main():
    tokenizer = load_tokenizer(THINKING_MODEL)
    thought = tokenizer.encode("<think>\n" + topics["specialnames"])[:TOKENS]
    ids = thought + tokenizer.encode("\n</think>\n\nDone.")
    models = [Model(tokenizer, Replay(ids, 1), rescue=rescue) for rescue in (False, True)]
    print("| Tokens at a time | Without, µs | With the check, µs | Ratio |\n|---|---|---|---|")
    for batch in (1, 16):
        for model in models:
            model.engine = Replay(ids, batch)
        rounds = [[anyio.run(cost, model) for model in models] for _ in range(ROUNDS)]
        without, checked = map(min, zip(*rounds, strict=True))
        print(f"| {batch} | {without:.2f} | {checked:.2f} | {checked / without:.3f} |")


if __name__ == "__main__":
    main()
