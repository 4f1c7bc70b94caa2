"""What both plug-ins need to know about their host: that it fits, and which dialect its model writes."""

import inspect
import json
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from thinkroute.actors import detect_dialect, get_dialect
from thinkroute.actors.parser.writing import close_reasoning
from thinkroute.actors.templates.loading import has_think_block, pick_templates
from thinkroute.actors.templates.sandbox import (
    SandboxedTemplate,
    TemplateFailed,
    TemplateTooSlow,
    deadline_in,
)
from thinkroute.schemas import Dialect, Messages, ThinkrouteError

NAME = "thinkroute"
DIALECT_VARIABLE = "THINKROUTE_DIALECT"

_GREETING = {"messages": [{"role": "user", "content": "Hi."}], "add_generation_prompt": True, "tools": None}
_GREETING |= {"bos_token": "", "eos_token": ""}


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
    """The dialect of the model that the engine serves, whether it will think, and how its reasoning ends."""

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
        self._template = template

    def switch(self, variables: Mapping[str, Any]) -> str | None:
        """The variable by which the chat template has thinking on, given these. `None` if it is off."""
        settings = {name: value for name, value in variables.items() if isinstance(value, str | int)}
        return _switch(self._template, self.dialect.template.thinking, json.dumps(settings, sort_keys=True))

    @property
    def always_thinks(self) -> bool:
        """Whether every turn has reasoning to end, or at least a header to write before the answer."""
        return self.thinks and (self.dialect.start == "reasoning" or isinstance(self.dialect.calls, Messages))

    def will_think(self, variables: Mapping[str, Any]) -> bool:
        """Whether reasoning follows a prompt that leaves it to the model, given the template's variables.

        Where nothing says so, the answer is no: a grammar that waits for reasoning in vain never applies.
        """
        return self.always_thinks or (self.thinks and self.switch(variables) is not None)


@lru_cache(maxsize=256)
def _switch(template: str, switches: tuple[str, ...], settings: str) -> str | None:
    """Thinking is on if turning it off changes the prompt, or makes the template raise."""
    variables = json.loads(settings)
    offs: dict[str, object] = dict.fromkeys(switches, False) | {"reasoning_effort": "none"}
    if not template:  # The engine has an encoder of its own, so only the request can tell.
        return next((name for name, off in offs.items() if variables.get(name, off) != off), None)
    usual = _prompt(template, variables)
    return next((name for name in offs if _prompt(template, variables | {name: offs[name]}) != usual), None)


_compiled = lru_cache(maxsize=8)(SandboxedTemplate)


def _prompt(template: str, variables: dict[str, Any]) -> str | None:
    try:
        return _compiled(template).render(variables | _GREETING, deadline_in(1.0))
    except (TemplateFailed, TemplateTooSlow):
        return None


_models: dict[str, HostModel] = {}


def host_model(tokenizer: Any) -> HostModel:
    """Detects the dialect once. The engines make a parser for each request, and copy their tokenizers."""
    sources = pick_templates(getattr(tokenizer, "chat_template", None))
    template = sources.default if sources else ""
    if template not in _models:
        named = os.environ.get(DIALECT_VARIABLE)
        try:
            dialect = get_dialect(named) if named else detect_dialect(tokenizer)
        except ThinkrouteError as error:
            # SGLang would take a ValueError for a warning, and start without a parser.
            raise EngineMismatch(f"{error} Set {DIALECT_VARIABLE} to a dialect's name or file.") from error
        _models[template] = HostModel(dialect, template)
    return _models[template]
