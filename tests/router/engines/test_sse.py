import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinkroute.router.engines.upstream import sse
from thinkroute.router.engines.upstream.sse import EventReader
from thinkroute.schemas import EngineError

BOM = "\ufeff".encode()


def read(*pieces):
    reader = EventReader()
    return [event for piece in pieces for event in reader.feed(piece)]


@pytest.mark.parametrize(
    ("stream", "events"),
    [
        (BOM + b"data: a\n\n", [b"a"]),
        (BOM + BOM + b"data: a\n\ndata: b\n\n", [b"b"]),
        (b"data: a\ndata:\ndata:  b\n\n", [b"a\n\n b"]),
        (b"data:a\r\rdata: b\r\n\r\ndata: c\n\r", [b"a", b"b", b"c"]),
        (b": ping\n\nevent: x\nid: 1\nretry: 5\n\nevent: y\ndata: a\n\n", [b"a"]),
        (b"data\n\ndata : a\n\nDATA: b\n\n", [b""]),
        ("data: a\u2028\x0b\x0c\x85b\n\n".encode(), ["a\u2028\x0b\x0c\x85b".encode()]),
        (b"data: a\n\ndata: cut\n", [b"a"]),
    ],
)
def test_the_standards_cases_whole_and_by_byte(stream, events):
    assert read(stream) == read(*(bytes([byte]) for byte in stream)) == events


def by_the_standard(stream):
    events, data = [], []
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(BOM))[:-1]:
        if not line:
            events += [b"\n".join(data)] if data else []
            data = []
        elif found := re.fullmatch(rb"data(?:: ?(.*))?", line):
            data.append(found[1] or b"")
    return events


PIECES = [b"data: x\n\n", b"data: y\r\n\n", b"data: ", b"data", b":", b"\n", b"\r", b"\n\n", b"z", b"", BOM]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=3).map(b"".join), max_size=12))
def test_any_pieces_read_as_the_standard_reads_their_whole(pieces):
    assert read(*pieces) == by_the_standard(b"".join(pieces))


@pytest.mark.parametrize("piece", [b"x" * 30, b"data: " + b"x" * 30 + b"\n"])
def test_an_endless_event_is_refused(monkeypatch, piece):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 100)
    read(*[piece + b"\n\n"] * 10)  # the limit is for one event, not for the stream
    with pytest.raises(EngineError, match="event of over"):
        read(*[piece] * 10)
