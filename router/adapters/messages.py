"""Anthropic Messages: reading a request."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from thinkroute.router.adapters import reading
from thinkroute.router.adapters.adapter import Adapter
from thinkroute.router.adapters.carried import unseal
from thinkroute.router.adapters.exchange import Exchange, Reply, Style
from thinkroute.router.adapters.history import History, Role
from thinkroute.router.adapters.messages_writer import MessagesWriter
from thinkroute.router.adapters.reading import each, invalid, typed
from thinkroute.router.adapters.sse import dumps
from thinkroute.router.adapters.writer import Writer
from thinkroute.schemas import Request, Sampling, Tool
from thinkroute.schemas.wire import messages as wire
from thinkroute.schemas.wire.common import Content, Json, TextPart

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
# Claude Code's first system block. It varies between requests, and would defeat prefix caches.
_BILLING_HEADER = "x-anthropic-billing-header"


class MessagesAdapter(Adapter):
    id_prefix = "msg_"

    def read(self, body: bytes, *, counting: bool = False) -> Exchange:
        asked = typed(reading.load(body), wire.Body)
        reading.refuse_fields(asked, "container", "mcp_servers")
        if asked.max_tokens is None and not counting:
            raise invalid("max_tokens", "this field is required")
        if not asked.messages:
            raise invalid("messages", "at least one message is required")

        conversation = _Conversation(asked.tools or [])
        conversation.add("system", asked.system or "", "system")
        for index, entry in enumerate(asked.messages):
            if entry.content is None and entry.role != "system":
                raise invalid(f"messages[{index}].content", "this field is required")
            conversation.add(entry.role, entry.content or "", f"messages[{index}].content")
        messages = conversation.history.messages()
        if not messages:
            raise invalid("messages", "at least one message with content is required")

        choice = asked.tool_choice or wire.ToolChoice()
        name = choice.name if choice.type == "tool" else None
        if choice.type == "tool" and not name:
            raise invalid("tool_choice.name", "this field is required")
        tools = conversation.tools(chosen=name)
        reading.check_choice(tools, _CHOICES[choice.type], [name] if name else [])

        thinking = asked.thinking
        config = asked.output_config or wire.OutputConfig()
        format = config.format or asked.output_format
        request = Request(
            model=asked.model,
            messages=messages,
            prefill=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            tools=tools,
            tool_choice=_CHOICES[choice.type],
            tool_name=name,
            parallel_calls=not choice.disable_parallel_tool_use,
            thinking=thinking.type != "disabled" if thinking else None,
            effort=config.effort,
            thinking_budget=thinking.budget_tokens if thinking and thinking.type != "disabled" else None,
            stop=tuple(asked.stop_sequences or ()),
            output_schema=format.schema if format else None,
            sampling=Sampling(
                max_tokens=asked.max_tokens,
                temperature=asked.temperature,
                top_p=asked.top_p,
                top_k=asked.top_k,
            ),
            stream=bool(asked.stream),
        )
        style = Style(
            model=asked.model,
            used_call_ids=frozenset(conversation.history.call_ids),
            seal_reasoning=thinking is not None and thinking.display == "omitted",
        )
        return Exchange(request=request, style=style)

    def writer(self, style: Style, *, id: str, created: int = 0, input_tokens: int = 0) -> Writer:
        return MessagesWriter(style, id, created, input_tokens)

    def refusal(self, status: int, message: str, *, param: str | None = None) -> Reply:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return Reply(status, dumps({"type": "error", "error": wire.Error(kind, message)}))


class _Conversation:
    """The history, and the tools that it loads on its way."""

    def __init__(self, tools: list[Json]) -> None:
        self.history = History()
        self._tools: dict[str, Tool] = {}
        self._loaded: set[str] = set()
        searched_here = False
        for kind, entry, at in each(tools, "tools", "custom"):
            if kind.startswith("tool_search_tool_"):
                searched_here = True
            else:
                tool = _tool(kind, entry, at)
                self._tools[tool.name] = tool
        if searched_here or all(tool.deferred for tool in self._tools.values()):
            # Nothing that the client runs could load them, so the model gets them all at once.
            self._tools = {name: replace(tool, deferred=False) for name, tool in self._tools.items()}

    def tools(self, chosen: str | None) -> tuple[Tool, ...]:
        return tuple(
            replace(tool, deferred=False) if name == chosen and name not in self._loaded else tool
            for name, tool in self._tools.items()
        )

    def add(self, role: Role, content: Content, path: str) -> None:
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        # Results go first, next to their calls. Beside them, an image is a tool's doing too.
        results = [(block, at) for kind, block, at in each(blocks, path) if kind == "tool_result"]
        for block, at in results:
            result = typed(block, wire.ToolResult, at)
            text = "\n".join(self._texts(result.content or "", f"{at}.content", from_tool=True))
            self.history.result(result.tool_use_id, f"Error: {text}" if result.is_error else text)
        for kind, block, at in each(blocks, path):
            if kind == "thinking":
                thinking = typed(block, wire.PastThinking, at)
                self.history.reasoning(thinking.thinking or unseal(thinking.signature))
            elif kind == "tool_use":
                call = typed(block, wire.PastToolUse, at)
                arguments = call.input if isinstance(call.input, str) else reading.json_text(call.input)
                self.history.call(call.id, call.name, arguments)
            elif kind not in ("tool_result", "redacted_thinking"):
                text = self._text(kind, block, at, from_tool=bool(results))
                if role == "system" and text.startswith(_BILLING_HEADER):
                    text = text.partition("\n")[2]
                self.history.text(role, text)

    def _texts(self, content: Content, path: str, *, from_tool: bool) -> Iterator[str]:
        if isinstance(content, str):
            yield content
        else:
            yield from (self._text(*entry, from_tool=from_tool) for entry in each(content, path))

    def _text(self, kind: str, block: Json, at: str, *, from_tool: bool) -> str:
        match kind:
            case "text":
                return typed(block, TextPart, at).text
            case "tool_reference":
                return self._load(typed(block, wire.ToolReference, at).tool_name)
            case "tool_addition" | "tool_removal":
                return self._change(kind, typed(block, wire.ToolChange, at).tool, f"{at}.tool")
            case "search_result":
                found = typed(block, wire.SearchResult, at)
                return "\n".join([found.title, found.source, *(part.text for part in found.content)])
            case "document":
                document = typed(block, wire.Document, at)
                source = document.source
                if source.type in ("text", "content"):
                    content = source.data or source.content
                    texts = self._texts(content, f"{at}.source.content", from_tool=from_tool)
                    return "\n".join(filter(None, [document.title, document.context, *texts]))
        if from_tool:
            return reading.left_out(kind)
        raise reading.not_text(at, kind)

    def _change(self, kind: str, changed: wire.ChangedTool, at: str) -> str:
        name = changed.name
        if changed.definition is not None:
            tool = _tool(changed.definition.get("type") or "custom", changed.definition, f"{at}.definition")
            name = tool.name
            self._tools.setdefault(name, replace(tool, deferred=True))
        if name is None:
            raise invalid(f"{at}.name", "this field is required")
        return self._load(name) if kind == "tool_addition" else f"You can no longer call the tool {name}."

    def _load(self, name: str) -> str:
        tool = self._tools.get(name)
        # Only once, or a short request could repeat a long schema without bound.
        if tool is None or not tool.deferred or name in self._loaded:
            return f"You can now call the tool {name}."
        self._loaded.add(name)
        return reading.definition(tool)


def _tool(kind: object, entry: Json, at: str) -> Tool:
    if kind != "custom":
        raise reading.hosted(at, str(kind))
    tool = typed(entry, wire.ToolDefinition, at)
    return Tool(
        name=tool.name,
        description=tool.description or "",
        parameters=tool.input_schema,
        deferred=bool(tool.defer_loading),
    )


MESSAGES = MessagesAdapter()
