"""The inspector's routes. Its page is open to all, since it holds no data. What it reads needs the admin."""

from contextlib import aclosing
from importlib.resources import files
from pathlib import Path, PurePath
from time import monotonic

from anyio import to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from thinkroute.router import Router
from thinkroute.router.adapters.sse import dumps, frame
from thinkroute.router.inspector.details import live_detail, recorded_detail
from thinkroute.router.inspector.folder import Folder, in_own_loop
from thinkroute.router.inspector.listing import updates
from thinkroute.router.inspector.prompts import prompt_view
from thinkroute.router.inspector.views import About
from thinkroute.router.server.http.responses import KEEP_ALIVE, Client, StreamingReply, Subscribers, respond
from thinkroute.schemas import StreamNotFound

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class InspectorRoutes:
    """`router` has the live streams, and `folder` the recordings. The gate guards the paths under `api/`."""

    def __init__(
        self, router: Router | None, folder: Path | None, subscribers: Subscribers, keep_alive: float
    ) -> None:
        self._router, self._folder = router, Folder(folder) if folder else None
        self._subscribers, self._keep_alive = subscribers, keep_alive
        page = files("thinkroute.router.inspector").joinpath("page").iterdir()
        self._page = {file.name: file for file in page if PurePath(file.name).suffix in _MEDIA_TYPES}

    def table(self) -> list[Route]:
        return [
            Route("/inspect", self._file),
            Route("/inspect/{name}", self._file),
            Route("/inspect/api/streams", self._streams),
            Route("/inspect/api/stream", self._stream),
            Route("/inspect/api/prompt", self._prompt),
            Route("/inspect/api/recording", self._recording),
        ]

    async def _file(self, request: Request) -> Response:
        if (name := request.path_params.get("name", "index.html")) not in self._page:
            raise HTTPException(404)
        content = await to_thread.run_sync(self._page[name].read_bytes)
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])

    async def _streams(self, request: Request) -> Response:
        return StreamingReply(self._send_updates, self._keep_alive, _HEADERS)

    async def _send_updates(self, client: Client) -> None:
        async def relay() -> bytes:
            counts, wrote = None, monotonic()
            async with aclosing(updates(self._router, self._folder)) as changes:
                async for update in changes:
                    if update.rows or update.removed or counts != (update.unread, update.unlisted):
                        await client.write(frame("update", update))
                    elif monotonic() - wrote >= self._keep_alive:
                        await client.write(KEEP_ALIVE)
                    else:
                        continue
                    counts, wrote = (update.unread, update.unlisted), monotonic()
            return b""

        await client.start_events({})
        folder = str(self._folder.path) if self._folder else None
        await client.write(frame("about", About(live=self._router is not None, folder=folder)))
        await client.end(await self._subscribers.run(relay))

    async def _stream(self, request: Request) -> Response:
        key = _key(request)
        try:
            file = await to_thread.run_sync(self._recordings().file, key)
        except StreamNotFound:
            if self._router is None:
                raise
            return respond(dumps(await live_detail(self._router, key)), _HEADERS)
        return respond(await in_own_loop(lambda: dumps(recorded_detail(key, file))), _HEADERS)

    async def _prompt(self, request: Request) -> Response:
        return respond(dumps(await prompt_view(self._recordings(), _key(request))), _HEADERS)

    async def _recording(self, request: Request) -> Response:
        file = await to_thread.run_sync(self._recordings().file, _key(request))
        name = PurePath(file.path).name.encode(errors="replace").decode()
        return FileResponse(file.path, headers=_HEADERS, media_type="application/jsonl", filename=name)

    def _recordings(self) -> Folder:
        if self._folder is None:
            raise StreamNotFound("This server keeps no recordings. Start it with --record DIR.")
        return self._folder


def _key(request: Request) -> str:
    return request.query_params.get("id", "")
