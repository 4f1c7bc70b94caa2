"""`thinkroute dialects` lists the built-in dialects, and `thinkroute detect` finds a model's."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from thinkroute.actors import dialect_names
from thinkroute.actors.detection.derivation.turns import Utterance
from thinkroute.actors.detection.detect import dialect_from, gather_evidence
from thinkroute.actors.detection.evidence import Candidate, Evidence
from thinkroute.actors.detection.proof import Trial
from thinkroute.actors.dialects.files import to_json
from thinkroute.actors.dialects.names import by_name
from thinkroute.actors.templates.loading import load_tokenizer
from thinkroute.router.cli.text import BadFile, read_json, read_text, safe_json, visible
from thinkroute.schemas import UnknownDialect


def dialects() -> None:
    """List the dialects, with their models and their other names."""
    rows = [(one.name, one.models, ", ".join(one.aliases)) for one in map(by_name, dialect_names())]
    console = Console()
    if not console.is_terminal:
        print("\n".join("\t".join(row).rstrip() for row in rows))
        return
    table = Table("dialect", "models", "also accepted", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for name, models, aliases in rows:
        table.add_row(Text(name, "cyan"), Text(models), Text(aliases, "dim"))
    console.print(table)


def detect(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_TEMPLATE_FILE",
            help="A model's name on the hub, its folder, a chat template, or a tokenizer_config.json.",
        ),
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the whole dialect, as a file for --dialect.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show the test turns beside what was parsed, on standard error.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own code load its tokenizer.")
    ] = False,
) -> None:
    """Print the dialect that a model's chat template writes."""
    path = Path(model)
    is_file = not path.is_dir() and (
        os.path.exists(path) or path.suffix.lower() in (".jinja", ".j2", ".json", ".txt")
    )
    source = _template(path) if is_file else load_tokenizer(model, trust_remote_code=trust_remote_code)
    evidence = gather_evidence(source)
    if explain:
        print(visible("\n".join(_explanation(evidence))), file=sys.stderr)
    try:
        dialect = dialect_from(evidence)
    except UnknownDialect as error:
        raise UnknownDialect(f"{model}: {error}") from None
    print(safe_json(to_json(dialect), indent=2) if as_json else dialect.name)


def _template(path: Path) -> SimpleNamespace:
    """A file's template, with what a tokenizer would add to it."""
    if path.suffix.lower() != ".json":
        return SimpleNamespace(chat_template=read_text(path))
    config = read_json(path)
    template = config.get("chat_template") if isinstance(config, dict) else None
    if not template:
        raise BadFile(f"{path}: there is no chat_template in this file. Give the model's folder instead.")
    tokens = {name: config.get(name) for name in ("bos_token", "eos_token")}
    texts = {
        name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()
    }
    return SimpleNamespace(chat_template=template, **texts)


def _explanation(evidence: Evidence) -> Iterator[str]:
    """Where each dialect that was tried went wrong, then every test turn of the one that passed."""
    furthest: dict[str, Candidate] = {}
    for attempt in evidence.attempts:
        best = furthest.setdefault(attempt.dialect.name, attempt)
        if attempt.passed or len(attempt.trials) > len(best.trials):
            furthest[attempt.dialect.name] = attempt
    failed = [attempt for attempt in furthest.values() if not attempt.passed]
    for attempt in failed:
        dialect, miss = attempt.dialect, attempt.trials[-1]
        yield f"{dialect.name} misreads {miss.sample.title}."
        # The first is the likeliest, and the others tend to fail alike.
        if attempt is failed[0] or dialect.name == "derived":
            yield from _trial(miss)
        if dialect.name == "derived":
            yield f"    dialect   {safe_json(to_json(dialect))}"
    if evidence.unread:
        yield f"No grammar fits this call:\n    rendered  {safe_json(evidence.unread.output)}"
    if evidence.dialect and not evidence.attempts:
        yield f"{evidence.dialect.name} is not proved: the template writes no turn, but holds its markers."
    elif evidence.dialect:
        yield f"{evidence.dialect.name} reads back every test turn:"
        for trial in evidence.attempts[-1].trials:
            yield f"  {trial.sample.title}"
            yield from _trial(trial)


def _trial(trial: Trial) -> Iterator[str]:
    def parts(reply: Utterance) -> str:
        return safe_json({name: part for name, part in reply._asdict().items() if part})

    yield f"    prompt    {safe_json(trial.sample.prompt[-60:])}"
    yield f"    rendered  {safe_json(trial.sample.output)}"
    yield f"    parsed    {parts(trial.parsed)}"
    if not trial.passed:
        yield f"    expected  {parts(trial.sample.expected)}"
