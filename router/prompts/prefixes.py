"""How much of one prompt an engine's prefix cache can reuse for another."""

from collections.abc import Sequence


def shared_length(ids: Sequence[int], other: Sequence[int]) -> int:
    """How many ids the two begin with alike."""
    pairs = enumerate(zip(ids, other, strict=False))
    return next((index for index, (one, two) in pairs if one != two), min(len(ids), len(other)))
