"""A whole FastAPI app with an engine of its own: uvicorn examples.fastapi_app:app

It serves the three APIs from one router, and lets anyone who has a reply's id follow its events. Needs
fastapi and uvicorn. To serve a real model, replace `generate`.
"""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import msgspec
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

import thinkroute
from thinkroute import Options, Router, Stream, ThinkrouteError
from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES, Adapter, Writer


async def generate(request: thinkroute.Request) -> AsyncIterator[str]:
    """The engine: a request in, the model's raw text out. This one thinks, and then echoes the question.

    It is closed when its stream ends for any reason, so a real one aborts its job in a `finally`.
    """
    words = [f" {word}" for word in request.messages[-1].content.split()]
    for token in ["<think>", "An echo", " will do.", "</think>", "You said:", *words]:
        await anyio.sleep(0.005)
        yield token


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with Router() as app.state.router:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/v1/messages")
async def messages(http: Request) -> Response:
    return await reply(MESSAGES, http)


@app.post("/v1/responses")
async def responses(http: Request) -> Response:
    return await reply(RESPONSES, http)


@app.post("/v1/chat/completions")
async def chat(http: Request) -> Response:
    return await reply(CHAT, http)


@app.get("/streams/{id}")
async def follow(id: str) -> Response:
    """A second subscriber, which gets every event from the first, as JSON lines."""
    router: Router = app.state.router
    if await router.status(id) is None:
        raise HTTPException(404, "No stream has this id.")
    lines = (msgspec.json.encode(event) + b"\n" async for event in router.subscribe(id))
    return StreamingResponse(lines, media_type="application/jsonl")


async def reply(adapter: Adapter, http: Request) -> Response:
    try:
        exchange = adapter.read(await http.body())
        request = exchange.request
        stream = await app.state.router.open(
            "qwen3",
            id=adapter.id_prefix + secrets.token_hex(16),
            source=generate(request),
            tools=request.tools,
            options=Options(stream_reasoning=request.stream),
            max_tokens=request.sampling.max_tokens,
            stop=request.stop,
            input_tokens=0,  # With a real engine, pass the rendered prompt as prompt=, and its length here.
        )
    except ThinkrouteError as error:
        status, body = adapter.error(error)
        return Response(body, status, media_type="application/json")

    writer = adapter.writer(exchange.style, id=stream.id, created=int(time.time()))
    if request.stream:
        return StreamingResponse(frames(stream, writer), media_type="text/event-stream")
    async with stream:
        status, body = writer.whole([event async for event in stream.events()])
    return Response(body, status, media_type="application/json")


async def frames(stream: Stream, writer: Writer) -> AsyncIterator[bytes]:
    # Leaving this block cancels the stream, which stops the engine when a client disconnects.
    async with stream:
        yield writer.start()
        async for batch in stream.events().batches(keepalive=15):
            yield b"".join(map(writer.feed, batch)) if batch else writer.keep_alive()
