"""Failures as HTTP replies, in the error body of the API that the client speaks."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from thinkroute.actors.log import MAX_LOGGED_NAME, get_logger, own_words
from thinkroute.router.adapters import MESSAGES, RESPONSES, Adapter, Reply
from thinkroute.router.server.http.paths import path_as_sent
from thinkroute.router.server.http.responses import respond
from thinkroute.schemas import PromptTooLong, ThinkrouteError

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    426: {"upgrade": "HTTP/1.1", "connection": "upgrade, close"},
    429: {"retry-after": "1"},
}
# In their canonical spelling, which has /v1 even where an engine's doesn't.
_ENGINE_ROUTES = ("/v1/completions", "/v1/embeddings", "/v1/tokenize", "/v1/detokenize")


class HttpError(ThinkrouteError):
    """A failure that exists only over HTTP. A request gets `status`, and a message that quotes none of it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def error_response(error: Exception, path: str, scope: Scope) -> Response:
    """The reply to a request for the canonical `path` that raised `error`."""
    reply = _reply(error, path, scope)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    return respond(reply, headers | _HEADERS.get(reply.status, {}))


def status_of(error: Exception) -> int:
    """The status that a route of any of the APIs answers an error with."""
    return error.status if isinstance(error, HttpError) else RESPONSES.error(error).status


def log_refusal(error: Exception, status: int, path: str, scope: Scope) -> None:
    """Leave the line of a request that got `status` for `error`. Of the request's text it has only names."""
    param = getattr(error, "param", None)
    cause = "The server failed."
    if isinstance(error, HTTPException):
        cause = error.detail
    elif isinstance(error, HttpError | PromptTooLong):
        cause = str(error)  # These quote nobody, even after a colon.
    elif isinstance(error, ThinkrouteError):
        # A message about a field begins with the field's path.
        cause = own_words(str(error).removeprefix(f"{param}: "))
    get_logger(request_id=scope["state"]["request_id"]).info(
        "request refused",
        status=status,
        method=scope.get("method"),
        path=path[:MAX_LOGGED_NAME],
        key=scope["state"].get("caller") or None,
        kind=type(error).__name__,
        param=param and param[:MAX_LOGGED_NAME],
        cause=cause,
    )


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
