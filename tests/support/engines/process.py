"""Third-party servers as child processes: on loopback, in a process group of their own."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

CACHE = Path(__file__).parents[3] / ".cache"
START_SECONDS = 540

_given_ports = set()


def free_ports(count):
    """Ports that nothing listens on. None is given twice, since a slow server may yet bind its own."""
    ports = []
    while len(ports) < count:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            if (port := probe.getsockname()[1]) not in _given_ports:
                _given_ports.add(port)
                ports.append(port)
    return ports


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
