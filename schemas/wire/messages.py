"""The request and the reply of Anthropic Messages."""

from typing import Any, Literal

from msgspec import UNSET, Raw, Struct

from thinkroute.schemas.wire.common import (
    Content,
    Count,
    Estimated,
    Integers,
    Json,
    ModelName,
    Name,
    Positive,
    Probability,
    Temperature,
    TopK,
)

# The request.


class Entry(Struct):
    role: Literal["user", "assistant", "system"]
    content: Any = None


class ToolDefinition(Struct):
    name: Name
    input_schema: Json
    description: str | None = None
    defer_loading: bool | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class Body(Struct, kw_only=True):
    model: ModelName
    messages: list[Any]
    max_tokens: Positive | None = None
    system: Content | None = None
    stream: bool | None = None
    stop_sequences: list[Name] | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    tools: list[Json] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    """The beta's spelling of `output_config.format`."""
    container: Any = None
    mcp_servers: Any = None


class ToolReference(Struct):
    tool_name: str


class ChangedTool(Struct):
    name: str | None = None
    definition: Json | None = None


class ToolChange(Struct):
    tool: ChangedTool


# The reply.


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class TextBlock(Struct, tag="text"):
    text: str = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Raw = Raw(b"{}")


Block = ThinkingBlock | TextBlock | ToolUseBlock


class OutputDetails(Struct):
    thinking_tokens: int = 0


class Usage(Struct, kw_only=True):
    input_tokens: int
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    output_tokens: int = 0
    output_tokens_details: OutputDetails | None = None
    estimated: Estimated = UNSET


class Message(Struct, kw_only=True, tag="message"):
    id: str
    role: str = "assistant"
    model: str
    content: list[Block] = []
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: Usage
    prompt_token_ids: Integers = UNSET
    token_ids: Integers = UNSET
    sampled_mask: Integers = UNSET


class Delta(Struct):
    """The `delta` of a block or of the message."""

    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""
    stop_reason: str | None = None
    stop_sequence: str | None = None


class Error(Struct):
    type: str
    message: str


class StreamEvent(Struct):
    """Any event of the stream, as read back to assemble the whole reply."""

    type: str
    message: Message | None = None
    content_block: Block | None = None
    delta: Delta | None = None
    usage: Usage | None = None
    error: Error | None = None
    prompt_token_ids: Integers = UNSET
    token_ids: Integers = UNSET
    sampled_mask: Integers = UNSET
