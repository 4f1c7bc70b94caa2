"""A whole reply."""

from msgspec import Struct

from thinkroute.schemas.events import FinishReason, ToolCall, Usage


class Turn(Struct, frozen=True, kw_only=True):
    """The fold of a stream's events. An empty part is `None`, and so is `finish` until `Finished`."""

    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[ToolCall] = []
    finish: FinishReason | None = None
    fragment: str | None = None
    usage: Usage | None = None
