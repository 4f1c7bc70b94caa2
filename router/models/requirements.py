"""What a request requires of its reply, and which such requests are refused. This touches no engine."""

from collections.abc import Iterator
from typing import Any

from thinkroute.actors.parser.json_text import too_deep
from thinkroute.actors.policies import Policy
from thinkroute.actors.policies.guarantees import Guarantees
from thinkroute.actors.policies.stops import check_sequences
from thinkroute.actors.policies.validation import validator_class
from thinkroute.schemas import InvalidOptions, InvalidRequest, Request, RequestTooLarge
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
    allowed = _allowed_tools(request)
    tools = [tool for tool in request.tools if allowed is None or tool.name in allowed]
    if required and not tools:
        lack = "it names no declared tool" if request.tools else "there are no tools"
        raise InvalidRequest(f"tool_choice requires a call, but {lack}.", param="tool_choice")
    strict = {tool.name: tool.parameters for tool in tools if tool.strict}
    for name, parameters in strict.items():
        _check_schema(parameters, f"The schema of the tool {name[:64]!r}", "tools")
    schema = None if required else request.output_schema
    if schema is not None:
        _check_schema(schema, "The output schema", "output_schema")
    return Requirements(
        allowed_tools=allowed, call_required=required, strict_tools=strict, output_schema=schema
    )


def policies_for(requirements: Requirements) -> list[Policy]:
    """New policies for one stream, to pass to `Router.open`."""
    return [] if requirements == Requirements() else [Guarantees(requirements)]


def _allowed_tools(request: Request) -> tuple[str, ...] | None:
    if request.tool_choice == "none":
        return ()
    if request.tool_choice == "required" and request.tool_name:
        return (request.tool_name,)
    if request.tool_choice == "required" or request.only_listed_tools:
        return tuple(tool.name for tool in request.tools)
    return None


def _check_schema(schema: dict[str, Any], what: str, param: str) -> None:
    """Refuse a schema that isn't safe to check with, or to hand to an engine."""
    size = 0
    for node in _containers(schema):
        if (size := size + len(node)) > MAX_SCHEMA_VALUES:
            raise RequestTooLarge(f"{what} holds more than {MAX_SCHEMA_VALUES} values.", param=param)
        target = node.get("$ref") if isinstance(node, dict) else None
        # An engine might fetch it, from inside our network.
        if isinstance(target, str) and not target.startswith("#"):
            raise InvalidRequest(
                f"{what} has a $ref to another document. Put the definition under $defs.", param=param
            )
    if too_deep(schema, MAX_SCHEMA_DEPTH):
        raise RequestTooLarge(f"{what} is nested more than {MAX_SCHEMA_DEPTH} levels deep.", param=param)
    # The check itself may run on the event loop, so the slow import happens now.
    validator_class()


def _containers(value: Any) -> Iterator[Any]:
    """Each object and array of a JSON value."""
    waiting = [value]
    while waiting:
        node = waiting.pop()
        yield node
        children = node.values() if isinstance(node, dict) else node
        waiting += [child for child in children if isinstance(child, dict | list)]
