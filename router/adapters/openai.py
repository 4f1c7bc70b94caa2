"""What Responses and Chat Completions share: their errors, their efforts and their output formats."""

from thinkroute.router.adapters.adapter import Adapter
from thinkroute.router.adapters.exchange import Reply
from thinkroute.router.adapters.fields import REQUIRED, Unreadable
from thinkroute.router.adapters.sse import dumps
from thinkroute.schemas import InvalidRequest, PromptTooLong
from thinkroute.schemas.wire.common import Json, OpenAIError


class PreviousResponseNotFound(InvalidRequest):
    """The response that a request continues isn't stored."""


class OpenAIAdapter(Adapter):
    """An API that answers with OpenAI's error body."""

    def refusal(self, status: int, message: str, *, param: str | None = None) -> Reply:
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
        return _error_reply(status, message, param, code)

    def error(self, error: Exception) -> Reply:
        # On the first code a client shortens its history, and on the second it sends its history whole.
        if isinstance(error, PromptTooLong):
            return _error_reply(400, str(error), error.param, "context_length_exceeded")
        if isinstance(error, PreviousResponseNotFound):
            return _error_reply(400, str(error), error.param, "previous_response_not_found")
        return super().error(error)


def thinking_of(effort: str | None) -> tuple[bool | None, str | None]:
    """The thinking switch and the effort that an OpenAI effort stands for."""
    if effort == "none":
        return False, None
    return (True if effort else None), effort


def schema_of(kind: str, schema: Json | None, path: str) -> Json | None:
    """The output schema that an OpenAI format stands for."""
    if kind == "json_schema" and schema is None:
        raise Unreadable(path, REQUIRED)
    return {"text": None, "json_object": {"type": "object"}, "json_schema": schema}[kind]


def _error_reply(status: int, message: str, param: str | None, code: str | None) -> Reply:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return Reply(status, dumps({"error": OpenAIError(message=message, type=kind, param=param, code=code)}))
