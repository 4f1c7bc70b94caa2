"""Compiles and runs chat templates, which are programs written by strangers.

This is Jinja's immutable sandbox with the filters, functions and tags that transformers gives a template,
and the tests hold its output equal to transformers'. It differs in three ways: the template's own text can
be rewritten, a run has a time limit, and lookups that are always safe skip the sandbox's checks. Those checks
would otherwise be the largest cost of a long conversation.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from thinkroute.actors.time_limit import TimeLimit, time_left
from thinkroute.router.prompts.optimizer import (
    ALWAYS_SAFE,
    DICT_ATTRIBUTES,
    InliningGenerator,
    break_when_done,
)
from thinkroute.schemas import ModelNotLoaded, RequestTooLarge

# Some templates take quadratic time in the number of messages, and no refusal may cost over a second.
MAX_CPU_SECONDS = 0.6


def compile_template(source: str, rewrite: Callable[[str], str] = str) -> Template:
    """Compile a template, with `rewrite` applied to each of its string constants and stretches of text.

    Raises:
        ModelNotLoaded: it isn't valid Jinja.
    """
    try:
        tree = _SANDBOX.parse(source)
        for node, field in _texts(tree):
            setattr(node, field, rewrite(getattr(node, field)))
        for loop in list(tree.find_all(nodes.For)):
            break_when_done(loop)
            loop.iter = nodes.Filter(loop.iter, "_in_time", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(_SANDBOX)
        return _SANDBOX.from_string(tree)
    except TemplateSyntaxError as error:
        raise ModelNotLoaded(f"The chat template is broken at line {error.lineno}: {error.message}") from None


def constants(source: str) -> list[str]:
    """The string constants and stretches of text in a template that compiles."""
    return [getattr(node, field) for node, field in _texts(_SANDBOX.parse(source))]


@contextmanager
def time_limit(share: float = 1.0) -> Iterator[None]:
    """Limit the CPU time that templates may take in this block, all together, to a share of the maximum.

    Raises:
        RequestTooLarge
    """
    try:
        with TimeLimit(MAX_CPU_SECONDS * share):
            yield
    except _OutOfTime:
        raise RequestTooLarge(
            f"The model's chat template needs more than {MAX_CPU_SECONDS:g} seconds for this request. "
            "Send fewer messages or tools.",
            param="messages",
        ) from None


class _OutOfTime(BaseException):
    """Not an `Exception`, so that it passes the code that handles a template's own errors."""


def _texts(tree: nodes.Template) -> Iterator[tuple[nodes.Node, str]]:
    yield from ((node, "data") for node in tree.find_all(nodes.TemplateData))
    yield from ((node, "value") for node in tree.find_all(nodes.Const) if isinstance(node.value, str))


def _in_time(items: Any) -> Any:
    """Wraps what each loop runs over. Reading the clock is slow, so a loop known to be short doesn't."""
    sized = type(items) in (list, range)
    if not sized or len(items) >= 32:
        _check_clock()
    return _TimedList(items) if sized and len(items) >= 1024 else items


class _TimedList:
    """A list so long that the clock is also read while a loop runs over it."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self._items), 256):
            _check_clock()
            yield from self._items[start : start + 256]


def _check_clock() -> None:
    try:
        time_left()
    except TimeoutError:
        raise _OutOfTime from None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Scope:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Jinja's `namespace()`, with ordinary attributes, which are much quicker to read than its own."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace can't have an attribute named {name!r}")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _Dict:
    """Stands for `dict`, whose unbound methods would let a template change its input."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


_plain_json = json.JSONEncoder(ensure_ascii=False).encode


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's filter of this name, it keeps the order of keys and doesn't escape HTML."""
    if indent is None and not (ensure_ascii or separators or sort_keys):
        return _plain_json(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Each override answers the common cases as the base class would, and leaves all others to it."""

    code_generator_class = InliningGenerator

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is _Namespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if attribute in ALWAYS_SAFE.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is not BuiltinMethodType and kind is not Macro:
            return super().call(context, function, *args, **kwargs)
        # Jinja adds these for functions that take the template's context, which these two kinds don't.
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return function(context.eval_ctx, *args, **kwargs) if kind is Macro else function(*args, **kwargs)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
_SANDBOX.filters.update(tojson=_tojson, _in_time=_in_time)
_SANDBOX.globals.update(
    dict=_Dict(),
    namespace=_Namespace,
    raise_exception=_raise_exception,
    strftime_now=lambda format: datetime.now().strftime(format),
)
