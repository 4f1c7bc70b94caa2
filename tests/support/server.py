"""A real `thinkroute serve` process on a free loopback port."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hub import THINKING_MODEL, model_folder

COMMAND = [sys.executable, "-c", "from thinkroute.router.cli import main; main()", "serve"]


def environment(**more):
    return {name: value for name, value in os.environ.items() if not name.startswith("THINKROUTE_")} | more


def eventually(condition, seconds=20):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.url = None
        """The base URL, without /v1."""

    def log(self):
        return self._log_path.read_text()

    def lines(self, event=None):
        """The log's whole lines so far, parsed; or only those of one event."""
        lines = map(json.loads, self.log().split("\n")[:-1])
        return [line for line in lines if event in (None, line["event"])]

    def metrics(self, headers=None):
        """Samples by name, such as `thinkroute_streams_ended_total{reason=stop}`."""
        text = httpx.get(f"{self.url}/metrics", headers=headers, timeout=30).raise_for_status().text
        return {
            sample.name + "".join(f"{{{key}={value}}}" for key, value in sample.labels.items()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    def wait_until_ready(self):
        def listening():
            assert self.process.poll() is None, self.log()
            return [line for line in self.log().split("\n")[:-1] if '"listening"' in line]

        self.url = json.loads(eventually(listening, 180)[0])["url"]
        httpx.get(f"{self.url}/health", timeout=30).raise_for_status()
        return self


@contextmanager
def launch(*flags, model=None, env=None):
    """Start a server without waiting for it. `model` is a name or folder, by default the thinking model."""
    model = model or model_folder(THINKING_MODEL)
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder, "log")).open("w") as log:
        command = [*COMMAND, "--model", str(model), "--port", "0", *map(str, flags)]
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
