"""A scripted /v1/chat/completions server, and short ways to write its chunks."""

import asyncio
import base64
import struct
import zlib

from aiohttp import web

from tests.support.upstream import Upstream, frame

STALL = object()
"""In a script: send nothing more, and keep the connection open."""


def delta(finish=None, **fields):
    choice = {"index": 0, "delta": fields, "finish_reason": finish}
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def call(index=0, id=None, name=None, arguments=None):
    return delta(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


def usage(prompt, completion):
    return delta() | {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


def says(*pieces, finish="stop"):
    return [*(delta(content=piece) for piece in pieces), delta(finish)]


def png(red, green, blue, size=64):
    """A data URL of a square of one colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = (b"\0" + bytes([red, green, blue]) * size) * size
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0))
    image = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(image).decode()


class ChatUpstream(Upstream):
    """A scripted reply is a list of chunks, or a refusal as (status, message)."""

    route = "/v1/chat/completions"

    def __init__(self, **settings):
        super().__init__(**settings)
        self.script(says("Hello."))

    async def _complete(self, request):
        self._check_key(request)
        self.requests.append(body := await request.json())
        self.headers.append(dict(request.headers))
        reply = self.respond(body)
        if isinstance(reply, tuple):
            return web.json_response({"error": {"message": reply[1]}}, status=reply[0])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.active += 1
        try:
            for chunk in reply:
                await (asyncio.Event().wait() if chunk is STALL else response.write(frame(chunk)))
            await response.write_eof(b"data: [DONE]\n\n")
        finally:
            self.active -= 1
        return response
