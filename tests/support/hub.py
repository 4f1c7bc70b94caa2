"""Real models from the hub. A test that can't reach them skips."""

from functools import cache

import pytest

THINKING_MODEL = "HuggingFaceTB/SmolLM3-3B"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"


@cache
def _download(name, weights):
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", "*.txt", *(["*.safetensors"] if weights else [])]
    try:
        return snapshot_download(name, allow_patterns=patterns)
    except Exception as error:
        return error


def model_folder(name, *, weights=False):
    folder = _download(name, weights)
    if isinstance(folder, Exception):
        pytest.skip(f"needs {name} from the model hub ({type(folder).__name__})")
    return folder


@cache
def load_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model_folder(name))
