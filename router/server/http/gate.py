"""What every request passes first: a request id, CORS, its key or else its origin, and the error handler.

The routes find what was learned in `request.state`: `request_id`, `caller` (the API key's name, or
empty on a server without keys) and `admin`.
"""

import re
import secrets
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from thinkroute.actors.log import log_failure
from thinkroute.router.server.http.browsers import BrowserGuard
from thinkroute.router.server.http.errors import HttpError, error_response, log_refusal
from thinkroute.router.server.http.paths import canonical, path_as_sent
from thinkroute.router.server.http.responses import IGNORED_FIELDS, STREAM_ID, TEMPLATE_FALLBACKS
from thinkroute.router.server.keys import Keys
from thinkroute.router.server.metrics import Metrics
from thinkroute.router.server.settings import Settings
from thinkroute.schemas import ThinkrouteError

# OpenAI's SDKs read the first, and Anthropic's the second.
_REQUEST_ID_HEADERS = ("x-request-id", "request-id")
_USABLE_REQUEST_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)

_ADMIN_ONLY = re.compile(r"/v1/events|/v1/streams|/inspect/api/.*", re.DOTALL)
# A browser can't send a key when it opens a page, and the inspector's files hold no data.
_OPEN = re.compile(r"/health|/inspect(/[^/]*)?")
# The admin key reads streams and metrics. It doesn't run the model.
_ADMIN_TOO = ("/v1/streams/", "/metrics")
_PREFLIGHT_REFUSED = HttpError(400, "The Origin isn't a --cors-origin, or the method isn't allowed.")


def guarded(routes: ASGIApp, keys: Keys, metrics: Metrics, settings: Settings) -> ASGIApp:
    """The routes behind all of the guards."""
    browsers = BrowserGuard(settings.cors_origin, settings.allowed_host)
    app: ASGIApp = _Gate(routes, keys, metrics, browsers)
    if browsers.origins:
        # This is outside the gate, because a browser sends its preflight request without a key.
        app = CORSMiddleware(
            app,
            allow_origins=browsers.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[
                *_REQUEST_ID_HEADERS,
                STREAM_ID,
                IGNORED_FIELDS,
                TEMPLATE_FALLBACKS,
                "retry-after",
            ],
        )
    return _RequestIds(app)


class _RequestIds:
    """Gives every reply an id. One that a proxy or the client has chosen is kept, so that logs join up."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        id = Headers(scope=scope).get("x-request-id", "")
        if not _USABLE_REQUEST_ID.fullmatch(id):
            id = "req_" + secrets.token_hex(16)
        headers = [(name.encode(), id.encode()) for name in _REQUEST_ID_HEADERS]
        state = {**scope.get("state", {}), "request_id": id, "replying": False}

        # This runs for every token, so it is a plain function and adds no coroutine.
        def send_with_id(message: Message) -> Awaitable[None]:
            if "status" in message:
                state["replying"] = True
                # The CORS layer answers a preflight request by itself, before the gate would log it.
                if message["status"] == 400 and scope.get("method") == "OPTIONS":
                    log_refusal(_PREFLIGHT_REFUSED, 400, path_as_sent(scope), {**scope, "state": state})
                message = {**message, "headers": [*message.get("headers", ()), *headers]}
            return send(message)

        await self._app({**scope, "state": state}, receive, send_with_id)


class _Gate:
    def __init__(self, routes: ASGIApp, keys: Keys, metrics: Metrics, browsers: BrowserGuard) -> None:
        self._routes, self._keys, self._metrics, self._browsers = routes, keys, metrics, browsers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and "websocket.http.response" not in scope.get("extensions", {}):
            # This host can't answer an upgrade with a status of our choice.
            return await send({"type": "websocket.close"})
        # With this set, starlette's router raises its 404 and 405, and doesn't answer them in plain text.
        scope["app"] = self
        path = canonical(path_as_sent(scope))
        headers = Headers(scope=scope)
        try:
            if not self._keys.required:
                self._browsers.check(scope, headers)
            scope["state"]["caller"], scope["state"]["admin"] = self._identify(path, headers)
            if headers.get("upgrade", "").lower() == "websocket":
                # Codex tries a WebSocket first, and falls back at once only on this status.
                raise HttpError(426, "This server has no WebSocket transport. Send the request over HTTP.")
            # The routes get the very path that was checked, so no other spelling can get round a check.
            await self._routes({**scope, "path": scope.get("root_path", "") + path}, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, ThinkrouteError | HTTPException):
                log_failure("request failed", error, request_id=scope["state"]["request_id"])
            response = error_response(error, path, scope)
            self._metrics.request_failed(response.status_code)
            log_refusal(error, response.status_code, path, scope)
            # A reply that has begun can't become an error. Left unfinished, its connection is closed.
            if not scope["state"]["replying"]:
                await response(scope, receive, send)

    def _identify(self, path: str, headers: Headers) -> tuple[str, bool]:
        """The name of the request's API key, and whether it has the admin key on a route for that key.

        Raises:
            HttpError: the route needs a key that the request lacks.
        """
        keys = self._keys
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # A client with keys for two services sends both, so either may be the one.
        sent = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        offered = [key.strip().encode("latin-1") for key in sent if key.strip()]
        caller = next(filter(None, map(keys.name, offered)), "")
        admin_only = keys.has_admin and bool(_ADMIN_ONLY.fullmatch(path))
        if (admin_only or path.startswith(_ADMIN_TOO)) and any(map(keys.is_admin, offered)):
            return caller, True
        if admin_only and caller:
            raise HttpError(403, "This route shows everyone's output, so it needs the admin key.")
        if admin_only or (keys.required and not caller and not _OPEN.fullmatch(path)):
            kind = "admin key" if admin_only else "API key"
            problem = f"The {kind} is wrong" if offered else f"This route needs an {kind}"
            raise HttpError(401, f"{problem}. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.")
        return caller, False
