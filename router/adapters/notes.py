"""The text that stands in for a piece of history that can't be read.

A client sends its whole history with every turn, so refusing one old item would end its conversation for
good. A note keeps whatever prose the item holds, and never its sealed or encoded data.
"""

from typing import Any

from thinkroute.router.adapters.body import EntryBudget
from thinkroute.router.adapters.fields import json_text

_MEDIA = {"image", "audio", "video", "file", "document"}
# The fields in which the APIs' items keep text that a model can use. `data`, `result`, `signature` and
# `encrypted_content` are missing on purpose: they hold base64.
_PROSE = frozenset(
    {"text", "thinking", "content", "summary", "message", "author", "name", "title", "url", "error"}
    | {"input", "arguments", "action", "operation", "query", "queries", "command", "commands", "code"}
    | {"path", "diff", "output", "outputs", "results", "stdout", "stderr", "logs"}
)


def note(entry: Any, budget: EntryBudget) -> str:
    """What the model is told in place of `entry`, which may be any JSON value."""
    match entry:
        case {"type": str(kind)} | {"role": str(kind), "content": _}:
            kind = kind[:80].removeprefix("input_").removeprefix("output_").removesuffix("_url")
        case _:
            # This is no block of any API, so it is the client's own data, such as a tool's JSON output.
            return json_text(entry)
    texts = [] if kind in _MEDIA else prose(entry, budget)
    return "\n".join([f"[{kind}]", *texts]) if texts else f"[{kind} left out: this model can't read it]"


def prose(value: Any, budget: EntryBudget) -> list[str]:
    """The readable texts in a value of any shape, in order."""
    if isinstance(value, str):
        return [value] if value and not value.startswith("data:") else []
    if isinstance(value, dict):
        if len(value) == 2 and "type" in value and isinstance(text := value.get("text"), str):
            return [text] if text else []  # Nearly every part is of this form.
        value = [value[key] for key in value if key in _PROSE]
    if not isinstance(value, list):
        return []
    budget.spend(len(value))
    return [text for child in value for text in prose(child, budget)]
