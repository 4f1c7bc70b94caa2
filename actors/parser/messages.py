"""Turns made of messages, each with a header that says what its body is. Their machine and their writer."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.forms import read_block
from thinkroute.actors.parser.grammars import writer_of
from thinkroute.actors.parser.grammars.base import MAX_NAME, NAME_CHAR, CallReader, declared_name
from thinkroute.actors.parser.grammars.shapes import Node, series
from thinkroute.actors.parser.grammars.writer import CallToWrite
from thinkroute.actors.parser.lexicon import first_token, lexicon_of
from thinkroute.actors.parser.machine import Machine, Prose
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Dialect, Messages, Repair, Tool
from thinkroute.schemas.constraint import CallFormat, Exact, JsonValue, Maybe, OneOf, Shape
from thinkroute.schemas.dialect import Part, Start

_MAX_LOOSE_WORDS = 3  # in a row; any more, and they are a body whose marker is missing
_MAX_BORDERS = 4  # in a row, in an example. A limit keeps the work linear.
_CONTENT_TYPE = "json"


class _MessageHeader:
    """What a header has said so far."""

    __slots__ = ("end", "loose", "part", "slipped", "tool")

    def __init__(self) -> None:
        self.part: Part | None = None
        self.tool = ""
        """The recipient, if it is a tool."""
        self.end: int | None = None
        """The mark after the last thing that can only be a header."""
        self.loose = 0
        """How many words have come since, that no marker introduced."""
        self.slipped = False


@lru_cache(maxsize=256)
def _prose_of(dialect: Dialect, borders: tuple[str, ...]) -> Prose:
    return Prose(lexicon_of(dialect), borders)


class MessageMachine(Machine):
    def __init__(
        self, dialect: Dialect, reader: Reader, parts: Parts, calls: Calls, prompt_size: int
    ) -> None:
        super().__init__(dialect, reader, parts, calls, prompt_size)
        assert isinstance(dialect.calls, Messages)
        spec = self._spec = dialect.calls
        opener = dialect.turn.open
        self._borders = (opener, *spec.close)
        # Rule 22: the opener may come without its role, or with a channel in the role's place.
        self._openers = (opener, first_token(opener)) if calls.repairs else (opener,)
        self._role = opener.removeprefix(self._openers[-1]).strip()
        self._bodies = dict(spec.bodies)
        own = self.forms.own
        self._envelope = (*own.openers, own.call.open * calls.repairs) if own else ()
        self._word_ends = (*self._bodies, *spec.labels, *self._envelope, *self._openers, *spec.close)
        self._call = CallReader(reader, calls, self._borders)
        # Rule 22: an envelope may follow the answer's text, with no header of its own.
        in_answer = own.openers if own and calls.repairs and calls.tools else ()
        self._is_border = False  # for `_drafts`: a part's header or the turn's end has followed a marker
        self._in_reasoning = _prose_of(dialect, self._borders)
        self._in_answer = _prose_of(dialect, self._borders + in_answer)

    @property
    def watches_examples(self) -> bool:
        return True

    def markers(self) -> Prose:
        return self._in_reasoning if self.phase == "reasoning" else self._in_answer

    def answer_closers(self) -> tuple[str, ...]:
        return self._spec.close

    def run(self, start: Start) -> Reading[None]:
        reader = self.reader
        if start == "reasoning":
            self._begin("reasoning")
        found: str | None = ""
        while found is not None:
            reader.record()
            while marker := (yield from reader.skip(*self._openers, *self._spec.close)):
                reader.settle()
                self.parts.marker("content")
                if marker in self._openers:
                    self.phase = "undecided"
            if found and found in self._envelope:
                yield from self._read_envelope("garbled_header")
            else:
                yield from self._message()
            self.phase = self.parts.part
            self.give_back()
            while (found := (yield from self.prose())) and self.parts.lines.in_example:
                if not (yield from self._drafts(found)):
                    break

    def _drafts(self, marker: str) -> Reading[bool]:
        """Rule 18: read from a marker in an example. If it is a real border, read nothing, and give False.

        Calls that follow are real only if the turn stops on them. The header of any other message is real.
        """
        reader, calls, phase = self.reader, self.calls, self.phase
        reader.record()
        start = end = reader.offset
        calls.hold(must_end_turn=True)
        while True:
            opened = False
            for _ in range(_MAX_BORDERS):
                if not (border := (yield from reader.skip(*self._openers, *self._spec.close))):
                    break
                opened = border in self._openers
            reader.settle()
            count, self._is_border = calls.held, reader.over
            if not reader.over:
                yield from self._message()
            if calls.held == count:
                break
            end = reader.settled
            if reader.since(end).strip():
                break
        self.phase = phase
        # A first call that is cut can't run, and is more likely real than shown.
        real = self.are_real() or (reader.cut and calls.held == 1 and not calls.all_ok)
        is_border = (
            not calls.held and (self._is_border or (opened and reader.cut)) and marker in self._borders
        )
        calls.release(0 if real else calls.held)
        if real:
            self.phase = "content"
        else:
            reader.seek(start if is_border else max(end, start + len(marker)))
            self.say(reader.since(start))
            reader.settle()
        self.give_back()
        return not is_border

    def _begin(self, part: Part) -> None:
        self._is_border = True
        if not self.calls.holding:  # `_drafts` only wants to know that this is a header, and will go back.
            self.parts.marker(part, framed=True)
            self.phase = part

    def _message(self) -> Reading[None]:
        """Read a header, and the body too if it is a call. What turns out to be no header stays unsettled."""
        spec, reader, header = self._spec, self.reader, _MessageHeader()
        marker = yield from self._header(header)
        if marker and marker in self._bodies:
            if not header.tool:
                self._begin(header.part or self._bodies[marker])
            header.slipped |= yield from reader.repeats(reader.accept(marker))
            reader.settle()
            if not header.tool:
                return
        elif marker in self._envelope or (header.tool and marker == "{"):
            header.slipped |= bool(spec.recipient)
        else:
            yield from self._header_without_end(header)
            return
        if spec.envelope:
            yield from self._read_envelope()
        else:
            if header.slipped:
                self.calls.repair("garbled_header")
            yield from self._call.json_arguments()

    def _header(self, header: _MessageHeader) -> Reading[str | None]:
        """Read a header's labels and words. Gives the marker that follows them, left unread."""
        spec, reader, calls = self._spec, self.reader, self.calls
        while True:
            marker = yield from reader.skip_to(*self._word_ends, spec.recipient, "{")
            if marker in spec.labels:
                header.slipped |= yield from reader.repeats(reader.accept(marker))
                yield from reader.skip()
                header.end, header.loose = reader.offset, 0
                self._note_channel(header, (yield from self._word()))
            elif marker and marker == spec.recipient and (calls.repairs or not header.tool):
                header.slipped |= yield from reader.repeats(reader.accept(marker))
                word = yield from self._word()
                if reader.over or not self._note_recipient(header, word):
                    return None
            elif marker and marker in self._openers and header.tool and calls.repairs:
                reader.accept(marker)
                header.slipped = True
            elif (
                marker or header.loose >= self._loose_limit(header) or not (word := (yield from self._word()))
            ):
                return marker
            else:
                self._note_loose_word(header, word)

    def _word(self) -> Reading[str]:
        return self.reader.word(NAME_CHAR, len(self._spec.namespace) + MAX_NAME, *self._word_ends)

    def _loose_limit(self, header: _MessageHeader) -> int:
        """A content type or a tool's name is one such word. Any more are garble."""
        if header.end is None:
            fits = self.parts.part != "reasoning" and (self._spec.envelope is not None or self.calls.repairs)
            return int(fits)
        return _MAX_LOOSE_WORDS if self.calls.repairs else 1

    def _note_channel(self, header: _MessageHeader, word: str) -> None:
        for channel, part in self._spec.channels:
            if word == channel or (self.calls.repairs and word.startswith(channel)):
                header.part, header.end = part, self.reader.offset - len(word) + len(channel)
                header.slipped |= word != channel

    def _note_loose_word(self, header: _MessageHeader, word: str) -> None:
        spec, calls = self._spec, self.calls
        header.loose += 1
        if not calls.repairs or word == _CONTENT_TYPE:
            return
        header.slipped = True
        name = word.removeprefix(spec.namespace)
        if dict(spec.channels).get(word):
            header.part = dict(spec.channels)[word]
        elif word.startswith(spec.namespace) and name in calls.tools and not header.tool:
            # The recipient's marker is missing. With no namespace to show it, the word may yet be text.
            if spec.namespace and not self.reader.over:
                self._note_recipient(header, word)
            elif spec.envelope:
                header.tool = name

    def _note_recipient(self, header: _MessageHeader, word: str) -> bool:
        """False if the word can't be a recipient."""
        spec, calls = self._spec, self.calls
        name = written = word.removeprefix(spec.namespace)
        if not 0 < len(name) <= MAX_NAME:
            return False
        header.end, header.loose = self.reader.offset, 0
        if word in dict(spec.recipients):
            header.part = dict(spec.recipients)[word]
            return True
        if calls.repairs and name not in calls.tools:
            if word == self._role:
                return True
            # A channel that has lost its label runs into the name.
            stems = (name.removesuffix(channel) for channel, _ in spec.channels)
            name = declared_name(name, calls.tools) or next(
                (stem for stem in stems if stem in calls.tools), name
            )
        header.slipped |= name != written or bool(header.tool)
        if not header.tool:
            header.tool, self.phase = name, "call"
            if not spec.envelope:
                calls.start(name)
                self.reader.settle()
        elif name != header.tool and not spec.envelope:
            calls.doubt()
        return True

    def _header_without_end(self, header: _MessageHeader) -> Reading[None]:
        """No body marker came. What is surely header is framing, and the rest is the body (rule 22)."""
        spec, reader = self._spec, self.reader
        if header.tool and not spec.envelope:
            yield from self._call.abandon(read="" if reader.over else reader.since(reader.settled).lstrip())
        elif header.end is not None and self.calls.repairs and not reader.cut:
            garble = "|".join(map(re.escape, (*dict(spec.channels), self._role, _CONTENT_TYPE)))
            rest = reader.since(header.end)
            body_follows = not (yield from reader.peek(*self._openers, *spec.close)) and not reader.exhausted
            if body_follows or any(map(str.isalnum, re.sub(garble, "", rest))):
                reader.seek(header.end)
            reader.settle()
            self._begin(header.part or "content")

    def _read_envelope(self, slip: Repair | None = None) -> Reading[None]:
        reader, grammar = self.reader, self.grammar
        self.phase = "call"
        marker = yield from reader.skip_to(*self._envelope, "{")
        while True:
            grammar.reset(inside=False)
            yield from read_block(grammar, self.forms, marker or "", slip)
            while (
                self.calls.repairs
                and reader.settled == reader.offset
                and (yield from reader.skip(*grammar.framing.closers))
            ):
                reader.settle()
            if reader.since(reader.settled).strip() or not (
                marker := (yield from reader.skip_to(*self._envelope))
            ):
                return


class MessageWriter:
    """Writes and describes calls that are messages, each from just after its turn opener."""

    def __init__(self, spec: Messages, opener: str) -> None:
        self._spec = spec
        self._envelope = writer_of(spec.envelope) if spec.envelope else None
        self.border = spec.close[0] + opener
        """Ends one message and opens the next."""

    def write(self, calls: Sequence[CallToWrite]) -> str:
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
        arguments = JsonValue(Node.of(tool).standalone() | {"type": "object"})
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
