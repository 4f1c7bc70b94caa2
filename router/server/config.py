"""All that `thinkroute serve` can be told, and the reading of it from flags and a TOML file.

The file's top level takes every flag, under its name. `[keys]` gives names to API keys, and each
`[models.NAME]` is a model. A flag wins over the file's top level, and a model's table over both.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import fields

from thinkroute.router.models.model import DEFAULT_RETRIES
from thinkroute.router.prompts.cache import CACHE_BYTES
from thinkroute.router.server.keys import name_of
from thinkroute.router.server.settings import Count, Seconds, Settings, convert
from thinkroute.schemas import InvalidOptions


class ModelConfig(Struct, frozen=True, kw_only=True):
    """One model. Each field but `aliases` is the flag of that name."""

    model: str | None = None
    upstream: tuple[str, ...] = ()
    upstream_protocol: Literal["completions", "chat"] = "completions"
    upstream_model: str | None = None
    upstream_api_key: str | None = None
    upstream_retries: Annotated[int, Meta(ge=0)] = DEFAULT_RETRIES
    dialect: str | None = None
    chat_template: Path | None = None
    chat_template_kwargs: dict[str, Any] = {}
    trust_remote_code: bool = False
    context_length: Annotated[int, Meta(ge=2)] | None = None
    thinking_budget: Count | None = None
    rescue: bool = True
    strict_tools: bool = False
    repairs: bool = True
    unclosed: Literal["reasoning", "content"] | None = None
    force_nonempty_content: bool = False
    max_cached_bytes: Annotated[int, Meta(ge=0)] = CACHE_BYTES
    share_prefix_cache: bool = False
    aliases: tuple[str, ...] = ()


class Config(Settings, frozen=True, kw_only=True):
    """The app's settings, and those of the process around it."""

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    api_key: tuple[str, ...] = ()
    no_api_key: bool = False
    admin_key: str | None = None
    redis: str | None = None
    grace: Seconds = 20
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    default_model: str | None = None
    keys: dict[str, str] = field(default_factory=dict)
    models: dict[str, ModelConfig] = field(default_factory=dict)
    """By served name. The one model of a server without `[models]` is under the empty name."""

    @property
    def needs_torch(self) -> bool:
        """Whether a model runs in this process, or brings code of its own, which may import it."""
        return not all(model.upstream and not model.trust_remote_code for model in self.models.values())

    def named_keys(self) -> dict[str, str]:
        return {name_of(key): key for key in self.api_key} | self.keys


_MODEL_TYPES = {one.name: one.type for one in fields(ModelConfig)}
_TOP_TYPES = _MODEL_TYPES | {one.name: one.type for one in fields(Config)}
_TOP_TYPES |= {"keys": dict[str, Any], "models": dict[str, Any]}
# The values of these are files or folders, if the configuration's folder has one of that name.
_MAYBE_PATHS = ("model", "dialect")


def read_config(path: Path | None, flags: Mapping[str, Any]) -> Config:
    """Join the file at `path`, if there is one, with the flags that were given.

    Raises:
        InvalidOptions: something is wrong. The message names the flag, or the file and the key's path.
    """
    given = {name: convert(value, _TOP_TYPES[name], _flag(name)) for name, value in flags.items()}
    _check_secrets(given, lambda name: f"{_flag(name)} (THINKROUTE_{name.upper()})")
    if path is None:
        return _assemble(given, {})
    try:
        top, tables = _read_file(path)
        return _assemble(top | given, tables)
    except InvalidOptions as error:
        raise InvalidOptions(f"{path}: {error}") from None


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The file's top level, and each model's table, with every value checked."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidOptions("this isn't UTF-8 text. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidOptions(f"this isn't valid TOML: {error}.") from None
    top = _read_table(document, _TOP_TYPES, "", path.parent)
    top["keys"] = _read_keys(top.get("keys", {}))
    _check_secrets(top, lambda name: name)
    tables = {}
    for name, table in top.pop("models", {}).items():
        where = key_path("models", name)
        if not name:
            raise InvalidOptions(f"{where}: a model's name can't be empty.")
        tables[name] = _read_table(convert(table, dict[str, Any], where), _MODEL_TYPES, where, path.parent)
    return top, tables


def _read_keys(table: dict[str, Any]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name, value in table.items():
        where = key_path("keys", name)
        key = _read_value(value, str, where).strip()
        _check_key(key, where)
        if names.setdefault(key, name) != name:
            raise InvalidOptions(f"{where}: this is the same key as {key_path('keys', names[key])}.")
    return {name: key for key, name in names.items()}


def _read_table(table: dict[str, Any], types: dict[str, Any], parent: str, folder: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        name, where = key.replace("-", "_"), key_path(parent, key)
        if name not in types:
            raise InvalidOptions(f"{where}: {_unknown(name, value, types, parent)}")
        if name in values:
            raise InvalidOptions(f"{where}: this is set twice, with dashes and with underscores.")
        value = _read_value(value, types[name], where)
        # A relative path means the same wherever the server is started from.
        if isinstance(value, Path):
            value = folder / value.expanduser()
        elif name in _MAYBE_PATHS and value and os.path.exists(beside := folder / os.path.expanduser(value)):
            value = str(beside)
        values[name] = value
    return values


def _read_value(value: Any, kind: Any, where: str) -> Any:
    """`{ env = "NAME" }` stands for that environment variable, so that the file need hold no secret."""
    if kind != dict[str, Any]:
        is_list = isinstance(value, list)
        value = [_from_env(item, where) for item in value] if is_list else _from_env(value, where)
    return convert(value, kind, where)


def _from_env(value: Any, where: str) -> Any:
    if isinstance(value, dict) and list(value) == ["env"]:
        variable = convert(value["env"], str, f"{where}.env")
        if variable not in os.environ:
            raise InvalidOptions(f"{where}: the environment variable {variable} isn't set.")
        return os.environ[variable]
    return value


def _unknown(name: str, value: Any, types: dict[str, Any], parent: str) -> str:
    if name in _TOP_TYPES:
        return "this is a setting of the whole server. Move it above the first table."
    if close := get_close_matches(name, types, 1):
        return f"there is no such setting. Did you mean {close[0]}?"
    if parent and isinstance(value, dict):
        return 'there is no such setting. A name with a dot needs quotes, as in [models."qwen3.5"].'
    return f"there is no such setting. The choices are: {', '.join(types)}."


def _assemble(top: dict[str, Any], tables: dict[str, dict[str, Any]]) -> Config:
    shared = {name: value for name, value in top.items() if name in _MODEL_TYPES}
    for name in ("model", "aliases"):
        if tables and name in shared:
            raise InvalidOptions(f"{name}: with [models] tables, this belongs in one of them.")
    models = {name: ModelConfig(**shared | table) for name, table in (tables or {"": {}}).items()}
    config = Config(**{name: value for name, value in top.items() if name not in shared}, models=models)

    if config.no_api_key and (config.api_key or config.keys):
        raise InvalidOptions("--no-api-key is set, and so is an API key. Leave one of them out.")
    taken = set(tables)
    for name, model in models.items():
        _check_model(name, model)
        if twice := taken.intersection(model.aliases) - {name}:
            raise InvalidOptions(f"{setting_path(name, 'aliases')}: {min(twice)!r} names another model too.")
        taken.update(model.aliases)
    if tables and config.default_model not in (None, *taken):
        raise InvalidOptions(f"default_model: {config.default_model!a} isn't one of: {', '.join(tables)}.")
    return config


def _check_secrets(values: dict[str, Any], describe: Callable[[str], str]) -> None:
    for key in values.get("api_key", ()):
        _check_key(key, describe("api_key"))
    if "admin_key" in values:
        _check_key(values["admin_key"], describe("admin_key"))


def _check_key(key: str, where: str) -> None:
    if not key.strip():
        raise InvalidOptions(f"{where} is empty. Give a key, or leave it unset for none.")


def _check_model(name: str, model: ModelConfig) -> None:
    if model.upstream_protocol == "chat":
        if not model.upstream:
            raise InvalidOptions(f"{setting_path(name, 'upstream')} is needed for the chat protocol.")
        for setting in ("chat_template", "thinking_budget"):
            if getattr(model, setting) is not None:
                raise InvalidOptions(
                    f"{setting_path(name, setting)} can't be honoured on the chat protocol, "
                    "where the upstream writes the prompt."
                )
    elif not (model.model or name or model.upstream):
        raise InvalidOptions("Give --model, an --upstream that serves one model, or a file with --config.")


def setting_path(model: str, setting: str) -> str:
    """How a message names a setting of a model: by its path in the file, or else by its flag."""
    return key_path(key_path("models", model), setting) if model else _flag(setting)


def key_path(parent: str, key: str) -> str:
    """A dotted key, as TOML writes it."""
    quoted = key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else json.dumps(key, ensure_ascii=False)
    return f"{parent}.{quoted}" if parent else quoted


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
