"""`thinkroute check`: its flags, and the process around the probes."""

import asyncio
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from structlog.testing import capture_logs

from thinkroute.router.check.bench import CheckSettings
from thinkroute.router.check.results import ProbeResult
from thinkroute.router.check.run import run_probes
from thinkroute.router.cli.report import ProbeProgress, print_report
from thinkroute.router.cli.serve import MODEL_FLAGS, given_flags, with_model_flags
from thinkroute.router.cli.text import print_json
from thinkroute.router.server.config import read_config
from thinkroute.router.server.loading import model_loader
from thinkroute.router.server.memory import hide_torch
from thinkroute.schemas import InvalidOptions


@with_model_flags
def check(
    context: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")] = False,
    record: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", file_okay=False, help="Folder for the recordings, if not a temporary one."
        ),
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=32, metavar="N", help="Room for each reply of a model that thinks.")
    ] = 8192,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Longest silence of the engine.")] = 60,
    **model_flags: Any,
) -> None:
    """Probe a model on its live engine, and tell the set-up's faults from the model's."""
    if not 0 < timeout < float("inf"):
        raise InvalidOptions(f"--timeout must be a number of seconds above 0, not {timeout:g}.")
    flags = {name: value for name, value in given_flags(context).items() if name in MODEL_FLAGS}
    given = read_config(model_flags["config"], flags)
    if not given.needs_torch:
        hide_torch()
    # The upstream's own timeout is the longer one, so that a silence always ends in the same way.
    loaders = [(config, model_loader(name, config, 2 * timeout)) for name, config in given.models.items()]

    results: list[ProbeResult] = []
    folder, interrupted = record, False
    try:
        # The table says what the log would. Unconfigured, structlog prints to standard output.
        with capture_logs(), ProbeProgress(results) as progress:
            for config, load in loaders:
                progress.loading()
                served = load()
                folder = folder or Path(tempfile.mkdtemp(prefix="thinkroute-check-"))
                folder.mkdir(0o700, parents=True, exist_ok=True)
                settings = CheckSettings(folder=folder, max_tokens=max_tokens, timeout=timeout)
                asyncio.run(run_probes(served, config, settings, progress.start, progress.finish))
    except KeyboardInterrupt:
        interrupted = True

    passed = not interrupted and all(result.status != "fail" for result in results)
    if as_json:
        report = {"passed": passed, "interrupted": interrupted, "recordings": folder and str(folder)}
        print_json(report | {"probes": results})
    else:
        print_report(results, folder, interrupted=interrupted)
    if not passed:
        raise typer.Exit(130 if interrupted else 1)
