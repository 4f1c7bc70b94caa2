"""`thinkroute serve`: the flags, each with its environment variable."""

import math
import os
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from thinkroute.router import limits
from thinkroute.router.server.settings import Settings
from thinkroute.schemas import InvalidOptions, MissingExtra

MIB = 2**20


class Level(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def _panel(title: str) -> Callable[..., Any]:
    def option(name: str, help: str, **more: Any) -> Any:
        variable = "THINKROUTE_" + name.upper().replace("-", "_")
        return typer.Option(f"--{name}", envvar=variable, help=help, rich_help_panel=title, **more)

    return option


_model, _server, _limit = _panel("Model"), _panel("Server"), _panel("Limits")


def _check_seconds(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter("must be a number of seconds, 0 or more.")
    return value


def _check_period(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter("must be a number of seconds above 0.")
    return value


_SECONDS = {"callback": _check_seconds, "metavar": "SECONDS"}
_PERIOD = {"callback": _check_period, "metavar": "SECONDS"}
_COUNT = {"min": 1, "metavar": "N"}


def serve(
    model: Annotated[str, _model("model", "Hub name or folder of the tokenizer and chat template.")],
    upstream: Annotated[
        str | None,
        _model("upstream", "Base URL of vLLM, SGLang or llama-server. Without it, run in process."),
    ] = None,
    dialect: Annotated[str | None, _model("dialect", "Output format, if not the one detected.")] = None,
    upstream_model: Annotated[str | None, _model("upstream-model", "The upstream's name for it.")] = None,
    upstream_api_key: Annotated[str | None, _model("upstream-api-key", "The upstream's key.")] = None,
    chat_template: Annotated[
        Path | None, _model("chat-template", "Jinja file to use instead.", exists=True, dir_okay=False)
    ] = None,
    context_length: Annotated[
        int | None, _model("context-length", "Tokens of prompt and output together.", min=2, metavar="N")
    ] = None,
    thinking_budget: Annotated[
        int | None, _model("thinking-budget", "Reasoning tokens, where a request sets none.", **_COUNT)
    ] = None,
    host: Annotated[str, _server("host", "Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _server("port", "0 picks a free one.", min=0, max=65535, metavar="N")] = 8000,
    api_key: Annotated[str | None, _server("api-key", "Key that every route but /health needs.")] = None,
    redis: Annotated[str | None, _server("redis", "URL of the Redis that replicas share.")] = None,
    keep_alive: Annotated[float, _server("keep-alive", "Silence before a keep-alive.", **_PERIOD)] = 5,
    grace: Annotated[float, _server("grace", "Time for streams to finish on SIGTERM.", **_SECONDS)] = 20,
    record: Annotated[
        Path | None, _server("record", "Folder to record every stream in, text included.", file_okay=False)
    ] = None,
    log_level: Annotated[
        Level, _server("log-level", "Least level logged.", case_sensitive=False)
    ] = Level.info,
    max_streams: Annotated[
        int, _limit("max-streams", "Streams open at once.", **_COUNT)
    ] = limits.MAX_STREAMS,
    max_stream_bytes: Annotated[
        int, _limit("max-stream-bytes", "Output of a stream.", **_COUNT)
    ] = limits.MAX_STREAM_BYTES,
    idle_timeout: Annotated[
        float, _limit("idle-timeout", "Silence of an engine.", **_PERIOD)
    ] = limits.IDLE_TIMEOUT,
    retention: Annotated[
        float, _limit("retention", "Life of a finished stream's log.", **_SECONDS)
    ] = limits.RETENTION,
    max_retained_bytes: Annotated[
        int, _limit("max-retained-bytes", "All finished streams' logs.", **_COUNT)
    ] = limits.MAX_RETAINED_BYTES,
    max_request_bytes: Annotated[int, _limit("max-request-bytes", "One request body.", **_COUNT)] = 32 * MIB,
    max_pending_bytes: Annotated[
        int, _limit("max-pending-bytes", "All bodies being read and prepared.", **_COUNT)
    ] = 512 * MIB,
    client_timeout: Annotated[
        float, _limit("client-timeout", "Time that a client may stop sending or reading.", **_PERIOD)
    ] = 300,
    max_stored_bytes: Annotated[
        int, _limit("max-stored-bytes", "All stored responses together.", **_COUNT)
    ] = 512 * MIB,
    stored_seconds: Annotated[
        float, _limit("stored-seconds", "Life of a stored response.", **_PERIOD)
    ] = 86400,
) -> None:
    """Serve a model on the Messages, Responses and Chat Completions APIs."""
    api_key = _checked_key(api_key)
    settings = Settings(**locals())
    try:
        from thinkroute.router.server.process import run
    except ModuleNotFoundError as error:
        raise MissingExtra(f"serve needs {error.name}. Install thinkroute with its `server` extra.") from None
    run(settings)


def _checked_key(key: str | None) -> str | None:
    if key is None and "THINKROUTE_API_KEY" not in os.environ:
        return None
    # A key read from a file ends in a newline, which no header can carry.
    key = (key or "").strip()
    if not key:
        raise InvalidOptions(
            "--api-key (THINKROUTE_API_KEY) is empty. Give a key, or leave it unset for none."
        )
    return key
