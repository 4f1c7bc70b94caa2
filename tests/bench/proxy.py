"""The server benchmark's baseline: bytes in, the same bytes out, on starlette, uvicorn and aiohttp."""

import socket
import sys
from contextlib import asynccontextmanager

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route


def main(upstream):
    @asynccontextmanager
    async def lifespan(app):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            yield {"session": session}

    async def forward(request):
        body = await request.body()

        async def chunks():
            async with request.state.session.post(f"{upstream}/completions", data=body) as response:
                async for chunk in response.content.iter_any():
                    yield chunk

        return StreamingResponse(chunks(), media_type="text/event-stream")

    app = Starlette(routes=[Route("/v1/completions", forward, methods=["POST"])], lifespan=lifespan)
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False)).run([listener])


if __name__ == "__main__":
    main(sys.argv[1])
