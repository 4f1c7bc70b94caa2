"""Writes the body of a request to an upstream's /v1/chat/completions. No I/O."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from thinkroute.router.engines.constraints.structural_tag import structural_tag
from thinkroute.router.engines.upstream.servers import OLLAMA, VLLM, ServerKind, constraint_fields, schema_for
from thinkroute.router.models.engine import ChatJob
from thinkroute.schemas import Image, Message, Request, Tool
from thinkroute.schemas.request import declared_tools, function_fields
from thinkroute.schemas.wire.common import Json


def chat_body(job: ChatJob, server: ServerKind, model: str, sampling: Json, reasoning_field: str) -> Json:
    """A request's body, given its sampling fields.

    Hosted APIs refuse fields that they don't know, so it has only what the request needs. Stop sequences are
    left out, since the upstream would match them in the reasoning too.
    """
    request = job.request
    body = {
        **sampling,
        **server.chat_fields,
        "model": model,
        "messages": list(_messages(request.messages, reasoning_field)),
        "stream": True,
        "stream_options": {"include_usage": True},
        **tool_fields(job, server),
        **_thinking_fields(request, server),
        **constraint_fields(job, server),
    }
    if request.sampling.max_tokens is not None:
        body["max_tokens"] = request.sampling.max_tokens
    return body


def raw_chat_fields(job: ChatJob, body: Json, server: ServerKind) -> Json:
    """What to add to a body so that the upstream renders the prompt, but leaves the reply to our parser."""
    fields = dict(server.raw_chat_fields)
    if server is VLLM and "tools" in body:
        # vLLM still puts the tools in the prompt, and needs no tool parser of its own.
        fields["tool_choice"] = "none"
        if job.calls is not None:
            fields["response_format"] = structural_tag(job.calls)
    return fields


def unsupported_in_chat(request: Request, server: ServerKind) -> list[str]:
    """The request's settings, apart from sampling, that this server's chat route can't be told."""
    missing = {
        "thinking": request.thinking is False and not (server.takes_template_switches or server is OLLAMA),
        # A budget is enforced by continuing a reply from its tokens, which a chat route can't do.
        "thinking_budget": bool(request.thinking_budget) and request.thinking is not False,
        "chat_template_kwargs": server is OLLAMA and bool(set(request.template_kwargs) - _SWITCHES),
        "tool_choice": server is OLLAMA and request.tool_choice == "required",
    }
    return [name for name, lacking in missing.items() if lacking]


_SWITCHES = {"enable_thinking", "thinking"}
"""The names that chat templates have for the variable that turns thinking on."""


def _thinking_fields(request: Request, server: ServerKind) -> Json:
    fields: Json = {}
    variables: Json = {}
    if request.effort and request.thinking is not False:
        fields["reasoning_effort"] = request.effort
    if server.takes_template_switches:
        variables = dict(fields)
        if request.thinking is not None:
            variables |= dict.fromkeys(sorted(_SWITCHES), request.thinking)
    if variables := variables | request.template_kwargs:
        fields["chat_template_kwargs"] = variables
    return fields


def tool_fields(job: ChatJob, server: ServerKind) -> Json:
    request = job.request
    # Some servers ignore tool_choice, so a tool that it rules out is better not offered.
    tools = [tool for tool in declared_tools(request) if request.tool_name in (None, tool.name)]
    if not tools:
        return {}
    fields: Json = {"tools": [_tool(tool, job, server) for tool in tools]}
    if request.tool_choice == "required":
        # With one tool on offer this names it, in the one form that every server takes.
        fields["tool_choice"] = "required"
    if not request.parallel_calls:
        fields["parallel_tool_calls"] = False
    return fields


def _tool(tool: Tool, job: ChatJob, server: ServerKind) -> Json:
    # The server makes a grammar of such a tool's schema, and shows the model the same copy.
    if server.grammars != "none" and (tool.strict or job.request.tool_choice == "required"):
        tool = replace(tool, parameters=schema_for(job, server, tool.parameters, noted=True))
    return {"type": "function", "function": function_fields(tool) | ({"strict": True} if tool.strict else {})}


def _messages(messages: Sequence[Message], reasoning_field: str) -> Iterator[Json]:
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if not are_results:
            yield from (_message(message, reasoning_field) for message in group)
            continue
        # A tool's result can hold only text, so its images follow the last result as a user's message.
        shown: list[Json] = []
        for result in group:
            yield {"role": "tool", "tool_call_id": result.tool_call_id or "", "content": result.content}
            if result.images:
                shown += [_text(f"From the result of {result.tool_call_id}:"), *map(_image, result.images)]
        if shown:
            yield {"role": "user", "content": shown}


def _message(message: Message, reasoning_field: str) -> Json:
    entry: Json = {"role": message.role, "content": _parts(message) if message.images else message.content}
    if message.reasoning:
        entry[reasoning_field] = message.reasoning
    if message.tool_calls:
        entry["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return entry


def _parts(message: Message) -> list[Json]:
    """A message's text with its images in their places."""
    parts: list[Json] = []
    text, start = message.content, 0
    for image in message.images:
        end = len(text) if image.at is None else max(start, image.at)
        parts += [_text(text[start:end]), _image(image)]
        start = end
    return [part for part in (*parts, _text(text[start:])) if part.get("text", "image").strip()]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(image: Image) -> Json:
    detail = {"detail": image.detail} if image.detail in ("low", "high") else {}
    return {"type": "image_url", "image_url": {"url": image.url, **detail}}
