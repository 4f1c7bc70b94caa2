"""The server on a free loopback port: a real `thinkroute serve` process, or the app in this process."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hub import THINKING_MODEL, model_folder

COMMAND = [sys.executable, "-c", "from thinkroute.router.cli import main; main()", "serve"]

# One client, since making one loads every CA certificate.
http = httpx.Client(timeout=30, limits=httpx.Limits(max_keepalive_connections=0))


def environment(**more):
    return {name: value for name, value in os.environ.items() if not name.startswith("THINKROUTE_")} | more


def eventually(condition, seconds=20):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.02)
    return value


class Listening:
    url = None
    """The base URL, without /v1."""

    def metrics(self, headers=None, by=()):
        """Samples by name, such as `thinkroute_streams_ended_total{reason=stop}`.

        They are summed over the labels `model`, `key` and `repaired`, except those named in `by`.
        """
        text = http.get(f"{self.url}/metrics", headers=headers).raise_for_status().text
        samples, summed = Counter(), {"model", "key", "repaired"} - set(by)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                labels = sorted(pair for pair in sample.labels.items() if pair[0] not in summed)
                samples[sample.name + "".join(f"{{{key}={value}}}" for key, value in labels)] += sample.value
        return dict(samples)


class InProcess(Listening):
    def __init__(self, app, url, loop):
        self.app, self.url, self._loop = app, url, loop

    def run(self, coroutine):
        """Run a coroutine on the server's event loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)


class Server(Listening):
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path

    def log(self):
        return self._log_path.read_text()

    def lines(self, event=None):
        """The log's whole lines so far, parsed; or only those of one event."""
        lines = map(json.loads, self.log().split("\n")[:-1])
        return [line for line in lines if event in (None, line["event"])]

    def wait_until_ready(self):
        def listening():
            assert self.process.poll() is None, self.log()
            return [line for line in self.log().split("\n")[:-1] if '"listening"' in line]

        self.url = json.loads(eventually(listening, 180)[0])["url"]
        http.get(f"{self.url}/health").raise_for_status()
        return self


@contextmanager
def launch(*flags, model=None, env=None):
    """Start a server without waiting for it. `model` is a name or folder, by default the thinking model.

    With `model=False`, there is no --model flag.
    """
    if model is not False:
        flags = ("--model", model or model_folder(THINKING_MODEL), *flags)
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "log")).open("w") as log:
        command = [*COMMAND, "--port", "0", *map(str, flags)]
        with subprocess.Popen(command, env=environment(**env or {}), stdout=log, stderr=log) as process:
            try:
                yield Server(process, path)
            finally:
                process.kill()


@contextmanager
def serve(*flags, model=None, env=None):
    with launch(*flags, model=model, env=env) as server:
        yield server.wait_until_ready()


@contextmanager
def replicas(count, *flags):
    with ExitStack() as stack:
        servers = [stack.enter_context(launch(*flags)) for _ in range(count)]
        yield [server.wait_until_ready() for server in servers]


@contextmanager
def in_process(app, **options):
    """Serve an ASGI app, such as `create_app(...)`, from a thread. It starts in a tenth of a second."""
    config = uvicorn.Config(app, lifespan="on", log_config=None, timeout_graceful_shutdown=1, **options)
    server, loops = uvicorn.Server(config), []

    async def run():
        loops.append(asyncio.get_running_loop())
        await server.serve([listener])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=asyncio.run, args=[run()], daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started or not thread.is_alive(), 120)
            assert server.started, "the app didn't start: see the log"
            yield InProcess(app, f"http://127.0.0.1:{listener.getsockname()[1]}", loops[0])
        finally:
            server.should_exit = True
            thread.join(60)
