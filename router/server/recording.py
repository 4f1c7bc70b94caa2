"""What `--record` writes: a file for each stream, and for each request to a model that was refused.

A request that lacks its key never comes this far, so a stranger can't fill the disk.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread

from thinkroute.actors.log import log_failure
from thinkroute.router.recordings import Recorder
from thinkroute.router.server.http.errors import status_of
from thinkroute.router.server.settings import Settings
from thinkroute.schemas import Finished
from thinkroute.schemas.recording import RecordedRequest


class RecordingWriter:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._keeps_prompts = folder, settings.record_prompts

    def request(self, route: str, body: bytes) -> RecordedRequest | None:
        """What a recording keeps of an HTTP request. Its headers hold keys, so they never are."""
        return (
            RecordedRequest(route=route, body=body.decode(errors="replace")) if self._keeps_prompts else None
        )

    def recorder(self, request: RecordedRequest | None) -> Recorder:
        return Recorder(prompts=self._keeps_prompts, request=request)

    async def save(self, id: str, recorder: Recorder, finished: Finished) -> None:
        await self._write(id, partial(recorder.save, finished=finished))

    async def save_refusal(self, id: str, recorder: Recorder, error: Exception) -> None:
        await self._write(id, partial(recorder.save_refusal, error=error, status=status_of(error)))

    async def _write(self, id: str, save: Callable[[Path], None]) -> None:
        try:
            # A client that leaves cancels its request's task, which must not lose the file.
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(save, self._folder / f"{id}.jsonl")
        except Exception as error:
            # A full disk must not change what the client gets.
            log_failure("stream not kept", error, id=id)
