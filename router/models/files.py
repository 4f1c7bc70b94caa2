"""What a model's own files say about it: its tokenizer, context length, stop tokens and sampling defaults.

This reads a folder or the hub, and never loads weights. Only the tokenizer is required.
"""

from typing import Any

import msgspec
from msgspec import Struct

from thinkroute.actors.templates.loading import load_tokenizer, read_json
from thinkroute.schemas import ModelNotLoaded

_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "repetition_penalty": float}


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
    positions = _setting(name, config.get("text_config") or config, "max_position_embeddings", int | None)
    ends = _setting(name, generation, "eos_token_id", int | list[int] | None)
    return ModelFiles(
        tokenizer=tokenizer,
        context_length=positions,
        stop_ids=frozenset([ends] if isinstance(ends, int) else ends or ()),
        sampling={
            key: _setting(name, generation, key, kind)
            for key, kind in _SAMPLING.items()
            if generation.get(key) is not None
        },
        sees=bool(config.get("vision_config") or config.get("vision_encoder")),
    )


def _setting(name: str, settings: dict[str, Any], key: str, kind: Any) -> Any:
    """A number may be written as text, or an integer as `4096.0`."""
    try:
        return msgspec.convert(settings.get(key), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ModelNotLoaded(f"The configuration of {name!r} has a wrong {key}: {error}.") from None
