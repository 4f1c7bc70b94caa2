"""Third-party servers as child processes: on loopback, in a process group of their own."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

CACHE = Path(__file__).parents[3] / ".cache"
START_SECONDS = 540


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def process_group(command, env, log_path):
    """Run a command with `env` as nearly all of its environment. Leaving ends it and its children."""
    env = {"PATH": os.environ["PATH"], "HOME": str(log_path.parent), **env}
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            list(map(str, command)), env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        # vLLM's Rust frontend keeps its engine in another group, and ends it only if it is asked politely.
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(url, process, log_path):
    """Wait until the URL answers 200. If the server exits first, fail with the end of its log."""
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(url, timeout=10):
            return
        time.sleep(0.2)
    raise AssertionError(f"The server didn't start:\n{log_path.read_text(errors='replace')[-4000:]}")
