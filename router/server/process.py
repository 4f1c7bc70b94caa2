"""The server process, from loading the model to the last frame after SIGTERM."""

import asyncio
import gc
import socket
import sys
from importlib.util import find_spec
from ipaddress import ip_address
from types import FrameType

import anyio
import uvicorn

from thinkroute.actors import get_dialect
from thinkroute.router import Router, Store
from thinkroute.router.engines import EmbeddedEngine, Engine, Model, UpstreamEngine
from thinkroute.router.server import logs
from thinkroute.router.server.gate import Gate
from thinkroute.router.server.listener import bind, raise_file_limit, url_of
from thinkroute.router.server.logs import log
from thinkroute.router.server.metrics import Metrics
from thinkroute.router.server.replies import Replies
from thinkroute.router.server.routes import routes
from thinkroute.router.server.routes.stored import Lookups
from thinkroute.router.server.settings import Settings
from thinkroute.router.server.storage.shelf import Shelf
from thinkroute.router.server.storage.stored import Stored
from thinkroute.schemas import InvalidOptions, UnknownDialect

# After the grace period, how long clients have to read their last frames.
FLUSH_SECONDS = 5
# Above the 60 s that load balancers commonly keep an idle connection, so that they close it first.
IDLE_CONNECTION_SECONDS = 75


def run(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C. What can fail quickly is tried before the model loads."""
    logs.configure(settings.log_level)
    metrics = Metrics()
    router = Router(
        store=_store(settings.redis) if settings.redis else None,
        max_streams=settings.max_streams,
        max_stream_bytes=settings.max_stream_bytes,
        idle_timeout=settings.idle_timeout,
        retention=settings.retention,
        max_retained_bytes=settings.max_retained_bytes,
        on_end=metrics.stream_ended,
    )
    engine = _engine(settings)
    if settings.record:
        settings.record.mkdir(mode=0o700, parents=True, exist_ok=True)
    with bind(settings.host, settings.port, settings.client_timeout) as listener:
        model = _load(settings, engine)
        raise_file_limit()
        # While a thread renders a prompt, the event loop waits this long for the GIL at every
        # socket. Python's 5 ms, times a few hundred streams, would be a stall of seconds.
        sys.setswitchinterval(0.0001)
        options = {"use_uvloop": find_spec("uvloop") is not None}
        anyio.run(_serve, settings, listener, router, model, metrics, backend_options=options)


def _store(url: str) -> Store:
    # Only --redis needs the `redis` extra.
    from thinkroute.router.stores.redis import RedisStore

    return RedisStore(url)


def _engine(settings: Settings) -> Engine:
    if not settings.upstream:
        return EmbeddedEngine(settings.model)
    return UpstreamEngine(
        settings.upstream,
        model=settings.upstream_model,
        api_key=settings.upstream_api_key,
        timeout=settings.idle_timeout,
    )


def _load(settings: Settings, engine: Engine) -> Model:
    if settings.dialect:
        get_dialect(settings.dialect)
    try:
        template = settings.chat_template and settings.chat_template.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidOptions(f"{settings.chat_template} isn't UTF-8 text.") from None
    logs.adopt_transformers()
    log.info("loading", model=settings.model)
    try:
        return Model.load(
            settings.model,
            engine,
            dialect=settings.dialect,
            context_length=settings.context_length,
            thinking_budget=settings.thinking_budget,
            chat_template=template,
        )
    except UnknownDialect as error:
        raise UnknownDialect(
            f"{error} Name one with --dialect. For a model that neither thinks nor calls tools, "
            "use --dialect plain."
        ) from None


async def _serve(
    settings: Settings, listener: socket.socket, router: Router, model: Model, metrics: Metrics
) -> None:
    async with model, router, anyio.create_task_group() as chores:
        shelf = Shelf(
            chores, router.store, max_bytes=settings.max_stored_bytes, seconds=settings.stored_seconds
        )
        stored = Stored(shelf, router)
        metrics.gauge("open_streams", "Streams that this replica runs now.", lambda: router.open_streams)
        metrics.gauge("stored_bytes", "Memory that stored responses take.", lambda: shelf.bytes)
        metrics.gauge("tasks", "Tasks on the event loop.", lambda: len(asyncio.all_tasks()))
        async with anyio.create_task_group() as keepers:
            lookups = Lookups(router, stored, settings.keep_alive)
            app = routes(model.name, Replies(settings, router, model, stored, keepers), lookups, metrics)
            # A full collection would walk all of transformers, and pause every stream meanwhile.
            gc.freeze()
            await _Server(Gate(app, settings.api_key, metrics), settings, router, model, lookups).serve(
                [listener]
            )
        await shelf.mirrored()
        chores.cancel_scope.cancel()
    log.info("stopped")


class _Server(uvicorn.Server):
    """uvicorn cancels late requests without a last frame, so their streams are ended first."""

    def __init__(self, app: Gate, settings: Settings, router: Router, model: Model, lookups: Lookups) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        super().__init__(config)
        self._settings, self._router, self._model, self._lookups = settings, router, model, lookups
        self._hurry = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            log.info(
                "listening", url=url_of(listener), model=self._model.name, dialect=self._model.dialect.name
            )
            if not (self._settings.api_key or ip_address(listener.getsockname()[0]).is_loopback):
                log.warning("anyone who can reach this address can use the model: set --api-key")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler would raise the signal again, before Redis has the last events.
        self._hurry = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("draining", open_streams=self._router.open_streams, grace=self._settings.grace)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._cancel_on_second_signal)
            closing = asyncio.create_task(super().shutdown(sockets))
            await self._router.drain(self._settings.grace)
            # Local streams have all ended, so whoever is left after a moment follows a remote one.
            await asyncio.wait([closing], timeout=1)
            self._lookups.dismiss()
            await asyncio.wait([closing], timeout=FLUSH_SECONDS - 1)
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await closing
            tasks.cancel_scope.cancel()

    async def _cancel_on_second_signal(self) -> None:
        while not self._hurry:
            await anyio.sleep(0.1)
        await self._router.cancel_all()
