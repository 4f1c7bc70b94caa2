"""What Responses and Chat Completions share: their errors and their output formats."""

from thinkroute.router.adapters.adapter import Adapter
from thinkroute.router.adapters.exchange import Reply
from thinkroute.router.adapters.fields import REQUIRED, Unreadable
from thinkroute.router.adapters.sse import dumps
from thinkroute.schemas import InvalidRequest, PromptTooLong
from thinkroute.schemas.wire.chat import ResponseFormat
from thinkroute.schemas.wire.common import Json, OpenAIError
from thinkroute.schemas.wire.responses import TextConfig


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


def chat_schema(format: ResponseFormat | None) -> Json | None:
    """The output schema that a `response_format` stands for."""
    schema = format.json_schema.schema if format and format.json_schema else None
    return _schema(format.type, schema, "response_format.json_schema.schema") if format else None


def responses_schema(text: TextConfig | None) -> Json | None:
    """The output schema that a Responses `text` stands for."""
    return (
        _schema(text.format.type, text.format.schema, "text.format.schema") if text and text.format else None
    )


def _schema(kind: str, schema: Json | None, path: str) -> Json | None:
    if kind == "json_schema" and schema is None:
        raise Unreadable(path, REQUIRED)
    return {"text": None, "json_object": {"type": "object"}, "json_schema": schema}[kind]


def openai_error(status: int, message: str, code: str | None, param: str | None = None) -> OpenAIError:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return OpenAIError(message=message, type=kind, param=param, code=code)


def _error_reply(status: int, message: str, param: str | None, code: str | None) -> Reply:
    return Reply(status, dumps({"error": openai_error(status, message, code, param)}))
