"""One question put to any of the three APIs through its official SDK, and the streamed reply in one form."""

import json
from dataclasses import dataclass, field

import anthropic
import openai
import pytest

APIS = ["messages", "responses", "chat"]
every_api = pytest.mark.parametrize("api", APIS)
REFUSED = (anthropic.APIStatusError, openai.APIStatusError)


@dataclass
class Answer:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    """Each is (name, arguments)."""
    cut: bool = False
    output_tokens: int = 0
    cached_tokens: int = 0


def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=300)


def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=300)


def ask(server, api, text, *, max_tokens=200, image=None, tool=None, schema=None, **extra):
    """`tool` is (name, parameters), and must be called. `extra` goes into the body as it is."""
    asker = {"messages": _messages, "responses": _responses, "chat": _chat}[api]
    return asker(server, text, max_tokens, image, tool, schema, {"temperature": 0, **extra})


def _messages(server, text, max_tokens, image, tool, schema, extra):
    content = [{"type": "text", "text": text}]
    if image:
        source = {"type": "base64", "media_type": "image/png", "data": image.partition(",")[2]}
        content.insert(0, {"type": "image", "source": source})
    if tool:
        extra = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, **extra}
        extra["tools"] = [{"name": tool[0], "input_schema": tool[1], "strict": True}]
    if schema:
        extra["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    messages = [{"role": "user", "content": content}]
    with claude(server).messages.stream(
        model="any", messages=messages, max_tokens=max_tokens, extra_body=extra
    ) as stream:
        reply = stream.get_final_message()
    return Answer(
        reasoning="".join(block.thinking for block in reply.content if block.type == "thinking"),
        content="".join(block.text for block in reply.content if block.type == "text"),
        calls=[(block.name, block.input) for block in reply.content if block.type == "tool_use"],
        cut=reply.stop_reason == "max_tokens",
        output_tokens=reply.usage.output_tokens,
        cached_tokens=reply.usage.cache_read_input_tokens or 0,
    )


def _responses(server, text, max_tokens, image, tool, schema, extra):
    content = [{"type": "input_text", "text": text}]
    if image:
        content.insert(0, {"type": "input_image", "image_url": image})
    if tool:
        extra = {"tool_choice": "required", "parallel_tool_calls": False, **extra}
        extra["tools"] = [{"type": "function", "name": tool[0], "parameters": tool[1], "strict": True}]
    if schema:
        extra["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
    *_, last = gpt(server).responses.create(
        model="any",
        input=[{"role": "user", "content": content}],
        max_output_tokens=max_tokens,
        stream=True,
        extra_body=extra,
    )
    reply = last.response
    assert reply.status != "failed", reply.error
    return Answer(
        reasoning="".join(
            part.text for item in reply.output if item.type == "reasoning" for part in item.content
        ),
        content=reply.output_text,
        calls=[
            (item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"
        ],
        cut=reply.status == "incomplete",
        output_tokens=reply.usage.output_tokens,
        cached_tokens=reply.usage.input_tokens_details.cached_tokens,
    )


def _chat(server, text, max_tokens, image, tool, schema, extra):
    content = [{"type": "text", "text": text}]
    if image:
        content.insert(0, {"type": "image_url", "image_url": {"url": image}})
    if tool:
        extra = {"tool_choice": "required", "parallel_tool_calls": False, **extra}
        function = {"name": tool[0], "parameters": tool[1], "strict": True}
        extra["tools"] = [{"type": "function", "function": function}]
    if schema:
        extra["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema},
        }
    *chunks, last = gpt(server).chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": content}],
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=extra,
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    pieces = [call for delta in deltas for call in delta.tool_calls or ()]

    def arguments(index):
        return json.loads("".join(piece.function.arguments or "" for piece in pieces if piece.index == index))

    return Answer(
        reasoning="".join(getattr(delta, "reasoning_content", None) or "" for delta in deltas),
        content="".join(delta.content or "" for delta in deltas),
        calls=[(piece.function.name, arguments(piece.index)) for piece in pieces if piece.function.name],
        cut=chunks[-1].choices[0].finish_reason == "length",
        output_tokens=last.usage.completion_tokens,
        cached_tokens=last.usage.prompt_tokens_details.cached_tokens,
    )
