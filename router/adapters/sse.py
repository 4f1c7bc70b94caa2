"""Writes JSON and Server-Sent Events. No text of a client or a model can end a line, and so forge a frame."""

import json
from collections.abc import Iterator

import msgspec

_encode = msgspec.json.Encoder().encode


def dumps(value: object) -> bytes:
    """`value` as one line of JSON."""
    try:
        data = _encode(value)
    except UnicodeEncodeError:
        # Half a surrogate pair has no UTF-8, and strict clients refuse its escape too.
        data = json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")
    if data.isascii():
        return data
    # SSE ends a line only at CR and LF, which JSON escapes, but a client that
    # reads with `splitlines`, as httpx's `iter_lines` does, ends one at these too.
    return (
        data.replace(b"\xc2\x85", rb"\u0085")
        .replace(b"\xe2\x80\xa8", rb"\u2028")
        .replace(b"\xe2\x80\xa9", rb"\u2029")
    )


def frame(name: str | None, value: object, *, id: int | None = None) -> bytes:
    """One event. `name` must be ours, never a client's or a model's."""
    head = b"" if id is None else b"id: %d\n" % id
    if name is not None:
        head += b"event: %b\n" % name.encode()
    return b"%bdata: %b\n\n" % (head, dumps(value))


def event(name: str, /, **fields: object) -> bytes:
    """An event whose data repeats its name as `type`."""
    return frame(name, {"type": name, **fields})


def payloads(frames: bytes) -> Iterator[bytes]:
    """The JSON objects in frames that this module wrote."""
    return (line[6:] for line in frames.split(b"\n") if line.startswith(b"data: {"))
