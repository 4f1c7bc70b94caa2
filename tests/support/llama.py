"""A real llama-server, on the small model. A test that needs one and can't find it skips."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.hub import SMALL_MODEL, model_folder

CACHE = Path(__file__).parents[2] / ".cache"


def write_gguf(folder, target):
    """Convert a Llama-architecture model with a byte-level vocabulary."""
    gguf = pytest.importorskip("gguf")
    pytest.importorskip("torch")
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_bytes())
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())
    file = gguf.GGUFWriter(target, "llama")
    for key, name in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }.items():
        file.add_uint32(f"llama.{key}", config[name])
    file.add_float32("llama.rope.freq_base", config["rope_theta"])
    file.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])

    tokens = [token for token, _ in sorted(vocabulary["model"]["vocab"].items(), key=lambda pair: pair[1])]
    special = {token["content"] for token in vocabulary["added_tokens"]}
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types([gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens])
    file.add_token_merges(vocabulary["model"]["merges"])
    file.add_eos_token_id(config["eos_token_id"])

    head = config["hidden_size"] // config["num_attention_heads"]
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves.
            starts = [start + row for start in range(0, len(tensor), head) for row in range(head // 2)]
            tensor = tensor[[row for first in starts for row in (first, first + head // 2)]]
        # Float32 is by far the fastest type on a build without F16C.
        file.add_tensor(names.get_name(name.removesuffix(".weight")) + ".weight", tensor.float().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


@contextmanager
def llama_server(*flags):
    """Yield the base URL of a running llama-server."""
    search = os.pathsep.join([str(CACHE / "llama" / "bin"), os.environ.get("PATH", "")])
    if not (program := shutil.which("llama-server", path=search)):
        pytest.skip("needs llama-server, on PATH or in .cache/llama/bin")
    weights = CACHE / "small-model.gguf"
    if not weights.exists():
        CACHE.mkdir(exist_ok=True)
        partial = weights.with_suffix(f".{os.getpid()}")
        write_gguf(Path(model_folder(SMALL_MODEL, weights=True)), partial)
        partial.replace(weights)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "--model", weights, "--host", "127.0.0.1", "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            assert process.poll() is None, "llama-server exited before it was ready"
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
