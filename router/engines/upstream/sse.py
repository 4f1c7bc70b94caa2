"""Reads server-sent events as the HTML standard defines them. It does no I/O.

Both upstream protocols put everything in an event's data, so its type, id and retry time are passed over.
"""

from codecs import BOM_UTF8
from collections.abc import Sequence

from thinkroute.schemas import EngineError

# A reply's first event repeats the prompt's ids, at up to seven bytes each.
MAX_EVENT_BYTES = 32 << 20


class EventReader:
    """Takes a stream's bytes in pieces of any size, and gives the data of each event that they complete."""

    __slots__ = ("_after_return", "_data", "_first_line", "_line", "_size")

    def __init__(self) -> None:
        self._line = bytearray()  # the start of a line whose end hasn't come
        self._data: list[bytes] = []  # the data lines of the event that is being read
        self._size = 0  # of those lines
        self._first_line = True
        self._after_return = False  # the last byte was a CR, so an LF that follows belongs to it

    def feed(self, piece: bytes) -> Sequence[bytes]:
        """The events that are whole now. One that the stream never ends is never given.

        Raises:
            EngineError: an event is longer than `MAX_EVENT_BYTES`.
        """
        if not piece:
            return ()
        if self._after_return:
            piece = piece.removeprefix(b"\n")
        self._after_return = piece.endswith(b"\r")
        lines = piece.splitlines()
        unfinished = lines.pop() if lines and not piece.endswith((b"\n", b"\r")) else b""
        if lines:
            if self._line:
                lines[0] = bytes(self._line) + lines[0]
                self._line.clear()
            if self._first_line:
                lines[0], self._first_line = lines[0].removeprefix(BOM_UTF8), False
        self._line += unfinished
        events = self._read_lines(lines)
        if self._size + len(self._line) > MAX_EVENT_BYTES:
            raise EngineError(f"The upstream engine sent an event of over {MAX_EVENT_BYTES >> 20} MiB.")
        return events

    def _read_lines(self, lines: list[bytes]) -> list[bytes]:
        events, data = [], self._data
        for line in lines:
            if line:
                name, _, value = line.partition(b":")
                if name == b"data":
                    data.append(value.removeprefix(b" "))
                    self._size += len(line)
            elif data:
                events.append(b"\n".join(data))
                data.clear()
                self._size = 0
        return events


class LineReader(EventReader):
    """The same for JSON lines, where each line is an event."""

    __slots__ = ()

    def _read_lines(self, lines: list[bytes]) -> list[bytes]:
        return [line for line in lines if line]
