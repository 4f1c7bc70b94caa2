"""The way into this package: a model's tokenizer, template and dialect, which turn requests into ids."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from thinkroute.actors import Parser, detect_dialect, get_dialect
from thinkroute.actors.parser.lexicon import markers_of
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.writing import open_answer
from thinkroute.actors.templates.loading import template_of
from thinkroute.router.prompts.cache import CACHE_BYTES, PromptCache
from thinkroute.router.prompts.conversation import split_reasoning
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.router.prompts.images import refuse_new_images, without_images
from thinkroute.router.prompts.size import check_size, json_text, without_excess_reasoning
from thinkroute.router.prompts.template import EFFORTS, RESERVED, ChatTemplate
from thinkroute.schemas import (
    Dialect,
    InvalidOptions,
    InvalidRequest,
    Message,
    ModelNotLoaded,
    PromptTooLong,
    Request,
)
from thinkroute.schemas.ids import SharedIds


class Rendered(Struct, frozen=True, kw_only=True):
    ids: SharedIds
    phase: Phase
    """Where the template and any prefill leave the model, before the opening."""
    ignored: tuple[str, ...]
    """The names of the request's template kwargs that couldn't be passed on."""


class Renderer:
    """Turns requests into token ids for one model. Threads can share it.

    Args:
        dialect: detected from the template unless it is given.
        chat_template: replaces the tokenizer's own.
        template_kwargs: variables that the template gets with every request.
        cache_bytes: about how much memory the token cache may take.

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
    ) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelNotLoaded(
                f"The tokenizer of {name} isn't one of the `tokenizers` library. "
                "Load the model with Model.load, which converts it."
            )
        if reserved := [key for key in RESERVED if key in (template_kwargs or ())]:
            raise InvalidOptions(f"Template kwargs can't set {reserved[0]!r}, which comes from each request.")
        source = chat_template or template_of(tokenizer)
        self._tokenizer = tokenizer
        self.dialect = detect_dialect(tokenizer, template=source) if dialect is None else get_dialect(dialect)
        markers = markers_of(self.dialect)
        self.encoder = Encoder(tokenizer, template=source, markers=markers)
        self._cache = PromptCache(cache_bytes)
        self._template = ChatTemplate(tokenizer, source, self.dialect, self.encoder, template_kwargs)

        controls, framing = self.encoder.controls, "\n".join(markers)
        self.markers = tuple(token for token in controls if token in framing)
        """The control tokens that the dialect's markers are made of."""
        ends = [controls.get(end) for end in self.dialect.ends]
        self.stop_ids = frozenset(id for id in (*ends, tokenizer.eos_token_id) if id is not None)
        """The tokens that end a turn, according to the dialect and the tokenizer."""

    def render(
        self, request: Request, context: int, opening: Callable[[Phase], str] | None = None
    ) -> Rendered:
        """The prompt for a request, in a context of so many tokens. Blocks.

        `opening` gives text to write for the model at the prompt's end, such as the start of a forced call.
        A client's words in it must have passed `encoder.escape`.

        Raises:
            InvalidRequest: the request can't be put to this model.
            PromptTooLong: the prompt leaves no room for a reply.
        """
        usable = () if request.tool_choice == "none" else request.tools
        if len(request.messages) < 1 + request.prefill:
            raise InvalidRequest("The request has no message to reply to.", param="messages")
        if usable and self.dialect.calls is None:
            raise InvalidRequest(
                f"This model can't use tools: its dialect, {self.dialect.name}, has no way to call one. "
                "Where the dialect is detected and not named, tools are described in the prompt.",
                param="tools",
            )
        refuse_new_images(request)
        request = without_images(request)
        listed = [tool for tool in usable if not tool.deferred or tool.name == request.tool_name]
        check_size(request, listed, self.encoder, context)

        cache = self._cache.scoped(request.caller, request.sampling.cache_salt)

        def encode(text: str) -> tuple[SharedIds, Phase]:
            ids = self.encoder.encode_prompt(text, context, cache)
            return ids, Parser(self.dialect, prompt=ids, tokenizer=self._tokenizer).phase

        unusable = set(self._template.unusable(request.template_kwargs))
        variables = {name: value for name, value in request.template_kwargs.items() if name not in unusable}
        # An effort that came as a template kwarg may be a word of this template's own, such as `no_think`.
        own_effort = request.effort not in EFFORTS and "reasoning_effort" in request.template_kwargs
        history = request.messages[:-1] if request.prefill else request.messages
        messages, cut = without_excess_reasoning(history, context)
        text = self._template.render(
            messages,
            listed,
            note=schema_note(request),
            thinking=request.thinking,
            effort=None if own_effort else request.effort,
            variables=variables,
            cache=cache,
        )
        try:
            ids, phase = encode(text)
        except PromptTooLong as refusal:
            # The count must cover what was cut too.
            raise PromptTooLong(refusal.tokens * (len(text) + cut) // len(text), context - 1) from None
        # What follows depends on the phase. The cache makes it cheap to encode the longer text again.
        if request.prefill:
            text += self._prefill(request.messages[-1], phase)
            ids, phase = encode(text)
        if opening and (opened := opening(phase)):
            ids, _ = encode(text + self.encoder.marks.mark(opened))
        dropped = [name for name in request.template_kwargs if name in unusable or name in RESERVED]
        ignored = tuple(f"chat_template_kwargs.{name[:64]}" for name in dropped[:32])
        return Rendered(ids=ids, phase=phase, ignored=ignored)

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
    """A grammar can force the form of an answer, but only the prompt can tell the model what it is for."""
    if request.output_schema is None or request.tool_choice == "required":
        return ""
    return f"Your final answer must be JSON alone, following this schema:\n{json_text(request.output_schema)}"
