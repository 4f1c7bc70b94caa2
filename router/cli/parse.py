"""`thinkroute parse`: splits one model output, from a file or a pipe, and prints it as JSON."""

import codecs
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import typer

from thinkroute.actors import Parser, fold
from thinkroute.router.cli.text import BadFile, not_utf8, print_json, read_json
from thinkroute.schemas import Event, FinishReason, InvalidOptions, InvalidTools, Options


def parse(
    dialect: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="One of `thinkroute dialects`, or a dialect's file.")
    ],
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="The model's output. Standard input if left out.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The prompt, or just its last turn.")] = None,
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
) -> None:
    """Split one output into reasoning, answer and tool calls, and print the turn as JSON."""
    reasons: tuple[FinishReason, ...] = get_args(FinishReason)
    if finish not in reasons:
        raise InvalidOptions(f"--finish must be one of {', '.join(reasons)}, not {finish!r}.")
    try:
        chosen = msgspec.json.decode(options, type=Options)
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidOptions(f"--options: {error}") from None
    try:
        parser = Parser(dialect, prompt=prompt, tools=_read_tools(tools) if tools else None, options=chosen)
    except InvalidTools as error:
        raise BadFile(f"{tools}: {error}") from None

    def parsed() -> Iterator[Event]:
        for text in _read(file):
            yield from parser.feed(text)
        yield from parser.finish(reasons[reasons.index(finish)])

    for value in parsed() if events else [fold(parsed())]:
        print_json(value)


def _read_tools(path: Path) -> list[Any]:
    """A list of tools, a request that has one, or a single tool."""
    tools = read_json(path)
    if isinstance(tools, dict):
        tools = tools.get("tools", [tools])
    if not isinstance(tools, list):
        raise BadFile(f"{path}: expected a JSON list of tool definitions.")
    return tools


def _read(path: Path | None) -> Iterator[str]:
    """The text as it arrives, which a text file object would wait to have a line of."""
    piped = path is None or str(path) == "-"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    lines = 0
    with open(sys.stdin.fileno() if piped else str(path), "rb", closefd=not piped) as file:
        try:
            while data := file.read1():
                yield decoder.decode(data)
                lines += data.count(b"\n")
            yield decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            raise not_utf8("standard input" if piped else path, error, lines) from None
