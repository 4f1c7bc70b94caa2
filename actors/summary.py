"""What is known of a stream when it ends, for logs and metrics. This is data only."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from thinkroute.schemas import CallStatus, FinishReason, Item
from thinkroute.schemas.items import RescueCause


class Summary(Struct, frozen=True, kw_only=True):
    """The argument of `on_end`. Only `items` holds any of the model's text."""

    id: str
    dialect: str
    labels: Mapping[str, str] = {}
    reason: FinishReason
    cause: str | None = None
    input_tokens: int | None
    """`None` unless `open()` or the source gave a count."""
    output_tokens: int
    reasoning_tokens: int
    cached_tokens: int = 0
    """Those of the input that the engine had in its prefix cache."""
    calls: tuple[CallStatus, ...]
    repaired: tuple[bool, ...] = ()
    """For each of `calls`, whether it was repaired."""
    repairs: tuple[tuple[str, ...], ...] = ()
    """For each of `calls`, the names of its repairs."""
    retries: int = 0
    """How often the source tried to continue after losing its engine."""
    rescued: RescueCause | None = None
    """Why steering first had to close the model's thinking to get an answer, if it had to."""
    first_event: float | None
    """Seconds from opening to the first event. `None` if `Finished` was the only one."""
    duration: float
    items: Sequence[Item] | None
    """With `record=True`, the items that were parsed and then the `End`."""
