"""A real llama-server and a real Ollama, on small models. A test that can't find one skips."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.engines.process import CACHE, free_ports, process_group, wait_for
from tests.support.to_gguf import small_gguf

OLLAMA_MODEL = "small"
# The test model's GGUF file has no template. This one is ChatML in Ollama's own template language.
_MODELFILE = '''FROM {weights}
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER num_thread 1
'''


def _program(name, folder):
    search = os.pathsep.join([str(CACHE / folder / "bin"), os.environ.get("PATH", "")])
    return shutil.which(name, path=search) or pytest.skip(f"needs {name}, on PATH or in .cache/{folder}/bin")


@contextmanager
def llama_server(*flags, weights=None):
    """Yield the base URL of a running llama-server, by default on the small model."""
    program, (port,) = _program("llama-server", "llama"), free_ports(1)
    command = [program, "--model", weights or small_gguf(), "--host", "127.0.0.1", "--port", port]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with process_group([*command, "--offline", "--threads", 1, *flags], {}, log) as process:
            wait_for(f"http://127.0.0.1:{port}/health", process, log)
            yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def ollama_server(**settings):
    """Yield the base URL of a running Ollama, whose one model is the small one."""
    program, (port,) = _program("ollama", "ollama"), free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        log, modelfile = Path(folder, "log"), Path(folder, "Modelfile")
        modelfile.write_text(_MODELFILE.format(weights=small_gguf().resolve()))
        env = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": folder, **settings}
        with process_group([program, "serve"], env, log) as process:
            wait_for(f"http://127.0.0.1:{port}/api/version", process, log)
            create = [program, "create", OLLAMA_MODEL, "--file", modelfile]
            subprocess.run(create, env=env, check=True, capture_output=True)
            yield f"http://127.0.0.1:{port}/v1"
