"""One neutral request, which every API's adapter reads into and every engine runs.

These are plain values. They know no API's spelling, no chat template and no engine.
"""

from typing import Any, Literal

from msgspec import Struct


class PastCall(Struct, frozen=True, kw_only=True):
    """A call in the history. `arguments` is JSON text as the client sent it, so it may be broken."""

    id: str
    name: str
    arguments: str


class Image(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A picture in a message. `url` is a `data:` URL, or an address that only an upstream ever fetches."""

    url: str
    detail: str | None = None
    at: int | None = None
    """How many characters of the message's content come before it. `None` means all of them."""


class OutputGrammar(Struct, frozen=True, kw_only=True):
    """A client's own constraint on the output, other than a JSON Schema. Exactly one field is set."""

    regex: str | None = None
    choice: tuple[str, ...] | None = None
    grammar: str | None = None


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One turn of the conversation. A `tool` message is the result of the call `tool_call_id`."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[PastCall, ...] = ()
    tool_call_id: str | None = None
    images: tuple[Image, ...] = ()


class Tool(Struct, frozen=True, kw_only=True):
    """A function that the model may call. `parameters` is a JSON Schema."""

    name: str
    description: str = ""
    parameters: dict[str, Any]
    deferred: bool = False
    """Left out of the prompt's tool list: the history defines it where it was loaded."""
    strict: bool = False
    """A call whose arguments break `parameters` must never reach the client as runnable."""


class Sampling(Struct, frozen=True, kw_only=True):
    """How to draw tokens. `None` leaves the choice to the engine."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[int, float] | None = None
    stop_token_ids: tuple[int, ...] | None = None
    priority: int | None = None
    cache_salt: str | None = None


class Request(Struct, frozen=True, kw_only=True):
    """What a client asked for, in no API's spelling."""

    model: str
    messages: tuple[Message, ...]
    prefill: bool = False
    """The last message is the assistant's, and the model is to continue it."""
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None
    """With `required`, the one tool that must be called."""
    only_listed_tools: bool = False
    """The client ruled out every tool but those in `tools`, so a call to any other name is dropped."""
    parallel_calls: bool = True
    thinking: bool | None = None
    """`None` leaves it to the chat template."""
    effort: str | None = None
    thinking_budget: int | None = None
    stop: tuple[str, ...] = ()
    output_schema: dict[str, Any] | None = None
    sampling: Sampling = Sampling()
    stream: bool = False
    output_grammar: OutputGrammar | None = None
    return_token_ids: bool = False
    """The sender wants the ids of the prompt and of the reply, as a trainer does."""
    logprobs: int | None = None
    """Asks for each token's log-probability, and for those of this many of the likeliest tokens."""
    template_kwargs: dict[str, Any] = {}
    """More variables for the chat template. They win over ours."""
    ignored: tuple[str, ...] = ()
    """The names of fields that the client sent and that nothing here can honour."""
    caller: str = ""
    """The name of the API key that sent the request. Callers share no cache entry or stored response."""


def declared_tools(request: Request) -> tuple[Tool, ...]:
    """The tools that the model is offered, and whose calls the parser reads."""
    return () if request.tool_choice == "none" else request.tools


def callable_tools(request: Request) -> list[Tool]:
    """Those of them that `tool_choice` lets the model call."""
    named = request.tool_name if request.tool_choice == "required" else None
    return [tool for tool in declared_tools(request) if not named or tool.name == named]


def function_fields(tool: Tool) -> dict[str, Any]:
    """What a model is told of a tool, as JSON."""
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def token_fields(request: Request) -> tuple[str, ...]:
    """The names of the request's fields that only an engine's token ids can answer."""
    return ("logprobs",) * (request.logprobs is not None) + ("return_token_ids",) * request.return_token_ids
