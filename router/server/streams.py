"""Opening the stream of a reply, and what follows its end: metrics, the stored response and a recording."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple, Self

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup
from msgspec import Struct
from msgspec.structs import replace

from thinkroute.actors.log import log_failure
from thinkroute.router import Router, Stream
from thinkroute.router.adapters import Style
from thinkroute.router.prompts.prompt import Prompt
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.router.server.catalog import ServedModel
from thinkroute.router.server.metrics import Metrics
from thinkroute.router.server.settings import Settings, Step
from thinkroute.router.server.storage.stored import Record, Stored
from thinkroute.schemas import Event

# How long a reply waits for the engine to accept it. A refusal in that time has an HTTP status.
ACCEPT_SECONDS = 5.0


class Prepared(Struct, frozen=True, kw_only=True):
    """A request that has been read and rendered, and is ready for its engine."""

    id: str
    served: ServedModel
    style: Style
    prompt: Prompt
    record: Record | None
    """What will be stored of a Responses request, unless it said `store: false`."""

    @property
    def background(self) -> bool:
        return self.record is not None and self.record.background


class Opened(NamedTuple):
    stream: Stream
    saved: anyio.Event
    """Set once the stream has ended, and has been stored and recorded."""


class StreamOpener:
    """Its tasks outlast the request's own, which a disconnect cancels."""

    def __init__(
        self, settings: Settings, router: Router, stored: Stored, metrics: Metrics, tasks: TaskGroup
    ) -> None:
        self._settings, self._router, self._stored, self._metrics = settings, router, stored, metrics
        self._tasks = tasks

    @classmethod
    @asynccontextmanager
    async def running(
        cls, settings: Settings, router: Router, stored: Stored, metrics: Metrics, step: Step | None
    ) -> AsyncIterator[Self]:
        """On the way out, open streams are cancelled, and are stored and recorded as they stand."""
        async with anyio.create_task_group() as tasks:
            yield cls(settings, router, stored, metrics, tasks)
            await router.drain(0)

    async def open(self, prepared: Prepared, request_id: str) -> Opened:
        """Start the model.

        Raises:
            Whatever `Model.open` does, and `Refused` if there is no room to store the response.
        """
        served, request, record = prepared.served, prepared.prompt.request, prepared.record
        labels = {"model": served.label, "request_id": request_id}
        if request.caller:
            labels["key"] = request.caller
        recorder = Recorder() if self._settings.record else None
        if record:
            self._stored.begin(record)
        try:
            stream = await served.model.open(
                self._router,
                prepared.prompt,
                id=prepared.id,
                options=replace(served.options, stream_reasoning=request.stream or prepared.background),
                wait=0 if prepared.background else min(ACCEPT_SECONDS, self._settings.keep_alive),
                recorder=recorder,
                labels=labels,
                on_end=partial(self._metrics.stream_ended, served.label, request.caller),
            )
        except BaseException:
            if record:
                self._stored.shelf.drop(record.id)
            raise
        saved = anyio.Event()
        if record or recorder:
            self._tasks.start_soon(self._save, stream, record, recorder, saved)
        else:
            saved.set()
        return Opened(stream, saved)

    async def _save(
        self, stream: Stream, record: Record | None, recorder: Recorder | None, saved: anyio.Event
    ) -> None:
        finished = await stream.wait()
        try:
            if record:
                self._stored.end(record, await events_of(stream))
                await self._stored.shelf.mirrored(stream.id)
            if recorder and self._settings.record:
                path = self._settings.record / f"{stream.id}.jsonl"
                await to_thread.run_sync(recorder.save, path, finished)
        except Exception as error:
            # A full disk must fail neither this reply nor, through the task group, the server.
            log_failure("stream not kept", error, id=stream.id)
        finally:
            saved.set()


async def events_of(stream: Stream) -> list[Event]:
    """All of a stream's events, once it has ended."""
    return [event async for batch in stream.events().batches() for event in batch]
