"""The process of `thinkroute inspect`: the inspector alone, on loopback, behind the server's own guards."""

import socket
from pathlib import Path
from types import FrameType

import uvicorn
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from thinkroute.router.server import logs
from thinkroute.router.server.http.gate import guarded
from thinkroute.router.server.http.listener import bind, url_of
from thinkroute.router.server.http.responses import Subscribers
from thinkroute.router.server.keys import Keys
from thinkroute.router.server.metrics import Metrics
from thinkroute.router.server.routes.inspector import InspectorRoutes
from thinkroute.router.server.settings import Settings


def inspector_app(folder: Path, subscribers: Subscribers) -> ASGIApp:
    settings = Settings()
    table = InspectorRoutes(None, folder, subscribers, settings.keep_alive).table()
    handle = guarded(Router(table, redirect_slashes=False), Keys((), None), Metrics(), settings)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await handle({**scope, "path": "/inspect"} if scope["path"] == "/" else scope, receive, send)

    return app


def run(folder: Path, port: int) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    logs.configure("warning")
    with bind("127.0.0.1", port, Settings().client_timeout) as listener:
        _InspectorServer(folder).run([listener])


class _InspectorServer(uvicorn.Server):
    def __init__(self, folder: Path) -> None:
        self._subscribers = Subscribers()
        app = inspector_app(folder, self._subscribers)
        options = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=2
        )
        super().__init__(options)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            print(f"Open {url_of(listener)}/ in a browser. Ctrl-C stops the inspector.", flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler would raise the signal again, and end with a traceback.
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._subscribers.dismiss()
        await super().shutdown(sockets)
