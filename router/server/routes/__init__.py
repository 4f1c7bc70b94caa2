"""Which path does what. The routes that need only a few lines are written here."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES, Adapter, model_body, models_body
from thinkroute.router.server.catalog import Catalog
from thinkroute.router.server.http.responses import respond
from thinkroute.router.server.metrics import Metrics
from thinkroute.router.server.routes.replies import Replies
from thinkroute.router.server.routes.stored import StoredRoutes


class _AsgiEndpoint:
    """Given a plain function, starlette would wrap its `send`, at a cost for every token."""

    def __init__(self, create: Callable[[Adapter, Request], Awaitable[Response]], adapter: Adapter) -> None:
        self._create = partial(create, adapter)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._create(Request(scope, receive))
        await response(scope, receive, send)


def routes(
    catalog: Catalog, replies: Replies, stored: StoredRoutes, admin: Sequence[Route], metrics: Metrics
) -> Router:
    """`admin` are the routes that exist only with an admin key."""
    started = int(time.time())

    async def health(request: Request) -> Response:
        # Neither Redis nor the upstream is asked: their outage would fail every replica's probe at once.
        return respond(b'{"status":"ok"}')

    async def models(request: Request) -> Response:
        return respond(models_body(catalog.names(), started))

    async def model(request: Request) -> Response:
        # A name is found if a request could use it, so with one model or a default every name is.
        name = request.path_params["name"]
        if name not in catalog.names():
            name = name.strip("/")
        served = catalog.find(name)
        return respond(model_body(served.answers_as(name), started))

    async def scrape(request: Request) -> Response:
        key = None if request.state.admin else request.state.caller
        return Response(metrics.exposition(key), media_type=CONTENT_TYPE_LATEST)

    table = [
        Route("/v1/messages", _AsgiEndpoint(replies.create, MESSAGES), methods=["POST"]),
        Route("/v1/responses", _AsgiEndpoint(replies.create, RESPONSES), methods=["POST"]),
        Route("/v1/chat/completions", _AsgiEndpoint(replies.create, CHAT), methods=["POST"]),
        Route("/v1/messages/render", partial(replies.render, MESSAGES), methods=["POST"]),
        Route("/v1/responses/render", partial(replies.render, RESPONSES), methods=["POST"]),
        Route("/v1/chat/completions/render", partial(replies.render, CHAT), methods=["POST"]),
        Route("/v1/messages/count_tokens", partial(replies.count, MESSAGES), methods=["POST"]),
        Route("/v1/responses/input_tokens", partial(replies.count, RESPONSES), methods=["POST"]),
        Route("/v1/responses/{id}", stored.response, methods=["GET", "DELETE"]),
        Route("/v1/responses/{id}/cancel", stored.cancel, methods=["POST"]),
        Route("/v1/responses/{id}/input_items", stored.input_items),
        Route("/v1/streams/{id}/events", stored.events),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", scrape),
        *admin,
    ]
    # A redirect is built from the Host header, and behind a proxy points to the wrong place.
    return Router(table, redirect_slashes=False)
