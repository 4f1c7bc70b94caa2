"""The request and the reply of OpenAI Responses."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct

from thinkroute.schemas.wire.common import (
    AlternativeCount,
    Content,
    Estimated,
    Json,
    ModelName,
    Name,
    Positive,
    Probability,
    Temperature,
    TokenLogprob,
)

# The request.


class Reasoning(Struct):
    effort: str | None = None
    summary: Any = None
    generate_summary: Any = None
    """The older name of `summary`."""


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: Any = None
    strict: Any = None


class TextConfig(Struct):
    format: Format | None = None


class Input(Struct):
    """As much of a body as shows which stored items it refers to."""

    input: str | list[Any] | None = None


class Continuation(Struct):
    """As much of a body as shows which response it continues."""

    previous_response_id: str | None = None


class Body(Struct, kw_only=True):
    model: ModelName = ""
    input: Content | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Positive | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    stream: bool | None = None
    store: bool | None = None
    background: bool | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextConfig | None = None
    include: list[str] | None = None
    metadata: Json | None = None
    conversation: Any = None
    prompt: Any = None
    top_logprobs: AlternativeCount | None = None
    moderation: Any = None


class Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class CustomFormat(Grammar):
    grammar: Grammar | None = None
    """Chat Completions nests the two fields here."""


class CustomTool(Struct):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class Namespace(Struct):
    # It is repeated in the name of each member, so its length multiplies.
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    tools: list[Json]


class ToolSearch(Struct):
    execution: str | None = None
    description: str | None = None
    parameters: Json | None = None


class NamedTool(Struct):
    name: str
    namespace: str | None = None


class AllowedTools(Struct, kw_only=True):
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[Json]


class PastMessage(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: Any = None


class PastFunctionCall(Struct):
    call_id: str
    name: str
    arguments: Any = None
    namespace: str | None = None


class PastCustomCall(Struct):
    call_id: str
    name: str
    input: Any = None
    namespace: str | None = None


class PastSearchCall(Struct):
    call_id: str | None = None
    arguments: Any = None


class CallOutput(Struct):
    call_id: str | None = None
    output: Any = None


class LoadedTools(Struct):
    tools: list[Json]
    call_id: str | None = None


# The reply.


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class SummaryText(Struct, tag="summary_text"):
    text: str


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: tuple[()] = ()
    logprobs: list[TokenLogprob] = []


class ReasoningItem(Struct, kw_only=True, tag="reasoning"):
    id: str
    summary: list[SummaryText] = []
    content: list[ReasoningText] = []
    encrypted_content: str | None = None
    status: str


class MessageItem(Struct, kw_only=True, tag="message"):
    id: str
    role: str = "assistant"
    content: list[OutputText] = []
    status: str


class _Call(Struct, kw_only=True, omit_defaults=True):
    id: str
    call_id: str
    name: str
    namespace: str | None = None
    status: str


class FunctionCall(_Call, kw_only=True, tag="function_call"):
    arguments: str


class CustomToolCall(_Call, kw_only=True, tag="custom_tool_call"):
    input: str


class ToolSearchCall(Struct, kw_only=True, tag="tool_search_call"):
    id: str
    call_id: str
    execution: str = "client"
    arguments: Any
    status: str


Item = ReasoningItem | MessageItem | FunctionCall | CustomToolCall | ToolSearchCall


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int


class Usage(Struct, kw_only=True):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int
    estimated: Estimated = UNSET


class Stored(Struct):
    """What a later request needs of a response."""

    id: str
    status: str
    output: list[Json]
