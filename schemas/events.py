"""What a stream publishes: its events, their token counts, and the envelope in which watchers get them."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

from msgspec import Struct

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]
"""Why a stream ended. All but `stop` are cuts: the model hadn't finished."""
CallStatus: TypeAlias = Literal["ok", "truncated", "malformed"]
"""Only an `ok` call may be run. A `truncated` one was cut, and a `malformed` one has invalid arguments."""
TokenPart: TypeAlias = Literal["reasoning", "content", "call", "framing"]
"""Where a token's text went. `framing` is markers, trimmed whitespace and the end of the turn."""
Repair: TypeAlias = Literal[
    "missing_marker",
    "doubled_marker",
    "misspelt_marker",
    "misspelt_key",
    "mangled_name",
    "garbled_header",
    "unclosed_value",
    "unclosed_call",
    "spare_closer",
    "stray_tag",
    "text_in_block",
    "sibling_form",
    "unmarked_call",
    "missing_arguments",
    "misplaced_arguments",
    "string_arguments",
    "doubled_braces",
    "control_character",
    "stray_backslash",
    "unquoted_string",
    "missing_comma",
]
"""The slips that the parser mends. docs/parsing.md describes each."""


class Usage(Struct, frozen=True, kw_only=True, gc=False):
    """Token counts. `reasoning_tokens` is a part of the output, `cached_tokens` of the input."""

    input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False
    """The engine gave no counts, so these are a guess."""


# Events can't form cycles, and a busy router holds millions: gc=False keeps
# the collector from walking them.
class _Event(Struct, frozen=True, kw_only=True, gc=False, tag_field="type"):
    @property
    def type(self) -> str:
        """The tag that the event carries in JSON."""
        return str(self.__struct_config__.tag)


class ReasoningChunk(_Event, frozen=True, kw_only=True, tag="reasoning_chunk"):
    """The next piece of the model's thinking."""

    text: str


class ContentChunk(_Event, frozen=True, kw_only=True, tag="content_chunk"):
    """The next piece of the answer."""

    text: str


class ToolCallStart(_Event, frozen=True, kw_only=True, tag="tool_call_start"):
    """A call has begun, and its whole name is known."""

    index: int
    id: str
    name: str


class ToolCallDelta(_Event, frozen=True, kw_only=True, tag="tool_call_delta"):
    """The next piece of a call's arguments, as JSON text."""

    index: int
    text: str


class ToolCall(_Event, frozen=True, kw_only=True, tag="tool_call"):
    """A call has ended. Run it only if `status` is `ok`: then `arguments` is one JSON object."""

    index: int
    id: str
    name: str
    arguments: str
    status: CallStatus
    repaired: bool = False
    """The model slipped, and the declared tools left one reading of what it meant."""
    repairs: tuple[str, ...] = ()
    """Which slips, each once. This release's parser gives the names in `Repair`."""


class ReasoningRetracted(_Event, frozen=True, kw_only=True, tag="reasoning_retracted"):
    """What was sent as reasoning turned out to be the answer, and follows as content."""


class TopLogprob(Struct, frozen=True, gc=False):
    """One of the likeliest tokens at a position. `id` is `None` if the engine named it only by its text."""

    id: int | None
    piece: bytes
    logprob: float


class Tokens(_Event, frozen=True, kw_only=True, tag="tokens"):
    """The next token ids of the reply, if `Options.tokens` asks. Each list has one entry for each id."""

    ids: list[int]
    part: TokenPart
    """Where their text went. `framing` is markers, trimmed whitespace and the end of the turn."""
    sampled: bool = True
    """`False` for what steering wrote for the model. The log-probability of such an id is 0."""
    logprobs: list[float] | None = None
    top_logprobs: list[list[TopLogprob]] | None = None
    """The likeliest first."""
    pieces: list[bytes] = []
    """What each id stands for, in UTF-8. A character may be split over several."""


class Finished(_Event, frozen=True, kw_only=True, tag="finished"):
    """The last event of every stream.

    `fragment` is half a marker that a cut left behind. `error` is safe to show a client.
    """

    reason: FinishReason
    fragment: str | None = None
    usage: Usage | None = None
    error: str | None = None
    stop_sequence: str | None = None
    cause: str | None = None
    """Why the stream was cut, where `reason` doesn't say: `filtered`, `context`, `idle`, `owner_lost`, or
    the caller's own word."""


Event: TypeAlias = (
    ReasoningChunk
    | ContentChunk
    | ToolCallStart
    | ToolCallDelta
    | ToolCall
    | ReasoningRetracted
    | Tokens
    | Finished
)
"""Anything that a stream publishes. Later releases may add types, so ignore those that you don't know."""


class Envelope(Struct, frozen=True, kw_only=True):
    """An event as a watcher of the whole router gets it."""

    stream_id: str
    position: int
    """The `after=` that resumes the stream past this event."""
    labels: Mapping[str, str]
    event: Event
