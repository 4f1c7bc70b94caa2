"""Converts the small test models to GGUF files in .cache, once. A test that lacks the tools for it skips."""

import json
import os
from pathlib import Path

import pytest

from tests.support.engines.process import CACHE
from tests.support.hub import SMALL_MODEL, model_folder

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def small_gguf():
    return _converted("small-model.gguf", SMALL_MODEL, _write_language_model)


def vision_ggufs():
    """The vision model's language model, and its projector."""
    return (
        _converted("vision-model.gguf", VISION_MODEL, _write_language_model),
        _converted("vision-projector.gguf", VISION_MODEL, _write_projector),
    )


def _converted(name, model, write):
    target = CACHE / name
    if not target.exists():
        gguf = pytest.importorskip("gguf")
        pytest.importorskip("torch")
        from safetensors.torch import load_file

        folder = Path(model_folder(model, weights=True))
        CACHE.mkdir(exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        # Float32 is by far the fastest type on a build without F16C.
        tensors = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
        file = write(gguf, folder, tensors, partial)
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_tensors_to_file()
        file.close()
        partial.replace(target)
    return target


def _json(folder, name):
    return json.loads((folder / name).read_bytes())


def _write_language_model(gguf, folder, tensors, target):
    """A Llama-architecture model with a byte-level vocabulary."""
    config, vocabulary = _json(folder, "config.json"), _json(folder, "tokenizer.json")
    config = config.get("text_config", config)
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

    special = {token["content"]: token["id"] for token in vocabulary["added_tokens"]}
    ids = vocabulary["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    merges = vocabulary["model"]["merges"]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types([gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens])
    file.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    file.add_eos_token_id(_json(folder, "generation_config.json")["eos_token_id"])

    head = config["hidden_size"] // config["num_attention_heads"]
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves.
            starts = [start + row for start in range(0, len(tensor), head) for row in range(head // 2)]
            tensor = tensor[[row for first in starts for row in (first, first + head // 2)]]
        if theirs := names.get_name(name.replace("text_model.", ""), try_suffixes=[".weight"]):
            file.add_tensor(theirs, tensor.numpy())
    return file


def _write_projector(gguf, folder, tensors, target):
    """SmolVLM's image encoder, which is SigLIP's base model."""
    config, processor = _json(folder, "config.json"), _json(folder, "preprocessor_config.json")
    vision = config["vision_config"]
    file = gguf.GGUFWriter(target, "clip")
    file.add_bool("clip.has_vision_encoder", True)
    file.add_bool("clip.use_gelu", True)
    file.add_string("clip.projector_type", "idefics3")
    for key, value in {
        "image_size": vision["image_size"],
        "preproc_image_size": vision["image_size"],  # so that an image is one tile, and quick to read
        "patch_size": vision["patch_size"],
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": vision["num_hidden_layers"],
        "attention.head_count": vision["num_attention_heads"],
        "projection_dim": config["text_config"]["hidden_size"],
        "projector.scale_factor": config["scale_factor"],
    }.items():
        file.add_uint32(f"clip.vision.{key}", value)
    file.add_float32("clip.vision.attention.layer_norm_epsilon", vision["layer_norm_eps"])
    file.add_array("clip.vision.image_mean", processor["image_mean"])
    file.add_array("clip.vision.image_std", processor["image_std"])
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, tensor in tensors.items():
        if name.startswith(("model.vision_model", "model.connector")):
            file.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]), tensor.numpy())
    return file
