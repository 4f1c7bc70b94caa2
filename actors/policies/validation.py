"""Checks JSON text against a client's JSON Schema, within a limit on CPU time. It fetches nothing.

References can multiply the work of a check without bound, and so can a regular expression. So the clock is
read on each visit to a subschema, and the validator's keywords that it can't interrupt are replaced.
"""

import json
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import Any, Literal, TypeAlias

import msgspec

from thinkroute.actors.policies.patterns import compile_pattern
from thinkroute.actors.time_limit import TimeLimit, time_left

Verdict: TypeAlias = Literal["valid", "invalid", "unknown"]

# What one stream's checks may take while they hold up the event loop, and on a thread of their own.
LOOP_SECONDS = 0.15
THREAD_SECONDS = 3.0


def validate(text: str, schema: dict[str, Any], limit: TimeLimit) -> Verdict:
    """Whether the text is JSON that follows the schema. `unknown` if the schema is broken or too slow."""
    try:
        value = msgspec.json.decode(text)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return "invalid"
    from referencing import Registry

    try:
        kind = validator_class(schema.get("$schema"))
        source = json.dumps(schema)
        # The validator would match these patterns with `re`, out of our reach.
        if '"unevaluatedProperties":' in source and '"patternProperties":' in source:
            return "unknown"
        with limit:
            validator = kind(json.loads(source, object_hook=_timed), registry=Registry())
            return "valid" if validator.is_valid(value) else "invalid"
    except Exception:  # A timeout, a cycle of references, or whatever a malformed schema trips over.
        return "unknown"


def validator_class(draft: object = None) -> Any:
    """The validator for a `$schema`. The first call imports the library, which is too slow for the loop."""
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for

    named = {"$schema": draft} if isinstance(draft, str) else {}
    return _with_our_keywords(validator_for(named, default=Draft202012Validator))


@cache
def _with_our_keywords(base: Any) -> Any:
    from jsonschema import ValidationError
    from jsonschema.validators import extend

    def pattern(validator: Any, expression: str, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, str) and not _matches(expression, value):
            yield ValidationError("pattern")

    def pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
        for key in value if isinstance(value, dict) else ():
            for expression in patterns:
                if _matches(expression, key):
                    yield from validator.descend(value[key], patterns[expression])

    def additional_properties(validator: Any, others: Any, value: Any, schema: Any) -> Iterator[Any]:
        declared, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key not in declared and not any(_matches(expression, key) for expression in patterns):
                yield from validator.descend(value[key], others)

    def unique_items(validator: Any, unique: bool, value: Any, schema: Any) -> Iterator[Any]:
        # The library compares each pair of objects.
        if unique and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
            yield ValidationError("uniqueItems")

    def multiple_of(validator: Any, unit: float, value: Any, schema: Any) -> Iterator[Any]:
        # The library divides floats, and so finds that 19.99 isn't a multiple of 0.01.
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
            yield ValidationError("multipleOf")

    keywords = {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
        "uniqueItems": unique_items,
        "multipleOf": multiple_of,
    }
    return extend(base, keywords)  # type: ignore[no-untyped-call]


class _TimedObject(dict[str, Any]):
    """An object of a schema. The validator asks for its `items()` or `get()` on every visit."""

    def items(self) -> Any:
        time_left()
        return super().items()

    def get(self, key: str, default: Any = None) -> Any:
        time_left()
        return super().get(key, default)


def _timed(node: dict[str, Any]) -> _TimedObject:
    # At a `$schema`, the validator would change to the library's own class for that draft.
    if isinstance(node.get("$schema"), str):
        del node["$schema"]
    return _TimedObject(node)


def _matches(pattern: str, text: str) -> bool:
    return compile_pattern(pattern).search(text, timeout=time_left(), concurrent=True) is not None


def _hashable(value: Any) -> Any:
    """Equal for equal JSON values: 1 is 1.0, but isn't true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value
