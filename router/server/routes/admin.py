"""The routes that show everyone's streams. The gate lets only the admin key reach them."""

from contextlib import aclosing
from functools import partial
from typing import get_args

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from thinkroute.router import Router
from thinkroute.router.adapters.sse import dumps, frame
from thinkroute.router.limits import checked_labels
from thinkroute.router.server.http.responses import KEEP_ALIVE, Client, StreamingReply, Subscribers, respond
from thinkroute.schemas import Event, InvalidOptions, InvalidRequest

_EVENT_TYPES = {kind.__struct_config__.tag: kind for kind in get_args(Event)}


class AdminRoutes:
    def __init__(self, router: Router, subscribers: Subscribers, keep_alive: float) -> None:
        self._router, self._subscribers, self._keep_alive = router, subscribers, keep_alive

    def table(self) -> list[Route]:
        return [Route("/v1/streams", self.streams), Route("/v1/events", self.events)]

    async def streams(self, request: Request) -> Response:
        """This replica's open streams."""
        _check_admin(request)
        wanted = _labels(request).items()
        data = [
            {
                "id": stream.id,
                "labels": dict(stream.labels),
                "phase": stream.phase,
                "output_tokens": stream.output_tokens,
                "reasoning_tokens": stream.reasoning_tokens,
            }
            for stream in self._router.streams()
            if wanted <= stream.labels.items()
        ]
        return respond(dumps({"object": "list", "data": data}))

    async def events(self, request: Request) -> Response:
        """Every event of every open and later stream that passes the filters."""
        _check_admin(request)
        return StreamingReply(partial(self._watch, _types(request), _labels(request)), self._keep_alive)

    async def _watch(self, types: tuple[type[Event], ...], labels: dict[str, str], client: Client) -> None:
        async def relay() -> bytes:
            async with aclosing(watch.batches(keepalive=self._keep_alive)) as batches:
                async for batch in batches:
                    frames = b"".join(frame(envelope.event.type, envelope) for envelope in batch)
                    await client.write(frames or KEEP_ALIVE)
            return b""

        # The watch comes first, so that a client that has the headers misses no later stream.
        async with aclosing(self._router.watch(types=types or None, labels=labels)) as watch:
            await client.start_events({})
            await client.write(KEEP_ALIVE)
            await client.end(await self._subscribers.run(relay))


def _check_admin(request: Request) -> None:
    # The gate has checked the exact path. Some releases of starlette also route it with a newline after it.
    if not request.state.admin:
        raise HTTPException(404)


def _types(request: Request) -> tuple[type[Event], ...]:
    names = [name for value in request.query_params.getlist("type") for name in value.split(",")]
    if not all(name in _EVENT_TYPES for name in names):
        raise InvalidRequest(f"type must be one of: {', '.join(_EVENT_TYPES)}.", param="type")
    return tuple(_EVENT_TYPES[name] for name in names)


def _labels(request: Request) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in request.query_params.getlist("label"):
        name, colon, value = text.partition(":")
        if not (name and colon) or labels.setdefault(name, value) != value:
            raise InvalidRequest("label must be NAME:VALUE, with one value for each name.", param="label")
    try:
        return checked_labels(labels)
    except InvalidOptions as error:
        raise InvalidRequest(str(error), param="label") from None
