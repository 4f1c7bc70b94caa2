"""The request and the reply of OpenAI Chat Completions."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from thinkroute.schemas.wire.common import (
    AlternativeCount,
    Content,
    Estimated,
    Int64,
    Integers,
    Json,
    ModelName,
    Name,
    OpenAIError,
    Penalty,
    Positive,
    Probability,
    Temperature,
    TokenLogprob,
    TopK,
)

# The request.


class PastFunction(Struct):
    name: str
    arguments: Any = None


class PastCustom(Struct):
    name: str
    input: Any = None


class PastCall(Struct):
    id: str | None = None
    function: PastFunction | None = None
    custom: PastCustom | None = None


class Entry(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    refusal: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    """OpenRouter's field for reasoning."""
    thinking_blocks: Any = None
    """LiteLLM's field for reasoning."""
    tool_calls: list[Any] | None = None
    function_call: Any = None
    """The older form of one call, whose result has the role `function`."""
    tool_call_id: str | None = None


class JsonSchema(Struct):
    schema: Json | None = None
    name: Any = None
    strict: Any = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class Body(Struct, kw_only=True):
    model: ModelName
    messages: list[Any] | None = None
    input: Content | None = None
    """In place of `messages`, the items of Responses."""
    instructions: str | None = None
    system: Content | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    seed: Int64 | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    stop: Name | list[Name] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    response_format: ResponseFormat | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    n: Positive | None = None
    modalities: list[str] | None = None
    logprobs: bool | None = None
    top_logprobs: AlternativeCount | None = None
    audio: Any = None
    functions: Any = None
    moderation: Any = None
    web_search_options: Any = None


# The reply.


class FunctionDelta(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class Custom(Struct):
    name: str
    input: str


class CallDelta(Struct, omit_defaults=True):
    index: int
    function: FunctionDelta
    id: str | None = None
    type: str | None = None
    custom: Custom | None = None


class Delta(Struct, omit_defaults=True):
    role: str | None = None
    content: str | None = None
    # The API has no field for reasoning, and clients look in one of these two.
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CallDelta] = []


class Logprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class ChunkChoice(Struct, kw_only=True):
    index: int = 0
    delta: Delta
    finish_reason: str | None = None
    logprobs: Logprobs | UnsetType = UNSET
    token_ids: Integers = UNSET
    sampled_mask: Integers = UNSET


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class Usage(Struct, kw_only=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails
    estimated: Estimated = UNSET


class Chunk(Struct, omit_defaults=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None = None
    prompt_token_ids: Integers = UNSET


class StreamEvent(Struct):
    """A chunk or an error, as read back to assemble the whole reply."""

    choices: list[ChunkChoice] = []
    usage: Usage | None = None
    error: OpenAIError | None = None


class Call(Struct, tag="function"):
    id: str
    function: FunctionDelta


class CustomCall(Struct, tag="custom"):
    id: str
    custom: Custom


class Message(Struct, omit_defaults=True):
    role: str
    content: str | None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call | CustomCall] = []


class Choice(Struct, kw_only=True):
    index: int = 0
    message: Message
    finish_reason: str | None
    logprobs: Logprobs | None = None
    token_ids: Integers = UNSET
    sampled_mask: Integers = UNSET


class Completion(Struct, kw_only=True):
    id: str
    object: str = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None
    prompt_token_ids: Integers = UNSET
