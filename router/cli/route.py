"""`thinkroute route`: replays recordings through a router, and shows the streams side by side."""

import signal
from pathlib import Path
from typing import Annotated

import anyio
import typer
from msgspec.structs import asdict
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from thinkroute.actors import fold, get_dialect
from thinkroute.router import Router, Stream
from thinkroute.router.cli.text import print_json
from thinkroute.router.cli.view import FRAME_SECONDS, Pane, grid, plain
from thinkroute.router.recordings.output import raw_text
from thinkroute.router.recordings.replay import Recording

# Left to their own pace, recordings from a slow machine would take minutes to watch.
LONGEST_PAUSE = 0.04


def route(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Recorded streams.")],
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Cut each stream after this many tokens.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one turn a line, in the files' order.")
    ] = False,
    speed: Annotated[
        float | None, typer.Option(min=0.001, help="Replay at this multiple of the recorded pace.")
    ] = None,
    dialect: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="Parse as this dialect instead.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Also show all that the model wrote, unparsed.")] = False,
) -> None:
    """Replay recorded streams through the router, all at once. Ctrl-C cancels them."""
    chosen = None if dialect is None else get_dialect(dialect)
    recordings = [Recording.read(file, dialect=chosen) for file in files]
    panes = [
        Pane(file.stem, recording.header.title, raw_text(recording) if raw else None)
        for file, recording in zip(files, recordings, strict=True)
    ]
    console = Console()
    watching = console.is_terminal and not console.is_dumb_terminal and not as_json
    longest_pause = None if speed else LONGEST_PAUSE if watching else 0.0
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True

    async def follow(stream: Stream, pane: Pane) -> None:
        async for event in stream.events():
            pane.events.append(event)

    async def run(live: Live) -> None:
        async with anyio.create_task_group() as tasks, Router() as router:
            for recording, pane in zip(recordings, panes, strict=True):
                stream = await recording.open(
                    router, max_tokens=max_tokens, speed=speed or 1.0, longest_pause=longest_pause
                )
                tasks.start_soon(follow, stream, pane)
            while not interrupted and not all(pane.finished for pane in panes):
                if watching:
                    # The terminal echoes ^C, which after a full line would push the picture down.
                    hint = Text("Ctrl-C cancels. ", "dim", end="")
                    live.update(Group(grid(panes, console, height=console.height - 2), hint), refresh=True)
                await anyio.sleep(FRAME_SECONDS)
            await router.cancel_all()

    # A flag, not an exception, so that the streams end in order and flush what they hold.
    usual = signal.signal(signal.SIGINT, interrupt)
    live = Live(console=console, auto_refresh=False, transient=True, vertical_overflow="crop")
    try:
        if watching:
            live.start()
        anyio.run(run, live)
    finally:
        live.stop()
        signal.signal(signal.SIGINT, usual)

    if as_json:
        for pane in panes:
            print_json(asdict(fold(pane.events)) | ({"raw": pane.raw} if raw else {}))
    elif watching:
        console.print(grid(panes, console))
    else:
        print("\n\n".join(plain(pane) for pane in panes), flush=True)
    if interrupted:
        raise typer.Exit(130)
