"""The owner of one stream's parser and policies. Items come from the channel, and events go to the bus.

Whatever a source has written is inside the actor, so its one ending flushes all of it. Every step here is
synchronous and runs on the event loop's thread. So no two steps overlap, none can be cancelled half-way, and
a stream needs no task of its own.
"""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from thinkroute.actors.bus import Bus
from thinkroute.actors.channel import Accepted, Channel, tokens_in
from thinkroute.actors.ledger import Ledger
from thinkroute.actors.log import log_failure
from thinkroute.actors.loop import Loop
from thinkroute.actors.parser import Parser, fold
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.policies import Chain, Policy
from thinkroute.actors.policies.stops import CallLimit, StopSequences
from thinkroute.actors.relay import Relay
from thinkroute.actors.summary import Summary, call_outcomes
from thinkroute.actors.timer import IdleTimer
from thinkroute.schemas import (
    ContentChunk,
    End,
    Event,
    Finished,
    Ids,
    ReasoningChunk,
    ReasoningRetracted,
    Text,
    Tokens,
    ToolCall,
    Usage,
)
from thinkroute.schemas.items import Rescue, RescueCause, Restart

_PARSER_FAILED = End("error", error="The parser failed.")


class Actor:
    """Runs one stream. Events pass `policies` in order, then the limit on calls, then the stop sequences.

    `new_parser(options=...)` makes the parser that takes over at a `Restart`. The callbacks in `on_end`
    are called once each, in order, when `Finished` has been published.
    """

    def __init__(
        self,
        id: str,
        parser: Parser,
        channel: Channel,
        loop: Loop,
        *,
        new_parser: Callable[..., Parser],
        labels: Mapping[str, str],
        stop: Sequence[str],
        max_calls: int | None,
        policies: Sequence[Policy],
        input_tokens: int | None,
        record: bool,
    ) -> None:
        self.id = id
        self.dialect = parser.dialect
        self.labels = labels
        self.channel = channel
        self.loop = loop
        self.bus = Bus(loop)
        self.on_end: list[Callable[[Summary], None]] = []
        self.phase = parser.phase
        self.output_tokens = 0
        self.reasoning_tokens = 0
        self._retries = 0
        self._rescued: RescueCause | None = None
        self._phase_ends: dict[Phase, int] = {}
        self._reasoned = self._answered = False  # before the last restart
        self._estimating = False
        self._parser: Parser | None = parser
        self._new_parser = new_parser
        self._relay: Relay | None = None
        self._ledger = Ledger(parser, parser.vocabulary()) if channel.describes_ids else None
        chain = list(policies)
        if max_calls:
            chain.append(CallLimit(max_calls))
        if stop:
            chain.append(StopSequences(stop))
        self._policy = Chain(chain) if chain else None
        self._input_tokens = input_tokens
        self._recorded: list[Accepted] | None = [] if record else None
        self._opened = loop.now()
        self._first_event: float | None = None
        self._idle: IdleTimer | None = None

    def accept(self, item: object) -> None:
        """Take an item and parse it now. There is always room, since this empties the channel."""
        if (token := self.channel.pass_through(item)) is not None:
            return self._process(token)
        try:
            self.channel.put(item, "enter")
        finally:
            self.drain()

    def end(self, end: End) -> None:
        """Drain, flush and publish `Finished`, unless an earlier cause has."""
        self.channel.close(end)
        self.drain()

    def drain(self) -> None:
        """Parse all that has been accepted."""
        for item in self.channel.take():
            if isinstance(item, End):
                return self._finish(item)
            self._process(item)
            if self.bus.closed:
                return

    def _process(self, item: str | list[int] | Text | Ids | Restart | Rescue | Event) -> None:
        if self._idle is not None:
            self._idle.touch()
        if self._recorded is not None:
            self._recorded.append(item)
        try:
            events = self._feed(item)
        except Exception as error:
            log_failure("parser failed", error, id=self.id)
            return self._finish(_PARSER_FAILED)
        if self._policy is not None and self._policy.end is not None:
            return self._finish(self._policy.end, events)
        if self._ledger is not None:
            events = [*self._ledger.release(events), *events]
        if events:
            if self._first_event is None:
                self._first_event = self.loop.now() - self._opened
            self.bus.publish(events)

    def end_when_idle(self, timeout: float) -> None:
        """End the stream with an error once nothing has come for `timeout` seconds."""

        def give_up() -> None:
            error = f"Nothing came from the engine within idle_timeout ({timeout:g} s)."
            self.end(End("error", error=error, cause="idle"))

        self._idle = IdleTimer(self.loop, timeout, give_up)

    @property
    def published_ids(self) -> int:
        """How many ids the open stream has published as `Tokens`. Those can't be taken back."""
        return 0 if self._ledger is None else self._ledger.published

    def end_of(self, phase: Phase) -> int | None:
        """How many tokens had come when the model was last in this phase. `None` if it never was."""
        return self.output_tokens if self.phase == phase else self._phase_ends.get(phase)

    @property
    def has_only_reasoned(self) -> bool:
        """There is reasoning, and neither an answer nor a call, whatever the policies pass."""
        parser = self._parser
        assert parser is not None
        return (self._reasoned or parser.has_reasoned) and not (self._answered or parser.has_answered)

    def count_retry(self) -> None:
        """Note, for the summary, that the source is trying to continue after losing its engine."""
        self._retries += 1

    def count_as_estimate(self) -> None:
        """Note that the source's items aren't single tokens, so that our own counts are only estimates."""
        self._estimating = True

    def _feed(self, item: str | list[int] | Text | Ids | Restart | Rescue | Event) -> Sequence[Event]:
        parser = self._parser
        assert parser is not None
        if isinstance(item, list):
            if (tokens := len(item)) > 1 and self._input_tokens is not None:
                return self._feed_singly(item)
            events = parser.feed_ids(item)
        elif isinstance(item, str):
            events, tokens = parser.feed(item), 1
        elif isinstance(item, Text):
            events, tokens = parser.feed(item.text), item.tokens
        elif isinstance(item, Ids):
            return self._feed_described(parser, item)
        elif isinstance(item, Restart):
            return self._restart(parser, item)
        elif isinstance(item, Tokens):
            return (item,)
        elif isinstance(item, Rescue):
            self._rescued = self._rescued or item.cause
            return ()
        else:
            self._relay = self._relay or Relay(parser.validators)
            return self._forward(self._relay, item)

        self.output_tokens += tokens
        if (phase := parser.phase) != self.phase:
            # If the source has sent ready-made events, they set `self.phase`, so it isn't the parser's last.
            was_reasoning = self.phase == "reasoning" and self._relay is None
            self._phase_ends[self.phase] = self.output_tokens - tokens
            touches, self.phase = was_reasoning or phase == "reasoning", phase
            self.reasoning_tokens += _reasoning_share(item, tokens, events, touches)
        elif phase == "reasoning":
            self.reasoning_tokens += tokens
        if self._relay is not None:
            events = self._relay.forward(events)
        return events if self._policy is None else self._policy.filter(events)

    def _feed_singly(self, ids: list[int]) -> list[Event]:
        """Usage is exact only if it is known in which phase each id fell."""
        events: list[Event] = []
        for token in ids:
            events += self._feed([token])
            if self._policy is not None and self._policy.end is not None:
                break
        return events

    def _feed_described(self, parser: Parser, item: Ids) -> Sequence[Event]:
        """Feed ids one at a time, and tell the ledger where the text of each stands."""
        ledger, start = self._ledger, parser.received
        events: list[Event] = []
        if item.read_as is not None:
            events += self._feed(Text(item.read_as, len(item.ids)))
            if ledger is not None:
                ledger.add_read_as(item, start)
            return events
        assert ledger is not None  # or the channel would have given bare ids
        for index, token in enumerate(item.ids):
            start = parser.received
            events += self._feed([token])
            ledger.add(item, index, start)
            if self._policy is not None and self._policy.end is not None:
                break
        return events

    def _forward(self, relay: Relay, event: Event) -> Sequence[Event]:
        """Pass on an event that the source made itself."""
        tokens = tokens_in(event)
        self.output_tokens += tokens
        if isinstance(event, ReasoningChunk):
            self.phase = "reasoning"
            self.reasoning_tokens += tokens
        else:
            self.phase = (
                "content" if isinstance(event, ContentChunk | ToolCall | ReasoningRetracted) else "call"
            )
        return self._filter(relay.forward([event]))

    def _restart(self, parser: Parser, restart: Restart) -> Sequence[Event]:
        """Flush the parser, and put a new one in its place."""
        self._parser = self._new_parser(options=replace(restart.options, tokens=self._ledger is not None))
        self._phase_ends[self.phase], self.phase = self.output_tokens, self._parser.phase
        events = self._filter(parser.finish(restart.reason)[:-1])
        self._reasoned |= parser.has_reasoned
        self._answered |= parser.has_answered
        if self._policy is not None:
            self._policy.restart(restart)
        if self._ledger is not None:
            self._ledger.restart(self._parser, restart.kept_ids)
        return events

    def _filter(self, events: Sequence[Event]) -> Sequence[Event]:
        return events if self._policy is None else self._policy.filter(events)

    def _finish(self, end: End, last: Sequence[Event] = ()) -> None:
        """`last` are the events of the item at which a policy ended the stream."""
        # A policy or a failure ends the stream from this side of the channel, which may still hold items.
        self.channel.close(end)
        self.channel.take()
        if self._idle is not None:
            self._idle.cancel()

        usage = self._usage(end.usage)
        events, finished = self._flush(end, end.usage if self._input_tokens is None else usage, last)
        if self._ledger is not None:
            tokens = self._ledger.flush(events, at_stop_sequence=finished.stop_sequence is not None)
            events = [*tokens, *events]
        self._parser = self._policy = self._relay = self._ledger = self._idle = None
        if events and self._first_event is None:
            self._first_event = self.loop.now() - self._opened
        self.bus.publish([*events, finished])
        self.bus.close()

        summary = self._summarize(end, finished, usage)
        while self.on_end:
            try:
                self.on_end.pop(0)(summary)
            except Exception as error:
                log_failure("on_end failed", error, id=self.id)

    def _flush(
        self, end: End, usage: Usage | None, last: Sequence[Event]
    ) -> tuple[Sequence[Event], Finished]:
        """`last`, all that the parser and the policies hold, and the last event. This never raises."""
        events: Sequence[Event] = ()
        try:
            events, finished = self._flush_parser(end, usage)
        except Exception as error:
            log_failure("parser failed", error, id=self.id)
            finished = Finished(reason="error", usage=usage, error=_PARSER_FAILED.error)
        if self._policy is None:
            return events, finished
        try:
            return self._flush_policy(self._policy, last, events, finished)
        except Exception as error:
            log_failure("policy failed", error, id=self.id)
            return last, Finished(reason="error", usage=usage, error="A policy of the stream failed.")

    def _flush_parser(self, end: End, usage: Usage | None) -> tuple[Sequence[Event], Finished]:
        assert self._parser is not None
        *events, finished = self._parser.finish(
            end.reason, usage=usage, error=end.error, stop_sequence=end.stop_sequence
        )
        assert isinstance(finished, Finished)
        if self._relay is not None:
            cut = finished.reason != "stop" or end.cause is not None
            events = self._relay.conclude(cut=cut) + self._relay.forward(events)
        # An end-of-turn marker as the last token turns `length` into `stop`, and then nothing was cut.
        cause = end.cause if finished.reason == end.reason else None
        return events, replace(finished, cause=cause, fragment=finished.fragment or end.fragment)

    def _flush_policy(
        self, policy: Policy, last: Sequence[Event], events: Sequence[Event], finished: Finished
    ) -> tuple[Sequence[Event], Finished]:
        events = [*last, *policy.filter(events), *policy.flush(finished.reason)]
        # What was flushed may have held the stop sequence, or the last call that is allowed.
        if (end := policy.end) is not None and finished.reason in ("stop", "length"):
            finished = Finished(
                reason=end.reason,
                usage=finished.usage,
                error=end.error,
                stop_sequence=end.stop_sequence,
                cause=end.cause,
            )
        if finished.reason == "stop" and (error := policy.objection(fold([*self.bus.events, *events]))):
            finished = replace(finished, reason="error", error=error, stop_sequence=None)
        return events, finished

    def _usage(self, reported: Usage | None) -> Usage:
        """The source's counts where it has them, and ours for the rest."""
        reported = reported or Usage(estimated=self._estimating)
        output = reported.output_tokens or self.output_tokens
        return replace(
            reported,
            input_tokens=reported.input_tokens or self._input_tokens or 0,
            output_tokens=output,
            reasoning_tokens=reported.reasoning_tokens or min(self.reasoning_tokens, output),
        )

    def _summarize(self, end: End, finished: Finished, usage: Usage) -> Summary:
        calls = [event for event in self.bus.events if type(event) is ToolCall]
        return Summary(
            id=self.id,
            dialect=self.dialect.name,
            labels=self.labels,
            reason=finished.reason,
            cause=finished.cause,
            error=finished.error,
            input_tokens=usage.input_tokens or self._input_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            cached_tokens=usage.cached_tokens,
            calls=tuple([call.status for call in calls]),
            repaired=tuple([call.repaired for call in calls]),
            repairs=tuple([call.repairs for call in calls]),
            tool_calls=tuple(call_outcomes(calls)),
            retries=self._retries,
            rescued=self._rescued,
            first_event=self._first_event,
            duration=self.loop.now() - self._opened,
            items=None if self._recorded is None else [*self._recorded, end],
        )


def _reasoning_share(item: Accepted, tokens: int, events: Sequence[Event], touches: bool) -> int:
    """How many tokens of an item that changed the phase were reasoning. The think markers count.

    `touches` says whether the phase was reasoning before the item, or is after it.
    """
    if tokens > 1 and isinstance(item, Text) and item.text:
        # Nothing says where the tokens of a text begin, so they are shared out by length.
        thought = sum(len(event.text) for event in events if isinstance(event, ReasoningChunk))
        return min(tokens, max(int(touches), round(tokens * thought / len(item.text))))
    return tokens if touches else 0
