"""What `thinkroute check` shows: its progress on standard error, and then its table."""

import shlex
import textwrap
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from thinkroute.router.check.bench import Bench
from thinkroute.router.check.probes import PROBES
from thinkroute.router.check.results import ProbeResult
from thinkroute.router.cli.text import one_line, visible

_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "n/a": "dim"}
_BLAMES = {"setup": "set-up", "model": "model", None: ""}
_COLUMNS = "{:<15}{:<8}{:<8}"
_INDENT = len(_COLUMNS.format("", "", ""))


class ProbeProgress:
    """A terminal gets one line that changes. A pipe gets a line as each probe starts. Fills `results`."""

    def __init__(self, results: list[ProbeResult]) -> None:
        self._results = results
        self._console = Console(stderr=True)
        self._is_live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._bench: Bench | None = None
        self._step = ""
        self._spinner = Spinner("dots")
        self._live = Live(
            console=self._console, get_renderable=self._line, transient=True, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def loading(self) -> None:
        self._show("Loading the model", None)

    def start(self, bench: Bench) -> None:
        self._show(f"[{list(PROBES).index(bench.probe) + 1}/{len(PROBES)}] {bench.probe}", bench)

    def finish(self, result: ProbeResult) -> None:
        self._results.append(result)

    def _show(self, step: str, bench: Bench | None) -> None:
        self._step, self._bench = step, bench
        if not self._is_live:
            self._console.print(Text(step))

    def _line(self) -> Spinner:
        tokens = f"  {self._bench.tokens} tokens" if self._bench and self._bench.tokens else ""
        self._spinner.update(text=Text.assemble(self._step, (tokens, "dim")))
        return self._spinner


def print_report(results: list[ProbeResult], folder: Path | None, *, interrupted: bool) -> None:
    """The table is laid out by hand, so that no path is ever wrapped or shortened."""
    console = Console(highlight=False, soft_wrap=True)
    for model, rows in groupby(results, lambda result: result.model):
        console.print(Text(one_line(model) + "\n" if model else "", "bold"), end="\n" if model else "")
        console.print(Text(_COLUMNS.format("probe", "result", "fault") + "what happened", "dim"))
        for result in rows:
            if result.status != "not run":
                console.print(_row(result, console.width if console.is_terminal else 1000))
        console.print()
    console.print(Text(("Interrupted. " if interrupted else "") + _tally(results), "bold"))
    if folder and any(result.recording for result in results):
        console.print(Text(f"To see each prompt and output: thinkroute inspect {shlex.quote(str(folder))}"))


def _row(result: ProbeResult, width: int) -> Text:
    def wrapped(text: str) -> list[str]:
        room = max(30, width - _INDENT)
        return textwrap.wrap(one_line(text), room, break_long_words=False, break_on_hyphens=False)

    lines = [Text(line) for line in wrapped(result.detail)]
    if result.advice:
        lines += [Text(line, "cyan") for line in wrapped(f"To do: {result.advice}")]
    if result.blame and result.recording:
        lines.append(Text(visible(result.recording), "dim"))
    status = "FAIL" if result.status == "fail" else result.status
    cells = Text(_COLUMNS.format(result.probe, status, _BLAMES[result.blame]))
    cells.highlight_words([status], _STYLES[result.status])
    return cells + Text("\n" + " " * _INDENT).join(lines)


def _tally(results: list[ProbeResult]) -> str:
    counts = Counter((result.status, result.blame if result.status == "fail" else None) for result in results)
    phrases = {
        "passed": counts["pass", None],
        "passed with a warning": counts["warn", None],
        "failed on the set-up": counts["fail", "setup"],
        "failed on the model": counts["fail", "model"],
        "didn't apply": counts["n/a", None],
        "couldn't run": counts["not run", None],
    }
    return (
        ", ".join(f"{count} {phrase}" for phrase, count in phrases.items() if count) or "No probe ran"
    ) + "."
