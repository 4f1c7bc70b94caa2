"""The real servers of vLLM, SGLang and smg, with only the model scripted, so that they need no GPU.

`setup.sh .cache/engines` builds their environment. A test that can't find it skips.

    with engine_server("vllm", "--reasoning-parser", "qwen3") as vllm:
        vllm.script("<think>\\nHm.\\n</think>\\nHi.", delay=0.01)
        ...  # a request to vllm.url, for the model "m"
"""

import json
import os
import signal
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.engines.process import CACHE, free_ports, process_group, wait_for

ENVIRONMENT = CACHE / "engines"
PYTHON = ENVIRONMENT / "bin" / "python"
MODEL_FOLDER = ENVIRONMENT / "model"
"""SmolLM3's tokenizer, template and configuration."""
SERVED_NAME = "m"
SCRIPTED = Path(__file__).parent / "scripted"


class EngineServer:
    def __init__(self, kind, process, port, folder):
        self.kind = kind
        self.process = process
        self.port = port
        self.url = f"http://127.0.0.1:{port}/v1"
        self._folder = folder

    def script(self, reply="", *, rules=(), delay=0.0):
        """Set what the model writes. A rule is (key, reply), for prompts that end with the key or near it."""
        partial = self._folder / "script.partial"
        partial.write_text(json.dumps({"delay": delay, "rules": [*rules, ("", reply)]}))
        partial.replace(self._folder / "script.json")

    def requests(self):
        """What has reached the model so far: each request's `ids`, and its sampling parameters."""
        return [line for line in self._journal() if line["event"] == "request"]

    def running(self):
        """How many requests the model is working on."""
        ended = {line["id"] for line in self._journal() if line["event"] == "ended"}
        return sum(request["id"] not in ended for request in self.requests())

    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def processes(self):
        """The server and its children, as psutil's processes. The server comes first."""
        server = psutil.Process(self.process.pid)
        return [server, *server.children(recursive=True)]

    def kill(self):
        """End it as a crash would, with no chance to close its streams."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self.process.wait()

    def wait_until_ready(self):
        if self.kind != "smg-worker":  # which speaks only gRPC, and which smg waits for by itself
            route = f"http://127.0.0.1:{self.port}/readiness" if self.kind == "smg" else f"{self.url}/models"
            wait_for(route, self.process, self._folder / "log")
        return self

    def _journal(self):
        return [json.loads(line) for line in (self._folder / "journal").read_text().split("\n")[:-1]]


def _command(kind, model, port, spare_port, flags):
    listen = ["--host", "127.0.0.1", "--port", port]
    served = [*listen, "--served-model-name", SERVED_NAME]
    executor = ["--distributed-executor-backend", "vllm_scripted.Scripted", "--enforce-eager"]
    executor += ["--dtype", "float16", "--max-num-seqs", 256, "--max-num-batched-tokens", 65536]
    if kind == "vllm":
        return [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model, *served, *executor, *flags]
    if kind == "vllm-rs":
        (program,) = ENVIRONMENT.glob("lib/python*/site-packages/vllm/vllm-rs")
        frontend = [*served, "--python", PYTHON, "--handshake-port", spare_port, *flags]
        return [program, "serve", model, *frontend, "--", *executor]
    if kind == "sglang":
        quiet = ["--nccl-port", spare_port, "--device", "cpu", "--skip-server-warmup"]
        return [PYTHON, SCRIPTED / "sglang_scripted.py", "--model-path", model, *served, *quiet, *flags]
    if kind == "smg-worker":
        return [PYTHON, SCRIPTED / "smg_scripted.py", model, port]
    assert kind == "smg", kind
    gateway = ["--prometheus-host", "127.0.0.1", "--prometheus-port", spare_port, "--log-level", "warn"]
    gateway += ["--backend", "vllm", "--model-path", model, "--policy", "round_robin"]
    gateway += ["--reasoning-parser", "qwen3", "--tool-call-parser", "qwen", "--tokenizer-cache-enable-l1"]
    return [ENVIRONMENT / "bin" / "smg", "launch", *listen, *gateway, *flags]


@contextmanager
def launch_engine(kind, *flags, model=MODEL_FOLDER, port=None, env=None):
    """Start a server without waiting for it, so that several can start at once.

    `kind` is "vllm", "vllm-rs" (its Rust frontend), "sglang", "smg-worker" or "smg", which needs
    `--worker-urls grpc://127.0.0.1:PORT`. A PYTHONPATH in `env` is searched after the scripted model's.
    """
    if not (MODEL_FOLDER / "chat_template.jinja").exists():
        pytest.skip("needs the engines: run tests/support/engines/setup.sh .cache/engines")
    free_port, spare_port, vllm_port = free_ports(3)
    port, env = port or free_port, dict(env or {})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "journal").touch()
        env = {
            **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1"),
            **dict.fromkeys(("VLLM_NO_USAGE_STATS", "OMP_NUM_THREADS"), "1"),
            **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
            **dict.fromkeys(("VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR"), str(ENVIRONMENT / "cache")),
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_PORT": str(vllm_port),
            "SCRIPT": str(folder / "script.json"),
            "JOURNAL": str(folder / "journal"),
            **env,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SCRIPTED), env.get("PYTHONPATH")])),
        }
        with process_group(_command(kind, model, port, spare_port, flags), env, folder / "log") as process:
            server = EngineServer(kind, process, port, folder)
            server.script("Hello.")
            yield server


@contextmanager
def engine_server(kind, *flags, **settings):
    """`launch_engine`, once the server is ready. That takes up to a minute."""
    with launch_engine(kind, *flags, **settings) as server:
        yield server.wait_until_ready()
