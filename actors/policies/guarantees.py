"""From what a request requires of its reply to the policies that guarantee it."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from thinkroute.actors.parser.validation import compile_if_able, compile_schemas, compile_tools
from thinkroute.actors.policies.answers import HeldAnswer, OutputSchema
from thinkroute.actors.policies.base import Chain
from thinkroute.actors.policies.calls import CallsAsText, StrictCalls, ToolChoice
from thinkroute.schemas.recording import Requirements


class CompiledRequirements:
    """`Requirements` with their schemas compiled. Making one blocks, and many streams can share it.

    The tools in `strict_if_able` become strict too, except those whose schemas can't be compiled.

    Raises:
        InvalidRequest: a schema can't be compiled.
    """

    def __init__(self, requirements: Requirements, strict_if_able: Mapping[str, dict[str, Any]] = {}) -> None:
        self.tools = compile_tools(requirements.strict_tools) | compile_if_able(strict_if_able)
        added = {name: schema for name, schema in strict_if_able.items() if name in self.tools}
        self.requirements = replace(requirements, strict_tools=added | requirements.strict_tools)
        self.answer = None
        if (schema := requirements.output_schema) is not None:
            [self.answer] = compile_schemas({"The output schema": schema}, "output_schema")


class Guarantees(Chain):
    """One stream's checks, in the right order. Each attribute is a policy, or `None` if nothing requires it.

    With `hold_answer`, the answer waits, because steering may have it written again. With `calls_as_text`,
    a call becomes a part of the answer.
    """

    def __init__(
        self, compiled: CompiledRequirements, *, hold_answer: bool = False, calls_as_text: bool = False
    ) -> None:
        self.requirements = replace(
            compiled.requirements, hold_answer=hold_answer, calls_as_text=calls_as_text
        )
        allowed, required = self.requirements.allowed_tools, self.requirements.call_required
        self.choice = ToolChoice(allowed, required=required) if required or allowed is not None else None
        self.strict = StrictCalls(compiled.tools) if compiled.tools else None
        self.schema = None if compiled.answer is None else OutputSchema(compiled.answer)
        self.held = HeldAnswer() if hold_answer else None
        as_text = CallsAsText() if calls_as_text else None
        super().__init__([one for one in (self.choice, as_text, self.strict, self.schema, self.held) if one])

    @property
    def needed(self) -> bool:
        """Whether there is anything to check. A stream with no policy is cheaper."""
        return self.requirements != Requirements()
