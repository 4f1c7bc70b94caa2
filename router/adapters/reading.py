"""From bytes to typed values, with errors that name the field."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from thinkroute.schemas import InvalidRequest, RequestTooLarge, Tool
from thinkroute.schemas.wire.common import Function, Json, Typed

T = TypeVar("T")

MAX_DEPTH = 200
"""Room for arguments 128 levels deep in the history, and well short of Python's recursion limit."""
MAX_VALUES = 1_000_000
"""Decoded, a body of `[],[],...` takes thirty times its size. No context holds this many."""


def decode(body: bytes, type: Any = Any) -> Any:
    # A body that was saved to a file on Windows may start with a BOM.
    return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=type)


def load(body: bytes) -> Json:
    """A body as a JSON object of bounded depth and breadth."""
    if _too_many_values(body):
        raise RequestTooLarge(f"The body holds more than {MAX_VALUES:,} JSON values.")
    too_deep = f"The body is nested more than {MAX_DEPTH} levels deep."
    try:
        value = decode(body)
    except RecursionError:
        raise InvalidRequest(too_deep) from None
    except UnicodeDecodeError:
        raise InvalidRequest("The body is not valid JSON: it isn't UTF-8.") from None
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The body must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if child and type(child) in (dict, list)
        ]
        if not level:
            return value
    raise InvalidRequest(too_deep)


def _too_many_values(body: bytes) -> bool:
    """Counted without decoding: a comma or an opening bracket comes before every value."""

    def count(text: bytes) -> int:
        return sum(map(text.count, b",[{"))

    if count(body) <= MAX_VALUES:
        return False
    body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A member has at most four quotes. Those that are left enclose strings, whose commas are text.
    return body.count(b'"') > 4 * MAX_VALUES or count(b"".join(body.split(b'"')[::2])) > MAX_VALUES


def typed(value: object, struct: type[T], path: str = "") -> T:
    """`value`, which stands at `path` in the body, as a `struct`."""
    try:
        return msgspec.convert(value, struct)
    except msgspec.ValidationError as error:
        problem, found, place = str(error).rpartition(" - at `$")
        if not found:
            problem, place = place, ""
        path += place.rstrip("`")
        if problem.startswith("Object missing required field"):
            raise invalid(f"{path}.{problem.split('`')[1]}".lstrip("."), "this field is required") from None
        raise invalid(path.lstrip("."), problem[:200]) from None


def each(entries: Sequence[Json], path: str, default: str | None = None) -> Iterator[tuple[str, Json, str]]:
    """The type, value and path of each entry of a list."""
    for index, entry in enumerate(entries):
        at = f"{path}[{index}]"
        if default and entry.get("type") is None:
            yield default, entry, at
        else:
            yield typed(entry, Typed, at).type, entry, at


def invalid(path: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"{path}: {problem}.", param=path)


def unsupported(path: str, kind: str, why: str) -> InvalidRequest:
    return invalid(path, f"{kind[:80]!r} is not supported: {why}")


def not_text(path: str, kind: str) -> InvalidRequest:
    return unsupported(path, kind, "the model reads only text")


def hosted(path: str, kind: str) -> InvalidRequest:
    return unsupported(path, kind, "this server runs and defines no tools. Declare it as a function")


def left_out(kind: str) -> str:
    """Stands for a tool's non-text result. The client didn't choose it, and a refusal would end its task."""
    return f"[{kind.removeprefix('input_').removesuffix('_url')} left out: this model reads only text]"


def refuse_fields(body: object, *names: str) -> None:
    """Refuse the first of these fields that asks for anything."""
    for name in names:
        if getattr(body, name):
            raise invalid(name, "this server doesn't support this field. Leave it out")


def function_tool(function: Function) -> Tool:
    parameters = function.parameters or {"type": "object", "properties": {}}
    return Tool(name=function.name, description=function.description or "", parameters=parameters)


def definition(tool: Tool) -> str:
    """A tool as text, for the place in the history where it is loaded."""
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return f"You can now call this tool: {json_text(fields)}"


def json_text(value: object) -> str:
    """JSON spaced as models and their templates write it."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def check_choice(tools: Sequence[Tool], choice: str, names: Sequence[str] = ()) -> None:
    """Refuse a `tool_choice` that the tools can't meet."""
    declared = {tool.name for tool in tools}
    for name in names:
        if name not in declared:
            raise invalid("tool_choice", f"{name[:80]!r} is not among the tools")
    if choice == "required" and not tools:
        raise invalid("tool_choice", "a call is required, but there are no tools")


def only(tools: Sequence[Tool], choice: str, names: Sequence[str]) -> tuple[Tool, ...]:
    """The tools that an `allowed_tools` choice leaves."""
    allowed = set(names)
    kept = tuple(tool for tool in tools if tool.name in allowed)
    check_choice(kept, choice, names)
    return kept


def thinking_of(effort: str | None) -> tuple[bool | None, str | None]:
    """The thinking switch and the effort that an OpenAI effort stands for."""
    if effort == "none":
        return False, None
    return (True if effort else None), effort


def schema_of(kind: str, schema: Json | None, path: str) -> Json | None:
    """The output schema that an OpenAI format stands for."""
    if kind == "json_schema" and schema is None:
        raise invalid(path, "this field is required")
    return {"text": None, "json_object": {"type": "object"}, "json_schema": schema}[kind]
