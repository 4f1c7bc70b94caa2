"""The JSON Schemas that clients send: what is refused, and whether an answer follows one."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

import msgspec

from thinkroute.schemas import InvalidRequest, RequestTooLarge

# Levels of JSON, so about half as many of nested properties. Templates walk schemas by recursion.
MAX_SCHEMA_DEPTH = 64
MAX_CHECK_STEPS = 100_000


def _levels(value: Any) -> Iterator[list[Any]]:
    """The objects and arrays of a JSON value, one level at a time."""
    level = [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        yield level
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]


def too_deep(value: Any) -> bool:
    return any(depth >= MAX_SCHEMA_DEPTH for depth, _ in enumerate(_levels(value)))


def check_depth(schema: Any, what: str, param: str) -> None:
    if too_deep(schema):
        raise RequestTooLarge(f"{what} is nested more than {MAX_SCHEMA_DEPTH} levels deep.", param=param)


def check_output_schema(schema: dict[str, Any]) -> None:
    check_depth(schema, "The output schema", "output_schema")
    for level in _levels(schema):
        for node in level:
            target = node.get("$ref") if isinstance(node, dict) else None
            # An engine might fetch it, from inside our network.
            if isinstance(target, str) and not target.startswith("#"):
                raise InvalidRequest(
                    "The output schema has a $ref to another document. Put the definition under $defs.",
                    param="output_schema",
                )


def conforms(text: str, schema: dict[str, Any]) -> bool:
    """Whether the text is surely JSON that follows the schema. False too if that would be slow to tell."""
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for
    from referencing import Registry

    steps = count()

    class Metered(dict[str, Any]):
        """The validator asks for `items()` on each visit, however the references that lead here multiply."""

        def items(self) -> Any:
            # A client's regular expression can take exponential time by itself.
            risky = isinstance(self.get("pattern"), str) or "patternProperties" in self
            if risky or next(steps) > MAX_CHECK_STEPS:
                raise TimeoutError
            return super().items()

    try:
        metered = json.loads(json.dumps(schema), object_hook=Metered)
        validator = validator_for(metered, default=Draft202012Validator)(metered, registry=Registry())
        return validator.is_valid(msgspec.json.decode(text))
    except Exception:  # broken JSON, a broken schema or a $ref cycle: the engine's grammar decides
        return False
