"""What all call grammars share: the block around the calls, names, and how a call ends."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars.json_scan import read_value, swallow
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import dialect
from thinkroute.schemas.dialect import NO_MARKERS, Markers

MAX_NAME = 256

Spec = TypeVar("Spec", bound=dialect.Calls)


def nameable(word: str) -> bool:
    """Whether a name can go on with this word's last character (rule 17)."""
    return word[-1] != "<" and not word[-1].isspace()


class CallReader:
    """Reads the pieces of a call into `Calls`.

    The reader records throughout. Whatever is read but not settled goes back to the machine as
    text, which is how an opener stays provisional (rule 17).
    """

    def __init__(self, reader: Reader, calls: Calls, stops: tuple[str, ...]) -> None:
        self.reader, self.calls = reader, calls
        self.stops = stops
        """Markers that end broken arguments, so that a bad call doesn't harm the next (rule 19)."""
        self.inside = False
        """A block has had a call, and hasn't closed."""

    def name(self, *ends: str, declared: bool = False, limit: int = MAX_NAME) -> Reading[str]:
        """Read a name. With `declared`, stop at the first character that no tool's name has there."""

        def begins_a_tool(word: str) -> bool:
            return nameable(word) and any(name.startswith(word) for name in self.calls.tools)

        return (yield from self.reader.word(limit, *ends, allowed=begins_a_tool if declared else nameable))

    def name_ends(self, *ends: str) -> Reading[bool]:
        """Whether one of `ends` follows the name, whitespace aside. It is left unread."""
        reader = self.reader
        while not (yield from reader.peek(*ends)):
            if not (yield from reader.next_char()).isspace():
                return False
            reader.take()
        return True

    def start(self, name: str, call_id: str = "", *, bare: bool = False) -> bool:
        """Begin the call, unless its opener turns out to be text."""
        if not 0 < len(name) <= MAX_NAME or (bare and name not in self.calls.tools):
            return False
        self.inside = True
        self.calls.start(name, call_id)
        self.reader.settle()
        return True

    def end(self, closed: bool) -> None:
        self.calls.end(closed=closed, cut=self.reader.cut)
        self.reader.settle()

    def abandon(self, brackets: Markers = NO_MARKERS, read: str = "") -> Reading[None]:
        """End a call that has gone wrong. The rest of it, `read` included, stays in its arguments."""
        self.calls.write(read)
        # What follows a broken draft is more likely the model's thinking going on.
        if self.calls.held is None and not self.reader.cut:
            yield from swallow(self.reader, self.calls.write, self.stops, brackets)
        self.end(closed=False)

    def json_arguments(self) -> Reading[None]:
        """Read arguments that are a JSON text of their own, and end the call."""
        reader = self.reader
        yield from reader.spaces()
        first = yield from reader.peek("{", '"', *self.stops)
        if first in ("{", '"'):
            self.end((yield from read_value(reader, self.calls.write, self.stops)))
        elif first or (reader.exhausted and not reader.cut):
            self.calls.write("{}")  # rule 22
            self.end(closed=True)
        else:
            yield from self.abandon()


class Grammar(CallReader, ABC, Generic[Spec]):
    """A block of calls: `open [ inner call closer separator inner call closer ] close`."""

    inner = ""
    """Opens each call."""
    bare = ""
    """May open a call although the block's opener is missing (rule 22)."""
    closers: tuple[str, ...] = ()
    """Framing that may follow a call."""
    call_close = ""
    """The one among them that is a marker, and so is framing even after stray text."""
    array = False
    repeats = True
    """Another call may follow in the same block."""

    def __init__(self, spec: Spec, reader: Reader, calls: Calls, stops: tuple[str, ...]) -> None:
        super().__init__(reader, calls, (spec.block.open, spec.block.close, *stops))
        self.spec: Spec = spec
        self.configure()

    @abstractmethod
    def configure(self) -> None:
        """Set the attributes above from the spec."""

    @abstractmethod
    def call(self, *, bare: bool) -> Reading[bool]:
        """Read one call, from after its inner opener. False if there turns out to be none."""

    def block(self, opener: str) -> Reading[None]:
        """Read calls for as long as they come. `opener` has been read."""
        reader, block = self.reader, self.spec.block
        bare = opener != block.open and not self.inside
        if opener == block.open:
            if self.array and not (yield from reader.skip("[")):
                return
            if self.inner and not (yield from reader.skip(self.inner)):
                return
        last = block.close or "]" * self.array
        between = (*self.closers, *((",", "]") if self.array else ()), last)
        while (yield from self.call(bare=bare)):
            while self.inside and (marker := (yield from reader.skip(*between))):
                reader.settle()
                self.inside = marker != last
            if not (self.inside and self.repeats) or (
                self.inner and not (yield from reader.match(self.inner))
            ):
                break
        self.inside &= bool(block.close)
