"""The lines of a recorded stream: one `Header`, then `Step`s, the last of which ends the stream.

A field may be added without a new version as long as a replay doesn't need it, since readers skip what they
don't know.
"""

from datetime import datetime
from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, Struct

from thinkroute.schemas.calls import CallOutcome
from thinkroute.schemas.events import Event, FinishReason, TokenPart, Usage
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


class RecordedRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's body as it came to `route`. Without a route, it is a `Request` as JSON."""

    route: str | None = None
    body: str


class RecordedPrompt(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A whole prompt as the engine got it, and three digests that lead to the conversation's last turn."""

    text: str
    ids: list[int]
    lengths: list[Annotated[int, Meta(ge=0)]]
    """How many characters of `text` each id added."""
    markers: list[int] = []
    """Which of the ids are special tokens."""
    conversation: str = ""
    """Stands for the messages that open the conversation."""
    follows: str = ""
    """Stands for the assistant's last turn in the request. Empty if there is none."""
    turn: str = ""
    """Stands for the turn that this stream wrote, and so is the `follows` of the next request."""

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.lengths) or sum(self.lengths) != len(self.text):
            raise ValueError("the prompt's `lengths` don't fit its `ids` and `text`")


class Outcome(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a stream came out at the time, so that a reader needs no replay to know."""

    reason: FinishReason
    error: str | None = None
    calls: list[CallOutcome] = []
    duration: float | None = None
    refused: bool = False
    """The request never got a reply."""
    status: int | None = None
    """The HTTP status of that refusal."""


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
    started: Annotated[datetime, Meta(tz=True)] | None = None
    labels: dict[str, str] = {}
    settings: dict[str, Any] = {}
    """What the request set of sampling, thinking and tool choice."""
    parsed: bool = False
    """The events are those that the stream published, and only `raw` has what its source gave."""
    request: RecordedRequest | None = None
    rendered: RecordedPrompt | None = None


class Step(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One item from the source. It has exactly one of the fields in `KINDS`."""

    at: Annotated[float, Meta(ge=0)] = 0.0
    """Seconds since the stream opened."""
    ids: list[int] | None = None
    pieces: list[str] | None = None
    """The text that each id added. A character split over several belongs to the last."""
    text: str | None = None
    tokens: Annotated[int, Meta(ge=0)] = 1
    raw: list[str] | None = None
    """The pieces that were written, where `text` is only the end of them that a replay is to read."""
    part: TokenPart | None = None
    """In a `parsed` recording, where `raw` went."""
    sampled: bool = True
    """`False` if steering wrote it for the model."""
    event: Event | None = None
    restart: Restart | None = None
    rescued: RescueCause | None = None
    end: FinishReason | None = None
    usage: Usage | None = None
    error: str | None = None
    stop_sequence: str | None = None
    cause: str | None = None
    outcome: Outcome | None = None

    def __post_init__(self) -> None:
        if _kinds_of(self).count(None) != len(KINDS) - 1:
            raise ValueError(f"a line needs exactly one of {', '.join(f'`{kind}`' for kind in KINDS)}")


KINDS = ("pieces", "text", "event", "restart", "rescued", "end")
_kinds_of = attrgetter(*KINDS)
