"""What each token of a call's value comes to, worked out once for the call."""

from typing import TypeAlias

from thinkroute.actors.parser.lexicon import Run
from thinkroute.schemas import ToolCallDelta

Step: TypeAlias = tuple[tuple[ToolCallDelta, ...], str, str]
"""The events to emit, the text that the value gains, and the text to hold."""

_MAX_STEPS = 1024
_MAX_TOKEN = 32


class Steps(dict[str, Step | None]):
    """Maps a piece of a run to its step, or to `None` if only the machine can say.

    Values are mostly code, whose escapes and indents are costly to scan and come again and again.
    A call keeps its arguments until it ends (rule 19), and this table lives no longer.
    """

    __slots__ = ("_index", "_run")

    def __init__(self, run: Run, index: int | None) -> None:
        """Without the `index` of a call, the value is held and nothing is emitted."""
        self._run, self._index = run, index

    def __missing__(self, text: str) -> Step | None:
        run, body, held = self._run, text, ""
        if not run.clear(text):
            end = run.safe(text).end()
            if end < len(text):
                body, held = text[:end], text[end:]
                if held not in run.halves:
                    return None
            if run.encode is not None:
                body = run.encode(body)
        index = self._index
        step = (ToolCallDelta(index=index, text=body),) if body and index is not None else (), body, held
        if len(self) < _MAX_STEPS and len(text) <= _MAX_TOKEN:
            self[text] = step
        return step
