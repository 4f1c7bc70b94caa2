"""The machine for turns made of messages, each with a header that says what its body is."""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars import writer_of
from thinkroute.actors.parser.grammars.base import MAX_NAME, CallReader, nameable
from thinkroute.actors.parser.grammars.objects import ObjectGrammar
from thinkroute.actors.parser.grammars.shapes import Node, series
from thinkroute.actors.parser.grammars.writer import Call
from thinkroute.actors.parser.machine import Machine, Start
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Dialect, Messages, Tool
from thinkroute.schemas.constraint import CallFormat, Exact, Json, Maybe, OneOf, Shape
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


class MessageWriter:
    """Writes and describes calls that are messages, each from just after its turn opener."""

    def __init__(self, spec: Messages, opener: str) -> None:
        self._spec = spec
        self._envelope = writer_of(spec.envelope) if spec.envelope else None
        self.border = spec.close[0] + opener
        """Ends one message and opens the next."""

    def write(self, calls: Sequence[Call]) -> str:
        envelope = self._envelope
        if envelope and not self._named:
            return envelope.write(calls)
        return self.border.join(
            self._header(name)
            + (envelope.write([(name, given)], index) if envelope else json.dumps(given, ensure_ascii=False))
            for index, (name, given) in enumerate(calls)
        )

    def begin(self, name: str | None) -> str:
        if name is None and self._spec.recipient:
            return self._spec.call_header.open
        return self._header(name or "") + (self._envelope.begin(name) if self._envelope else "")

    def describe(self, tools: Sequence[Tool], *, required: bool, parallel: bool) -> CallFormat | None:
        spec, envelope = self._spec, self._envelope
        if envelope and not (required and spec.recipient):
            calls = envelope.describe(tools, required=required, parallel=parallel)
            assert calls
            return replace(calls, repeats=parallel and (calls.repeats or self._named), separator=self.border)
        options = (series(tool.name, *self._describe_rest(tool, required=required)) for tool in tools)
        return CallFormat(
            opener=spec.call_header.open,
            block=OneOf(tuple(options)),
            required=required,
            # Without an envelope, a call's message ends the turn.
            repeats=parallel and not (required and envelope is None),
            separator=self.border,
        )

    def _describe_rest(self, tool: Tool, *, required: bool) -> list[str | Shape]:
        """What follows the recipient's name."""
        spec = self._spec
        if self._envelope:
            calls = self._envelope.describe([tool], required=True, parallel=False)
            assert calls
            return [spec.call_header.close, calls.opener, calls.block]
        arguments = Json(Node.of(tool).standalone() | {"type": "object"})
        if not spec.labels:
            return [spec.call_header.close, arguments]
        # The channel may have come before the recipient, and the content type is optional.
        channel = series(spec.labels[0], OneOf(tuple(Exact(word) for word, _ in spec.channels)))
        content_type = series(" ", *(Maybe(Exact(label)) for label in spec.labels[1:]), "json")
        return [channel if required else Maybe(channel), Maybe(content_type), spec.bodies[0][0], arguments]

    @property
    def _named(self) -> bool:
        """Each call has a message of its own, whose header names the tool."""
        return bool(self._spec.recipient or self._spec.named_envelope)

    def _header(self, name: str) -> str:
        header = self._spec.call_header
        return header.open + name + header.close if self._named else ""
