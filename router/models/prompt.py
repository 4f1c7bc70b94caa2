"""A request that has been made ready for an engine. This is data only."""

from typing import Any

from msgspec import Struct

from thinkroute.actors.parser.machine import Phase
from thinkroute.router.models.plan import Plan
from thinkroute.schemas import Request


class Prompt(Struct, frozen=True, kw_only=True):
    """What `Model.prepare` gives and `Model.open` takes. Fields after `max_tokens` are provisional."""

    request: Request
    ids: list[int]
    max_tokens: int
    """The request's limit, lowered to what the context has room for."""
    tools: list[dict[str, Any]] | None = None
    """The tools, as the parser takes them."""
    budget: int | None = None
    """How many tokens the model may think for."""
    ignored: tuple[str, ...] = ()
    """The names of the request's fields that this model or its engine can't honour."""
    estimate: int | None = None
    """A guess at the prompt's tokens, where an upstream renders the prompt and `ids` is empty."""
    phase: Phase = "undecided"
    """Where the chat template leaves the model."""
    plan: Plan | None = None
    """How the reply is steered. `None` where an upstream renders the prompt."""

    @property
    def tokens(self) -> int:
        return len(self.ids) if self.estimate is None else self.estimate
