"""The machine for turns made of messages, each with a header that says what its body is."""

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars.base import MAX_NAME, CallReader, nameable
from thinkroute.actors.parser.grammars.objects import ObjectGrammar
from thinkroute.actors.parser.machine import Machine, Start
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Dialect, Messages
from thinkroute.schemas.dialect import Part


class MessageMachine(Machine):
    def __init__(self, dialect: Dialect, reader: Reader, parts: Parts, calls: Calls) -> None:
        super().__init__(dialect, reader, parts, calls)
        assert isinstance(dialect.calls, Messages)
        spec = self._spec = dialect.calls
        self._opener = dialect.turn.open
        self._borders = (self._opener, *spec.close)
        self._call = CallReader(reader, calls, self._borders)
        self._envelope = spec.envelope and ObjectGrammar(spec.envelope, reader, calls, self._borders)

    def markers(self, *, line_start: bool) -> tuple[str, ...]:
        return self._borders

    def run(self, start: Start) -> Reading[None]:
        reader = self.reader
        if start == "reasoning":
            self._begin("reasoning")
        marker: str | None = ""
        while marker is not None:
            reader.record()
            while marker := marker or (yield from reader.skip(*self._borders)):
                reader.settle()
                self.parts.marker("content")
                if marker == self._opener:
                    self.phase = "undecided"
                marker = ""
            yield from self._header()
            self.phase = self.parts.part
            self.give_back()
            marker = yield from self.prose()

    def _begin(self, part: Part) -> None:
        self.parts.marker(part, framed=True)
        self.phase = part

    def _header(self) -> Reading[None]:
        """Read a header, and the body too if it is a call. What turns out to be no header stays unsettled."""
        spec, reader, call = self._spec, self.reader, self._call
        bodies, channels = dict(spec.bodies), dict(spec.channels)
        envelope = self._envelope.spec.block.open if self._envelope else ""
        channel: Part | None = None
        calling = False
        word_fits = bool(envelope) and self.parts.part != "reasoning"  # a name, or a content type
        while (
            marker := (yield from reader.skip(*bodies, *spec.labels, spec.recipient, envelope))
        ) not in bodies:
            if self._envelope and marker == envelope:
                self.phase = "call"
                if (yield from reader.skip(self._envelope.inner)):
                    yield from self._envelope.call(bare=False)
                return
            if marker and marker == spec.recipient and not calling:
                name = yield from call.name(limit=len(spec.namespace) + MAX_NAME)
                complete = (yield from reader.peek("<")) or not nameable(
                    (yield from reader.next_char()) or "-"
                )
                if not (calling := bool(complete) and call.start(name.removeprefix(spec.namespace))):
                    return
                self.phase = "call"
            elif marker in spec.labels:
                yield from reader.spaces()
                channel = channels.get((yield from call.name()), channel)
            elif marker or not word_fits or not (yield from call.name()):
                if calling:
                    cut_short = reader.over  # then all that it has read is framing
                    yield from call.abandon(read="" if cut_short else reader.since(reader.settled).lstrip())
                return
            word_fits = marker is not None
        assert marker
        reader.settle()
        if calling:
            yield from call.json_arguments()
        else:
            self._begin(channel or bodies[marker])
