"""Tool definitions and `tool_choice`, as far as the three APIs treat them alike."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from thinkroute.router.adapters.fields import Unreadable, json_text, unsupported
from thinkroute.schemas import Tool
from thinkroute.schemas.request import function_fields
from thinkroute.schemas.wire.common import Function

Mode: TypeAlias = Literal["auto", "none", "required"]


class OfferedTools(NamedTuple):
    """The tools that the model gets, and what `tool_choice` asks it to do with them."""

    tools: tuple[Tool, ...]
    mode: Mode
    name: str | None = None
    only_listed: bool = False


def offer(tools: Sequence[Tool], mode: Mode, name: str | None = None) -> OfferedTools:
    """Offer every tool. With `name`, the model must call that one."""
    _check_choice(tools, mode, [] if name is None else [name])
    return OfferedTools(tuple(tools), mode, name)


def offer_only(tools: Sequence[Tool], mode: Mode, names: Sequence[str]) -> OfferedTools:
    """Offer the tools that an `allowed_tools` choice names."""
    allowed = set(names)
    kept = tuple(tool for tool in tools if tool.name in allowed)
    _check_choice(kept, mode, names)
    return OfferedTools(kept, mode, only_listed=True)


def function_tool(function: Function) -> Tool:
    return Tool(
        name=function.name,
        description=function.description or "",
        parameters=function.parameters or {"type": "object", "properties": {}},
        strict=function.strict is True,
    )


def definition(tool: Tool) -> str:
    """A tool as text, for the place in the history where it is loaded."""
    return f"You can now call this tool: {json_text(function_fields(tool))}"


def hosted(path: str, kind: str) -> Unreadable:
    """The refusal of a tool that the API's provider would run or define."""
    return unsupported(path, kind, "this server runs and defines no tools. Declare it as a function")


def _check_choice(tools: Sequence[Tool], mode: Mode, names: Sequence[str]) -> None:
    declared = {tool.name for tool in tools}
    for name in names:
        if name not in declared:
            raise Unreadable("tool_choice", f"{name[:80]!r} is not among the tools")
    if mode == "required" and not tools:
        raise Unreadable("tool_choice", "a call is required, but there are no tools")
