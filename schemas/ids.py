"""A prompt's token ids that come with their JSON, so that a long prompt isn't encoded anew for each turn."""

from collections.abc import Callable
from typing import Any

import msgspec


class EncodedIds(list[int]):
    """An ordinary list of ids. Any change to it resets `json` to `None`."""

    json: msgspec.Raw | None = None


def _forgetting(change: Callable[..., Any]) -> Callable[..., Any]:
    def method(ids: EncodedIds, *args: Any, **kwargs: Any) -> Any:
        ids.json = None
        return change(ids, *args, **kwargs)

    return method


# The methods that change a list are among those that a tuple lacks.
for _name in set(dir(list)) - set(dir(tuple)) - {"copy", "__reversed__"}:
    setattr(EncodedIds, _name, _forgetting(getattr(list, _name)))


def ids_for_json(value: Any) -> Any:
    """What to encode in place of a value, which may be such a list."""
    return value.json if isinstance(value, EncodedIds) and value.json is not None else value
