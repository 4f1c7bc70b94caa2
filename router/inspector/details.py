"""One stream as the page shows it: what it wrote, and what that became."""

import time
from collections.abc import Sequence

from anyio import to_thread
from msgspec.structs import replace

from thinkroute.actors import fold
from thinkroute.actors.parser.fold import open_calls
from thinkroute.actors.parser.prompt import turn_opener
from thinkroute.actors.summary import call_outcomes
from thinkroute.router import Router
from thinkroute.router.inspector.folder import File
from thinkroute.router.inspector.rows import live_row
from thinkroute.router.inspector.views import CallView, Detail, EndingView, StreamRow
from thinkroute.router.recordings.output import trace_output
from thinkroute.schemas import Event, Finished, ToolCall


async def live_detail(router: Router, id: str) -> Detail:
    """A stream that is on the bus. Raises `StreamNotFound` or `StoreError`."""
    log, events, labels = router.local_log(id), await router.snapshot(id), await router.labels(id) or {}
    return await to_thread.run_sync(
        lambda: _of_events(live_row(id, labels, events, log, time.time()), events)
    )


def recorded_detail(key: str, file: File) -> Detail:
    """Blocks, and must run in an event loop."""
    row, recording = file.read(key)
    if recording is None:
        return Detail(row=row)
    header, output = recording.header, trace_output(recording)
    detail, outcome = _of_events(row, output.events), recording.steps[-1].outcome if recording.steps else None
    assert detail.ending
    opening = (header.prompt or "").removeprefix(turn_opener(recording.dialect)).strip()
    limits = {"stop": header.stop, "max_calls": header.max_calls, "max_tokens": header.max_tokens}
    return replace(
        detail,
        dialect=recording.dialect.name,
        settings={name: value for name, value in limits.items() if value} | header.settings,
        opening=opening or None,
        output=output.tokens,
        remarks=output.remarks,
        calls=[*detail.calls, *(replace(_call(call), dropped=True) for call in output.dropped_calls)],
        ending=replace(detail.ending, status=outcome and outcome.status),
        has_prompt=bool(header.request or header.rendered),
        reads_otherwise=row.calls != call_outcomes(output.events),
    )


def _of_events(row: StreamRow, events: Sequence[Event]) -> Detail:
    turn, ending = fold(events), None
    calls = list(map(_call, turn.tool_calls))
    if events and isinstance(last := events[-1], Finished):
        ending = EndingView(
            **{name: getattr(last, name) for name in EndingView.__struct_fields__ if name != "status"}
        )
    else:
        calls += [
            CallView(outcome=None, name=name, arguments=text) for name, text in open_calls(events, turn)
        ]
    return Detail(row=row, reasoning=turn.reasoning, content=turn.content, calls=calls, ending=ending)


def _call(call: ToolCall) -> CallView:
    return CallView(outcome=call_outcomes([call])[0], name=call.name, arguments=call.arguments)
