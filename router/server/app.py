"""The ASGI app: it owns the router, the models and the stored responses for as long as it runs.

It leaves the process alone. Logging, signals and the socket are `process.py`'s, or the host's.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Self

import anyio
from starlette import routing
from starlette.types import ASGIApp, Receive, Scope, Send

from thinkroute.router import Router, Store
from thinkroute.router.server.catalog import Catalog
from thinkroute.router.server.http.errors import HttpError
from thinkroute.router.server.http.gate import guarded
from thinkroute.router.server.http.intake import Intake
from thinkroute.router.server.http.responses import Subscribers
from thinkroute.router.server.keys import Keys
from thinkroute.router.server.metrics import Metrics
from thinkroute.router.server.routes import routes
from thinkroute.router.server.routes.admin import AdminRoutes
from thinkroute.router.server.routes.inspector import InspectorRoutes
from thinkroute.router.server.routes.replies import Replies
from thinkroute.router.server.routes.stored import StoredRoutes
from thinkroute.router.server.settings import ReplyStep, Settings
from thinkroute.router.server.storage.responses import StoredResponses
from thinkroute.router.server.streams import StreamOpener


class App:
    """`create_app` makes it. It runs once: by the ASGI lifespan protocol, or inside `async with`."""

    def __init__(
        self, catalog: Catalog, keys: Keys, settings: Settings, store: Store | None, step: ReplyStep | None
    ) -> None:
        self.router = Router(
            store=store,
            max_streams=settings.max_streams,
            max_stream_bytes=settings.max_stream_bytes,
            idle_timeout=settings.idle_timeout,
            retention=settings.retention,
            max_retained_bytes=settings.max_retained_bytes,
            max_watch_bytes=settings.max_watch_bytes,
        )
        """Holds the stream of every reply, for the host to watch, subscribe to or cancel."""
        self._catalog, self._keys, self._settings, self._step = catalog, keys, settings, step
        self._metrics = Metrics()
        self._intake = Intake(settings)
        self._routes: ASGIApp | None = None
        self._subscribers = Subscribers()
        self._handle = guarded(self._route, keys, self._metrics, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await routing.Router(lifespan=self.lifespan)(scope, receive, send)
        else:
            await self._handle(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """For the `lifespan=` of a FastAPI or Starlette host, which doesn't start the apps that it mounts."""
        async with self:
            yield

    async def __aenter__(self) -> Self:
        self._running = self._run()
        await self._running.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # The host's exception isn't passed in, since our task groups would wrap it in an ExceptionGroup.
        await self._running.__aexit__(None, None, None)

    async def drain(self, grace: float) -> None:
        """Refuse new replies, give open ones `grace` seconds, cancel the rest, and end all subscriptions."""
        await self.router.drain(grace)
        # Whoever follows one of our streams gets its last event in this moment. The rest must reconnect.
        await anyio.sleep(0.25)
        self._subscribers.dismiss()

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._routes is None:
            raise HttpError(
                503, "This app isn't running. Its host must use app.lifespan, or `async with app`."
            )
        await self._routes(scope, receive, send)

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        settings, router, metrics = self._settings, self.router, self._metrics
        if settings.record:
            settings.record.mkdir(mode=0o700, parents=True, exist_ok=True)
        async with AsyncExitStack() as stack:
            for served in self._catalog:
                await stack.enter_async_context(served.model)
            self._catalog.check()
            await stack.enter_async_context(router)
            stored = StoredResponses(
                router, max_bytes=settings.max_stored_bytes, seconds=settings.stored_seconds
            )
            opener = StreamOpener(settings, router, stored, metrics, self._step)
            await stack.enter_async_context(opener.running())

            metrics.start_series([served.label for served in self._catalog], self._keys.names)
            for served in self._catalog:
                metrics.watch_upstreams(served.label, served.model.engine)
            metrics.gauge("open_streams", "Streams that this replica runs now.", lambda: router.open_streams)
            metrics.gauge("stored_bytes", "Memory that stored responses take.", lambda: stored.memory_bytes)
            metrics.gauge("tasks", "Tasks on the event loop.", lambda: len(asyncio.all_tasks()))

            admin = []
            if self._keys.has_admin:
                admin += AdminRoutes(router, self._subscribers, settings.keep_alive).table()
                admin += InspectorRoutes(
                    router, settings.record, self._subscribers, settings.keep_alive
                ).table()
            self._routes = routes(
                self._catalog,
                Replies(self._intake, self._catalog, stored, opener, settings),
                StoredRoutes(router, stored, settings.keep_alive, self._subscribers),
                admin,
                metrics,
            )
            try:
                yield
            finally:
                self._routes = None
