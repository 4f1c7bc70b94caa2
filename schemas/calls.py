"""What became of a call, less its arguments. Logs, recordings and the inspector's list all say it so."""

from typing import Literal, TypeAlias

from msgspec import Struct

from thinkroute.schemas.events import CallStatus

CallFault: TypeAlias = Literal["cut", "unfinished", "invalid_json", "rejected"]
"""Why a call can't be run.

`cut`: the stream ended inside it. `unfinished`: its arguments break off, or have two readings.
`invalid_json`: they are no JSON object. `rejected`: they are one, but break a strict tool's schema, or would
need a repair that is off or unsafe.
"""


class CallOutcome(Struct, frozen=True, kw_only=True):
    """One call of a stream. `fault` is `None` if its status is `ok`."""

    id: str
    name: str
    status: CallStatus
    repairs: tuple[str, ...] = ()
    fault: str | None = None
    """This release gives the names in `CallFault`."""
