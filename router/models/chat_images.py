"""A `Model`'s requests that hold images. Only the upstream can turn an image into tokens.

Such a request goes to the upstream's chat route, which is asked to leave the reply unparsed. The prompt is
still rendered here, without its images, so that our parser knows where the reply starts.
"""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from thinkroute.actors.actor import Actor
from thinkroute.actors.parser.writing import describe_calls
from thinkroute.actors.stream import Stream
from thinkroute.router.models.chat_prompt import chat_prompt, image_tokens
from thinkroute.router.models.chat_source import ChatJobSource, chat_job, stream_settings
from thinkroute.router.models.prompt import Prompt
from thinkroute.router.prompts.images import without_images
from thinkroute.router.prompts.renderer import Renderer
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.schemas import Item, Options, ReasoningChunk, Request, Text

if TYPE_CHECKING:
    from thinkroute.router import Router
    from thinkroute.router.models.model import Model


class ImageRoute:
    """Prepares and opens the requests that it `takes`, in its model's place."""

    def __init__(self, model: "Model", renderer: Renderer, template_kwargs: Mapping[str, Any] | None) -> None:
        self._model = model
        self._renderer = renderer
        self._template_kwargs = dict(template_kwargs or {})

    def takes(self, request: Request) -> bool:
        """Whether the request has images for the model to see. With a prefill, old ones become notes."""
        messages = request.messages[-2:] if request.prefill else request.messages
        return self._model.engine.images and any(message.images for message in messages)

    def prepare(self, request: Request) -> Prompt:
        model = self._model
        rendered = self._renderer.render(without_images(request), model.context_length)
        # The upstream's template must get the variables that ours got, or the two prompts could end apart.
        hints = model.dialect.template
        switches = {} if request.thinking is None else dict.fromkeys(hints.thinking, request.thinking)
        variables = dict(hints.keep_reasoning) | self._template_kwargs | switches | request.template_kwargs
        tokens = len(rendered.ids) + image_tokens(request)
        prompt = chat_prompt(replace(request, template_kwargs=variables), model.engine, tokens)
        return replace(prompt, ids=rendered.ids.to_list(), phase=rendered.phase)

    async def open(
        self,
        router: "Router",
        prompt: Prompt,
        *,
        stop_ids: frozenset[int],
        options: Options,
        wait: float,
        recorder: Recorder | None,
        headers: Mapping[str, str] | None,
        **more: Any,
    ) -> Stream:
        model, request = self._model, prompt.request
        required = request.tool_choice == "required"
        tools = [tool for tool in request.tools if prompt.tools and request.tool_name in (None, tool.name)]
        job = chat_job(prompt, model.engine, model.name, headers)
        if required or any(tool.strict for tool in tools):
            calls = describe_calls(model.dialect, tools, required=required, parallel=request.parallel_calls)
            job = replace(job, calls=calls)
        if job.schema is not None or job.output_grammar is not None:
            # The upstream may apply a grammar from the first token, even inside an open think block.
            options = replace(options, unclosed="content")
        source = _RawChatSource(model.engine, replace(job, stop_ids=stop_ids), recorder)
        return await source.open(
            router,
            model.dialect,
            wait=wait,
            prompt=prompt.ids,
            tools=prompt.tools,
            tokenizer=model.tokenizer,
            options=options,
            **stream_settings(prompt, options, [], more),
        )


class _RawChatSource(ChatJobSource):
    """Fits the reply to a parser that has read the prompt, whether it comes as ids, as text or split."""

    async def run(self, actor: Actor) -> AsyncGenerator[Item, None]:
        think = actor.dialect.think
        is_open = actor.phase == "reasoning"
        async with aclosing(super().run(actor)) as items:
            async for item in items:
                if isinstance(item, list) and item[-1] in self.job.stop_ids:
                    item = item[:-1]
                elif isinstance(item, ReasoningChunk) and is_open and think:
                    # The upstream splits the reasoning after all, so the parser will never see it close.
                    is_open = False
                    yield Text(think.close, 0)
                yield item
