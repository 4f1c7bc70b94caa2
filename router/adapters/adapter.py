"""The one shape that a server sees of every API."""

from abc import ABC, abstractmethod
from typing import ClassVar

from thinkroute.router.adapters.exchange import Exchange, Reply, Style
from thinkroute.router.adapters.sse import dumps
from thinkroute.router.adapters.writer import Writer
from thinkroute.schemas import (
    EngineError,
    InvalidRequest,
    InvalidTools,
    PromptTooLong,
    RequestTooLarge,
    RouterClosed,
    StoreError,
    StreamExists,
    StreamNotFound,
    ThinkrouteError,
    TooManyStreams,
)
from thinkroute.schemas.wire.common import OpenAIError

_STATUSES = {
    RequestTooLarge: 413,
    InvalidRequest: 400,
    InvalidTools: 400,
    StreamNotFound: 404,
    StreamExists: 409,
    TooManyStreams: 429,
    EngineError: 502,
    RouterClosed: 503,
    StoreError: 503,
}


class Adapter(ABC):
    """One API. It does no I/O, and reads neither a clock nor a source of randomness."""

    id_prefix: ClassVar[str]
    """How this API's reply ids begin."""

    @abstractmethod
    def read(self, body: bytes, *, counting: bool = False) -> Exchange:
        """Read a request's body. `counting` is for the routes that only count its tokens.

        Raises:
            InvalidRequest: it can't be read, or asks for what can't be honoured.
        """

    @abstractmethod
    def writer(self, style: Style, *, id: str, created: int = 0, input_tokens: int = 0) -> Writer:
        """A writer for one reply. `id` must be unique; `created` is in Unix seconds."""

    @abstractmethod
    def refusal(self, status: int, message: str, *, param: str | None = None) -> Reply:
        """This API's error body for an HTTP status."""

    def error(self, error: Exception) -> Reply:
        """This API's status and body for an exception. Only our own messages are shown."""
        if not isinstance(error, ThinkrouteError):
            return self.refusal(500, "The server failed on this request.")
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        return self.refusal(status, str(error), param=getattr(error, "param", None))

    def count(self, input_tokens: int) -> bytes:
        """The body that answers a request to count tokens."""
        return dumps({"input_tokens": input_tokens})


class OpenAIAdapter(Adapter):
    """The errors that Responses and Chat Completions share."""

    def refusal(self, status: int, message: str, *, param: str | None = None) -> Reply:
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
        return _openai_error(status, message, param, code)

    def error(self, error: Exception) -> Reply:
        if isinstance(error, PromptTooLong):
            # Clients shorten their history on this code.
            return _openai_error(400, str(error), error.param, "context_length_exceeded")
        return super().error(error)


def _openai_error(status: int, message: str, param: str | None, code: str | None) -> Reply:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return Reply(status, dumps({"error": OpenAIError(message=message, type=kind, param=param, code=code)}))
