"""Failures as HTTP replies, in the error body of the API that the client speaks."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from thinkroute.router.adapters import MESSAGES, RESPONSES, Adapter, Reply
from thinkroute.router.server.http.paths import path_as_sent
from thinkroute.router.server.http.responses import respond
from thinkroute.schemas import ThinkrouteError

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    426: {"upgrade": "HTTP/1.1", "connection": "upgrade, close"},
    429: {"retry-after": "1"},
}
# In their canonical spelling, which has /v1 even where an engine's doesn't.
_ENGINE_ROUTES = ("/v1/completions", "/v1/embeddings", "/v1/tokenize", "/v1/detokenize")


class HttpError(ThinkrouteError):
    """A failure that exists only over HTTP. The request gets `status`, and the message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def error_response(error: Exception, path: str, scope: Scope) -> Response:
    """The reply to a request for the canonical `path` that raised `error`."""
    reply = _reply(error, path, scope)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    return respond(reply, headers | _HEADERS.get(reply.status, {}))


def _reply(error: Exception, path: str, scope: Scope) -> Reply:
    adapter = _adapter(path, scope)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {scope['method']} {path_as_sent(scope)[:200]}."
        if path in _ENGINE_ROUTES:
            message += (
                " This route stays the engine's, so send the request to the engine itself. "
                "This server answers /v1/chat/completions, /v1/responses and /v1/messages."
            )
        return adapter.refusal(error.status_code, message)
    if isinstance(error, HttpError):
        return adapter.refusal(error.status, str(error))
    return adapter.error(error)


def _adapter(path: str, scope: Scope) -> Adapter:
    """Whose error body to send. On the routes that both SDKs use, a header tells them apart."""
    if path.startswith(("/v1/responses", "/v1/chat/")) or path in _ENGINE_ROUTES:
        return RESPONSES
    return MESSAGES if "/messages" in path or "anthropic-version" in Headers(scope=scope) else RESPONSES
