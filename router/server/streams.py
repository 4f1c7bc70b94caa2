"""Opening the stream of a reply, and what follows its end: metrics, span, stored response and recording."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct
from msgspec.structs import replace

from thinkroute.actors.log import log_failure
from thinkroute.router import Router, Stream, Summary
from thinkroute.router.adapters import Style
from thinkroute.router.models.prompt import Prompt
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.router.recordings.requests import Asked
from thinkroute.router.server.catalog import ServedModel
from thinkroute.router.server.metrics import Metrics
from thinkroute.router.server.recording import RecordingWriter
from thinkroute.router.server.settings import ReplyStep, Settings
from thinkroute.router.server.step import through
from thinkroute.router.server.storage.responses import NewRecord, StoredResponses
from thinkroute.router.server.tracing import StreamSpan
from thinkroute.schemas import Finished, InvalidRequest, Request
from thinkroute.schemas.recording import RecordedRequest
from thinkroute.schemas.request import token_fields

# How long a streamed reply's headers wait for the engine to accept it. A later refusal is an error event.
ACCEPT_SECONDS = 5.0
# Most of a token's cost is its event. So a reply that isn't streamed asks for this many tokens in each.
WHOLE_REPLY_INTERVAL = 16
HIDDEN_REASONING = {"reasoning": "hidden"}
"""The label of a stream whose request or model leaves reasoning out. Only the operator may read that."""
TRANSIENT = {"store": "false"}
"""The label of a stream whose request said `store: false`."""
# Such a stream's log is kept just long enough for subscribers on other replicas to read its end.
TRANSIENT_SECONDS = 5.0
# At shutdown, how long the last endings may take to reach the store.
LAST_WRITE_SECONDS = 5.0


class Prepared(Struct, frozen=True, kw_only=True):
    """A request that has been read and rendered, and is ready for its engine."""

    id: str
    served: ServedModel
    style: Style
    prompt: Prompt
    transient: bool
    new: NewRecord | None
    """What will be stored of a Responses request, unless it said `store: false`."""
    http_request: RecordedRequest | None
    """What will be recorded of it, with `--record-prompts`."""

    @property
    def background(self) -> bool:
        return self.new is not None and self.new.record.background


class Opened(NamedTuple):
    stream: Stream
    saving: list[anyio.Event]

    async def saved(self) -> None:
        """Wait until the stream has ended and has been stored and recorded, so that its client may know."""
        await self.stream.wait()
        for step in self.saving:
            await step.wait()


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
        self.recordings = RecordingWriter(settings.record, settings) if settings.record else None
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
            try:
                yield
            finally:
                await self._router.drain(0)
                self._tasks.cancel_scope.deadline = anyio.current_time() + LAST_WRITE_SECONDS

    def refuse_leaks(self, request: Request, served: ServedModel) -> None:
        """Raises InvalidRequest if the tokens that a request asks for would show what the operator hides."""
        if self._step is not None and (names := token_fields(request)):
            name, cause = names[0], "this server checks each reply, and its tokens would bypass the check"
        elif request.return_token_ids and not served.options.include_reasoning:
            name, cause = "return_token_ids", "this server hides the model's reasoning, which ids would show"
        else:
            return
        raise InvalidRequest(f"{name}: {cause}. Leave it out.", param=name)

    def refuse_leaking_prompt(self, request: Request, served: ServedModel) -> None:
        """The same for a rendered prompt, in which a returned turn has all that the model wrote of it."""
        hides = self._step is not None or not served.options.include_reasoning
        if hides and any(message.role == "assistant" for message in request.messages):
            raise InvalidRequest(
                "This server hides a part of what the model writes, which an earlier turn in a prompt would "
                "show. Render a conversation that has no turn of the assistant's."
            )

    async def open(self, prepared: Prepared, request_id: str, headers: Mapping[str, str]) -> Opened:
        """Start the model on a request, which came with `headers`.

        Raises:
            Whatever `Model.open` does, and whatever `StoredResponses.create` does.
        """
        request, recordings = prepared.prompt.request, self.recordings
        labels = labels_of(request_id, request.caller, prepared.served)
        if prepared.style.hide_reasoning or not prepared.served.options.include_reasoning:
            labels |= HIDDEN_REASONING
        if prepared.transient:
            labels |= TRANSIENT
        if recordings is None:
            return await self._open(prepared, labels, headers, None)
        recorder = recordings.recorder(prepared.http_request)
        recorder.describe(prepared.served.model.dialect, Asked(request), id=prepared.id, labels=labels)
        try:
            return await self._open(prepared, labels, headers, recorder)
        except Exception as error:
            await recordings.save_refusal(prepared.id, recorder, error)
            raise
        except BaseException:
            # The client left before the engine had accepted its request.
            self._tasks.start_soon(recordings.save, prepared.id, recorder, Finished(reason="cancelled"))
            raise

    async def _open(
        self,
        prepared: Prepared,
        labels: dict[str, str],
        headers: Mapping[str, str],
        recorder: Recorder | None,
    ) -> Opened:
        if new := prepared.new:
            await self._stored.create(new)
        span = StreamSpan(prepared.prompt.request, labels, headers)
        try:
            stream = source = await self._open_model(prepared, labels, span, recorder)
            if self._step is not None:
                stream = await self._open_step(self._step, source, prepared, labels, span)
        except BaseException as error:
            span.refused(error)
            if new:
                self._tasks.start_soon(self._stored.abandon, new.record)
            raise
        saved = []
        if new:
            saved.append(self._in_background(partial(self._stored.keep, new, stream), stream.id))
        if recorder or source is not stream:
            saved.append(self._in_background(partial(self._record, stream, source, recorder), stream.id))
        return Opened(stream, saved)

    def _in_background(self, save: Callable[[anyio.Event], Awaitable[None]], id: str) -> anyio.Event:
        """Run `save`. The event is set when it is done, or sooner by `save` itself."""

        async def run() -> None:
            try:
                await save(done)
            except Exception as error:
                # A failure here must fail neither this reply nor, through the task group, the server.
                log_failure("stream not kept", error, id=id)
            finally:
                done.set()

        done = anyio.Event()
        self._tasks.start_soon(run)
        return done

    async def _open_model(
        self, prepared: Prepared, labels: dict[str, str], span: StreamSpan, recorder: Recorder | None
    ) -> Stream:
        def ended(summary: Summary) -> None:
            self._metrics.model_ended(summary, prepared.prompt)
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
            retention=_retention(prepared),
            wait_for_store=False,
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
                retention=_retention(prepared),
                wait_for_store=False,
            )
        except BaseException:
            await source.cancel()
            raise

    def _reply_ended(self, span: StreamSpan, summary: Summary) -> None:
        self._metrics.reply_ended(summary)
        span.ended(summary)

    async def _record(
        self, stream: Stream, source: Stream, recorder: Recorder | None, _: anyio.Event
    ) -> None:
        """`source` is the model's own stream, which is `stream` itself unless there is a step."""
        await stream.wait()
        await source.cancel()
        if recorder and self.recordings:
            await self.recordings.save(stream.id, recorder, await source.wait())


def labels_of(request_id: str, caller: str, served: ServedModel | None) -> dict[str, str]:
    """Those that lead to a request. It may be refused before its model is known."""
    model, key = {"model": served.label} if served else {}, {"key": caller} if caller else {}
    return model | {"request_id": request_id} | key


def _retention(prepared: Prepared) -> float:
    return TRANSIENT_SECONDS if prepared.transient else math.inf
