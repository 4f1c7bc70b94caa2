"""An audit log of every call and ending on a router: python examples/audit_log.py examples/*.jsonl

`audit` is the part to copy. The rest replays recordings, so that there is something to log without a model.
"""

import sys
from collections.abc import AsyncIterable
from typing import BinaryIO

import anyio
import msgspec

from thinkroute import Finished, Router, ToolCall
from thinkroute.router.recordings import Recording
from thinkroute.schemas import Envelope


async def audit(envelopes: AsyncIterable[Envelope], log: BinaryIO) -> None:
    """Write one JSON line for each event, with its stream's id and labels, until the router closes."""
    file = anyio.wrap_file(log)  # A slow disk then delays this log, and no stream.
    async for envelope in envelopes:
        await file.write(msgspec.json.encode(envelope) + b"\n")
        await file.flush()


async def main(paths: list[str]) -> None:
    # The router closes first, which ends the watch once the log has caught up.
    async with anyio.create_task_group() as tasks, Router() as router:
        tasks.start_soon(audit, router.watch(types=(ToolCall, Finished)), sys.stdout.buffer)
        streams = [await Recording.read(path).open(router) for path in paths]
        for stream in streams:
            await stream.wait()


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:])
