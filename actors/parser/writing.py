"""Text in a dialect's own format, for when we write in the model's place, and the description of its calls.

This is the one way in to the writers, which live beside the readers of each call format. Nothing here
escapes its input: a caller that passes users' text escapes it first.
"""

from collections.abc import Sequence
from typing import Any

from thinkroute.actors.parser.grammars import writer_of
from thinkroute.actors.parser.grammars.writer import CallToWrite, CallWriter
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.messages import MessageWriter
from thinkroute.schemas import Dialect, JsonCalls, Messages, Tool
from thinkroute.schemas.constraint import CallFormat
from thinkroute.schemas.dialect import NO_MARKERS, Layout

_PLAIN_JSON = JsonCalls(NO_MARKERS, layout=Layout(between="\n"))


def write_calls(dialect: Dialect, calls: Sequence[CallToWrite]) -> str:
    """Calls, given as pairs of name and arguments, as the dialect's models write them.

    In a dialect made of messages the text starts after a turn opener, and leaves its last message open.
    A dialect with no calls gets plain JSON.
    """
    return _writer(dialect).write(calls)


def open_call(dialect: Dialect, name: str | None, phase: Phase) -> str | None:
    """What opens a call, to this tool or to any, in the parser's `phase`. `None` if there are no calls."""
    spec = dialect.calls
    if spec is None:
        return None
    if isinstance(spec, Messages):
        before = "" if phase == "undecided" else next_message(dialect)
    else:
        before = (close_reasoning(dialect) or "" if phase == "reasoning" else "") + spec.layout.before
    return f"{before}{_writer(dialect).begin(name)}"


def close_reasoning(dialect: Dialect) -> str | None:
    """What ends the reasoning and starts the answer. `None` if the dialect has no reasoning."""
    if dialect.think is None:
        return None
    if isinstance(dialect.calls, Messages):
        return dialect.think.close + dialect.turn.open + dialect.calls.answer
    return dialect.think_padding.open + dialect.think.close + dialect.think_padding.close


def open_answer(dialect: Dialect, phase: Phase) -> str:
    """What must be written in this phase before the answer's first character."""
    if phase not in ("reasoning", "undecided"):
        return ""
    closing = close_reasoning(dialect) if phase == "reasoning" else None
    if isinstance(dialect.calls, Messages):
        return closing or dialect.calls.answer
    # Where generations of a family differ in the wrapper, we can't know which this model has.
    return (closing or "") + (dialect.answer[0].open if len(dialect.answer) == 1 else "")


def next_message(dialect: Dialect) -> str | None:
    """In a dialect made of messages, what ends this message and leaves the next header to the model."""
    return dialect.calls.close[0] + dialect.turn.open if isinstance(dialect.calls, Messages) else None


def describe_calls(
    dialect: Dialect, tools: Sequence[Tool], *, required: bool, parallel: bool
) -> CallFormat | None:
    """The calls that the model may write, for an engine's constrained decoding.

    A strict tool's arguments are held to its schema, and any other's only to the call format. A required
    format starts where `next_message`, or else `close_reasoning`, leaves the model. The result is `None`
    if there can be no calls, or if they are optional and no marker opens them.
    """
    if dialect.calls is None or not tools:
        return None
    return _writer(dialect).describe(tools, required=required, parallel=parallel)


def _writer(dialect: Dialect) -> CallWriter[Any] | MessageWriter:
    spec = dialect.calls or _PLAIN_JSON
    return MessageWriter(spec, dialect.turn.open) if isinstance(spec, Messages) else writer_of(spec)
