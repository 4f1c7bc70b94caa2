"""A stream's row in the list, from its recording or from its events."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from thinkroute.actors.summary import call_outcomes
from thinkroute.router.inspector.views import State, StreamRow, Trouble
from thinkroute.router.recordings import Recording
from thinkroute.router.recordings.output import replay_events
from thinkroute.router.recordings.replay import CUT_SHORT
from thinkroute.router.retention import Log
from thinkroute.schemas import Event, Finished, Usage


def live_row(
    id: str, labels: Mapping[str, str], events: Sequence[Event], log: Log | None, seen: float
) -> StreamRow:
    """Of the events, only the calls and the last one count.

    Another replica's stream has no `log` here, so it counts as started when it was first `seen`.
    """
    started = log.opened if log else seen
    row = StreamRow(
        key=id, state="streaming", started=started, model=labels.get("model"), labels=dict(labels)
    )
    return _with_troubles(_with_events(row, events), rescued=log is not None and log.rescued)


def recorded_row(key: str, recording: Recording, written: float) -> StreamRow:
    """`written` is the time of its file. Blocks, and must run in an event loop."""
    header, last = recording.header, recording.steps[-1] if recording.steps else None
    row = StreamRow(
        key=key,
        state="streaming",
        started=header.started.timestamp() if header.started else written,
        duration=last.at if last and last.at else None,
        title=header.title,
        model=header.model or header.labels.get("model"),
        labels=header.labels,
        ids=[header.id] if header.id and header.id != key else [],
        input_tokens=header.input_tokens,
        recorded=True,
    )
    if last and (outcome := last.outcome):
        state: State = "refused" if outcome.refused else outcome.reason
        row = replace(row, state=state, error=outcome.error, calls=outcome.calls, duration=outcome.duration)
        row = _with_usage(row, last.usage)
    else:
        # The file was written by hand or by an earlier release, or it has lost its last line.
        row = _with_events(row, replay_events(recording))
    row = _with_troubles(row, rescued=any(step.rescued for step in recording.steps))
    if last and last.end:
        return row
    return replace(row, troubles=[*row.troubles, "damaged"], error=CUT_SHORT.error)


def damaged_row(key: str, written: float, fault: str) -> StreamRow:
    return StreamRow(
        key=key, state="damaged", started=written, troubles=["damaged"], error=fault, recorded=True
    )


def _with_events(row: StreamRow, events: Sequence[Event]) -> StreamRow:
    row = replace(row, calls=call_outcomes(events))
    if events and isinstance(finished := events[-1], Finished):
        return _with_usage(replace(row, state=finished.reason, error=finished.error), finished.usage)
    return row


def _with_usage(row: StreamRow, usage: Usage | None) -> StreamRow:
    if usage is None:
        return row
    return replace(
        row,
        input_tokens=usage.input_tokens or row.input_tokens,
        cached_tokens=usage.cached_tokens,
        output_tokens=usage.output_tokens,
        reasoning_tokens=usage.reasoning_tokens,
    )


def _with_troubles(row: StreamRow, *, rescued: bool) -> StreamRow:
    found: dict[Trouble, bool] = {
        "bad_call": any(call.status != "ok" for call in row.calls),
        "repaired": any(call.repairs for call in row.calls),
        "cut": row.state in ("length", "cancelled"),
        "rescued": rescued,
        "error": row.state == "error",
        "refused": row.state == "refused",
    }
    return replace(row, troubles=[name for name, is_found in found.items() if is_found])
