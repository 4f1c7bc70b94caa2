"""The chat route's two steps: from a request to a prompt, and from that to a stream's source.

A model without a tokenizer takes this route for every request. Its stream is `plain`, and `LeakedMarkers`
parses what the upstream has left in the content.

A model with one takes it for images, which only the upstream can turn into tokens. The upstream is then
asked to leave the reply unparsed. The prompt is still rendered here, without its images, so that the stream's
own parser knows where the reply starts.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from thinkroute.actors import get_dialect
from thinkroute.actors.parser.writing import describe_calls
from thinkroute.actors.policies import Policy
from thinkroute.actors.policies.guarantees import CompiledRequirements, Guarantees
from thinkroute.actors.policies.reasoning import ReasoningOptions, all_reasoning_streamed
from thinkroute.router.models.chat.history import estimate_tokens, image_tokens, strict_history
from thinkroute.router.models.chat.markers import LeakedMarkers
from thinkroute.router.models.chat.source import ChatJobSource
from thinkroute.router.models.engine import ChatJob, Engine
from thinkroute.router.models.prompt import ChatPrompt
from thinkroute.router.models.requirements import ignorable
from thinkroute.router.models.source import SharedJobFields, StreamSetup
from thinkroute.router.prompts.images import refuse_new_images, without_images
from thinkroute.router.prompts.renderer import Renderer, schema_note
from thinkroute.schemas import Dialect, InvalidRequest, Options, PromptTooLong, Request
from thinkroute.schemas.request import callable_tools, declared_tools, token_fields

_PLAIN = get_dialect("plain")
# A `plain` parser with these passes the content on untouched.
_UNTOUCHED = Options(whitespace="preserve", repairs=False)


class ChatRoute:
    """`dialect` is the model's, if that is known. `template_kwargs` are defaults for requests."""

    def __init__(
        self, renderer: Renderer | None, dialect: Dialect | None, template_kwargs: Mapping[str, Any]
    ) -> None:
        self._renderer = renderer
        self._dialect = dialect
        self._template_kwargs = dict(template_kwargs)

    def prepare(
        self, request: Request, requirements: CompiledRequirements, engine: Engine, context: int | None
    ) -> ChatPrompt:
        """A prompt that reaches `context` is refused. Without a tokenizer, an estimate decides that."""
        if request.prefill:
            raise InvalidRequest(
                "A prefill can't be continued on the upstream's chat route. End with the user's message.",
                param="messages",
            )
        ids, tokens = self.measure(request, context)
        if not ids and context and tokens >= context:
            raise PromptTooLong(tokens, context - 1, "estimate")
        request = replace(request, template_kwargs=self._variables(request))
        ignored = ignorable((*token_fields(request), *engine.unsupported(request)))
        if not engine.images:
            refuse_new_images(request)
            request = without_images(request)
        return ChatPrompt(
            request=replace(request, messages=strict_history(request.messages, schema_note(request))),
            ids=ids,
            max_tokens=request.sampling.max_tokens or 0,
            ignored=ignored,
            tokens=tokens,
            requirements=requirements,
        )

    def measure(self, request: Request, context: int | None) -> tuple[list[int], int]:
        """The prompt's ids without its images, if there is a tokenizer, and an estimate of all its tokens."""
        if self._renderer is None or context is None:
            return [], estimate_tokens(request)
        try:
            ids = self._renderer.render(without_images(request), context).ids
        except PromptTooLong as text_alone:
            raise PromptTooLong(
                text_alone.tokens, text_alone.maximum, "lower_bound", text_alone.advice
            ) from None
        return ids, len(ids) + image_tokens(request)

    def set_up(
        self, prompt: ChatPrompt, engine: Engine, shared: SharedJobFields, options: Options, id: str
    ) -> StreamSetup:
        request, tools = prompt.request, declared_tools(prompt.request)
        # With tools, the answer's schema can't be a grammar, which would leave no room for a call.
        schema = None if tools else request.output_schema
        job = ChatJob(request=request, schema=schema, output_grammar=request.output_grammar, **shared)
        # The upstream's own reasoning events pass no parser, so a policy applies rule 11 to all reasoning.
        parsing = all_reasoning_streamed(options)
        policies: list[Policy] = [] if parsing == options else [ReasoningOptions(options)]
        if (guarantees := Guarantees(prompt.requirements, calls_as_text=not tools)).needed:
            policies.append(guarantees)
        if parsing.thinking is None:
            parsing = replace(parsing, thinking=request.thinking)

        if self._renderer is None:
            # The guarantees check strict tools, with the schemas that `prepare` has compiled.
            unchecked = [replace(tool, strict=False) for tool in tools]
            markers = LeakedMarkers(
                self._dialect, tools=unchecked, options=parsing, id=id, json=schema is not None
            )
            return StreamSetup(
                ChatJobSource(engine, job, frozenset()), _PLAIN, _UNTOUCHED, [markers, *policies]
            )
        dialect, required = self._renderer.dialect, request.tool_choice == "required"
        if schema is not None or request.output_grammar is not None:
            # The upstream may apply a grammar from the first token, even inside the prompt's think block.
            parsing = replace(parsing, unclosed="content")
        if required or prompt.requirements.tools:
            calls = describe_calls(
                dialect, callable_tools(request), required=required, parallel=request.parallel_calls
            )
            job = replace(job, calls=calls)
        return StreamSetup(
            ChatJobSource(engine, job, self._renderer.unprintable_ids), dialect, parsing, policies
        )

    def _variables(self, request: Request) -> dict[str, Any]:
        """The variables for the upstream's chat template."""
        if self._renderer is None:
            return self._template_kwargs | request.template_kwargs
        # It must get those that our template got, or the two prompts could end apart.
        hints = self._renderer.dialect.template
        switches = {} if request.thinking is None else dict.fromkeys(hints.thinking, request.thinking)
        return dict(hints.keep_reasoning) | self._template_kwargs | switches | request.template_kwargs
