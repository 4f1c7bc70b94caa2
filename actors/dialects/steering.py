"""What the router needs from a dialect to write a prompt: its markers, call ids, and text for the model."""

from thinkroute.actors.parser.calls import derive_id, fits
from thinkroute.actors.parser.lexicon import markers_of as markers
from thinkroute.actors.parser.writing import close_reasoning, open_call
from thinkroute.schemas import Dialect

__all__ = ["close_reasoning", "history_id", "markers", "open_call"]


def history_id(dialect: Dialect, call_id: str) -> str:
    """A client's call id in a form that the dialect's template accepts. The same id always gives the same."""
    return call_id if fits(dialect, call_id) else derive_id(dialect, call_id)
