"""What is known of a stream when it ends."""

from collections.abc import Sequence

from msgspec import Struct

from thinkroute.schemas import CallStatus, FinishReason, Item


class Summary(Struct, frozen=True, kw_only=True):
    """The argument of `on_end`. Only `items` holds any of the model's text."""

    id: str
    dialect: str
    reason: FinishReason
    input_tokens: int | None
    """`None` unless `open()` or the source gave a count."""
    output_tokens: int
    reasoning_tokens: int
    calls: tuple[CallStatus, ...]
    first_event: float | None
    """Seconds from opening to the first event. `None` if `Finished` was the only one."""
    duration: float
    items: Sequence[Item] | None
    """With `record=True`, the items that were parsed and then the `End`."""
