"""A tokenizer, a chat template, a dialect and an engine, as one thing that answers requests."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import anyio
from msgspec.structs import replace

from thinkroute.actors import Parser, detect_dialect, get_dialect
from thinkroute.actors.dialects import load_tokenizer
from thinkroute.actors.dialects.steering import markers
from thinkroute.actors.stream import Stream
from thinkroute.router.engines.base import Engine, Job
from thinkroute.router.models.draft import Draft
from thinkroute.router.models.run import Run
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.router.prompts.prompt import Prompt, PromptBuilder
from thinkroute.router.prompts.template import ChatTemplate
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.schemas import (
    Dialect,
    InvalidOptions,
    ModelNotLoaded,
    Options,
    PromptTooLong,
    Request,
)

if TYPE_CHECKING:
    from thinkroute.router import Router

# For a model whose engine, configuration and tokenizer all keep quiet about it.
DEFAULT_CONTEXT_LENGTH = 32_768


class Model:
    """Turns a `Request` into a prompt, and a prompt into a stream. Use it inside `async with`.

    The dialect is detected from the chat template unless it is given. `thinking_budget` applies to
    requests that bring none.

    Raises:
        ModelNotLoaded: there is no chat template, or the tokenizer isn't one of the `tokenizers` library.
        UnknownDialect: no dialect has that name, or fits the template.
    """

    def __init__(
        self,
        tokenizer: Any,
        engine: Engine,
        *,
        name: str | None = None,
        dialect: str | Dialect | None = None,
        context_length: int | None = None,
        thinking_budget: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        self.name: str = name or tokenizer.name_or_path
        if context_length is not None and context_length < 2:
            raise InvalidOptions(f"context_length must be at least 2, not {context_length}.")
        if thinking_budget is not None and thinking_budget < 0:
            raise InvalidOptions(f"thinking_budget can't be negative, as {thinking_budget} is.")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelNotLoaded(f"{self.name} has no tokenizer.json, which thinkroute needs.")
        try:
            # Of several named templates, the one for tools can render everything.
            source = chat_template or tokenizer.get_chat_template(tools=[])
        except ValueError:
            raise ModelNotLoaded(
                f"{self.name} has no chat template. Use a chat model, or give one."
            ) from None
        self.tokenizer = tokenizer
        self.engine = engine
        self.dialect = detect_dialect(source + "\n") if dialect is None else get_dialect(dialect)
        self._given_context = context_length
        # transformers fills in 1e30 for a tokenizer that states no limit.
        stated = tokenizer.model_max_length
        self._usual_context: int = stated if stated < 10**9 else DEFAULT_CONTEXT_LENGTH
        self._encoder = Encoder(tokenizer, template=source, markers=markers(self.dialect))
        template = ChatTemplate(tokenizer, source, self.dialect, self._encoder)
        self._builder = PromptBuilder(template, self._encoder, self.dialect, engine.grammars, thinking_budget)
        controls, framing = self._encoder.controls, "\n".join(markers(self.dialect))
        self._markers = tuple(token for token in controls if token in framing)
        ends = [controls.get(end) for end in self.dialect.ends]
        self._stop_ids = frozenset(id for id in (*ends, tokenizer.eos_token_id) if id is not None)

    @classmethod
    def load(cls, name: str, engine: Engine, **settings: Any) -> Self:
        """Load a model's tokenizer and settings, not its weights, from the hub or a folder. Blocks."""
        from transformers import GenerationConfig, PreTrainedConfig

        model = cls(load_tokenizer(name), engine, **{"name": name, **settings})
        # Neither file is needed: a folder may hold a tokenizer alone.
        with suppress(OSError):
            config = PreTrainedConfig.get_config_dict(name)[0]
            positions = (config.get("text_config") or config).get("max_position_embeddings")
            model._usual_context = positions or model._usual_context
        with suppress(OSError, ValueError):
            ends = GenerationConfig.from_pretrained(name).eos_token_id
            model._stop_ids |= {ends} if isinstance(ends, int) else set(ends or ())
        return model

    @property
    def context_length(self) -> int:
        """As given, but no more than the engine says that it has. Otherwise from the model's files."""
        known = [length for length in (self._given_context, self.engine.context_length) if length]
        return min(known, default=self._usual_context)

    async def __aenter__(self) -> Self:
        await self.engine.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.engine.__aexit__(*exc_info)

    def prepare(self, request: Request) -> Prompt:
        """Render and tokenize a request. Blocks, and is safe to call from many threads.

        Raises:
            InvalidRequest: the template raised, or the request asks for what can't be honoured.
            PromptTooLong: the prompt leaves no room for a reply.
        """
        return self._builder.build(request, self.context_length)

    def count(self, request: Request) -> int:
        """The tokens in a request's prompt. Blocks. Far past the context, it is an estimate."""
        try:
            return self.prepare(request).tokens
        except PromptTooLong as error:
            return error.tokens

    async def open(
        self,
        router: "Router",
        prompt: Prompt,
        *,
        id: str | None = None,
        options: Options | None = None,
        wait: float = 5.0,
        recorder: Recorder | None = None,
        **more: Any,
    ) -> Stream:
        """Start the engine on a prompt, and open a stream on it. `more` goes to `Router.open`.

        Waits up to `wait` seconds for the engine to accept. A later refusal ends the stream with `error`.

        Raises:
            InvalidRequest, EngineBusy, EngineError: the engine refused in that time.
        """
        request, constrained = prompt.request, prompt.grammar == "from the start"
        job = Job(
            ids=prompt.ids,
            max_tokens=prompt.max_tokens,
            model=self.name,
            sampling=request.sampling,
            schema=request.output_schema if constrained else None,
            stop_ids=self._stop_ids,
            markers=self._markers,
        )
        reading: dict[str, Any] = {"prompt": prompt.ids, "tools": prompt.tools, "tokenizer": self.tokenizer}
        draft = None
        if prompt.grammar == "for the answer" and request.output_schema is not None:
            draft = Draft(Parser(self.dialect, **reading), request.output_schema)
        run = Run(self.engine, job, self.dialect, self._encoder)
        source = run.free(job)
        if draft or prompt.budget is not None:
            source = run.steered(prompt.budget, draft, tools=bool(prompt.tools))
        settings: dict[str, Any] = reading | {
            "options": replace(options or Options(), constrained=True) if constrained else options,
            "input_tokens": prompt.tokens,
            "stop": request.stop,
            "max_calls": None if request.parallel_calls else 1,
            **more,
        }
        source = recorder.tap(source) if recorder else source
        stream = run.stream = await router.open(self.dialect, id=id, source=source, **settings)
        try:
            if recorder:
                recorder.describe(self.dialect, id=stream.id, model=self.name, **settings)
            with anyio.move_on_after(wait):
                await run.answered.wait()
        except BaseException:
            await stream.cancel()
            raise
        if run.refusal is not None and wait > 0:
            await stream.result()
            raise run.refusal
        return stream
