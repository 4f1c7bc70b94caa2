"""How much a Redis adds to the time before a streamed reply's first event.

python -m tests.bench.first_event
"""

from contextlib import ExitStack
from statistics import median
from time import perf_counter

import httpx

from tests.router.server.wire import CHAT, RESPONSES, body
from tests.support.hub import THINKING_MODEL, model_folder
from tests.support.redis import deployed_options, redis_server
from tests.support.server import serve
from tests.support.upstream import upstream_process

ROUNDS = 300
PROMPT = "Tell me about the harbours of Norway. " * 100


def first_event(client, url, path):
    began = perf_counter()
    with client.stream("POST", url + path, json=body(path, PROMPT, stream=True)) as reply:
        chunks = reply.raise_for_status().iter_raw()
        next(chunks)
        seconds = perf_counter() - began
        list(chunks)
    return seconds


def main():
    with ExitStack() as stack, httpx.Client() as client:
        upstream = stack.enter_context(upstream_process("Hello.", tokenizer=model_folder(THINKING_MODEL)))
        flags = {"No Redis": ()}
        for name, options in (("Redis without a disk", ()), ("Redis as in deploy/", deployed_options())):
            flags[name] = ("--redis", stack.enter_context(redis_server(*options)).url)
        urls = {name: stack.enter_context(serve("--upstream", upstream, *flags[name])).url for name in flags}
        for path in (RESPONSES, CHAT):
            rounds = [[first_event(client, url, path) for url in urls.values()] for _ in range(ROUNDS)]
            medians = [median(times) for times in zip(*rounds, strict=True)]
            for name, seconds in zip(urls, medians, strict=True):
                print(f"{path:22} {name:22} {seconds * 1000:5.2f} ms  {seconds / medians[0]:.2f}")


if __name__ == "__main__":
    main()
