"""Builds the policies that a stream's `Requirements` call for, and chains them in the right order."""

from thinkroute.actors.policies.answers import HeldAnswer, OutputSchema
from thinkroute.actors.policies.base import Chain
from thinkroute.actors.policies.calls import StrictCalls, ToolChoice
from thinkroute.schemas.recording import Requirements


class Guarantees(Chain):
    """One stream's checks. Each attribute is a policy, or `None` where nothing requires it."""

    def __init__(self, requirements: Requirements) -> None:
        self.requirements = requirements
        allowed, required = requirements.allowed_tools, requirements.call_required
        schema = requirements.output_schema
        self.choice = ToolChoice(allowed, required=required) if required or allowed is not None else None
        self.strict = StrictCalls(requirements.strict_tools) if requirements.strict_tools else None
        self.schema = None if schema is None else OutputSchema(schema)
        self.held = HeldAnswer() if requirements.hold_answer else None
        super().__init__([policy for policy in (self.choice, self.strict, self.schema, self.held) if policy])
