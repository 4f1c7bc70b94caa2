"""Logging for the whole package. It follows the host's configuration, sets none, and logs no user's text."""

import logging
import re
import traceback
from typing import Any

import structlog

_STANDARD = structlog.wrap_logger(
    logging.getLogger("thinkroute"),
    processors=[structlog.stdlib.filter_by_level, structlog.processors.KeyValueRenderer(key_order=["event"])],
    wrapper_class=structlog.stdlib.BoundLogger,
).bind()

# A string as `repr` writes it, which may have been cut short. The apostrophe in "can't" opens none.
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.?|(?!\1).)*+\1?""", re.DOTALL)
_MAX_CAUSE_LENGTH = 300
MAX_LOGGED_NAME = 128
"""A model or a client can write a name of any length, and a log's line must stay small."""


def get_logger(**context: object) -> Any:
    """A logger with `context` bound. Don't keep it: the host may configure structlog later."""
    # Unconfigured, structlog would print to the host's stdout.
    logger = structlog.get_logger("thinkroute") if structlog.is_configured() else _STANDARD
    return logger.bind(**context)


def own_words(message: str) -> str:
    """One of our error messages, less whatever may repeat a request or an upstream.

    Messages keep to this: the words of others stand as a `repr`, or after a colon. So "The upstream engine
    failed: no memory for ..." is logged as "The upstream engine failed".
    """
    return _QUOTED.sub("…", message[:_MAX_CAUSE_LENGTH]).partition(": ")[0]


def log_failure(event: str, error: BaseException, **context: object) -> None:
    """Log an exception's type and place. Its message and its locals may hold a user's text."""
    cause, seen = error, {id(error)}
    # `raise error from error` makes a chain that has no end.
    while cause.__cause__ is not None and id(cause.__cause__) not in seen:
        cause = cause.__cause__
        seen.add(id(cause))
    if cause is not error:
        context["cause"] = type(cause).__name__
    frames = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    get_logger(**context).warning(event, error=type(error).__name__, at=frames[-3:])
