"""From a model's configuration to a model that can serve. `serve` and `check` both use this."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from thinkroute.actors import get_dialect
from thinkroute.router.engines import EmbeddedEngine, Engine, UpstreamEngine
from thinkroute.router.engines.pool import EnginePool
from thinkroute.router.engines.upstream.engine import served_model
from thinkroute.router.models import ChatModel
from thinkroute.router.models.model import Model
from thinkroute.router.server import logs
from thinkroute.router.server.catalog import ServedModel
from thinkroute.router.server.config import ModelConfig, setting_path
from thinkroute.router.server.logs import log
from thinkroute.schemas import Dialect, InvalidOptions, Options, ThinkrouteError, UnknownDialect


def model_loader(name: str, config: ModelConfig, timeout: float) -> Callable[[], ServedModel]:
    """Check at once what is quick to check, and return a function that does the slow loading.

    `name` is that of the model's table, or empty. `timeout` is the longest silence of an upstream.
    """
    source = config.model or name
    with _errors_name_setting(name, "dialect"):
        dialect = get_dialect(config.dialect) if config.dialect else None
    with _errors_name_setting(name, "chat_template"):
        template = _read_template(config)
    with _errors_name_setting(name, "upstream"):
        engine = _engine(source, config, timeout)
    options = Options(
        repairs=config.repairs, unclosed=config.unclosed, force_nonempty_content=config.force_nonempty_content
    )

    def load() -> ServedModel:
        model: Model
        with _errors_name_setting(name, "model"):
            if config.upstream_protocol == "chat":
                model = ChatModel(
                    engine,
                    name=source or None,
                    dialect=dialect,
                    context_length=config.context_length,
                    template_kwargs=config.chat_template_kwargs,
                    share_prefix_cache=config.share_prefix_cache,
                    strict_tools=config.strict_tools,
                )
            else:
                model = _load_files(source or _ask_upstream(config), config, engine, dialect, template)
        return ServedModel(model, name or None, config.aliases, options)

    return load


@contextmanager
def _errors_name_setting(model: str, setting: str) -> Iterator[None]:
    """Where a file lists the models, put the path of the setting at fault before an error's message."""
    try:
        yield
    except (ThinkrouteError, OSError) as error:
        if not model:
            raise
        raise InvalidOptions(f"{setting_path(model, setting)}: {error}") from None


def _read_template(config: ModelConfig) -> str | None:
    try:
        return config.chat_template.read_text(encoding="utf-8-sig") if config.chat_template else None
    except UnicodeDecodeError:
        raise InvalidOptions(f"{config.chat_template} isn't UTF-8 text.") from None


def _engine(source: str, config: ModelConfig, timeout: float) -> Engine:
    if not config.upstream:
        return EmbeddedEngine(source, trust_remote_code=config.trust_remote_code)
    engines = [
        UpstreamEngine(
            url,
            model=config.upstream_model,
            api_key=config.upstream_api_key,
            timeout=timeout,
            protocol=config.upstream_protocol,
        )
        for url in dict.fromkeys(config.upstream)
    ]
    return engines[0] if len(engines) == 1 else EnginePool(engines)


def _ask_upstream(config: ModelConfig) -> str:
    url, key = config.upstream[0], config.upstream_api_key
    return asyncio.run(served_model(url, model=config.upstream_model, api_key=key))


def _load_files(
    source: str, config: ModelConfig, engine: Engine, dialect: Dialect | None, template: str | None
) -> Model:
    logs.adopt_transformers()
    log.info("loading", model=source)
    try:
        model = Model.load(
            source,
            engine,
            dialect=dialect,
            context_length=config.context_length,
            thinking_budget=config.thinking_budget,
            chat_template=template,
            template_kwargs=config.chat_template_kwargs,
            trust_remote_code=config.trust_remote_code,
            retries=config.upstream_retries,
            cache_bytes=config.max_cached_bytes,
            rescue=config.rescue,
            strict_tools=config.strict_tools,
            share_prefix_cache=config.share_prefix_cache,
        )
    except UnknownDialect as error:
        raise UnknownDialect(
            f"{error} Name a dialect with --dialect, or use --dialect plain to leave the output unparsed."
        ) from None
    if dialect is None and model.dialect.name == "plain":
        log.info("the chat template has no markers, so the model is served as plain", model=source)
    return model
