"""What passes between an adapter and the server that hosts it.

These are plain values. A `Style` is part of a stored response, so a new field needs a default with which
older records replay as they did.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from thinkroute.schemas import Request
from thinkroute.schemas.wire.common import Json


class Callee(Struct, frozen=True, omit_defaults=True):
    """A tool as its client knows it. The model sees every tool as a function with one flat name."""

    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "search"] = "function"


class Style(Struct, frozen=True, kw_only=True):
    """All that a writer needs of a request. It round-trips through JSON; its fields are private."""

    version: Literal[1] = 1
    model: str
    used_call_ids: frozenset[str] = frozenset()
    """The ids of the calls in the history, which a new call must not repeat."""
    seal_reasoning: bool = False
    """Put the reasoning in an opaque field, which the client sends back."""
    hide_reasoning: bool = False
    reasoning_as_summary: bool = False
    include_usage: bool = False
    has_schema: bool = False
    """The answer must follow an output schema."""
    choices: int = 1
    token_ids: bool = False
    logprobs: int | None = None
    """How many alternatives each token's entry has. `None` means no entries."""
    strict_tools: frozenset[str] = frozenset()
    callees: dict[str, Callee] = {}
    """For each name that the model may write, the tool that the client knows."""
    echo: Json = {}
    """The settings that a response repeats from its request."""


class Exchange(Struct, frozen=True, kw_only=True):
    """A request that has been read: what to run, and how to answer.

    Only Responses sets `store`, `background` and `items`, which is the whole input with its history.
    """

    request: Request
    style: Style
    store: bool = False
    background: bool = False
    items: list[Json] = []
    transient: bool = False
    """The request said `store: false`, so nothing of it should be kept once it has been answered."""


class Reply(NamedTuple):
    """An HTTP status and a JSON body."""

    status: int
    body: bytes
