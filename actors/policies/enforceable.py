"""Which of a client's schemas can be enforced."""

from collections.abc import Iterator
from typing import Any

from thinkroute.actors.parser.json_text import too_deep
from thinkroute.schemas import InvalidRequest, RequestTooLarge

# Levels of JSON, so about half as many of nested properties.
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_VALUES = 50_000


def check_schemas(schemas: list[dict[str, Any]], what: str, param: str) -> None:
    """Refuse schemas that aren't safe to check with, or to hand to an engine.

    Raises:
        InvalidRequest: its message begins with `what`, or names `param`.
    """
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


def _containers(value: Any) -> Iterator[Any]:
    """Each object and array of a JSON value."""
    waiting = [value]
    while waiting:
        node = waiting.pop()
        yield node
        children = node.values() if isinstance(node, dict) else node
        waiting += [child for child in children if isinstance(child, dict | list)]
