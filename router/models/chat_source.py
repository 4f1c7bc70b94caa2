"""Runs a chat job as a stream's source. A chat route can't continue a reply, so nothing here steers."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from msgspec.structs import replace

from thinkroute.actors.actor import Actor
from thinkroute.actors.policies import Policy
from thinkroute.actors.policies.guarantees import Guarantees
from thinkroute.router.models.chat_markers import ReasoningOptions
from thinkroute.router.models.engine import Engine, Job, conversation_of
from thinkroute.router.models.prompt import Prompt
from thinkroute.router.models.requirements import requirements_of
from thinkroute.router.models.source import JobSource
from thinkroute.router.prompts.images import refuse_new_images, without_images
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.schemas import InvalidRequest, Item, Options


def chat_job(prompt: Prompt, engine: Engine, name: str, headers: Mapping[str, str] | None) -> Job:
    request = prompt.request
    return Job(
        ids=[],
        max_tokens=prompt.max_tokens,
        model=request.model if request.model in engine.adapters else name,
        sampling=request.sampling,
        schema=None if prompt.tools else request.output_schema,
        output_grammar=request.output_grammar,
        headers=dict(headers or {}),
        conversation=conversation_of(request),
        chat=request,
    )


def stream_settings(
    prompt: Prompt, options: Options, first: Sequence[Policy], more: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of `Router.open` that hold a chat reply to its request. `first` are policies to lead."""
    request = prompt.request
    checks = Guarantees(requirements_of(request))
    reasoning = [ReasoningOptions(options)] if ReasoningOptions.needed(options) else []
    return {
        "input_tokens": prompt.tokens,
        "stop": request.stop,
        "max_calls": None if request.parallel_calls else 1,
        **more,
        "policies": [*first, *reasoning, *[checks] * checks.needed, *more.get("policies", ())],
    }


class ChatJobSource(JobSource):
    def __init__(self, engine: Engine, job: Job, recorder: Recorder | None) -> None:
        super().__init__(_ImageFallback(engine), job, recorder)

    def run(self, actor: Actor) -> AsyncGenerator[Item, None]:
        # Until the upstream sends its counts, the actor has only counted chunks.
        actor.count_as_estimate()
        return super().run(actor)


class _ImageFallback(Engine):
    """Tries a job again with notes for its images, if the upstream refuses those and none of them is new.

    Most upstreams don't say beforehand whether their model can see.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[AsyncIterator[Item]]:
        async with AsyncExitStack() as stack:
            try:
                items = await stack.enter_async_context(self._engine.generate(job))
            except InvalidRequest as refusal:
                if refusal.param != "images" or job.chat is None:
                    raise
                try:
                    refuse_new_images(job.chat)
                except InvalidRequest:
                    raise refusal from None  # the upstream's words say what is wrong with the image
                noted = replace(job, chat=without_images(job.chat))
                items = await stack.enter_async_context(self._engine.generate(noted))
            yield items
