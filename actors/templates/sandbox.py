"""Compiles and runs chat templates, which are programs written by strangers.

This is Jinja's immutable sandbox with the filters, functions and tags that transformers gives a template,
and the tests hold its output equal to transformers'. Before a template is compiled, its own text can be
rewritten, its loops get a look at the run's deadline, and its searches are made to stop when they are done.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from itertools import count
from time import thread_time
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

# The variable that holds a run's deadline. It is no identifier, so a template can't set it.
_DEADLINE = "<deadline>"
_ROUNDS_PER_CHECK = 8


class TemplateFailed(Exception):
    """The template isn't valid Jinja, or raised on this input. It may render another."""


class TemplateTooSlow(Exception):
    """The template was still running at its deadline."""


class Verbatim(str):
    """A text that `tojson` writes as it is, with no quotes or escapes. In a list or a dict it is a string."""


class SandboxedTemplate:
    """A compiled template, which threads can share. `rewrite` is applied to each of its `constants`.

    Raises:
        TemplateFailed: the source isn't valid Jinja.
    """

    def __init__(self, source: str, rewrite: Callable[[str], str] = str) -> None:
        self.constants: list[str] = []
        """Its string constants and stretches of text, as the source has them."""
        try:
            tree = _SANDBOX.parse(source)
            for node, field in _texts(tree):
                self.constants.append(getattr(node, field))
                setattr(node, field, rewrite(getattr(node, field)))
            for loop in list(tree.find_all(nodes.For)):
                _break_when_done(loop)
            # These are all the ways in which a template can repeat or recurse.
            blocks: list[Any] = list(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)))
            for block in blocks:
                check = nodes.Filter(nodes.Const(None), "_check_deadline", [], [], None, None)
                block.body.insert(0, nodes.ExprStmt(check, lineno=block.lineno))
            tree.set_environment(_SANDBOX)
            self._template = _SANDBOX.from_string(tree)
        except TemplateSyntaxError as error:
            raise TemplateFailed(f"it is broken at line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):  # Python itself compiles no more than twenty nested loops
            raise TemplateFailed("it is nested too deeply") from None

    def render(self, variables: Mapping[str, Any], deadline: float) -> str:
        """What the template writes. `deadline` comes from `deadline_in`, on the same thread.

        Raises:
            TemplateFailed, TemplateTooSlow
        """
        try:
            return self._template.render({**variables, _DEADLINE: (deadline, count())})
        except TemplateTooSlow:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateFailed(f"it raises {type(error).__name__}: {error}") from error


def deadline_in(seconds: float) -> float:
    """The deadline after this thread has used so much more CPU time. Waiting for a busy CPU uses none."""
    return thread_time() + seconds


@pass_context
def _check_deadline(context: Context, _: None) -> None:
    deadline, rounds = context[_DEADLINE]
    # To read this clock is a system call, which takes longer than most rounds do.
    if next(rounds) % _ROUNDS_PER_CHECK == 0 and thread_time() > deadline:
        raise TemplateTooSlow


def _break_when_done(loop: nodes.For) -> None:
    """Add a `break` to a loop that does nothing more once a flag has changed.

    Not every Jinja has `break`, so templates write `for ... if not ns.found ...` and run on to the end. A
    search from each message then takes quadratic time: for Gemma 4, seconds for a few hundred messages.
    """
    if loop.test or loop.else_ or len(loop.body) != 1 or not isinstance(guard := loop.body[0], nodes.If):
        return
    flag = guard.test.node if isinstance(guard.test, nodes.Not) else guard.test
    if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
        return
    targets = [name for name in (loop.target, *loop.target.find_all(nodes.Name)) if type(name) is nodes.Name]
    if flag.node.name in ("loop", *(target.name for target in targets)):
        return
    # An empty branch changes nothing, so every later round would take it too.
    if not guard.body:
        guard.body = [nodes.Break(lineno=guard.lineno)]
    elif not (guard.elif_ or guard.else_):
        guard.else_ = [nodes.Break(lineno=guard.lineno)]


def _texts(tree: nodes.Template) -> Iterator[tuple[nodes.Node, str]]:
    yield from ((node, "data") for node in tree.find_all(nodes.TemplateData))
    yield from ((node, "value") for node in tree.find_all(nodes.Const) if isinstance(node.value, str))


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Scope:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Dict:
    """Stands for `dict`, whose unbound methods would let a template change its input."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's filter of this name, it keeps the order of keys and doesn't escape HTML."""
    if isinstance(value, Verbatim):
        return value
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # A template reads `message.role` thousands of times, and Jinja gets there only by an exception.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is str and attribute in _PLAIN_STRING_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


_DICT_ATTRIBUTES = frozenset(dir(dict))
# The sandbox would pass these too, after a dozen checks.
_PLAIN_STRING_METHODS = frozenset({"endswith", "lstrip", "replace", "rstrip", "split", "startswith", "strip"})
_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_SANDBOX.filters.update(tojson=_tojson, _check_deadline=_check_deadline)
_SANDBOX.globals.update(
    dict=_Dict(),
    raise_exception=_raise_exception,
    strftime_now=lambda format: datetime.now().strftime(format),
)
