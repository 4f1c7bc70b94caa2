"""Streams as `route` and `watch` show them. A model's text is never markup, and never a terminal command."""

from collections.abc import Iterator
from math import ceil

from rich.console import Console, Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from thinkroute.actors import fold
from thinkroute.actors.parser.fold import open_calls
from thinkroute.router.cli.text import one_line, visible
from thinkroute.schemas import Event, Finished, ToolCall

FRAME_SECONDS = 1 / 15
NARROWEST_PANE = 38
STYLES = {
    "thinking": "magenta",
    "answer": "green",
    "call": "cyan",
    "fragment": "yellow",
    "error": "red",
    "raw": "white",
}
BORDERS = {"streaming": "blue", "stop": "green", "length": "yellow", "cancelled": "yellow", "error": "red"}


class Pane:
    """One stream's events so far. `raw` is all that its model wrote, which shows once it has ended."""

    def __init__(self, name: str, title: str | None, raw: str | None = None) -> None:
        self.raw = raw
        self.name = visible(" ".join(name.splitlines()))
        self.title = visible(" ".join((title or "").splitlines()))
        self.events: list[Event] = []

    @property
    def finished(self) -> Finished | None:
        return self.events[-1] if self.events and isinstance(self.events[-1], Finished) else None

    def parts(self) -> Iterator[tuple[str, str]]:
        """Each part's label, and its text."""
        turn = fold(self.events)
        parts = [("thinking", turn.reasoning), ("answer", turn.content)]
        for call in turn.tool_calls:
            parts.append((_label(call), f"{call.name} {call.arguments}"))
        parts += [("call", f"{name} {arguments}") for name, arguments in open_calls(self.events, turn)]
        parts += [("fragment", turn.fragment), ("error", self.finished.error if self.finished else None)]
        parts += [("raw", self.raw if self.finished else None)]
        return ((label, visible(text)) for label, text in parts if text)


def _label(call: ToolCall) -> str:
    if call.status != "ok":
        return f"call ({call.status})"
    return f"call (repaired: {one_line(', '.join(call.repairs))})" if call.repairs else "call"


def plain(pane: Pane) -> str:
    lines = [f"== {pane.name}: {pane.title}" if pane.title else f"== {pane.name}"]
    # Later lines are indented, so that no text can pass for a label.
    lines += [f"{label}: {text}".replace("\n", "\n  ") for label, text in pane.parts()]
    return "\n".join([*lines, f"finish: {_state(pane)}"])


def grid(panes: list[Pane], console: Console, height: int | None = None) -> RenderableType:
    """The panes side by side. Given a height, each shows only as many of its last lines as fit."""
    columns = max(1, min(len(panes), console.width // NARROWEST_PANE))
    if height:  # narrow panes are better than panes off the screen
        columns = max(columns, min(ceil(len(panes) / max(1, height // 4)), console.width // 16))
    width = console.width // columns
    rows = [panes[start : start + columns] for start in range(0, len(panes), columns)]
    room = max(1, height // len(rows) - 2) if height else None
    table = Table.grid()
    for row in rows:
        bodies = [_lines(pane, console, max(1, width - 4), room) for pane in row]
        tall = room or max(1, *map(len, bodies))
        table.add_row(*(_panel(pane, body, width, tall) for pane, body in zip(row, bodies, strict=True)))
    return table


def _lines(pane: Pane, console: Console, width: int, room: int | None) -> list[Text]:
    lines = list(Text(pane.title, "bold").wrap(console, width)) if pane.title else []
    for label, text in pane.parts():
        style = STYLES[label.split()[0]]
        shown = text[-room * width :] if room else text
        body = (shown, {"thinking": "dim italic", "answer": ""}.get(label, style))
        lines += Text.assemble((f"{label} ", f"bold {style}"), body).wrap(console, width)
    return lines[-room:] if room else lines


def _panel(pane: Pane, lines: list[Text], width: int, height: int) -> Panel:
    state = _state(pane)
    return Panel(
        Group(*lines),
        title=Text(pane.name),
        title_align="left",
        subtitle=Text(state),
        subtitle_align="right",
        border_style=BORDERS[state],
        width=width,
        height=height + 2,
    )


def _state(pane: Pane) -> str:
    return pane.finished.reason if pane.finished else "streaming"
