"""The owner of one parser: items come from the channel, events go to the bus.

Every step here is synchronous and runs on the event loop's thread. So no two
steps overlap, none can be cancelled half-way, and a stream needs no task of
its own.
"""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from thinkroute.actors.bus import Bus
from thinkroute.actors.channel import Accepted, Channel
from thinkroute.actors.log import log_failure
from thinkroute.actors.loop import Loop, Timer
from thinkroute.actors.parser import Parser
from thinkroute.actors.policies import Policy
from thinkroute.actors.policies.stops import Stops
from thinkroute.actors.summary import Summary
from thinkroute.schemas import End, Event, Finished, Item, ReasoningChunk, Text, ToolCall, Usage

_PARSER_FAILED = End("error", error="The parser failed.")


class Actor:
    """`watchers` are called once each, in order, when `Finished` has been published."""

    def __init__(
        self,
        id: str,
        parser: Parser,
        channel: Channel,
        loop: Loop,
        *,
        labels: Mapping[str, str],
        stop: Sequence[str],
        max_calls: int | None,
        policies: Sequence[Policy],
        input_tokens: int | None,
        record: bool,
    ) -> None:
        self.id = id
        self.dialect = parser.dialect
        self.channel = channel
        self.loop = loop
        self.bus = Bus(loop)
        self.watchers: list[Callable[[Summary], None]] = []
        self.phase = parser.phase
        self.output_tokens = 0
        self.reasoning_tokens = 0
        self._parser: Parser | None = parser
        self.labels = labels
        self._policies = policies
        self._stops = Stops(stop, max_calls) if stop or max_calls else None
        self._input_tokens = input_tokens
        self._recorded: list[Accepted] | None = [] if record else None
        self._opened = self._heard = loop.now()
        self._first_event: float | None = None
        self._idle_timer: Timer | None = None

    def accept(self, item: Item) -> None:
        """Take an item and parse it now. There is always room, since this empties the channel."""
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
        parser = self._parser
        if parser is None:
            return
        self._heard = self.loop.now()
        for item in self.channel.take():
            if isinstance(item, End):
                return self._finish(parser, item)
            if self._recorded is not None:
                self._recorded.append(item)
            try:
                events = self._feed(parser, item)
            except Exception as error:
                log_failure("parser failed", error, id=self.id)
                return self._finish(parser, _PARSER_FAILED)
            if events:
                if self._first_event is None:
                    self._first_event = self._heard - self._opened
                self.bus.publish(events)
            if self._stops is not None and self._stops.end is not None:
                return self._finish(parser, self._stops.end)

    def end_when_idle(self, timeout: float) -> None:
        """The timer isn't moved for each item: it rings early, and is set again for the rest."""

        def ring() -> None:
            left = self._heard + timeout - self.loop.now()
            if left > 0:
                self._idle_timer = self.loop.call_later(left, ring)
            else:
                self.end(
                    End("error", error=f"Nothing came from the engine within idle_timeout ({timeout:g} s).")
                )

        self._idle_timer = self.loop.call_later(timeout, ring)

    def _feed(self, parser: Parser, item: str | list[int] | Text) -> Sequence[Event]:
        if isinstance(item, list):
            if (tokens := len(item)) > 1 and self._input_tokens is not None:
                return self._feed_singly(parser, item)
            events = parser.feed_ids(item)
        elif isinstance(item, str):
            events, tokens = parser.feed(item), 1
        else:
            events, tokens = parser.feed(item.text), item.tokens

        self.output_tokens += tokens
        if (phase := parser.phase) != self.phase:
            touches, self.phase = "reasoning" in (phase, self.phase), phase
            self.reasoning_tokens += _reasoning_share(item, tokens, events, touches)
        elif phase == "reasoning":
            self.reasoning_tokens += tokens
        return events if self._stops is None else self._stops.filter(events)

    def _feed_singly(self, parser: Parser, ids: list[int]) -> list[Event]:
        """Usage is exact only if it is known in which phase each id fell."""
        events: list[Event] = []
        for token in ids:
            events += self._feed(parser, [token])
            if self._stops is not None and self._stops.end is not None:
                break
        return events

    def _finish(self, parser: Parser, end: End) -> None:
        self._parser = None
        # A stop sequence or a failure ends the stream from this side of the channel.
        self.channel.close(end)
        self.channel.take()
        if self._idle_timer is not None:
            self._idle_timer.cancel()
            self._idle_timer = None

        events, finished = self._flush(parser, end)
        if events and self._first_event is None:
            self._first_event = self.loop.now() - self._opened
        self.bus.publish([*events, finished])
        self.bus.close()

        summary = self._summarize(end, finished)
        watchers, self.watchers = self.watchers, []
        for watcher in watchers:
            try:
                watcher(summary)
            except Exception as error:
                log_failure("on_end failed", error, id=self.id)

    def _flush(self, parser: Parser, end: End) -> tuple[list[Event], Finished]:
        usage = end.usage if self._input_tokens is None else self._usage(end.usage)
        try:
            *events, finished = parser.finish(
                end.reason, usage=usage, error=end.error, stop_sequence=end.stop_sequence
            )
            assert isinstance(finished, Finished)
        except Exception as error:
            log_failure("parser failed", error, id=self.id)
            events, finished = [], Finished(reason="error", usage=usage, error=_PARSER_FAILED.error)
        if self._stops is not None:
            events = self._stops.filter(events) + self._stops.flush()
            if self._stops.end is not None and finished.reason in ("stop", "length"):
                sequence = self._stops.end.stop_sequence
                finished = replace(finished, reason="stop", fragment=None, stop_sequence=sequence)
        return events, finished

    def _usage(self, reported: Usage | None) -> Usage:
        """The source's counts where it has them, and ours for the rest."""
        reported = reported or Usage()
        output = reported.output_tokens or self.output_tokens
        return Usage(
            input_tokens=reported.input_tokens or self._input_tokens or 0,
            output_tokens=output,
            reasoning_tokens=reported.reasoning_tokens or min(self.reasoning_tokens, output),
            cached_tokens=reported.cached_tokens,
        )

    def _summarize(self, end: End, finished: Finished) -> Summary:
        usage = self._usage(end.usage)
        return Summary(
            id=self.id,
            dialect=self.dialect.name,
            reason=finished.reason,
            input_tokens=usage.input_tokens or self._input_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            calls=tuple([event.status for event in self.bus.events if type(event) is ToolCall]),
            first_event=self._first_event,
            duration=self.loop.now() - self._opened,
            items=None if self._recorded is None else [*self._recorded, end],
        )


def _reasoning_share(item: Accepted, tokens: int, events: Sequence[Event], touches: bool) -> int:
    """How many tokens of an item that changed the phase were reasoning. Its markers count."""
    if tokens > 1 and isinstance(item, Text) and item.text:
        # Nothing says where the tokens of a text begin, so they are shared out by length.
        thought = sum(len(event.text) for event in events if isinstance(event, ReasoningChunk))
        return min(tokens, max(int(touches), round(tokens * thought / len(item.text))))
    return tokens if touches else 0
