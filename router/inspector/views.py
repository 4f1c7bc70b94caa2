"""The JSON that the inspector's page reads. Data only, and private to that page.

    GET inspect/api/streams            an event stream: one `about` (`About`), then many `update` (`Update`)
    GET inspect/api/stream?id=KEY      `Detail`
    GET inspect/api/prompt?id=KEY      `PromptView`
    GET inspect/api/recording?id=KEY   the recording's file

A failure has the body `{"error": {"message": ...}}`. A field that has its default value may be left out.
"""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from thinkroute.router.recordings.output import OutputToken, Remark
from thinkroute.schemas import FinishReason
from thinkroute.schemas.calls import CallOutcome

State: TypeAlias = FinishReason | Literal["streaming", "refused", "damaged"]
Trouble: TypeAlias = Literal["bad_call", "repaired", "cut", "rescued", "error", "refused", "damaged"]


class About(Struct, frozen=True, kw_only=True):
    live: bool
    """Whether this is a server, whose streams show while they run."""
    folder: str | None
    """Where the recordings are. `None` if the server records nothing."""


class StreamRow(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One stream in the list."""

    key: str
    """The stream's id, which is also its recording's name less `.jsonl`."""
    state: State
    started: float
    """In Unix seconds. For a recording that doesn't say, when its file was written."""
    duration: float | None = None
    title: str | None = None
    model: str | None = None
    labels: dict[str, str] = {}
    """A server's are `model`, `request_id` and `key`."""
    ids: list[str] = []
    """Any further ids that lead to it, besides `key`, its labels and its calls' ids."""
    troubles: list[Trouble] = []
    calls: list[CallOutcome] = []
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    error: str | None = None
    """Why it failed or was refused, or what is wrong with its file."""
    recorded: bool = False


class Update(Struct, frozen=True, kw_only=True):
    """A change of the list. A row replaces any earlier one that has its key."""

    rows: list[StreamRow]
    removed: list[str]
    unread: int
    """How many recordings have yet to be read. The newest come first."""
    unlisted: int
    """How many are older than the most that are listed. Their links still work."""


class CallView(Struct, frozen=True, kw_only=True):
    outcome: CallOutcome | None
    """`None` while the call is being written."""
    name: str
    arguments: str
    dropped: bool = False
    """The model wrote it, but the request didn't allow it, or steering went back to before it."""


class EndingView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    reason: FinishReason
    cause: str | None = None
    error: str | None = None
    stop_sequence: str | None = None
    fragment: str | None = None
    """Half a marker that a cut left behind."""
    status: int | None = None
    """The HTTP status, if the request was refused."""


class Detail(Struct, frozen=True, kw_only=True):
    """One stream. Of a damaged file, only `row` says anything."""

    row: StreamRow
    dialect: str | None = None
    settings: dict[str, Any] = {}
    """What the request set, such as `temperature` or `tool_choice`."""
    opening: str | None = None
    """What the prompt had written of this turn, such as a prefill or the start of a forced call."""
    output: list[OutputToken] | None = None
    """The raw output. `None` unless a recording holds it, since the bus has only events."""
    remarks: list[Remark] = []
    reasoning: str | None = None
    content: str | None = None
    calls: list[CallView] = []
    ending: EndingView | None = None
    """`None` while it is streaming."""
    has_prompt: bool = False
    """Whether the recording was made with `--record-prompts`."""
    reads_otherwise: bool = False
    """The calls that were sent at the time, in `row`, aren't those that this release reads in the output."""


class Departure(Struct, frozen=True, kw_only=True):
    """How a prompt stands to the conversation's last turn: that turn's prompt, and then its output."""

    key: str
    """The last turn's stream."""
    shared: int
    """How many tokens both begin with. A prefix cache can hold no more. It is an index into `pieces` too."""
    total: int
    """How many tokens the last turn had."""
    within: Literal["prompt", "output"] | None
    """The part of the last turn in which they depart. `None` if the prompt begins with all of it."""
    instead: list[str]
    """The last turn's next few tokens from there."""


class PromptView(Struct, frozen=True, kw_only=True):
    route: str | None
    body: str | None
    """The request's body as it came, which needn't be valid JSON."""
    pieces: list[str] | None
    """The text of each token. A character that is split over several belongs to the last.

    `None` if the request was refused before it had a prompt, or if the upstream rendered that.
    """
    ids: list[int] = []
    markers: list[int] = []
    """Which ids are special tokens."""
    departure: Departure | None = None
    """`None` if no earlier turn of the conversation is recorded with its prompt."""
