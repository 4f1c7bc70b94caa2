"""`ChatModel` answers requests from an upstream's chat route, with no tokenizer and no chat template.

It only wires the parts together: `chat_prompt.py` readies a request, `chat_source.py` runs the engine, and
`chat_markers.py` parses what the upstream has left unparsed.
"""

import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from thinkroute.actors import get_dialect
from thinkroute.actors.stream import Stream
from thinkroute.router.models.chat_markers import LeakedMarkers
from thinkroute.router.models.chat_prompt import chat_prompt, estimate_tokens
from thinkroute.router.models.chat_source import ChatJobSource, chat_job, stream_settings
from thinkroute.router.models.engine import Engine, ModelProfile
from thinkroute.router.models.prompt import Prompt
from thinkroute.router.recordings.recorder import Recorder
from thinkroute.schemas import Dialect, InvalidOptions, ModelNotLoaded, Options, PromptTooLong, Request

if TYPE_CHECKING:
    from thinkroute.router import Router

__all__ = ["ChatModel", "LeakedMarkers"]

_PLAIN = get_dialect("plain")
# The stream's own parser passes the content on untouched, for `LeakedMarkers` to read.
_UNTOUCHED = Options(whitespace="preserve", repairs=False)


class ChatModel:
    """Used as a `Model` is, with an `UpstreamEngine(url, protocol="chat")`. Use it inside `async with`.

    Args:
        name: may be left out if the upstream serves one model.
        dialect: the dialect of markers that leak into the content. Without one, they show it themselves.
        context_length: refuse a prompt whose estimate reaches it, where the upstream would cut it silently.
        template_kwargs: variables for the upstream's chat template, as defaults for requests.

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
    ) -> None:
        if context_length is not None and context_length < 2:
            raise InvalidOptions(f"context_length must be at least 2, not {context_length}.")
        self.engine = engine
        self.name = name or ""
        self._named_dialect = None if dialect is None else get_dialect(dialect)
        self.dialect = self._named_dialect or _PLAIN
        self._given_context = context_length
        self._template_kwargs = dict(template_kwargs or {})

    @property
    def context_length(self) -> int | None:
        """As given, but no more than the upstream says that it has. Many don't say."""
        return min(filter(None, (self._given_context, self.engine.context_length)), default=None)

    async def __aenter__(self) -> Self:
        await self.engine.__aenter__()
        try:
            self.name = self.name or self.engine.served_name or ""
            if not self.name:
                raise ModelNotLoaded(
                    "Name the model with --model: the upstream isn't up, or doesn't list exactly one."
                )
            await self.engine.match(ModelProfile(name=self.name, tokenizer=None))
        except BaseException:
            await self.engine.__aexit__(None, None, None)
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.engine.__aexit__(*exc_info)

    def prepare(self, request: Request) -> Prompt:
        """Check a request, and estimate its tokens. Blocks, and is safe to call from many threads.

        Raises:
            InvalidRequest: the request asks for what a chat upstream can't honour.
            PromptTooLong: the estimate reaches the context length that was given.
        """
        tokens = self.count(request)
        if self._given_context and tokens >= self._given_context:
            raise PromptTooLong(tokens, self._given_context - 1)
        request = replace(request, template_kwargs=self._template_kwargs | request.template_kwargs)
        return chat_prompt(request, self.engine, tokens)

    def count(self, request: Request) -> int:
        """An estimate of the tokens in a request's prompt."""
        return estimate_tokens(request)

    def estimates(self, request: Request) -> bool:
        """Whether `count` is an estimate for this request. Without a tokenizer it always is."""
        return True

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
        """Send a prompt to the upstream, and open a stream on its reply. See `Model.open`.

        Raises:
            InvalidRequest, EngineBusy, EngineError: the upstream refused within `wait` seconds.
        """
        request, options = prompt.request, options or Options()
        if options.thinking is None:
            options = replace(options, thinking=request.thinking)
        markers = LeakedMarkers(
            self._named_dialect, tools=prompt.tools, options=options, id=id or secrets.token_hex(12)
        )
        settings = stream_settings(prompt, options, [markers], more)
        source = ChatJobSource(self.engine, chat_job(prompt, self.engine, self.name, headers), recorder)
        return await source.open(router, _PLAIN, wait=wait, id=id, options=_UNTOUCHED, **settings)
