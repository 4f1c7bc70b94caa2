"""The way into this package: a model's tokenizer, template and dialect, which turn requests into ids."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from thinkroute.actors import Parser, detect_dialect, get_dialect
from thinkroute.actors.parser.lexicon import markers_of
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.writing import open_answer
from thinkroute.actors.templates.loading import has_think_block, templates_of
from thinkroute.actors.templates.sandbox import TemplateFailed, TemplateTooSlow, deadline_in
from thinkroute.router.prompts.cache import CACHE_BYTES, PromptCache
from thinkroute.router.prompts.conversation import split_reasoning
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.router.prompts.fallbacks import Fallback
from thinkroute.router.prompts.images import refuse_new_images, without_images
from thinkroute.router.prompts.memory import Head, SampledTurn, TurnMemory
from thinkroute.router.prompts.size import check_nesting, check_size, json_text
from thinkroute.router.prompts.splicing import Splicer
from thinkroute.router.prompts.template import EFFORTS, RESERVED, ChatTemplate
from thinkroute.schemas import (
    Dialect,
    InvalidOptions,
    InvalidRequest,
    Message,
    ModelNotLoaded,
    Options,
    PromptTooLong,
    Request,
    Turn,
    UnknownDialect,
)
from thinkroute.schemas.request import declared_tools

# Of CPU time, for one request. Some templates take quadratic time in the number of messages.
MAX_RENDER_SECONDS = 120.0


class Rendered(Struct, frozen=True, kw_only=True):
    text: str
    """With its secret marks, so it must never be shown."""
    ids: list[int]
    phase: Phase
    """Where the template and any prefill leave the model."""
    ignored: tuple[str, ...]
    """The names of the request's template kwargs that couldn't be passed on."""
    fallbacks: tuple[Fallback, ...]
    sampled: dict[str, tuple[int, ...]]
    """The ids of the earlier turns that stand in it as they were sampled, by their pieces of `text`."""
    exact_turns: int
    head: Head
    history: int
    """A digest of the request's messages."""


class Awaited(NamedTuple):
    """What `remember` needs of the prompt that a turn answers."""

    history: int
    head: Head
    ids: tuple[int, ...]
    """From the head on."""


class Renderer:
    """Turns requests into token ids for one model. Threads can share it.

    Args:
        dialect: detected from the template unless it is given.
        chat_template: replaces the tokenizer's own.
        template_kwargs: variables that the template gets with every request.
        cache_bytes: about how much memory the token cache may take.
        stop_ids: tokens that end a turn, besides the dialect's and the tokenizer's.

    Raises:
        ModelNotLoaded: there is no usable template, or the tokenizer isn't of the `tokenizers` library.
        UnknownDialect: no dialect has that name, or fits the template.
        InvalidOptions: a template kwarg is reserved.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        name: str,
        dialect: str | Dialect | None = None,
        chat_template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        cache_bytes: int = CACHE_BYTES,
        stop_ids: frozenset[int] = frozenset(),
    ) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelNotLoaded(
                f"The tokenizer of {name} isn't one of the `tokenizers` library. "
                "Load the model with Model.load, which converts it."
            )
        if reserved := [key for key in RESERVED if key in (template_kwargs or ())]:
            raise InvalidOptions(f"Template kwargs can't set {reserved[0]!r}, which comes from each request.")
        sources = templates_of(tokenizer, chat_template)
        self._tokenizer = tokenizer
        try:
            self.dialect = get_dialect(dialect or detect_dialect(tokenizer, template=chat_template))
        except UnknownDialect:
            if dialect is None:
                # If the template is of no use in any dialect, this raises with the better message.
                Renderer(tokenizer, name=name, dialect="plain", chat_template=chat_template)
            raise
        markers = markers_of(self.dialect)
        self.encoder = Encoder(tokenizer, template="\n".join(sources), markers=markers)
        self._cache = PromptCache(cache_bytes)
        try:
            templates = {
                source: ChatTemplate(
                    tokenizer, source, self.dialect, self.encoder.marks, template_kwargs or {}
                )
                for source in dict.fromkeys(sources)
            }
        except TemplateFailed as error:
            raise ModelNotLoaded(f"The chat template of {name} can't be used: {error}") from None
        except TemplateTooSlow:
            raise ModelNotLoaded(
                f"The chat template of {name} doesn't finish a short conversation."
            ) from None
        self._without_tools, self._with_tools = templates[sources.default], templates[sources.tool_use]

        self.writes_thoughts = has_think_block(self.dialect, "\n".join(sources))
        controls, framing = self.encoder.controls, "\n".join(markers)
        self.markers = tuple(token for token in controls if token in framing)
        """The control tokens that the dialect's markers are made of."""
        ends = {controls[end] for end in self.dialect.ends if end in controls}
        self.stop_ids = stop_ids | ends | ({tokenizer.eos_token_id} - {None})
        """All the tokens that end a turn."""
        self.unprintable_ids = self.stop_ids - ends
        """Those of them that the parser doesn't know as markers, and so would print."""
        self._splicer = Splicer(tokenizer, self.dialect, self.encoder, self.stop_ids)

    def render(self, request: Request, context: int) -> Rendered:
        """The prompt for a request, in a context of so many tokens. Blocks.

        Raises:
            InvalidRequest: the request can't be put to this model.
            PromptTooLong: the prompt leaves no room for a reply.
        """
        usable = declared_tools(request)
        if usable and self.dialect.calls is None:
            raise InvalidRequest(
                f"This model can't use tools: its dialect, {self.dialect.name}, has no way to call one. "
                "Where the dialect is detected and not named, tools are described in the prompt.",
                param="tools",
            )
        refuse_new_images(request)
        request = without_images(request)
        listed = [tool for tool in usable if not tool.deferred or tool.name == request.tool_name]
        check_nesting(request)
        check_size(request, listed, self.dialect, self.encoder, context)

        template = self._with_tools if usable else self._without_tools
        # An effort that came as a template kwarg may be a word of this template's own, such as `no_think`.
        own_effort = request.effort not in EFFORTS and "reasoning_effort" in request.template_kwargs
        switches = template.switches(request.thinking, None if own_effort else request.effort)
        cache, deadline = self._cache_of(request), deadline_in(MAX_RENDER_SECONDS)
        messages = request.messages[:-1] if request.prefill else request.messages
        returned, history = TurnMemory(self.dialect, cache, request.tools).recall(messages)
        try:
            dropped = {*RESERVED, *template.unusable(request.template_kwargs, deadline)}
            own = {name: value for name, value in request.template_kwargs.items() if name not in dropped}
            render = partial(
                template.render,
                tools=listed,
                note=schema_note(request),
                variables=switches | own,
                deadline=deadline,
                cache=cache,
            )
            text, fallbacks, sampled, exact, head = self._splicer.render(
                render, messages, returned, request, moves_preambles=template.moves_preambles
            )
        except TemplateTooSlow:
            advice = "the model's chat template can't render it in time. Send fewer messages or tools."
            raise PromptTooLong(None, context - 1, advice=advice) from None
        ids = self.encoder.encode_prompt(text, context, cache, sampled)
        if request.prefill:
            text += self._prefill(request.messages[-1], self._phase_after(ids))
            ids = self.encoder.encode_prompt(text, context, cache, sampled)
        ignored = [f"chat_template_kwargs.{name[:64]}" for name in request.template_kwargs if name in dropped]
        return Rendered(
            text=text,
            ids=ids,
            phase=self._phase_after(ids),
            ignored=tuple(ignored[:32]),
            fallbacks=fallbacks,
            sampled=sampled,
            exact_turns=len(exact),
            head=head,
            history=history,
        )

    def continued(self, rendered: Rendered, opening: str, request: Request, context: int) -> list[int]:
        """The ids of a request's prompt with text written for the model, such as the start of a forced call.

        A client's words in `opening` must have passed `encoder.escape`.

        Raises:
            PromptTooLong
        """
        if not opening:
            return rendered.ids
        # The opening may merge with the prompt's last token. The cache makes it cheap to encode all again.
        text = rendered.text + self.encoder.marks.mark(opening)
        return self.encoder.encode_prompt(text, context, self._cache_of(request), rendered.sampled)

    def awaited(self, rendered: Rendered, opening: str, request: Request, context: int) -> Awaited:
        """For the prompt that `continued` gives."""
        tail = rendered.text[rendered.head.start :] + self.encoder.marks.mark(opening)
        ids = self.encoder.encode_prompt(tail, context, self._cache_of(request))
        return Awaited(rendered.history, rendered.head, tuple(ids))

    def remember(
        self,
        request: Request,
        awaited: Awaited,
        options: Options,
        reply: Sequence[int] | None,
        published: Turn,
    ) -> None:
        """Keep a reply for the request that will send it back. `published` is what its client was sent."""
        is_sound = published.finish == "stop" and all(
            call.status == "ok" and not call.repaired for call in published.tool_calls
        )
        ids = None if reply is None else tuple(reply)
        turn = SampledTurn(awaited.head, awaited.ids, ids, published.reasoning, options, is_sound)
        TurnMemory(self.dialect, self._cache_of(request), request.tools).keep(
            awaited.history, published, turn
        )

    def _cache_of(self, request: Request) -> PromptCache:
        return self._cache.scoped(request.caller, request.sampling.cache_salt)

    def _phase_after(self, ids: list[int]) -> Phase:
        return Parser(self.dialect, prompt=ids, tokenizer=self._tokenizer).phase

    def _prefill(self, message: Message, phase: Phase) -> str:
        """The start of the assistant's turn, left open. Reasoning without content is still going on."""
        if message.role != "assistant" or message.tool_calls:
            raise InvalidRequest("Only an assistant's text can be continued.", param="messages")
        mark, think = self.encoder.marks.mark, self.dialect.think
        reasoning, content = split_reasoning(self.dialect, message)
        text = ""
        if reasoning is not None and think and phase != "content":
            text = ("" if phase == "reasoning" else mark(f"{think.open.rstrip()}\n")) + reasoning
            phase = "reasoning"
        return text + (mark(open_answer(self.dialect, phase)) + content if content else "")


def schema_note(request: Request) -> str:
    """A grammar can force the form of an answer, but only the prompt can tell the model what it is for.

    A turn that must call a tool gets the note too, so that the next turn's prompt starts as this one does.
    """
    if request.output_schema is None:
        return ""
    return f"Your final answer must be JSON alone, following this schema:\n{json_text(request.output_schema)}"
