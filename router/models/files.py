"""What a model's configuration says: its context length, stop tokens and sampling defaults.

This reads a folder or the hub, and never loads weights. Every file is optional.
"""

from typing import Any

import msgspec
from msgspec import Struct

from thinkroute.actors.templates.loading import read_json
from thinkroute.schemas import ModelNotLoaded, Sampling

_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float, "repetition_penalty": float}


class ModelFiles(Struct, frozen=True, kw_only=True):
    context_length: int | None = None
    stop_ids: frozenset[int] = frozenset()
    """The tokens that end a turn, according to `generation_config.json`."""
    sampling: Sampling = Sampling()
    """The sampling settings that `generation_config.json` states."""
    sees: bool = False
    """Whether the model has a vision encoder."""


def read_files(name: str) -> ModelFiles:
    """Read a model's files from a folder or the Hugging Face hub. Blocks.

    Raises:
        ModelNotLoaded
    """
    # Mistral's own layout has params.json in place of config.json.
    config = read_json(name, "config.json") or read_json(name, "params.json")
    generation = read_json(name, "generation_config.json")
    positions = _setting(name, config.get("text_config") or config, "max_position_embeddings", int | None)
    ends = _setting(name, generation, "eos_token_id", int | list[int] | None)
    return ModelFiles(
        context_length=positions,
        stop_ids=frozenset([ends] if isinstance(ends, int) else ends or ()),
        sampling=Sampling(
            **{key: _setting(name, generation, key, kind | None) for key, kind in _SAMPLING.items()}
        ),
        sees=bool(config.get("vision_config") or config.get("vision_encoder")),
    )


def _setting(name: str, settings: dict[str, Any], key: str, kind: Any) -> Any:
    """A number may be written as text, or an integer as `4096.0`."""
    try:
        return msgspec.convert(settings.get(key), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ModelNotLoaded(f"The configuration of {name!r} has a wrong {key}: {error}.") from None
