"""Compiles a client's JSON Schemas with `jsonschema-rs`, and checks JSON text against them.

Nothing is fetched, and no clock is read: every limit here counts something, so the same text and schema
always get the same verdict.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jsonschema_rs
import msgspec
from msgspec.structs import replace

from thinkroute.actors.parser.json_text import levels
from thinkroute.schemas import InvalidRequest, RequestTooLarge, ToolCall

# Levels of JSON, so about half as many of nested properties. Validators and templates both recurse.
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_VALUES = 50_000
# Steps for one string under a pattern with lookaround or a back-reference. Past them, the value is invalid.
MAX_BACKTRACKING = 1_000_000
# Compiling a pattern takes time by its compiled size, and pauses all other threads. So a request's patterns
# share a total size in equal parts. An email address's pattern takes a few kilobytes.
MAX_PATTERN_BYTES = 10 << 20
MAX_TOTAL_PATTERN_BYTES = 128 << 20


class Validator:
    """One compiled schema. `compile_schemas` makes it."""

    def __init__(self, schema: dict[str, Any], pattern_bytes: int) -> None:
        try:
            draft = jsonschema_rs.validator_cls_for(schema)
        except jsonschema_rs.ReferencingError:  # `$schema` names no draft
            draft = jsonschema_rs.Draft202012Validator
        patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=MAX_BACKTRACKING, size_limit=pattern_bytes)
        self._compiled = draft(schema, offline=True, validate_formats=False, pattern_options=patterns)

    def accepts(self, text: str) -> bool:
        """Whether the text is JSON that follows the schema."""
        try:
            return self._compiled.is_valid(msgspec.json.decode(text))
        except (ValueError, RecursionError):
            return False


def checked(call: ToolCall, validators: Mapping[str, Validator]) -> ToolCall:
    """The call, as `malformed` if its tool has a validator that refuses its arguments."""
    validator = validators.get(call.name)
    if validator and call.status == "ok" and not validator.accepts(call.arguments):
        return replace(call, status="malformed", repaired=False, repairs=())
    return call


def compile_tools(schemas: Mapping[str, dict[str, Any]]) -> dict[str, Validator]:
    """`compile_schemas` for strict tools, by their names."""
    titled = {f"The schema of the strict tool {name!r}": schema for name, schema in schemas.items()}
    return dict(zip(schemas, compile_schemas(titled, "tools"), strict=True))


def compile_schemas(schemas: Mapping[str, dict[str, Any]], param: str) -> list[Validator]:
    """A validator for each schema, in order. Each key says what its schema is, such as "The output schema".

    Raises:
        InvalidRequest: one can't be compiled, or isn't safe to hand to an engine. The message begins with
            its key, and `param` is the request's field that holds them.
    """
    limits = _SchemaLimits()
    for title, schema in schemas.items():
        limits.admit(title, schema, param)
    validators = []
    for title, schema in schemas.items():
        try:
            validators.append(Validator(schema, limits.pattern_bytes))
        except ValueError as error:
            raise InvalidRequest(f"{title} can't be compiled{_fault(error)}", param=param) from None
    return validators


def compile_if_able(schemas: Mapping[str, dict[str, Any]]) -> dict[str, Validator]:
    """A validator for each of these schemas that `compile_schemas` wouldn't refuse, under the same limits."""
    limits, admitted, validators = _SchemaLimits(), [], {}
    for name, schema in schemas.items():
        with suppress(InvalidRequest):
            limits.admit(name, schema, "tools")
            admitted.append(name)
    for name in admitted:
        with suppress(ValueError):
            validators[name] = Validator(schemas[name], limits.pattern_bytes)
    return validators


class _SchemaLimits:
    """What the schemas that are compiled together have used of their limits."""

    def __init__(self) -> None:
        self._values = self._patterns = 0

    @property
    def pattern_bytes(self) -> int:
        return min(MAX_PATTERN_BYTES, MAX_TOTAL_PATTERN_BYTES // max(self._patterns, 1))

    def admit(self, title: str, schema: dict[str, Any], param: str) -> None:
        """Count a schema, unless this raises as `compile_schemas` does."""
        values, patterns = self._values, self._patterns
        for depth, level in enumerate(levels(schema), 1):
            if depth > MAX_SCHEMA_DEPTH:
                raise RequestTooLarge(
                    f"{title} is nested more than {MAX_SCHEMA_DEPTH} levels deep.", param=param
                )
            if (values := values + sum(map(len, level))) > MAX_SCHEMA_VALUES:
                raise RequestTooLarge(
                    f"{title} takes the schemas to enforce past {MAX_SCHEMA_VALUES:,} JSON values.",
                    param=param,
                )
            objects = [node for node in level if isinstance(node, dict)]
            # We would never fetch such a document, but an engine might, from inside our network.
            if any(isinstance(ref := node.get("$ref"), str) and not ref.startswith("#") for node in objects):
                raise InvalidRequest(
                    f"{title} has a $ref to another document. Put the definition under $defs.", param=param
                )
            patterns += sum(map(_patterns_in, objects))
        self._values, self._patterns = values, patterns


def _patterns_in(node: dict[str, Any]) -> int:
    keyed = node.get("patternProperties")
    return isinstance(node.get("pattern"), str) + (len(keyed) if isinstance(keyed, dict) else 0)


def _fault(error: ValueError) -> str:
    """Where in the schema the fault is, and what it is: ` at /properties/age/type: "int" is not valid…`."""
    if not isinstance(error, jsonschema_rs.ValidationError):
        return f": {str(error)[:300]}."
    path = "".join(f"/{key}" for key in error.instance_path)[:200]
    hint = " (it is malformed, or too large)" if error.message.endswith('"regex"') else ""
    return f"{path and ' at '}{path}: {error.message[:300]}{hint}."
