"""The request fields that engines add to the APIs, as vLLM spells them. All three APIs take them here."""

from typing import Annotated

from msgspec import Meta, Struct

from thinkroute.schemas.wire.chat import ResponseFormat
from thinkroute.schemas.wire.common import Count, Int64, Json, Name, Penalty, Positive, Probability, TopK
from thinkroute.schemas.wire.messages import Thinking
from thinkroute.schemas.wire.responses import Reasoning, TextConfig

_TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class Demands(Struct, kw_only=True):
    """A request is refused if one of these can't be used. Most are another API's, sent to the wrong route."""

    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    text: TextConfig | None = None
    structured_outputs: Json | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    include_reasoning: bool | None = None
    return_token_ids: bool | None = None


class Hints(Struct, kw_only=True):
    """One of these that can't be used is ignored."""

    top_k: TopK | None = None
    seed: Int64 | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[_TokenId, float] | None = None
    stop_token_ids: Annotated[tuple[_TokenId, ...], Meta(max_length=1024)] | None = None
    priority: Int64 | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None
    chat_template_kwargs: Json | None = None


class StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: Name | None = None
    choice: tuple[str, ...] | None = None
    grammar: Name | None = None
