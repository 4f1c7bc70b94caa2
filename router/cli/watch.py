"""`thinkroute watch`: a running server's streams, read from its /v1/events and drawn as `route` draws."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
import typer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from thinkroute.router.cli.view import FRAME_SECONDS, NARROWEST_PANE, Pane, grid, plain
from thinkroute.router.engines.upstream.sse import EventReader
from thinkroute.router.server import missing_extra
from thinkroute.schemas import Envelope, ThinkrouteError

CONNECT_SECONDS = 10
SHORTEST_PANE = 8


class WatchFailed(ThinkrouteError):
    """The server can't be watched, or has ended the subscription."""


class _ErrorFrame(msgspec.Struct):
    message: str


def watch(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://127.0.0.1:8000.")],
    admin_key: Annotated[
        str, typer.Option(envvar="THINKROUTE_ADMIN_KEY", metavar="KEY", help="The server's --admin-key.")
    ],
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME:VALUE", help="Only streams with this label.")
    ] = None,
) -> None:
    """Show a server's streams as they run, until Ctrl-C. In a pipe, each is printed when it ends."""
    console = Console()
    envelopes = _envelopes(_events_url(url), admin_key.strip(), label or [])
    drawing = console.is_terminal and not console.is_dumb_terminal
    with suppress(KeyboardInterrupt):
        asyncio.run(_draw(envelopes, console) if drawing else _print(envelopes))


def _events_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            base = parts.path.rstrip("/").removesuffix("/v1/events").removesuffix("/v1")
            return f"{parts.scheme}://{parts.netloc}{base}/v1/events"
    raise WatchFailed("Give the server's URL, such as http://127.0.0.1:8000.")


async def _envelopes(url: str, key: str, labels: list[str]) -> AsyncIterator[Envelope]:
    try:
        import aiohttp
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None
    query = [("label", label) for label in labels]
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
            session.get(url, params=query, headers={"x-api-key": key}, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise _refusal(response.status, await response.content.read(4096))
            reader = EventReader()
            async for piece in response.content.iter_any():
                for data in reader.feed(piece):
                    if envelope := _decode(data):
                        yield envelope
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise WatchFailed(f"The server can't be watched: {error}") from None
    raise WatchFailed("The server ended the subscription.")


def _decode(data: bytes) -> Envelope | None:
    """`None` for what only a later release knows."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(data, type=Envelope)
    with suppress(msgspec.DecodeError):
        raise WatchFailed(msgspec.json.decode(data, type=_ErrorFrame).message)
    return None


def _refusal(status: int, body: bytes) -> WatchFailed:
    cause = ""
    with suppress(msgspec.DecodeError, KeyError):
        cause = msgspec.json.decode(body, type=dict[str, _ErrorFrame])["error"].message
    if status in (401, 404):
        cause = "Check the URL, and that the server was started with this --admin-key."
    return WatchFailed(f"The server answered HTTP {status}. {cause}".strip())


def _add(panes: dict[str, Pane], envelope: Envelope) -> Pane:
    if envelope.stream_id not in panes:
        shown = (f"{name}:{value}" for name, value in envelope.labels.items() if name != "request_id")
        panes[envelope.stream_id] = Pane(envelope.stream_id, " ".join(shown))
    pane = panes[envelope.stream_id]
    pane.events.append(envelope.event)
    return pane


async def _print(envelopes: AsyncIterator[Envelope]) -> None:
    panes: dict[str, Pane] = {}
    async for envelope in envelopes:
        if _add(panes, envelope).finished:
            print(plain(panes.pop(envelope.stream_id)), end="\n\n", flush=True)


async def _draw(envelopes: AsyncIterator[Envelope], console: Console) -> None:
    panes: dict[str, Pane] = {}

    async def read() -> None:
        async for envelope in envelopes:
            _add(panes, envelope)

    reading = asyncio.create_task(read())
    with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
        while not reading.done():
            await asyncio.wait([reading], timeout=FRAME_SECONDS)
            live.update(_screen(panes, console), refresh=True)
    await reading


def _screen(panes: dict[str, Pane], console: Console) -> Group:
    """The panes that fit. Finished ones stay until their room is needed, and are then forgotten."""
    height = console.height - 2
    room = max(1, console.width // NARROWEST_PANE) * max(1, height // SHORTEST_PANE)
    finished = [id for id, pane in panes.items() if pane.finished]
    running = len(panes) - len(finished)
    for id in finished[: max(0, len(panes) - room)]:
        del panes[id]
    shown = list(panes.values())[:room]
    hidden = f", {running - room} of them not shown" if running > room else ""
    status = Text(f"{running} running{hidden}. Ctrl-C leaves. ", "dim", end="")
    return Group(grid(shown, console, height=height), status) if shown else Group(status)
