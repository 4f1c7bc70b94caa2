"""From a model's configuration to a model that can serve. Only the server process uses this."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from thinkroute.actors import get_dialect
from thinkroute.router.engines import EmbeddedEngine, Engine, UpstreamEngine
from thinkroute.router.models.model import Model
from thinkroute.router.server import logs
from thinkroute.router.server.catalog import ServedModel
from thinkroute.router.server.config import ModelConfig, setting_path
from thinkroute.router.server.logs import log
from thinkroute.schemas import InvalidOptions, Options, ThinkrouteError, UnknownDialect


def model_loader(name: str, config: ModelConfig, timeout: float) -> Callable[[], ServedModel]:
    """Check at once what is quick to check, and return a function that does the slow loading.

    `timeout` is the longest silence of an upstream.
    """
    with _blaming(name, "dialect"):
        dialect = get_dialect(config.dialect) if config.dialect else None
    with _blaming(name, "chat_template"):
        template = _read_template(config)
    with _blaming(name, "upstream"):
        engine = _engine(config.model or name, config, timeout)
    options = Options(
        repairs=config.repairs, unclosed=config.unclosed, force_nonempty_content=config.force_nonempty_content
    )

    def load() -> ServedModel:
        logs.adopt_transformers()
        log.info("loading", model=config.model or name)
        with _blaming(name, "model"):
            try:
                model = Model.load(
                    config.model or name,
                    engine,
                    dialect=dialect,
                    context_length=config.context_length,
                    thinking_budget=config.thinking_budget,
                    chat_template=template,
                )
            except UnknownDialect as error:
                raise UnknownDialect(
                    f"{error} Name one with --dialect. For a model that neither thinks nor calls tools, "
                    "use --dialect plain."
                ) from None
        return ServedModel(model, name or None, config.aliases, options)

    return load


@contextmanager
def _blaming(model: str, setting: str) -> Iterator[None]:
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


def _engine(model: str, config: ModelConfig, timeout: float) -> Engine:
    if not config.upstream:
        return EmbeddedEngine(model)
    return UpstreamEngine(
        config.upstream[-1], model=config.upstream_model, api_key=config.upstream_api_key, timeout=timeout
    )
