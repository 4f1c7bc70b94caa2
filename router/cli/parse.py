"""`thinkroute parse`: splits a model's output, from a file or a pipe, and prints it as JSON."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import typer

from thinkroute.actors import Parser, fold, get_dialect
from thinkroute.actors.parser.tools import read_tools
from thinkroute.router.cli.rows import RowDefaults, print_turns
from thinkroute.router.cli.text import BadFile, not_utf8, open_input, print_json, read_json
from thinkroute.schemas import Event, FinishReason, InvalidOptions, InvalidTools, Options


def parse(
    dialect: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="One of `thinkroute dialects`, or a dialect's file."),
    ] = None,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="The model's output. Standard input if left out.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The prompt, or just its last turn.")
    ] = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON list of tool definitions.")
    ] = None,
    finish: Annotated[
        str, typer.Option(metavar="REASON", help="How the output ended: stop, length, cancelled or error.")
    ] = "stop",
    options: Annotated[
        str, typer.Option(metavar="JSON", help='Parsing options, such as {"thinking": true}.')
    ] = "{}",
    events: Annotated[
        bool, typer.Option("--events", help="Print each event as a line, as input arrives.")
    ] = False,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Read many outputs, one JSON row each, and print one turn a line.")
    ] = False,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --jsonl, the key that holds a row's output.")
    ] = None,
) -> None:
    """Split a model's output into reasoning, answer and tool calls, and print the turn as JSON."""
    if jsonl and events:
        raise InvalidOptions("--events is for one output, and --jsonl for many. Leave one of them out.")
    if field is not None and not jsonl:
        raise InvalidOptions("--field names a key of each row, so it needs --jsonl.")
    reasons: tuple[FinishReason, ...] = get_args(FinishReason)
    if finish not in reasons:
        raise InvalidOptions(f"--finish must be one of {', '.join(reasons)}, not {finish!r}.")
    try:
        chosen = msgspec.json.decode(options, type=Options)
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidOptions(f"--options: {error}") from None
    named = None if dialect is None else get_dialect(dialect)
    declared, reason = _read_tools(tools) if tools else None, reasons[reasons.index(finish)]
    if jsonl:
        defaults = RowDefaults(
            dialect=named, prompt=prompt, tools=declared, finish=reason, options=chosen, field=field
        )
        if not print_turns(file, defaults):
            raise typer.Exit(1)
        return
    if named is None:
        raise InvalidOptions("Name the output's format with --dialect. `thinkroute dialects` lists them.")
    parser = Parser(named, prompt=prompt, tools=declared, options=chosen)

    def parsed() -> Iterator[Event]:
        for text in _read(file):
            yield from parser.feed(text)
        yield from parser.finish(reason)

    for value in parsed() if events else [fold(parsed())]:
        print_json(value)


def _read_tools(path: Path) -> list[Any]:
    """A list of tools, a request that has one, or a single tool."""
    tools = read_json(path)
    if isinstance(tools, dict):
        tools = tools.get("tools", [tools])
    if not isinstance(tools, list):
        raise BadFile(f"{path}: expected a JSON list of tool definitions.")
    try:
        read_tools(tools)
    except InvalidTools as error:
        raise BadFile(f"{path}: {error}") from None
    return tools


def _read(path: Path | None) -> Iterator[str]:
    """The text as it arrives, which a text file object would wait to have a line of."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    lines = 0
    with open_input(path, "rb") as (name, file):
        try:
            while data := file.read1():
                yield decoder.decode(data)
                lines += data.count(b"\n")
            yield decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            raise not_utf8(name, error, lines) from None
