"""What a request requires of its reply, and which such requests are refused. This touches no engine."""

from collections.abc import Iterator
from typing import Any

from thinkroute.actors.parser.json_text import too_deep
from thinkroute.actors.policies import Policy
from thinkroute.actors.policies.guarantees import Guarantees
from thinkroute.actors.policies.stops import check_sequences
from thinkroute.actors.policies.validation import validator_class
from thinkroute.schemas import InvalidOptions, InvalidRequest, Request, RequestTooLarge, Tool
from thinkroute.schemas.recording import Requirements

# Levels of JSON, so about half as many of nested properties.
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_VALUES = 50_000


def requirements_of(request: Request) -> Requirements:
    """Read and check what the request asks for. Blocks.

    Raises:
        InvalidRequest: it can't be honoured.
    """
    if request.sampling.max_tokens is not None and request.sampling.max_tokens < 1:
        raise InvalidRequest("max_tokens must be at least 1.", param="max_tokens")
    try:
        check_sequences(request.stop)
    except InvalidOptions as error:
        raise InvalidRequest(str(error), param="stop") from None

    required = request.tool_choice == "required"
    tools = callable_tools(request)
    if required and not tools:
        lack = "it names no declared tool" if request.tools else "there are no tools"
        raise InvalidRequest(f"tool_choice requires a call, but {lack}.", param="tool_choice")
    strict = {tool.name: tool.parameters for tool in tools if tool.strict}
    schema = None if required else request.output_schema
    _check_schemas(list(strict.values()), "A strict tool's schema", "tools")
    _check_schemas([] if schema is None else [schema], "The output schema", "output_schema")
    is_open_ended = request.tool_choice == "auto" and not request.only_listed_tools
    allowed = None if is_open_ended else tuple(tool.name for tool in tools)
    return Requirements(
        allowed_tools=allowed, call_required=required, strict_tools=strict, output_schema=schema
    )


def policies_for(requirements: Requirements) -> list[Policy]:
    """New policies for one stream, to pass to `Router.open`."""
    return [] if requirements == Requirements() else [Guarantees(requirements)]


def callable_tools(request: Request) -> list[Tool]:
    """The declared tools that `tool_choice` leaves."""
    if request.tool_choice == "none":
        return []
    named = request.tool_name if request.tool_choice == "required" else None
    return [tool for tool in request.tools if not named or tool.name == named]


def _check_schemas(schemas: list[dict[str, Any]], what: str, param: str) -> None:
    """Refuse schemas that aren't safe to check with, or to hand to an engine."""
    if not schemas:
        return
    size = 0
    for node in _containers(schemas):
        if (size := size + len(node)) > MAX_SCHEMA_VALUES:
            raise RequestTooLarge(
                f"The schemas to enforce for {param} hold more than {MAX_SCHEMA_VALUES} values.", param=param
            )
        target = node.get("$ref") if isinstance(node, dict) else None
        # An engine might fetch it, from inside our network.
        if isinstance(target, str) and not target.startswith("#"):
            raise InvalidRequest(
                f"{what} has a $ref to another document. Put the definition under $defs.", param=param
            )
    if any(too_deep(schema, MAX_SCHEMA_DEPTH) for schema in schemas):
        raise RequestTooLarge(f"{what} is nested more than {MAX_SCHEMA_DEPTH} levels deep.", param=param)
    # A check may run on the event loop, so its slow import happens now.
    validator_class()


def _containers(value: Any) -> Iterator[Any]:
    """Each object and array of a JSON value."""
    waiting = [value]
    while waiting:
        node = waiting.pop()
        yield node
        children = node.values() if isinstance(node, dict) else node
        waiting += [child for child in children if isinstance(child, dict | list)]
