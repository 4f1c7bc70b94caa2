"""The process of `thinkroute serve`, from loading the models to the last frame after SIGTERM.

It alone sets what is global: logging, signals, memory and the limit on open files.
"""

import asyncio
import gc
import socket
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from types import FrameType

import anyio
import uvicorn
from msgspec.structs import replace

from thinkroute.router import Store
from thinkroute.router.server import create_app, logs
from thinkroute.router.server.app import App
from thinkroute.router.server.catalog import ServedModel
from thinkroute.router.server.config import Config
from thinkroute.router.server.http.browsers import is_loopback
from thinkroute.router.server.http.connection import MAX_HEADER_BYTES, limited_protocol, watched
from thinkroute.router.server.http.listener import bind, raise_file_limit, url_of
from thinkroute.router.server.loading import model_loader
from thinkroute.router.server.logs import log
from thinkroute.router.server.memory import hide_torch, release_freed_memory
from thinkroute.router.server.tracing import export_spans
from thinkroute.schemas import InvalidOptions

# After the grace period, how long clients have to read their last frames.
FLUSH_SECONDS = 5
# Above the 60 s that load balancers commonly keep an idle connection, so that they close it first.
IDLE_CONNECTION_SECONDS = 75


def run(config: Config) -> None:
    """Serve until SIGTERM or Ctrl-C. What can fail quickly is tried before a model loads."""
    logs.configure(config.log_level)
    if not config.needs_torch:
        hide_torch()
    export_spans()
    store = _store(config.redis) if config.redis else None
    loaders = [model_loader(name, model, config.idle_timeout) for name, model in config.models.items()]
    with bind(config.host, config.port, config.client_timeout) as listener:
        config = _for_address(config, listener)
        models = [load() for load in loaders]
        app = create_app(
            models,
            default_model=config.default_model,
            api_keys=config.named_keys(),
            admin_key=config.admin_key,
            store=store,
            settings=config,
        )
        release_freed_memory()
        raise_file_limit()
        # While a thread renders a prompt, the event loop waits this long for the GIL at every
        # socket. Python's 5 ms, times a few hundred streams, would be a stall of seconds.
        sys.setswitchinterval(0.0001)
        options = {"use_uvloop": find_spec("uvloop") is not None}
        anyio.run(_serve, app, config, models, listener, backend_options=options)
    log.info("stopped")


def _for_address(config: Config, listener: socket.socket) -> Config:
    """The settings for a server that other machines can reach, if this is one."""
    if config.named_keys() or is_loopback(listener.getsockname()[0]):
        return config
    if not config.no_api_key:
        raise InvalidOptions(
            f"Anyone who can reach {url_of(listener)} could use the model. Set --api-key "
            "(THINKROUTE_API_KEY), or --no-api-key (THINKROUTE_NO_API_KEY=1) if something else guards it."
        )
    return replace(config, allowed_host=config.allowed_host or ("*",))


def _store(url: str) -> Store:
    # Only --redis needs the `redis` extra.
    from thinkroute.router.stores.redis import RedisStore

    return RedisStore(url)


async def _serve(app: App, config: Config, models: Sequence[ServedModel], listener: socket.socket) -> None:
    async with app:
        # A full collection would walk all that has been imported, and pause every stream meanwhile.
        gc.freeze()
        # One long conversation makes thousands of short-lived objects. At Python's threshold of 700, the
        # collector would walk them, and the prompt's ids, several times in each request.
        gc.set_threshold(10_000)
        await _DrainingServer(app, config, models).serve([listener])


class _DrainingServer(uvicorn.Server):
    """uvicorn cancels late requests without a last frame, so their streams are ended first."""

    def __init__(self, app: App, config: Config, models: Sequence[ServedModel]) -> None:
        self._app, self._settings, self._models = app, config, models
        self._transports: set[asyncio.Transport] = set()
        self._signalled_twice = False
        options = uvicorn.Config(
            watched(app),
            interface="asgi3",
            http=limited_protocol(config.client_timeout, self._transports),
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        super().__init__(options)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            for served in self._models:
                dialect = served.model.dialect.name
                log.info("listening", url=url_of(listener), model=served.label, dialect=dialect)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler would raise the signal again, before Redis has the last events.
        self._signalled_twice = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("draining", open_streams=self._app.router.open_streams, grace=self._settings.grace)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._cancel_on_second_signal)
            closing = asyncio.create_task(super().shutdown(sockets))
            await self._app.drain(self._settings.grace)
            await asyncio.wait([closing], timeout=FLUSH_SECONDS)
            for transport in list(self._transports):
                transport.abort()
            await closing
            tasks.cancel_scope.cancel()

    async def _cancel_on_second_signal(self) -> None:
        while not self._signalled_twice:
            await anyio.sleep(0.1)
        await self._app.router.cancel_all()
