"""A request, made ready for an engine."""

from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from thinkroute.actors import Parser
from thinkroute.actors.dialects.steering import open_call
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.policies.stops import check_sequences
from thinkroute.router.models.schema import check_depth, check_output_schema
from thinkroute.router.prompts.cache import PromptCache
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.router.prompts.notation import open_answer, split_thought, write_prefill
from thinkroute.router.prompts.template import ChatTemplate
from thinkroute.schemas import (
    Dialect,
    InvalidOptions,
    InvalidRequest,
    Message,
    Messages,
    PromptTooLong,
    Request,
    Tool,
)

Grammar: TypeAlias = Literal["none", "from the start", "for the answer"]


class Prompt(Struct, frozen=True, kw_only=True):
    """What `Model.prepare` gives and `Model.open` takes. Fields after `max_tokens` are provisional."""

    request: Request
    ids: list[int]
    max_tokens: int
    """The request's limit, lowered to what the context has room for."""
    tools: list[dict[str, Any]] | None
    budget: int | None
    """How many tokens the model may think for."""
    grammar: Grammar
    """Where the output schema applies."""
    ignored: tuple[str, ...] = ()
    """The names of the request's fields that this model or its engine can't honour."""

    @property
    def tokens(self) -> int:
        return len(self.ids)


class PromptBuilder:
    """Holds no state of any request, so threads can share it."""

    def __init__(
        self, template: ChatTemplate, encoder: Encoder, dialect: Dialect, grammars: bool, budget: int | None
    ) -> None:
        self._template = template
        self._encoder = encoder
        self._dialect = dialect
        self._grammars = grammars
        self._budget = budget

    def build(self, request: Request, context: int) -> Prompt:
        tools = () if request.tool_choice == "none" else request.tools
        forced = request.tool_choice == "required"
        schema = None if forced else request.output_schema
        self._check(request, tools, schema)
        # Escaping and rendering cost far more than this first look at a request that is hopelessly long.
        self._encoder.check_characters([message.content for message in request.messages], context)
        if len(request.messages) > context:
            raise PromptTooLong(len(request.messages), context - 1)

        prefill = request.messages[-1] if request.prefill else None
        note = (
            ""
            if schema is None
            else f"Your final answer must be JSON alone, following this schema:\n{_json(schema)}"
        )
        text = self._template.render(
            request.messages[:-1] if prefill else request.messages,
            [tool for tool in tools if not tool.deferred or tool.name == request.tool_name],
            note=note,
            thinking=request.thinking,
            effort=request.effort,
        )
        if prefill:
            text += self._prefill(prefill, self._phase(text))

        phase = self._phase(text)
        budget = self._budget if request.thinking_budget is None else request.thinking_budget
        # Not every template has a switch. But opening an answer's message would rule out calls.
        if request.thinking is False and not (tools and isinstance(self._dialect.calls, Messages)):
            budget = 0
        grammar: Grammar = "none"
        if schema is not None:
            thinks = request.thinking and budget != 0 and phase != "content"
            grammar = "for the answer" if tools or thinks else "from the start"
        if forced:
            name = request.tool_name or (tools[0].name if len(tools) == 1 else None)
            opener = open_call(self._dialect, name and self._encoder.escape(name), phase)
            text += self._encoder.marks.mark(opener or "")
            budget = None
        elif grammar == "from the start" or (budget == 0 and phase == "reasoning"):
            text += self._encoder.marks.mark(open_answer(self._dialect, phase))
            budget = None

        ids = self._encoder.encode_prompt(text, context, PromptCache(0))
        asked, room = request.sampling.max_tokens, context - len(ids)
        if budget is not None and room <= budget < (asked or budget + 1):
            budget = room // 2  # the request left room for an answer, but the context doesn't
        return Prompt(
            request=request,
            ids=ids,
            max_tokens=min(asked or room, room),
            tools=[{"name": tool.name, "parameters": tool.parameters} for tool in tools] or None,
            budget=None if phase == "content" else budget,
            grammar=grammar,
        )

    def _check(self, request: Request, tools: tuple[Tool, ...], schema: dict[str, Any] | None) -> None:
        if len(request.messages) < 1 + request.prefill:
            raise InvalidRequest("The request has no message to reply to.", param="messages")
        if request.sampling.max_tokens is not None and request.sampling.max_tokens < 1:
            raise InvalidRequest("max_tokens must be at least 1.", param="max_tokens")
        try:
            check_sequences(request.stop)
        except InvalidOptions as error:
            raise InvalidRequest(str(error), param="stop") from None
        if tools and self._dialect.calls is None:
            raise InvalidRequest(
                f"This model can't use tools: its dialect, {self._dialect.name}, has no way to call one.",
                param="tools",
            )
        if request.tool_choice == "required" and not tools:
            raise InvalidRequest("tool_choice requires a call, but there are no tools.", param="tool_choice")
        for tool in tools:
            check_depth(tool.parameters, f"The schema of the tool {tool.name[:64]!r}", "tools")
        if schema is None:
            return
        if not self._grammars:
            raise InvalidRequest("This engine can't enforce an output schema.", param="output_schema")
        if request.prefill:
            raise InvalidRequest("An output schema can't apply to a prefilled answer.", param="output_schema")
        check_output_schema(schema)

    def _prefill(self, message: Message, phase: str) -> str:
        if message.role != "assistant" or message.tool_calls:
            raise InvalidRequest("Only an assistant's text can be continued.", param="messages")
        reasoning, content = split_thought(self._dialect, message.reasoning, message.content)
        prefill = write_prefill(self._dialect, phase, *self._encoder.escape([reasoning, content]))
        return self._encoder.marks.mark(prefill)

    def _phase(self, text: str) -> Phase:
        return Parser(self._dialect, prompt=self._encoder.marks.strip(text)).phase


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
