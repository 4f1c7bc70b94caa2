"""`thinkroute inspect`: serves the inspector on a folder of recordings."""

from pathlib import Path
from typing import Annotated

import typer

from thinkroute.router.server import missing_extra


def inspect(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A folder of recordings.", exists=True, file_okay=False)
    ],
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port on 127.0.0.1. 0 picks a free one.")
    ] = 0,
) -> None:
    """Serve a web page that shows recorded streams: prompt, raw output, and what became of it."""
    try:
        from thinkroute.router.server.inspecting import run
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None
    run(folder, port)
