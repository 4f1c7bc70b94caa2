"""Logging for the server process, the one place where thinkroute is the application."""

import logging
import sys
import traceback

import structlog
from structlog.typing import ExcInfo, Processor

log = structlog.stdlib.get_logger("thinkroute")


def configure(level: str) -> None:
    """Send our lines and every library's to stderr: readable on a terminal, JSON anywhere else."""
    shared: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.ExceptionRenderer(_traceback_text),
    ]
    structlog.configure(
        processors=[
            structlog.stdlib.filter_by_level,
            *shared,
            structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        logger_factory=structlog.stdlib.LoggerFactory(),
        cache_logger_on_first_use=True,
    )
    render: list[Processor] = (
        [structlog.dev.ConsoleRenderer(repr_native_str=True)]
        if sys.stderr.isatty()
        else [structlog.processors.JSONRenderer()]
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _level_number(level)), force=True)
    logging.getLogger("thinkroute").setLevel(_level_number(level))
    logging.captureWarnings(True)
    # uvicorn advises installing a WebSocket library at each upgrade request, which we refuse on purpose.
    logging.getLogger("uvicorn.error").addFilter(lambda record: "upgrade" not in record.funcName)


def adopt_transformers() -> None:
    """transformers writes to stderr through a handler of its own, and draws progress bars there."""
    from transformers.utils import logging as theirs

    theirs.disable_default_handler()
    theirs.enable_propagation()
    if not sys.stderr.isatty():
        theirs.disable_progress_bar()  # type: ignore[no-untyped-call]


def _level_number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]


def _traceback_text(exc_info: ExcInfo) -> str:
    """A traceback without the exception's message, which may quote a prompt."""
    kind, error, frames = exc_info
    text = "".join(traceback.format_tb(frames)) + kind.__name__
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        text += "\n" + _traceback_text((type(inner), inner, inner.__traceback__))
    return text
