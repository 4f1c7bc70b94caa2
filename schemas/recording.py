"""The lines of a recorded stream: one `Header`, then `Step`s, the last of which ends the stream."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from thinkroute.schemas.events import FinishReason, Usage
from thinkroute.schemas.options import Options

FORMAT = "thinkroute-recording"
VERSION = 1

_Positive = Annotated[int, Meta(ge=1)]


class Header(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the stream was opened. Most fields are arguments of `Router.open`."""

    format: str
    version: int
    dialect: str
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


class Step(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One item from the engine: `pieces`, `text` or `end`."""

    at: Annotated[float, Meta(ge=0)] = 0.0
    """Seconds since the stream opened."""
    ids: list[int] | None = None
    pieces: list[str] | None = None
    """The text that each id added. A character split over several belongs to the last."""
    text: str | None = None
    tokens: Annotated[int, Meta(ge=0)] = 1
    end: FinishReason | None = None
    usage: Usage | None = None
    error: str | None = None
    stop_sequence: str | None = None

    def __post_init__(self) -> None:
        if (self.pieces, self.text, self.end).count(None) != 2:
            raise ValueError("a line needs exactly one of `pieces`, `text` and `end`")
