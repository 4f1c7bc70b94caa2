"""`Model` joins a tokenizer, a chat template, a dialect and an engine into one thing that answers requests.

It is the pipeline that every request takes: `prepare` checks it and picks its route, and `open` starts the
stream. What differs between the two routes is in `tokens/route.py` and `chat/route.py`.
"""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Self

import anyio
from msgspec.structs import replace

from thinkroute.actors import get_dialect
from thinkroute.actors.parser.vocabulary import vocabulary_of
from thinkroute.actors.policies import Policy
from thinkroute.actors.stream import Stream
from thinkroute.actors.summary import Summary
from thinkroute.actors.templates.loading import load_tokenizer
from thinkroute.router.limits import check_counts
from thinkroute.router.models.chat.route import ChatRoute
from thinkroute.router.models.engine import Engine, ModelProfile, conversation_of, salted
from thinkroute.router.models.files import ModelFiles, read_files
from thinkroute.router.models.prompt import ChatPrompt, Prompt, TokenCount
from thinkroute.router.models.requirements import requirements_of
from thinkroute.router.models.source import SharedJobFields
from thinkroute.router.models.tokens.route import TokenRoute
from thinkroute.router.prompts.cache import CACHE_BYTES
from thinkroute.router.prompts.renderer import Renderer
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.router.recordings.requests import Asked
from thinkroute.router.router import Router
from thinkroute.schemas import (
    Dialect,
    InvalidOptions,
    InvalidRequest,
    ModelNotLoaded,
    Options,
    PromptTooLong,
    Request,
)
from thinkroute.schemas.request import declared_tools, token_fields

# For a model whose engine, configuration and tokenizer all keep quiet about it.
DEFAULT_CONTEXT_LENGTH = 32_768
DEFAULT_RETRIES = 3

_NO_FILES = ModelFiles()


class Model:
    """Turns a `Request` into a prompt, and a prompt into a stream. Use it inside `async with`.

    Args:
        tokenizer: a transformers tokenizer. `Model.load` gets one by name, and `ChatModel` needs none.
        dialect: detected from the chat template unless it is given.
        thinking_budget, template_kwargs: defaults for requests.
        cache_bytes: bounds the tokenized prompts that are kept for the next turn.
        retries: how often one reply may try to continue after losing its engine.
        share_prefix_cache: let all callers share the engine's prefix cache. One can then confirm a guess at
            another's prompt, by how much of it was cached.
        rescue: close thinking that ends the turn, or only repeats itself, and let the model answer.
        strict_tools: hold every tool to its schema, as if the client had marked it `strict`.
        files: what the model's other files say.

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
        share_prefix_cache: bool = False,
        rescue: bool = True,
        strict_tools: bool = False,
        files: ModelFiles = _NO_FILES,
    ) -> None:
        check_counts(2, context_length=context_length)
        check_counts(0, thinking_budget=thinking_budget, retries=retries)
        self.name: str = name or getattr(tokenizer, "name_or_path", "")
        self.tokenizer = tokenizer
        self.engine = engine
        self._files = files
        self._shares_cache = share_prefix_cache
        self._strict_tools = strict_tools
        self._given_context = context_length
        named = None if dialect is None else get_dialect(dialect)
        renderer = None
        if tokenizer is not None:
            renderer = Renderer(
                tokenizer,
                name=self.name,
                dialect=named,
                chat_template=chat_template,
                template_kwargs=template_kwargs,
                cache_bytes=cache_bytes,
                stop_ids=files.stop_ids,
            )
        self.dialect = renderer.dialect if renderer else named or get_dialect("plain")
        self._token_route = (
            TokenRoute(renderer, thinking_budget, retries, rescue=rescue) if renderer else None
        )
        self._chat_route = ChatRoute(renderer, named, template_kwargs or {})

    @classmethod
    def load(cls, name: str, engine: Engine, *, trust_remote_code: bool = False, **settings: Any) -> Self:
        """Load a model's tokenizer and settings, not its weights, from the hub or a folder. Blocks.

        Code from the model's repository runs only with `trust_remote_code`.
        """
        tokenizer = load_tokenizer(name, trust_remote_code=trust_remote_code)
        return cls(tokenizer, engine, name=name, files=read_files(name), **settings)

    @property
    def context_length(self) -> int | None:
        """As given, but no more than the engine says that it has. Otherwise from the model's files.

        It is `None` only without a tokenizer, since many chat upstreams don't say.
        """
        if known := [length for length in (self._given_context, self.engine.context_length) if length]:
            return min(known)
        if self.tokenizer is None:
            return None
        # transformers fills in 1e30 for a tokenizer that states no limit.
        stated: int = self._files.context_length or self.tokenizer.model_max_length
        return stated if stated < 10**9 else DEFAULT_CONTEXT_LENGTH

    async def __aenter__(self) -> Self:
        await self.engine.__aenter__()
        try:
            self.name = self.name or self.engine.served_name or ""
            if not self.name and self.tokenizer is None:
                raise ModelNotLoaded(
                    "Name the model with --model: the upstream isn't up, or doesn't list exactly one."
                )
            files = self._files
            await self.engine.match(
                ModelProfile(
                    name=self.name, tokenizer=self.tokenizer, sampling=files.sampling, sees=files.sees
                )
            )
        except BaseException:
            await self.engine.__aexit__(None, None, None)
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.engine.__aexit__(*exc_info)

    def prepare(self, request: Request) -> Prompt:
        """Check, render and tokenize a request. Blocks, and is safe to call from many threads.

        Raises:
            InvalidRequest: the template raised, or the request asks for what can't be honoured.
            PromptTooLong: the prompt leaves no room for a reply.
        """
        requirements = requirements_of(request, all_strict=self._strict_tools)
        if self._strict_tools:
            request = replace(
                request,
                tools=tuple(replace(tool, strict=tool.name in requirements.tools) for tool in request.tools),
            )
        if (route := self._token_route_for(request)) and (context := self.context_length):
            return route.prepare(request, requirements, self.engine, context)
        return self._chat_route.prepare(request, requirements, self.engine, self._chat_context)

    def count(self, request: Request) -> TokenCount:
        """The tokens in a request's prompt. Blocks.

        The count is an estimate on the chat route, and a lower bound for a prompt far past the context.
        """
        try:
            if self._token_route_for(request):
                return TokenCount(self.prepare(request).tokens)
            return TokenCount(self._chat_route.measure(request, self._chat_context)[1], "estimate")
        except PromptTooLong as error:
            if error.tokens is None:
                raise
            return TokenCount(error.tokens, error.accuracy)

    def render(self, request: Request) -> tuple[str, list[int]]:
        """The prompt that the engine would get for a request, as text and as ids. Blocks.

        Raises:
            InvalidRequest: as `prepare` does, or because the upstream renders this request's prompt.
        """
        if not self._token_route_for(request):
            cause = "this model has no tokenizer here" if self.tokenizer is None else "the request has images"
            raise InvalidRequest(f"Only the upstream can render this prompt, since {cause}.")
        ids = self.prepare(request).ids
        return "".join(vocabulary_of(self.tokenizer, self.dialect).pieces(ids)), ids

    async def open(
        self,
        router: Router,
        prompt: Prompt,
        *,
        id: str | None = None,
        options: Options | None = None,
        labels: Mapping[str, str] | None = None,
        policies: Sequence[Policy] = (),
        idle_timeout: float | EllipsisType | None = ...,
        record: bool = False,
        on_end: Callable[[Summary], object] | None = None,
        retention: float = math.inf,
        wait_for_store: bool = True,
        wait: float = 5.0,
        recorder: Recorder | None = None,
        headers: Mapping[str, str] | None = None,
        stream_interval: int = 1,
    ) -> Stream:
        """Start the engine on a prompt, and open a stream on it. Up to `wait_for_store`, see `Router.open`.

        Args:
            wait: seconds to wait for the engine to accept. A later refusal ends the stream with `error`.
            headers: these go to an upstream with each of the reply's jobs.
            stream_interval: how many tokens an upstream may send at a time. More cost less CPU.

        Raises:
            InvalidRequest, EngineBusy, EngineError: the engine refused in that time.
        """
        check_counts(1, stream_interval=stream_interval)
        request, options = prompt.request, options or Options()
        if token_fields(request):
            options = replace(options, tokens=True)
        id = secrets.token_hex(16) if id is None else id
        adapters = self.engine.known_adapters.union(self.engine.adapters)
        shared = SharedJobFields(
            model=request.model if request.model in adapters else self.name,
            sampling=request.sampling if self._shares_cache else salted(request),
            needs_salt=request.sampling.cache_salt is not None,
            headers=dict(headers or {}),
            conversation=conversation_of(request),
        )
        if isinstance(prompt, ChatPrompt):
            setup = self._chat_route.set_up(prompt, self.engine, shared, options, id)
        elif self._token_route:
            setup = self._token_route.set_up(prompt, self.engine, shared, options, stream_interval)
        else:
            raise InvalidOptions("prompt must come from this model's prepare().")

        # `strict` is left out, since the guarantees check it with schemas that were compiled in a thread.
        tools = [{"name": tool.name, "parameters": tool.parameters} for tool in declared_tools(request)]
        # A recording needs these too, since they decide what the stream publishes.
        parsing: dict[str, Any] = {
            "id": id,
            "labels": labels,
            "prompt": prompt.ids or None,
            "tools": tools or None,
            "tokenizer": self.tokenizer,
            "options": setup.options,
            "input_tokens": prompt.tokens,
            "stop": request.stop,
            "max_calls": None if request.parallel_calls else 1,
            "policies": [*setup.policies, *policies],
        }
        source = setup.source
        if recorder:
            asked = Asked(request, shared["conversation"], is_rendered=not isinstance(prompt, ChatPrompt))
            recorder.describe(setup.dialect, asked, model=shared["model"], **parsing)
            source.recorder = recorder
        stream = await router.open(
            setup.dialect,
            source=source,
            idle_timeout=idle_timeout,
            record=record,
            on_end=on_end,
            retention=retention,
            wait_for_store=wait_for_store,
            **parsing,
        )
        try:
            with anyio.move_on_after(wait):
                await source.answered.wait()
        except BaseException:
            await stream.cancel()
            raise
        if source.refusal is not None and wait > 0:
            await stream.wait()
            raise source.refusal
        return stream

    def _token_route_for(self, request: Request) -> TokenRoute | None:
        """The token route, unless there is no tokenizer or the model is to see images."""
        # The chat route can't continue a prefill. So with one, old images don't count, and become notes.
        messages = request.messages[-2:] if request.prefill else request.messages
        return None if self.engine.images and any(one.images for one in messages) else self._token_route

    @property
    def _chat_context(self) -> int | None:
        """An estimate may be wrong, so it refuses a prompt only against a length that the operator gave."""
        return self._given_context if self.tokenizer is None else self.context_length


class ChatModel(Model):
    """A `Model` with no tokenizer and no chat template, for an `UpstreamEngine(url, protocol="chat")`.

    Args:
        name: may be left out if the upstream serves one model.
        dialect: the dialect of markers that leak into the content. Without one, they show it themselves.
        context_length: refuse a prompt whose estimate reaches it, without asking the upstream.
        template_kwargs: variables for the upstream's chat template, as defaults for requests.
        share_prefix_cache, strict_tools: as for `Model`.

    Raises:
        UnknownDialect: no dialect has that name.
        ModelNotLoaded: on entering, if there is no name and the upstream doesn't serve exactly one model.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        name: str | None = None,
        dialect: str | Dialect | None = None,
        context_length: int | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        share_prefix_cache: bool = False,
        strict_tools: bool = False,
    ) -> None:
        super().__init__(
            None,
            engine,
            name=name,
            dialect=dialect,
            context_length=context_length,
            template_kwargs=template_kwargs,
            share_prefix_cache=share_prefix_cache,
            strict_tools=strict_tools,
        )
