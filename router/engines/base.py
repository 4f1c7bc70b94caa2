"""What an engine is: a prompt's ids in, a token source out."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from msgspec import Struct

from thinkroute.schemas import Item, OutputGrammar, Request, Sampling
from thinkroute.schemas.constraint import CallFormat


class Job(Struct, frozen=True, kw_only=True):
    """One run of the model. Provisional: fields may be added."""

    ids: list[int]
    max_tokens: int
    """The limit to obey. It replaces the one in `sampling`."""
    model: str = ""
    """The name of the model whose tokenizer made the ids."""
    sampling: Sampling = Sampling()
    schema: dict[str, Any] | None = None
    """A JSON Schema that the output must follow from its first token."""
    output_grammar: OutputGrammar | None = None
    """The client's own grammar, which applies from the first token."""
    calls: CallFormat | None = None
    """The shape that calls must have, for an engine that can enforce it."""
    headers: dict[str, str] = {}
    """HTTP headers for an upstream, such as `traceparent`."""
    stop_ids: frozenset[int] = frozenset()
    """Tokens that end the turn."""
    markers: tuple[str, ...] = ()
    """Special tokens that an engine must not strip, if it gives text and not ids."""


class Engine(ABC):
    """The base of every engine, which is used inside `async with`. Provisional."""

    context_length: int | None = None
    """The most tokens of prompt and output together, once the engine knows it."""
    grammars: bool = False
    """Whether the engine honours `Job.schema`."""

    @abstractmethod
    def generate(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Item]]:
        """Start a job. Entering means that it was accepted, and leaving aborts it.

        Raises:
            InvalidRequest: the job can't be run as it is.
            EngineError: the engine refused, stalled or died.
        """

    def unsupported(self, request: Request) -> tuple[str, ...]:
        """The names of the request's sampling fields that this engine can't honour."""
        return ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        return None
