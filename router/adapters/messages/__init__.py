"""Anthropic Messages: the adapter that joins this folder's reader and writer, and the API's errors."""

from thinkroute.router.adapters.adapter import Adapter
from thinkroute.router.adapters.exchange import Exchange, Reply, Style
from thinkroute.router.adapters.fields import refusing
from thinkroute.router.adapters.messages.reader import read_request
from thinkroute.router.adapters.messages.writer import MessagesWriter
from thinkroute.router.adapters.sse import dumps
from thinkroute.router.adapters.writer import Writer
from thinkroute.schemas.wire import messages as wire

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class MessagesAdapter(Adapter):
    id_prefix = "msg_"

    def read(self, body: bytes, *, counting: bool = False) -> Exchange:
        with refusing():
            return read_request(body, counting=counting)

    def writer(self, style: Style, *, id: str, created: int = 0, input_tokens: int = 0) -> Writer:
        return MessagesWriter(style, id, created, input_tokens)

    def refusal(self, status: int, message: str, *, param: str | None = None) -> Reply:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return Reply(status, dumps({"type": "error", "error": wire.Error(kind, message)}))


MESSAGES = MessagesAdapter()
