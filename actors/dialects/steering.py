"""Text to write for the model, in its own dialect, so that it stops thinking or calls a tool."""

from thinkroute.actors.parser.calls import derive_id, fits
from thinkroute.actors.parser.grammars import GRAMMARS
from thinkroute.actors.parser.lexicon import markers_of as markers
from thinkroute.actors.parser.machine import Phase
from thinkroute.schemas import Dialect, Messages

__all__ = ["close_reasoning", "history_id", "markers", "open_call"]


def close_reasoning(dialect: Dialect) -> str | None:
    """What ends the reasoning and starts the answer. `None` if the dialect has no reasoning."""
    if dialect.think is None:
        return None
    if isinstance(dialect.calls, Messages):
        return dialect.think.close + dialect.turn.open + dialect.calls.answer
    return f"\n{dialect.think.close}\n\n"


def open_call(dialect: Dialect, name: str | None, phase: Phase) -> str | None:
    """What opens a call, to this tool or to any, in the parser's `phase`. `None` if there are no calls."""
    spec = dialect.calls
    if spec is None:
        return None
    if not isinstance(spec, Messages):
        closing = close_reasoning(dialect) if phase == "reasoning" else None
        return (closing or "") + GRAMMARS[type(spec)].opening(spec, name)
    border = "" if phase == "undecided" else spec.close[0] + dialect.turn.open
    if spec.envelope:
        return border + (name or "") + GRAMMARS[type(spec.envelope)].opening(spec.envelope, name)
    return border + spec.call_header.open + (name + spec.call_header.close if name else "")


def history_id(dialect: Dialect, call_id: str) -> str:
    """A client's call id in a form that the dialect's template accepts. The same id always gives the same."""
    return call_id if fits(dialect, call_id) else derive_id(dialect, call_id)
