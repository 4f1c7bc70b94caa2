"""An engine's tool definitions as ours, and the grammar that `tool_choice` and `strict` ask for."""

from collections.abc import Iterable
from typing import Any

from thinkroute.actors.parser.validation import compile_tools
from thinkroute.actors.parser.writing import describe_calls
from thinkroute.router.engines.constraints.structural_tag import structural_tag
from thinkroute.schemas import Dialect, Tool


def read_tools(definitions: Iterable[Any]) -> list[Tool]:
    """`definitions` are the engines' pydantic models of function tools, nested under `function` or flat."""
    functions = [getattr(definition, "function", definition) for definition in definitions]
    return [
        Tool(name=one.name, parameters=one.parameters or {}, strict=bool(getattr(one, "strict", False)))
        for one in functions
    ]


def call_grammar(
    dialect: Dialect, tools: list[Tool], choice: Any, *, parallel: bool
) -> dict[str, Any] | None:
    """The structural tag for the calls, or `None` if the request leaves the model free.

    Raises:
        InvalidRequest: a strict tool's schema can't be compiled. The engines ask this before they run.
    """
    compile_tools({tool.name: tool.parameters for tool in tools if tool.strict})
    if choice in ("none", None) or (choice == "auto" and not any(tool.strict for tool in tools)):
        return None
    if not isinstance(choice, str):
        name = getattr(getattr(choice, "function", choice), "name", None)
        if name is None:  # a choice among the engine's built-in tools
            return None
        tools, parallel = [tool for tool in tools if tool.name == name], False
    calls = describe_calls(dialect, tools, required=choice != "auto", parallel=parallel) if tools else None
    return None if calls is None else structural_tag(calls)
