"""Which of a request's sampling fields an engine can use. No I/O."""

import math
from collections.abc import Collection
from typing import Any

from msgspec.structs import asdict

from thinkroute.schemas import Sampling

ALL_SAMPLING = frozenset(Sampling.__struct_fields__) - {"max_tokens"}


def set_fields(sampling: Sampling) -> dict[str, Any]:
    """The fields that have a value, by name."""
    fields = asdict(sampling).items()
    return {name: value for name, value in fields if name in ALL_SAMPLING and value not in (None, "", (), {})}


def unusable_sampling(
    sampling: Sampling,
    supported: Collection[str],
    vocabulary_size: int | None,
    max_repetition_penalty: float = math.inf,
) -> list[str]:
    """The fields that are set, but that the engine doesn't have or would refuse for their values."""

    def known(ids: Any) -> bool:
        return all(0 <= id < (vocabulary_size or id + 1) for id in ids)

    ranges = {
        "min_p": lambda value: 0 <= value <= 1,
        "repetition_penalty": lambda value: 0 < value <= max_repetition_penalty,
        "min_tokens": lambda value: value >= 0,
        "logit_bias": known,
        "stop_token_ids": known,
    }
    return [
        name
        for name, value in set_fields(sampling).items()
        if name not in supported or (name in ranges and not ranges[name](value))
    ]
