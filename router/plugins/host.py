"""What both plug-ins need to know about their host: that it fits, and which dialect its model writes."""

import inspect
import os
from typing import Any

from thinkroute.actors import detect_dialect, get_dialect
from thinkroute.actors.parser.writing import close_reasoning
from thinkroute.actors.templates.loading import has_think_block
from thinkroute.schemas import Dialect, Messages, ThinkrouteError

NAME = "thinkroute"
DIALECT_VARIABLE = "THINKROUTE_DIALECT"


class EngineMismatch(ThinkrouteError):
    """The engine, or the way that it was started, doesn't fit the plug-in."""


def require(owner: Any, member: str, *parameters: str) -> None:
    """Check that the engine has a member that the plug-in calls or overrides, with these parameters."""
    if not hasattr(owner, member):
        raise EngineMismatch(f"{owner.__name__} has no {member}")
    for parameter in parameters:
        if parameter not in inspect.signature(getattr(owner, member)).parameters:
            raise EngineMismatch(f"{owner.__name__}.{member} takes no {parameter}")


class HostModel:
    """The dialect of the model that the engine serves, and how its reasoning ends."""

    def __init__(self, dialect: Dialect, template: str) -> None:
        self.dialect = dialect
        think = dialect.think
        self.thinks = has_think_block(dialect, template) if template else think is not None
        """False for a model that shares a thinking family's dialect, but whose template has no reasoning."""
        self.reasoning_start = think.open if think and self.thinks else ""
        self.reasoning_end = think.close if think and self.thinks else ""
        """The engine holds a grammar back until the model has written this."""
        if self.thinks and isinstance(dialect.calls, Messages):
            self.reasoning_end = close_reasoning(dialect) or ""


_models: dict[str, HostModel] = {}


def host_model(tokenizer: Any) -> HostModel:
    """Detects the dialect once. The engines make a parser for each request, and copy their tokenizers."""
    template = str(getattr(tokenizer, "chat_template", None) or "")
    if template not in _models:
        named = os.environ.get(DIALECT_VARIABLE)
        try:
            dialect = get_dialect(named) if named else detect_dialect(tokenizer)
        except ThinkrouteError as error:
            # SGLang would take a ValueError for a warning, and start without a parser.
            raise EngineMismatch(f"{error} Set {DIALECT_VARIABLE} to a dialect's name or file.") from error
        _models[template] = HostModel(dialect, template)
    return _models[template]
