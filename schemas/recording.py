"""The lines of a recorded stream: one `Header`, then `Step`s, the last of which ends the stream.

Version 2 added dialects that aren't built in, `requirements`, and lines for events and restarts. A recording
that needs none of those is still written as version 1, which every release reads.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from thinkroute.schemas.events import Event, FinishReason, Usage
from thinkroute.schemas.items import RescueCause, Restart
from thinkroute.schemas.options import Options

FORMAT = "thinkroute-recording"
VERSION = 2

_Positive = Annotated[int, Meta(ge=1)]


class Requirements(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a stream's policies guarantee. It is data, so that a replay can apply the same policies."""

    allowed_tools: tuple[str, ...] | None = None
    """The only tools that may be called. `None` allows any name."""
    call_required: bool = False
    strict_tools: dict[str, dict[str, Any]] = {}
    """The schema that each of these tools' arguments must follow."""
    output_schema: dict[str, Any] | None = None
    hold_answer: bool = False
    """The answer waits, because steering may have it written again."""
    calls_as_text: bool = False
    """The request offered no tools, so a call is a part of the answer."""


class Header(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the stream was opened. Most fields are arguments of `Router.open`."""

    format: str
    version: int
    dialect: str | dict[str, Any]
    """A built-in dialect's name, or the content of a dialect file."""
    id: str | None = None
    title: str | None = None
    model: str | None = None
    prompt: str | None = None
    """The prompt's last turn, which is all that the parser reads."""
    tools: list[dict[str, Any]] | None = None
    options: Options | None = None
    stop: tuple[str, ...] = ()
    max_calls: _Positive | None = None
    max_tokens: _Positive | None = None
    input_tokens: Annotated[int, Meta(ge=0)] | None = None
    marker_tokens: tuple[str, ...] = ()
    """The markers that were single tokens, and so are text when other tokens spell them (rule 24)."""
    requirements: Requirements | None = None


class Step(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One item from the source. It has exactly one of the fields in `KINDS`."""

    at: Annotated[float, Meta(ge=0)] = 0.0
    """Seconds since the stream opened."""
    ids: list[int] | None = None
    pieces: list[str] | None = None
    """The text that each id added. A character split over several belongs to the last."""
    text: str | None = None
    tokens: Annotated[int, Meta(ge=0)] = 1
    event: Event | None = None
    restart: Restart | None = None
    rescued: RescueCause | None = None
    end: FinishReason | None = None
    usage: Usage | None = None
    error: str | None = None
    stop_sequence: str | None = None
    cause: str | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise ValueError(f"a line needs exactly one of {', '.join(f'`{kind}`' for kind in KINDS)}")


KINDS = ("pieces", "text", "event", "restart", "rescued", "end")
