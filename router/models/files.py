"""What a model's own files say about it: its tokenizer, context length, stop tokens and sampling defaults.

This reads a folder or the hub, and never loads weights. Only the tokenizer is required.
"""

from typing import Any

from msgspec import Struct

from thinkroute.actors.dialects.loading import load_tokenizer, read_json

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class ModelFiles(Struct, frozen=True, kw_only=True):
    tokenizer: Any
    context_length: int | None
    """`None` if the configuration doesn't state it."""
    stop_ids: frozenset[int]
    """The tokens that end a turn, according to `generation_config.json`."""
    sampling: dict[str, Any]
    """The sampling settings that `generation_config.json` states, by name."""
    sees: bool
    """Whether the model has a vision encoder."""


def load_files(name: str, *, trust_remote_code: bool = False) -> ModelFiles:
    """Read a model's files from a folder or the Hugging Face hub. Blocks.

    Raises:
        ModelNotLoaded
    """
    tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
    # Mistral's own layout has params.json in place of config.json.
    config = read_json(name, "config.json") or read_json(name, "params.json")
    generation = read_json(name, "generation_config.json")
    ends = generation.get("eos_token_id")
    return ModelFiles(
        tokenizer=tokenizer,
        context_length=(config.get("text_config") or config).get("max_position_embeddings"),
        stop_ids=frozenset([ends] if isinstance(ends, int) else ends or ()),
        sampling={key: generation[key] for key in _SAMPLING if generation.get(key) is not None},
        sees=bool(config.get("vision_config") or config.get("vision_encoder")),
    )
