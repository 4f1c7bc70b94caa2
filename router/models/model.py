"""`Model` joins a tokenizer, a chat template, a dialect and an engine into one thing that answers requests.

It only wires the parts together: `prompts` renders, `plan.py` decides and `generation.py` runs the engine.
"""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import asdict, replace

from thinkroute.actors.stream import Stream
from thinkroute.router.models.chat_images import ImageRoute
from thinkroute.router.models.engine import Engine, Job, ModelProfile, conversation_of
from thinkroute.router.models.files import ModelFiles, load_files
from thinkroute.router.models.generation import Generation
from thinkroute.router.models.plan import Plan
from thinkroute.router.models.prompt import Prompt
from thinkroute.router.models.requirements import requirements_of
from thinkroute.router.models.steering import Failover
from thinkroute.router.prompts.cache import CACHE_BYTES
from thinkroute.router.prompts.renderer import Renderer
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.schemas import Dialect, InvalidOptions, Options, PromptTooLong, Request, Sampling
from thinkroute.schemas.ids import SharedIds

if TYPE_CHECKING:
    from thinkroute.router import Router

# For a model whose engine, configuration and tokenizer all keep quiet about it.
DEFAULT_CONTEXT_LENGTH = 32_768
DEFAULT_RETRIES = 3
# What clients call `Request.output_grammar`.
_GRAMMAR_FIELD = "structured_outputs"


class Model:
    """Turns a `Request` into a prompt, and a prompt into a stream. Use it inside `async with`.

    The dialect is detected from the chat template unless it is given. `thinking_budget` and `template_kwargs`
    are defaults for requests. `cache_bytes` bounds the tokenized prompts that are kept for the next turn.
    `retries` is how often one reply may try to continue after losing its engine.

    Raises:
        ModelNotLoaded: there is no chat template, or the tokenizer can't be used.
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
        template_kwargs: Mapping[str, Any] | None = None,
        cache_bytes: int = CACHE_BYTES,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self.name: str = name or tokenizer.name_or_path
        if context_length is not None and context_length < 2:
            raise InvalidOptions(f"context_length must be at least 2, not {context_length}.")
        for setting, value in (("thinking_budget", thinking_budget), ("retries", retries)):
            if value is not None and value < 0:
                raise InvalidOptions(f"{setting} can't be negative, as {value} is.")
        self._renderer = Renderer(
            tokenizer,
            name=self.name,
            dialect=dialect,
            chat_template=chat_template,
            template_kwargs=template_kwargs,
            cache_bytes=cache_bytes,
        )
        self.tokenizer = tokenizer
        self.engine = engine
        self.dialect = self._renderer.dialect
        self._files = ModelFiles(
            tokenizer=tokenizer, context_length=None, stop_ids=frozenset(), sampling={}, sees=False
        )
        self._given_context = context_length
        self._thinking_budget = thinking_budget
        self._retries = retries
        self._images = ImageRoute(self, self._renderer, template_kwargs)

    @classmethod
    def load(cls, name: str, engine: Engine, *, trust_remote_code: bool = False, **settings: Any) -> Self:
        """Load a model's tokenizer and settings, not its weights, from the hub or a folder. Blocks.

        Code from the model's repository runs only with `trust_remote_code`.
        """
        files = load_files(name, trust_remote_code=trust_remote_code)
        model = cls(files.tokenizer, engine, **{"name": name, **settings})
        model._files = files
        return model

    @property
    def context_length(self) -> int:
        """As given, but no more than the engine says that it has. Otherwise from the model's files."""
        if known := [length for length in (self._given_context, self.engine.context_length) if length]:
            return min(known)
        # transformers fills in 1e30 for a tokenizer that states no limit.
        stated: int = self._files.context_length or self.tokenizer.model_max_length
        return stated if stated < 10**9 else DEFAULT_CONTEXT_LENGTH

    async def __aenter__(self) -> Self:
        files, sampling = self._files, Sampling(**self._files.sampling)
        profile = ModelProfile(name=self.name, tokenizer=self.tokenizer, sampling=sampling, sees=files.sees)
        await self.engine.__aenter__()
        try:
            await self.engine.match(profile)
        except BaseException:
            await self.engine.__aexit__(None, None, None)
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.engine.__aexit__(*exc_info)

    def prepare(self, request: Request) -> Prompt:
        """Render and tokenize a request. Blocks, and is safe to call from many threads.

        Raises:
            InvalidRequest: the template raised, or the request asks for what can't be honoured.
            PromptTooLong: the prompt leaves no room for a reply.
        """
        if self._images.takes(request):
            return self._images.prepare(request)
        context, ignored = self.context_length, self.engine.unsupported(request)
        can_apply_grammar = self.engine.grammars and _GRAMMAR_FIELD not in ignored
        requirements = requirements_of(request)

        # Describing many tools to an engine is slow, so the plan waits until the prompt is known to fit.
        @cache
        def make_plan() -> Plan:
            return Plan(
                request if can_apply_grammar else replace(request, output_grammar=None),
                requirements,
                self.dialect,
                self._renderer.encoder,
                grammars=self.engine.grammars,
                budget=self._thinking_budget,
            )

        rendered = self._renderer.render(request, context, lambda phase: make_plan().opening(phase))
        plan = make_plan()
        if request.output_grammar and not plan.output_grammar:
            ignored += (_GRAMMAR_FIELD,)
        room = context - len(rendered.ids)
        max_tokens = min(request.sampling.max_tokens or room, room)
        tools = () if request.tool_choice == "none" else request.tools
        return Prompt(
            request=request,
            ids=self._prompt_ids(rendered.ids),
            max_tokens=max_tokens,
            tools=[{"name": tool.name, "parameters": tool.parameters} for tool in tools] or None,
            budget=plan.budget(rendered.phase, max_tokens),
            ignored=tuple(dict.fromkeys([*rendered.ignored, *ignored])),
            phase=rendered.phase,
            plan=plan,
        )

    def _prompt_ids(self, ids: SharedIds) -> list[int]:
        return ids.to_list()

    def count(self, request: Request) -> int:
        """The tokens in a request's prompt. Blocks. Far past the context, it is an estimate."""
        try:
            return self.prepare(request).tokens
        except PromptTooLong as error:
            return error.tokens

    def estimates(self, request: Request) -> bool:
        """Whether `count` is an estimate for this request, as it is where the model is to see images."""
        return self._images.takes(request)

    async def open(
        self,
        router: "Router",
        prompt: Prompt,
        *,
        id: str | None = None,
        options: Options | None = None,
        wait: float = 5.0,
        recorder: Recorder | None = None,
        headers: Mapping[str, str] | None = None,
        **more: Any,
    ) -> Stream:
        """Start the engine on a prompt, and open a stream on it. `more` goes to `Router.open`.

        Waits up to `wait` seconds for the engine to accept. A later refusal ends the stream with `error`.
        `headers` go to an upstream with each of the reply's jobs.

        Raises:
            InvalidRequest, EngineBusy, EngineError: the engine refused in that time.
        """
        stop_ids = self._renderer.stop_ids | self._files.stop_ids
        if prompt.estimate is not None:
            more |= {"id": id, "options": options or Options(), "wait": wait, "recorder": recorder}
            return await self._images.open(router, prompt, stop_ids=stop_ids, headers=headers, **more)
        if prompt.plan is None:
            raise InvalidOptions("prompt must come from this model's prepare().")
        request, options = prompt.request, options or Options()
        steering = prompt.plan.steering(prompt.phase, prompt.budget)
        job = Job(
            ids=prompt.ids,
            max_tokens=prompt.max_tokens,
            model=request.model if request.model in self.engine.adapters else self.name,
            sampling=request.sampling,
            headers=dict(headers or {}),
            stop_ids=stop_ids,
            markers=self._renderer.markers,
            conversation=conversation_of(request),
            **asdict(steering.constraint),
        )
        generation = Generation(
            self.engine,
            job,
            recorder,
            encoder=self._renderer.encoder,
            options=options,
            rules=steering.rules,
            failover=Failover(self._retries),
            length_cause=None if prompt.max_tokens == request.sampling.max_tokens else "context",
        )
        settings = {
            "id": id,
            "prompt": prompt.ids,
            "tools": prompt.tools,
            "tokenizer": self.tokenizer,
            "options": replace(options, constrained=True) if steering.constraint.on_answer else options,
            "input_tokens": prompt.tokens,
            "stop": request.stop,
            "max_calls": None if request.parallel_calls else 1,
            **more,
            "policies": [*steering.policies, *more.get("policies", ())],
        }
        return await generation.open(router, self.dialect, wait=wait, **settings)
