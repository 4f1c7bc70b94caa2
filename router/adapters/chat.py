"""OpenAI Chat Completions: reading a request."""

from typing import Literal

from thinkroute.router.adapters import reading
from thinkroute.router.adapters.adapter import OpenAIAdapter
from thinkroute.router.adapters.carried import written_id
from thinkroute.router.adapters.chat_writer import ChatWriter
from thinkroute.router.adapters.exchange import Exchange, Style
from thinkroute.router.adapters.parts import text_of
from thinkroute.router.adapters.reading import each, invalid, typed
from thinkroute.router.adapters.writer import Writer
from thinkroute.schemas import Message, PastCall, Request, Sampling, Tool
from thinkroute.schemas.wire import chat as wire


class ChatAdapter(OpenAIAdapter):
    id_prefix = "chatcmpl-"

    def read(self, body: bytes, *, counting: bool = False) -> Exchange:
        asked = typed(reading.load(body), wire.Body)
        _refuse_unsupported(asked)
        messages = tuple(_message(entry, f"messages[{index}]") for index, entry in enumerate(asked.messages))
        if not messages:
            raise invalid("messages", "at least one message is required")
        if asked.continue_final_message and messages[-1].role != "assistant":
            raise invalid("continue_final_message", "the last message must be the assistant's")
        tools, choice, name = _tools(asked)

        thinking, effort = reading.thinking_of(asked.reasoning_effort)
        if switches := asked.chat_template_kwargs:
            thinking = next(
                (on for on in (switches.enable_thinking, switches.thinking) if on is not None), thinking
            )
        format = asked.response_format or wire.ResponseFormat("text")
        schema = format.json_schema.schema if format.json_schema else None
        request = Request(
            model=asked.model,
            messages=messages,
            prefill=bool(asked.continue_final_message),
            tools=tools,
            tool_choice=choice,
            tool_name=name,
            parallel_calls=asked.parallel_tool_calls is not False,
            thinking=thinking,
            effort=effort,
            stop=(asked.stop,) if isinstance(asked.stop, str) else tuple(asked.stop or ()),
            output_schema=reading.schema_of(format.type, schema, "response_format.json_schema.schema"),
            sampling=Sampling(
                max_tokens=asked.max_completion_tokens or asked.max_tokens,
                temperature=asked.temperature,
                top_p=asked.top_p,
                top_k=asked.top_k,
                seed=asked.seed,
                presence_penalty=asked.presence_penalty or None,
                frequency_penalty=asked.frequency_penalty or None,
            ),
            stream=bool(asked.stream),
        )
        style = Style(
            model=asked.model,
            used_call_ids=frozenset(call.id for entry in asked.messages for call in entry.tool_calls or ()),
            include_usage=bool(asked.stream_options and asked.stream_options.include_usage),
        )
        return Exchange(request=request, style=style)

    def writer(self, style: Style, *, id: str, created: int = 0, input_tokens: int = 0) -> Writer:
        return ChatWriter(style, id, created, input_tokens)


def _refuse_unsupported(asked: wire.Body) -> None:
    reading.refuse_fields(asked, "logprobs", "top_logprobs", "logit_bias", "audio", "functions", "moderation")
    if asked.web_search_options is not None:
        raise reading.hosted("web_search_options", "web search")
    if asked.n not in (None, 1):
        raise invalid("n", "this server gives one choice for each request")
    for modality in asked.modalities or ():
        if modality != "text":
            raise reading.unsupported("modalities", modality, "the model writes only text")


def _message(entry: wire.Entry, path: str) -> Message:
    if entry.content is None and entry.role not in ("assistant", "tool"):
        raise invalid(f"{path}.content", "this field is required")
    if entry.role == "tool" and entry.tool_call_id is None:
        raise invalid(f"{path}.tool_call_id", "this field is required")
    return Message(
        role="system" if entry.role == "developer" else entry.role,
        content=text_of(entry.content or "", f"{path}.content", from_tool=entry.role == "tool"),
        reasoning=entry.reasoning_content or entry.reasoning or None,
        tool_calls=tuple(map(_call, entry.tool_calls or ())),
        tool_call_id=entry.tool_call_id and written_id(entry.tool_call_id),
    )


def _call(call: wire.PastCall) -> PastCall:
    arguments = call.function.arguments
    text = arguments if isinstance(arguments, str) else reading.json_text(arguments or {})
    return PastCall(id=written_id(call.id), name=call.function.name, arguments=text)


def _tools(asked: wire.Body) -> tuple[tuple[Tool, ...], Literal["auto", "none", "required"], str | None]:
    tools = []
    for kind, entry, at in each(asked.tools or [], "tools", "function"):
        if kind != "function":
            raise reading.unsupported(at, kind, "Chat Completions takes only function tools here")
        tools.append(reading.function_tool(typed(entry, wire.FunctionTool, at).function))

    choice = asked.tool_choice or "auto"
    if not isinstance(choice, wire.ToolChoice):
        reading.check_choice(tools, choice)
        return tuple(tools), choice, None
    if choice.type == "function" and choice.function:
        reading.check_choice(tools, "required", [choice.function.name])
        return tuple(tools), "required", choice.function.name
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        names = [tool.function.name for tool in allowed.tools]
        return reading.only(tools, allowed.mode, names), allowed.mode, None
    raise invalid(f"tool_choice.{choice.type}", "this field is required")


CHAT = ChatAdapter()
