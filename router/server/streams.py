"""Opening the stream of a reply, and what follows its end: metrics, span, stored response and recording."""

import math
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup
from msgspec import Struct
from msgspec.structs import replace

from thinkroute.actors.log import log_failure
from thinkroute.router import Router, Stream, Summary
from thinkroute.router.adapters import Style
from thinkroute.router.models.prompt import Prompt
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.router.server.catalog import ServedModel
from thinkroute.router.server.metrics import Metrics
from thinkroute.router.server.settings import ReplyStep, Settings
from thinkroute.router.server.step import through
from thinkroute.router.server.storage.responses import NewRecord, StoredResponses
from thinkroute.router.server.tracing import StreamSpan
from thinkroute.schemas import Event

# How long a streamed reply's headers wait for the engine to accept it. A later refusal is an error event.
ACCEPT_SECONDS = 5.0
# Most of a token's cost is its event. So a reply that isn't streamed asks for this many tokens in each.
WHOLE_REPLY_INTERVAL = 16
HIDDEN_REASONING = {"reasoning": "hidden"}
"""The label of a stream whose request asked for no reasoning. Only the operator may read that."""


class Prepared(Struct, frozen=True, kw_only=True):
    """A request that has been read and rendered, and is ready for its engine."""

    id: str
    served: ServedModel
    style: Style
    prompt: Prompt
    record: NewRecord | None
    """What will be stored of a Responses request, unless it said `store: false`."""

    @property
    def background(self) -> bool:
        return self.record is not None and self.record.background


class Opened(NamedTuple):
    stream: Stream
    saved: anyio.Event
    """Set once the stream has ended, and has been stored and recorded."""


class StreamOpener:
    """It opens streams inside `running`, whose tasks outlast a request's own when its client disconnects."""

    _tasks: TaskGroup

    def __init__(
        self,
        settings: Settings,
        router: Router,
        stored: StoredResponses,
        metrics: Metrics,
        step: ReplyStep | None,
    ) -> None:
        self._settings, self._router, self._stored, self._metrics = settings, router, stored, metrics
        self._step = step
        self._model_router = router
        if step is not None:
            self._model_router = Router(
                max_streams=settings.max_streams,
                max_stream_bytes=settings.max_stream_bytes,
                idle_timeout=settings.idle_timeout,
                max_retained_streams=0,
            )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """On the way out, open streams are cancelled, and are stored and recorded as they stand."""
        async with AsyncExitStack() as stack:
            if self._step is not None:
                await stack.enter_async_context(self._model_router)
            self._tasks = await stack.enter_async_context(anyio.create_task_group())
            stack.push_async_callback(self._router.drain, 0)
            yield

    async def open(self, prepared: Prepared, request_id: str, headers: Mapping[str, str]) -> Opened:
        """Start the model on a request, which came with `headers`.

        Raises:
            Whatever `Model.open` does, and `HttpError` if there is no room to store the response.
        """
        request, record = prepared.prompt.request, prepared.record
        labels = {"model": prepared.served.label, "request_id": request_id}
        if request.caller:
            labels["key"] = request.caller
        if prepared.style.hide_reasoning:
            labels |= HIDDEN_REASONING
        recorder = Recorder() if self._settings.record else None
        if record:
            self._stored.begin(record)
        span = StreamSpan(request, labels, headers)
        try:
            stream = source = await self._open_model(prepared, labels, span, recorder)
            if self._step is not None:
                stream = await self._open_step(self._step, source, prepared, labels, span)
        except BaseException as error:
            span.refused(error)
            if record:
                self._stored.abandon(record)
            raise
        saved = anyio.Event()
        if record or recorder or source is not stream:
            self._tasks.start_soon(self._save, stream, source, record, recorder, saved)
        else:
            saved.set()
        return Opened(stream, saved)

    async def _open_model(
        self, prepared: Prepared, labels: dict[str, str], span: StreamSpan, recorder: Recorder | None
    ) -> Stream:
        def ended(summary: Summary) -> None:
            self._metrics.model_ended(summary)
            if is_reply:
                self._reply_ended(span, summary)

        is_reply = self._step is None
        is_streamed, interval = prepared.prompt.request.stream, self._settings.stream_interval
        wait = ACCEPT_SECONDS if is_streamed else math.inf
        return await prepared.served.model.open(
            self._model_router,
            prepared.prompt,
            id=prepared.id if is_reply else None,
            options=replace(prepared.served.options, stream_reasoning=is_streamed or prepared.background),
            wait=0 if prepared.background else wait,
            recorder=recorder,
            headers=span.headers,
            stream_interval=interval if is_streamed else max(interval, WHOLE_REPLY_INTERVAL),
            labels=labels if is_reply else labels | {"stage": "before_step"},
            on_end=ended,
        )

    async def _open_step(
        self, step: ReplyStep, source: Stream, prepared: Prepared, labels: dict[str, str], span: StreamSpan
    ) -> Stream:
        try:
            return await self._router.open(
                "plain",
                id=prepared.id,
                source=through(step, source),
                labels=labels,
                input_tokens=prepared.prompt.tokens,
                # A step may hold a whole reply back. The model's own stream notices a silent engine.
                idle_timeout=None,
                on_end=lambda summary: self._reply_ended(span, summary),
            )
        except BaseException:
            await source.cancel()
            raise

    def _reply_ended(self, span: StreamSpan, summary: Summary) -> None:
        self._metrics.reply_ended(summary)
        span.ended(summary)

    async def _save(
        self,
        stream: Stream,
        source: Stream,
        record: NewRecord | None,
        recorder: Recorder | None,
        saved: anyio.Event,
    ) -> None:
        """`source` is the model's own stream, which is `stream` itself unless there is a step."""
        await stream.wait()
        await source.cancel()
        try:
            if record:
                self._stored.end(record, await events_of(stream))
                await self._stored.shared()
            if recorder and self._settings.record:
                path = self._settings.record / f"{stream.id}.jsonl"
                await to_thread.run_sync(recorder.save, path, await source.wait())
        except Exception as error:
            # A full disk must fail neither this reply nor, through the task group, the server.
            log_failure("stream not kept", error, id=stream.id)
        finally:
            saved.set()


async def events_of(stream: Stream) -> list[Event]:
    """All of a stream's events, once it has ended."""
    return [event async for batch in stream.events().batches() for event in batch]
