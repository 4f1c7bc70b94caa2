"""Expanding a compressed request body, with a bound on the memory and the time that it can take."""

import sys
import zlib
from collections.abc import Callable
from typing import Protocol

from thinkroute.router.server.http.errors import HttpError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A body may be several compressed streams in a row. Each costs a new decompressor, even if it is empty.
MAX_FRAMES = 1024
_SLICE_BYTES = 64 * 1024


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


ENCODINGS: dict[str, Callable[[], _Decompressor]] = {
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "x-gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


def expand(body: bytes, encoding: str, limit: int) -> bytes:
    """What `body` expands to, but no more than `limit` bytes of it. Blocks.

    Raises:
        HttpError: it isn't data of that encoding, is cut short or has too many frames.
    """
    decompressor, frames = ENCODINGS[encoding](), 1
    pieces, room = [], limit
    for start in range(0, len(body), _SLICE_BYTES):
        data = body[start : start + _SLICE_BYTES]
        while data and room:
            if decompressor.eof:
                decompressor, frames = ENCODINGS[encoding](), frames + 1
                if frames > MAX_FRAMES:
                    raise HttpError(413, f"The body has more than {MAX_FRAMES} {encoding} frames.")
            try:
                pieces.append(decompressor.decompress(data, max_length=room))
            except (zlib.error, zstd.ZstdError):
                raise HttpError(400, f"The body isn't valid {encoding}, as Content-Encoding says.") from None
            room -= len(pieces[-1])
            data = decompressor.unused_data
    if room and not decompressor.eof:
        raise HttpError(400, f"The body ends in the middle of its {encoding} data.")
    return b"".join(pieces)
