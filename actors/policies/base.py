"""The interface of a policy, and the chain that runs several as one."""

from collections.abc import Sequence

from thinkroute.schemas import End, Event, FinishReason, Turn
from thinkroute.schemas.items import Restart


class Policy:
    """A filter on one stream's events. It never sees `Finished`. Each method does nothing by default."""

    end: End | None = None
    """A policy sets this to end the stream, and then passes no more events."""

    def filter(self, events: Sequence[Event]) -> Sequence[Event]:
        """The events to pass on now."""
        return events

    def restart(self, restart: Restart) -> None:
        """The model is about to write its answer anew."""

    def flush(self, reason: FinishReason) -> Sequence[Event]:
        """The stream is ending: give up whatever is held."""
        return ()

    def objection(self, turn: Turn) -> str | None:
        """Why a turn that ended with `stop` must end with `error` instead, in words fit for a client."""
        return None


class Chain(Policy):
    """Policies in order: each gets what the one before it passes."""

    def __init__(self, policies: Sequence[Policy]) -> None:
        self._policies = policies

    def filter(self, events: Sequence[Event]) -> Sequence[Event]:
        for policy in self._policies:
            events = policy.filter(events)
            # A later policy's ending wins, since it was found in the events before an earlier one's.
            self.end = policy.end or self.end
        return events

    def restart(self, restart: Restart) -> None:
        for policy in self._policies:
            policy.restart(restart)

    def flush(self, reason: FinishReason) -> Sequence[Event]:
        events: Sequence[Event] = ()
        for policy in self._policies:
            events = [*policy.filter(events), *policy.flush(reason)]
            self.end = policy.end or self.end
        return events

    def objection(self, turn: Turn) -> str | None:
        return next(filter(None, (policy.objection(turn) for policy in self._policies)), None)
