"""What every request passes: the key on the way in, and its API's error body on the way out."""

import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from thinkroute.router.adapters import MESSAGES, RESPONSES, Adapter, Reply
from thinkroute.router.engines import EngineBusy
from thinkroute.router.server.client import respond
from thinkroute.router.server.errors import Refused
from thinkroute.router.server.logs import log
from thinkroute.router.server.metrics import Metrics
from thinkroute.schemas import ThinkrouteError


class Gate:
    def __init__(self, routes: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._routes = routes
        self._key = api_key.encode() if api_key else None
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With this set, starlette's router raises its 404 and 405, and doesn't answer them in plain text.
        scope["app"] = self
        try:
            self._check_key(scope)
            await self._routes(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, ThinkrouteError | HTTPException):
                log.error("request failed", exc_info=error)
            reply = _reply(error, scope)
            self._metrics.request_failed(reply.status)
            headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
            headers |= _HEADERS.get(reply.status, {})
            await respond(reply, headers)(scope, receive, send)

    def _check_key(self, scope: Scope) -> None:
        if self._key is None or scope["path"] == "/health":
            return
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # A client with keys for two services sends both, so either may be the one.
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(key.strip().encode("latin-1"), self._key) for key in offered):
            problem = "The API key is wrong" if any(offered) else "This server needs an API key"
            raise Refused(401, f"{problem}. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.")


_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


def _reply(error: Exception, scope: Scope) -> Reply:
    adapter = _adapter(scope)
    if isinstance(error, HTTPException):
        route = f"{scope['method']} {scope['path'][:200]}"
        versions = scope["path"].split("/").count("v1")
        hint = "" if versions == 1 else " Check the base URL: paths have /v1/ exactly once."
        return adapter.refusal(error.status_code, f"{error.detail}: {route}.{hint}")
    if isinstance(error, Refused):
        return adapter.refusal(error.status, str(error))
    if isinstance(error, EngineBusy):
        return adapter.refusal(429, str(error))
    return adapter.error(error)


def _adapter(scope: Scope) -> Adapter:
    """Whose error body to send. On the routes that both SDKs use, a header tells them apart."""
    path = scope["path"]
    if path.startswith(("/v1/responses", "/v1/chat/")):
        return RESPONSES
    return MESSAGES if "/messages" in path or "anthropic-version" in Headers(scope=scope) else RESPONSES
