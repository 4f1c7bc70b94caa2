"""What is known of a stream when it ends, for logs and metrics."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from thinkroute.actors.log import MAX_LOGGED_NAME, own_words
from thinkroute.actors.parser import json_text
from thinkroute.schemas import CallStatus, Event, FinishReason, Item, ToolCall
from thinkroute.schemas.calls import CallFault, CallOutcome
from thinkroute.schemas.items import RescueCause

# A model can write calls without end, and a log's line must stay small.
_MAX_LOGGED_CALLS = 64


class Summary(Struct, frozen=True, kw_only=True):
    """The argument of `on_end`. Of the model's text it has the calls' names and ids, and `items`."""

    id: str
    dialect: str
    labels: Mapping[str, str] = {}
    reason: FinishReason
    cause: str | None = None
    error: str | None = None
    """That of `Finished`. It may quote an upstream."""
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
    tool_calls: tuple[CallOutcome, ...] = ()
    """Each of `calls` with its id, its tool and why it failed."""
    retries: int = 0
    """How often the source tried to continue after losing its engine."""
    rescued: RescueCause | None = None
    """Why steering first had to close the model's thinking to get an answer, if it had to."""
    first_event: float | None
    """Seconds from opening to the first event. `None` if `Finished` was the only one."""
    duration: float
    items: Sequence[Item] | None
    """With `record=True`, the items that were parsed and then the `End`."""


def log_fields(summary: Summary) -> dict[str, object]:
    """What a stream's line in the log says."""
    calls = summary.tool_calls[:_MAX_LOGGED_CALLS]
    return {
        "dialect": summary.dialect,
        "labels": summary.labels,
        "reason": summary.reason,
        "cause": summary.cause,
        "error": summary.error and own_words(summary.error),
        "rescued": summary.rescued,
        "input_tokens": summary.input_tokens,
        "cached_tokens": summary.cached_tokens,
        "output_tokens": summary.output_tokens,
        "reasoning_tokens": summary.reasoning_tokens,
        "calls": len(summary.calls),
        "repairs": [name for call in calls for name in call.repairs],
        "tool_calls": [
            {
                "id": call.id[:MAX_LOGGED_NAME],
                "tool": call.name[:MAX_LOGGED_NAME],
                "status": call.status,
                "repairs": list(call.repairs),
                "fault": call.fault,
            }
            for call in calls
        ],
        "first_event": None if summary.first_event is None else round(summary.first_event, 4),
        "duration": round(summary.duration, 4),
    }


def call_outcomes(events: Iterable[Event]) -> list[CallOutcome]:
    """What became of each call that has ended among these events."""
    return [
        CallOutcome(id=call.id, name=call.name, status=call.status, repairs=call.repairs, fault=_fault(call))
        for call in events
        if type(call) is ToolCall
    ]


def _fault(call: ToolCall) -> CallFault | None:
    if call.status != "malformed":
        return "cut" if call.status == "truncated" else None
    if json_text.is_object(call.arguments):
        return "rejected"
    # The parser leaves arguments open where it can't tell how they were meant to end.
    return "unfinished" if json_text.breaks_off(call.arguments) else "invalid_json"
