"""Reads the body of a Messages request into an `Exchange`."""

from typing import Any

from msgspec.structs import replace

from thinkroute.router.adapters.body import load
from thinkroute.router.adapters.content import ContentReader, UnreadAttachment, current_turn, newest_index
from thinkroute.router.adapters.exchange import Exchange, Style
from thinkroute.router.adapters.extensions import extend
from thinkroute.router.adapters.fields import REQUIRED, Unreadable, each, refuse_fields, type_of, typed
from thinkroute.router.adapters.notes import note
from thinkroute.router.adapters.tools import Mode, definition, hosted, offer
from thinkroute.schemas import Image, Message, Request, Sampling, Tool
from thinkroute.schemas.wire import messages as wire
from thinkroute.schemas.wire.common import Json

MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
# Claude Code's first system block. It varies between requests, and would defeat prefix caches.
_BILLING_HEADER = "x-anthropic-billing-header"


def read_request(body: bytes, *, counting: bool) -> Exchange:
    fields = load(body)
    asked = typed(fields, wire.Body)
    refuse_fields(asked, "container", "mcp_servers")
    if asked.max_tokens is None and not counting:
        raise Unreadable("max_tokens", REQUIRED)
    reader = _MessagesReader(asked.tools or [])
    messages = reader.read(asked.system, asked.messages)

    choice = asked.tool_choice or wire.ToolChoice()
    mode, name = read_choice(choice)
    offered = offer(reader.tools(chosen=name), mode, name)

    thinking = asked.thinking
    config = asked.output_config or wire.OutputConfig()
    format = config.format or asked.output_format
    request = Request(
        model=asked.model,
        messages=messages,
        prefill=messages[-1].role == "assistant" and not messages[-1].tool_calls,
        tools=offered.tools,
        tool_choice=offered.mode,
        tool_name=offered.name,
        parallel_calls=not choice.disable_parallel_tool_use,
        effort=config.effort,
        stop=tuple(asked.stop_sequences or ()),
        output_schema=format.schema if format else None,
        sampling=Sampling(max_tokens=asked.max_tokens, temperature=asked.temperature, top_p=asked.top_p),
        stream=bool(asked.stream),
    )
    style = Style(
        model=asked.model,
        used_call_ids=frozenset(reader.turns.call_ids),
        seal_reasoning=thinking is not None and thinking.display == "omitted",
        strict_tools=frozenset(tool.name for tool in offered.tools if tool.strict),
    )
    return extend(Exchange(request=request, style=style), fields, asked)


class _MessagesReader(ContentReader):
    """Reads the history, and follows the deferred tools that it loads on its way."""

    block_gap = "\n\n"
    reasoning_block = "thinking"

    def __init__(self, tools: list[Json]) -> None:
        super().__init__()
        self.budget.spend(len(tools))
        self._tools: dict[str, Tool] = {}
        self._loaded: set[str] = set()
        provider_searches = False
        for kind, entry, at in each(tools, "tools", "custom"):
            if kind.startswith("tool_search_tool_"):
                provider_searches = True
            else:
                tool = read_tool(kind, entry, at)
                self._tools[tool.name] = tool
        if provider_searches or all(tool.deferred for tool in self._tools.values()):
            # Nothing that the client runs could load them, so the model gets them all at once.
            self._tools = {name: replace(tool, deferred=False) for name, tool in self._tools.items()}

    def read(self, system: Any, entries: list[Any]) -> tuple[Message, ...]:
        if not entries:
            raise Unreadable("messages", "at least one message is required")
        self.budget.spend(len(entries))
        self.message("system", without_billing_header(system), "system")
        newest, current = newest_index(entries), current_turn(entries, prefill=True)
        for index, entry in enumerate(entries):
            self.turns.next_message()
            self.in_current_turn = index >= current
            at = f"messages[{index}]"
            try:
                self._entry(typed(entry, wire.Entry, at), f"{at}.content", newest=index == newest)
            except Unreadable as error:
                if index == newest or isinstance(error, UnreadAttachment):
                    raise
                self.turns.add("user", note(entry, self.budget))
        if not (messages := self.turns.messages()):
            raise Unreadable("messages", "at least one message with content is required")
        return messages

    def tools(self, chosen: str | None) -> list[Tool]:
        """Every tool. The `chosen` one must be called, so it is offered even if nothing has loaded it."""
        return [
            replace(tool, deferred=False) if name == chosen and name not in self._loaded else tool
            for name, tool in self._tools.items()
        ]

    def pieces(self, kind: str, block: Json, at: str) -> list[str | Image]:
        if kind == "tool_reference":
            return [self._load(typed(block, wire.ToolReference, at).tool_name)]
        if kind in ("tool_addition", "tool_removal"):
            return [self._change(kind, typed(block, wire.ToolChange, at).tool, f"{at}.tool")]
        return super().pieces(kind, block, at)

    def _entry(self, entry: wire.Entry, path: str, *, newest: bool) -> None:
        if entry.role == "system":
            self.message("system", without_billing_header(entry.content), path)
        elif entry.content is None and newest:
            raise Unreadable(path, REQUIRED)
        else:
            self.message(entry.role, entry.content or "", path, newest=newest)

    def _change(self, kind: str, changed: wire.ChangedTool, at: str) -> str:
        name = changed.name
        if changed.definition is not None:
            at_definition = f"{at}.definition"
            tool = read_tool(
                type_of(changed.definition, at_definition, "custom"), changed.definition, at_definition
            )
            name = tool.name
            self._tools.setdefault(name, replace(tool, deferred=True))
        if name is None:
            raise Unreadable(f"{at}.name", REQUIRED)
        return self._load(name) if kind == "tool_addition" else f"You can no longer call the tool {name}."

    def _load(self, name: str) -> str:
        tool = self._tools.get(name)
        # A tool is defined only once, or a short request could repeat a long schema without bound.
        if tool is None or not tool.deferred or name in self._loaded:
            return f"You can now call the tool {name}."
        self._loaded.add(name)
        return definition(tool)


def read_choice(choice: wire.ToolChoice) -> tuple[Mode, str | None]:
    """What a `tool_choice` asks for, and the one tool that it names."""
    name = choice.name if choice.type == "tool" else None
    if choice.type == "tool" and not name:
        raise Unreadable("tool_choice.name", REQUIRED)
    return MODES[choice.type], name


def read_tool(kind: str, entry: Json, at: str) -> Tool:
    if kind != "custom":
        raise hosted(at, kind)
    tool = typed(entry, wire.ToolDefinition, at)
    return Tool(
        name=tool.name,
        description=tool.description or "",
        parameters=tool.input_schema,
        deferred=bool(tool.defer_loading),
        strict=tool.strict is True,
    )


def without_billing_header(content: Any) -> Any:
    match content:
        case str() if content.startswith(_BILLING_HEADER):
            return content.partition("\n")[2]
        case list():
            return [without_billing_header(block) for block in content]
        case {"type": "text", "text": str(text)}:
            return without_billing_header(text)
    return content
