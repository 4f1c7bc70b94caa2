"""The tools of an OpenAI request, as the plain functions that a model knows.

OpenAI also has namespaces, free-text tools and a tool search. The model sees each as a function with one
flat name, and a `Callee` tells the writer how to turn its call back. Tools are spelled here as in Responses,
and `chat/tools.py` adds the other spellings.
"""

import json

from msgspec.structs import replace

from thinkroute.router.adapters.body import EntryBudget
from thinkroute.router.adapters.exchange import Callee
from thinkroute.router.adapters.fields import Unreadable, each, type_of, typed
from thinkroute.router.adapters.tools import (
    Mode,
    OfferedTools,
    definition,
    function_tool,
    hosted,
    offer,
    offer_only,
)
from thinkroute.schemas import Tool
from thinkroute.schemas.wire import responses as wire
from thinkroute.schemas.wire.common import Function, Json

SEARCH = "tool_search"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def free_text(arguments: str) -> str:
    """A custom tool's input. If the model wrote no one string, the tool gets the JSON to complain about."""
    values = json.loads(arguments, parse_int=float)
    text = next(iter(values.values())) if len(values) == 1 else values.get("input")
    return text if isinstance(text, str) else arguments


class Toolbox:
    """The tools of one request: those that it declares, and those that its history loads."""

    default_type: str | None = None
    """The type of a tool that gives none."""

    def __init__(self, budget: EntryBudget) -> None:
        self._budget = budget
        self._tools: dict[str, Tool] = {}
        self._callees: dict[str, Callee] = {}

    def declare(self, entries: list[Json], path: str) -> list[Json]:
        """Add tools to the prompt's list, and return the entries that the model is offered."""
        self._add(entries, path, None, deferred=False)
        return [entry for entry in entries if not self._is_left_out(entry.get("type") or "")]

    def load(self, entries: list[Json], path: str) -> str:
        """Add tools in mid-conversation, and return the text that defines them there."""
        tools = self._add(entries, path, None, deferred=True)
        return "\n".join(map(definition, tools)) or "No tools were found."

    def is_custom(self, name: str) -> bool:
        return name in self._callees and self._callees[name].kind == "custom"

    def callees(self) -> dict[str, Callee]:
        """Each name that a model may write, and its tool. Models often drop or respell a namespace."""
        members = [callee for callee in self._callees.values() if callee.namespace]
        bare: dict[str, Callee | None] = {}
        for callee in members:
            bare[callee.name] = None if callee.name in bare else callee
        return {
            **{name: callee for name, callee in bare.items() if callee},
            **{f"{callee.namespace}.{callee.name}": callee for callee in members},
            **self._callees,
        }

    def choose(self, choice: Mode | Json) -> OfferedTools:
        """Apply a `tool_choice` to the tools."""
        tools = tuple(self._tools.values())
        if not isinstance(choice, dict):
            return offer(tools, choice)
        kind = type_of(choice, "tool_choice", self.default_type)
        callees = self.callees()
        if kind == "allowed_tools":
            fields, at = self._fields(kind, choice, "tool_choice")
            allowed = typed(fields, wire.AllowedTools, at)
            self._budget.spend(len(allowed.tools))
            entries = each(allowed.tools, f"{at}.tools", self.default_type)
            return offer_only(tools, allowed.mode, [self._chosen(*entry, callees) for entry in entries])
        return offer(tools, "required", self._chosen(kind, choice, "tool_choice", callees))

    def _add(self, entries: list[Json], path: str, namespace: str | None, *, deferred: bool) -> list[Tool]:
        self._budget.spend(len(entries))
        added = []
        for kind, entry, at in each(entries, path, self.default_type):
            if kind == "namespace" and namespace is None:
                group = typed(entry, wire.Namespace, at)
                added += self._add(group.tools, f"{at}.tools", group.name, deferred=deferred)
            elif not self._is_left_out(kind):
                tool, callee = self._read(kind, entry, at, namespace)
                tool = replace(tool, name=flat_name(tool.name, namespace), deferred=deferred)
                if self._callees.setdefault(tool.name, callee) != callee:
                    raise Unreadable(at, f"another tool is also called {tool.name[:80]!r}")
                self._tools.setdefault(tool.name, tool)
                added.append(tool)
        return added

    def _is_left_out(self, kind: str) -> bool:
        # Codex offers web search unasked, so a refusal would refuse Codex.
        return kind.startswith("web_search")

    def _fields(self, kind: str, entry: Json, at: str) -> tuple[object, str]:
        """The object that holds the fields of an entry of the type `kind`, and its path."""
        return entry, at

    def _read(self, kind: str, entry: Json, at: str, namespace: str | None) -> tuple[Tool, Callee]:
        if kind == "function":
            fields, at = self._fields(kind, entry, at)
            tool = function_tool(typed(fields, Function, at))
            return tool, Callee(tool.name, namespace)
        if kind == "custom":
            fields, at = self._fields(kind, entry, at)
            tool = _custom_tool(typed(fields, wire.CustomTool, at))
            return tool, Callee(tool.name, namespace, "custom")
        if kind == SEARCH and (search := typed(entry, wire.ToolSearch, at)).execution == "client":
            tool = function_tool(Function(SEARCH, search.description, search.parameters))
            return tool, Callee(SEARCH, kind="search")
        raise hosted(at, kind)

    def _chosen(self, kind: str, entry: Json, at: str, callees: dict[str, Callee]) -> str:
        if kind not in ("function", "custom"):
            raise hosted(at, kind)
        fields, at = self._fields(kind, entry, at)
        named = typed(fields, wire.NamedTool, at)
        name = flat_name(named.name, named.namespace)
        return flat_name(callees[name].name, callees[name].namespace) if name in callees else name


def _custom_tool(custom: wire.CustomTool) -> Tool:
    description = f"{custom.description or ''}\n\nPut the whole text in the one argument `input`.".lstrip()
    grammar = custom.format and (custom.format.grammar or custom.format)
    if grammar and grammar.definition:
        description += f" It must follow this {grammar.syntax} grammar:\n{grammar.definition}"
    return Tool(name=custom.name, description=description, parameters=_FREE_TEXT)
