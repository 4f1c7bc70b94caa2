"""`thinkroute serve`: the flags, each with its environment variable.

Their defaults and ranges are in `server/config.py`, since a configuration file has them too.
"""

import inspect
import json
import os
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import fields

from thinkroute.router.server import missing_extra
from thinkroute.router.server.config import Config, ModelConfig, read_config
from thinkroute.schemas import InvalidOptions

DEFAULT, MODEL_DEFAULT = Config(), ModelConfig()
MODEL_FLAGS = {field.name for field in fields(ModelConfig)} | {"config"}

Level = StrEnum("Level", ["debug", "info", "warning", "error"])
Protocol = StrEnum("Protocol", ["completions", "chat"])
Unclosed = StrEnum("Unclosed", ["reasoning", "content"])


def _variable(name: str) -> str:
    return "THINKROUTE_" + name.upper().replace("-", "_")


def _panel(title: str) -> Callable[..., Any]:
    def option(name: str, help: str, metavar: str | None = None, **more: Any) -> Any:
        variable = _variable(name.partition("/")[0])
        return typer.Option(
            f"--{name}", envvar=variable, help=help, metavar=metavar, rich_help_panel=title, **more
        )

    return option


_model, _parsing, _server, _limit = map(_panel, ("Model", "Parsing", "Server", "Limits"))


def serve(
    context: typer.Context,
    model: Annotated[
        str | None, _model("model", "Hub name or folder of the tokenizer and chat template.", "NAME")
    ] = None,
    upstream: Annotated[
        list[str] | None,
        _model("upstream", "Base URL of an engine. Repeat for replicas. Without it, run in process.", "URL"),
    ] = None,
    upstream_protocol: Annotated[
        Protocol,
        _model(
            "upstream-protocol",
            "chat needs no tokenizer: for Ollama, or a hosted endpoint.",
            "|".join(Protocol),
        ),
    ] = Protocol.completions,
    upstream_model: Annotated[
        str | None, _model("upstream-model", "The upstream's name for it.", "NAME")
    ] = None,
    upstream_api_key: Annotated[str | None, _model("upstream-api-key", "The upstream's key.", "KEY")] = None,
    upstream_retries: Annotated[
        int, _model("upstream-retries", "Tries to continue a reply whose upstream died.", "N")
    ] = MODEL_DEFAULT.upstream_retries,
    chat_template: Annotated[
        Path | None,
        _model("chat-template", "Jinja file to use instead.", "FILE", exists=True, dir_okay=False),
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, _model("chat-template-kwargs", "Template variables, where a request sets none.", "JSON")
    ] = None,
    trust_remote_code: Annotated[
        bool, _model("trust-remote-code", "Run the code in the model's repository.")
    ] = False,
    context_length: Annotated[
        int | None, _model("context-length", "Tokens of prompt and output together.", "N")
    ] = None,
    thinking_budget: Annotated[
        int | None, _model("thinking-budget", "Reasoning tokens, where a request sets none.", "N")
    ] = None,
    rescue: Annotated[
        bool, _model("rescue/--no-rescue", "Get an answer from a model that ends or loops in its thinking.")
    ] = True,
    strict_tools: Annotated[bool, _model("strict-tools", "Hold every tool's calls to its schema.")] = False,
    share_prefix_cache: Annotated[
        bool, _model("share-prefix-cache", "Let all API keys share the engine's prefix cache.")
    ] = False,
    dialect: Annotated[
        str | None, _parsing("dialect", "Output format, if not the one detected.", "NAME|FILE")
    ] = None,
    repairs: Annotated[
        bool, _parsing("repairs/--no-repairs", "Recover calls that the model slips on.")
    ] = True,
    unclosed: Annotated[
        Unclosed | None, _parsing("unclosed", "What a think block that never closes is.", "|".join(Unclosed))
    ] = None,
    force_nonempty_content: Annotated[
        bool, _parsing("force-nonempty-content", "Answer with the reasoning, if there is nothing else.")
    ] = False,
    config: Annotated[
        Path | None,
        _server("config", "TOML file of settings, models and keys.", "FILE", exists=True, dir_okay=False),
    ] = None,
    host: Annotated[str, _server("host", "Address to listen on.")] = DEFAULT.host,
    port: Annotated[int, _server("port", "0 picks a free one.", "N")] = DEFAULT.port,
    api_key: Annotated[
        list[str] | None,
        _server("api-key", "Key that every route but /health needs. Repeat for more.", "KEY"),
    ] = None,
    no_api_key: Annotated[
        bool, _server("no-api-key", "Serve without a key on an address that other machines can reach.")
    ] = False,
    admin_key: Annotated[
        str | None, _server("admin-key", "Key for /inspect and /v1/events, which show all output.", "KEY")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, _server("cors-origin", "Origin whose pages may call the server, or *.", "ORIGIN")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, _server("allowed-host", "Host name that a server without keys answers to.", "NAME")
    ] = None,
    redis: Annotated[str | None, _server("redis", "URL of the Redis that replicas share.", "URL")] = None,
    keep_alive: Annotated[
        float, _server("keep-alive", "Silence before a keep-alive.", "SECONDS")
    ] = DEFAULT.keep_alive,
    stream_interval: Annotated[
        int, _server("stream-interval", "Tokens in each of an upstream's events, for streamed replies.", "N")
    ] = DEFAULT.stream_interval,
    grace: Annotated[
        float, _server("grace", "Time for streams to finish on SIGTERM.", "SECONDS")
    ] = DEFAULT.grace,
    record: Annotated[
        Path | None,
        _server("record", "Folder to record every stream in, text included.", "DIR", file_okay=False),
    ] = None,
    record_prompts: Annotated[
        bool, _server("record-prompts", "Record each request and its rendered prompt too.")
    ] = False,
    log_level: Annotated[
        Level,
        _server(
            "log-level", "Least level logged: debug, info, warning or error.", "LEVEL", case_sensitive=False
        ),
    ] = Level.info,
    max_streams: Annotated[int, _limit("max-streams", "Streams open at once.", "N")] = DEFAULT.max_streams,
    max_stream_bytes: Annotated[
        int, _limit("max-stream-bytes", "Output of a stream.", "N")
    ] = DEFAULT.max_stream_bytes,
    idle_timeout: Annotated[
        float, _limit("idle-timeout", "Silence of an engine.", "SECONDS")
    ] = DEFAULT.idle_timeout,
    retention: Annotated[
        float, _limit("retention", "Life of a finished stream's log.", "SECONDS")
    ] = DEFAULT.retention,
    max_retained_bytes: Annotated[
        int, _limit("max-retained-bytes", "All finished streams' logs.", "N")
    ] = DEFAULT.max_retained_bytes,
    max_watch_bytes: Annotated[
        int, _limit("max-watch-bytes", "How far a reader of /v1/events may fall behind.", "N")
    ] = DEFAULT.max_watch_bytes,
    max_request_bytes: Annotated[
        int, _limit("max-request-bytes", "One request body, expanded.", "N")
    ] = DEFAULT.max_request_bytes,
    max_pending_bytes: Annotated[
        int, _limit("max-pending-bytes", "All bodies being read and prepared.", "N")
    ] = DEFAULT.max_pending_bytes,
    client_timeout: Annotated[
        float, _limit("client-timeout", "Time that a client may stop sending or reading.", "SECONDS")
    ] = DEFAULT.client_timeout,
    max_stored_bytes: Annotated[
        int, _limit("max-stored-bytes", "All stored responses together, without Redis.", "N")
    ] = DEFAULT.max_stored_bytes,
    stored_seconds: Annotated[
        float, _limit("stored-seconds", "Life of a stored response.", "SECONDS")
    ] = DEFAULT.stored_seconds,
    max_cached_bytes: Annotated[
        int, _limit("max-cached-bytes", "Tokenized prompts kept for the next turn, for each model.", "N")
    ] = MODEL_DEFAULT.max_cached_bytes,
) -> None:
    """Serve models on the Messages, Responses and Chat Completions APIs."""
    settings = read_config(config, given_flags(context))
    try:
        from thinkroute.router.server.process import run
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None
    run(settings)


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give another command those of `serve`'s flags that describe a model. It gets them as `**keywords`."""
    first, *own, _ = inspect.signature(command).parameters.values()
    shared = [flag for flag in inspect.signature(serve).parameters.values() if flag.name in MODEL_FLAGS]
    command.__signature__ = inspect.Signature([first, *own, *shared])  # type: ignore[attr-defined]
    return command


def given_flags(context: typer.Context) -> dict[str, Any]:
    """What the command line and the environment have set. A flag's default must not hide the file's value."""
    sources = {name: getattr(context.get_parameter_source(name), "name", "") for name in context.params}
    given = {
        name: context.params[name] for name in sources if sources[name] in ("COMMANDLINE", "ENVIRONMENT")
    }
    given.pop("config", None)
    for name in ("api_key", "admin_key"):
        # typer would split a key at its spaces, and take an empty one for none, which opens the server.
        if sources.get(name) not in (None, "COMMANDLINE") and _variable(name) in os.environ:
            given[name] = os.environ[_variable(name)]
    if "chat_template_kwargs" in given:
        try:
            given["chat_template_kwargs"] = json.loads(given["chat_template_kwargs"])
        except ValueError as error:
            raise InvalidOptions(
                f"""--chat-template-kwargs must be JSON, like '{{"enable_thinking": false}}': {error}."""
            ) from None
    return given
