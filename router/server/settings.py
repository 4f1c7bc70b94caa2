"""What `thinkroute serve` was told. The command line holds the defaults and checks the ranges."""

from pathlib import Path

from msgspec import Struct


class Settings(Struct, frozen=True, kw_only=True):
    model: str
    upstream: str | None
    dialect: str | None
    redis: str | None
    host: str
    port: int
    api_key: str | None
    upstream_model: str | None
    upstream_api_key: str | None
    chat_template: Path | None
    context_length: int | None
    thinking_budget: int | None
    keep_alive: float
    grace: float
    record: Path | None
    log_level: str
    max_streams: int
    max_stream_bytes: int
    idle_timeout: float
    retention: float
    max_retained_bytes: int
    max_request_bytes: int
    max_pending_bytes: int
    client_timeout: float
    max_stored_bytes: int
    stored_seconds: float
