"""What an engine is: a prompt's ids in, a token source out."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

from msgspec import Struct

from thinkroute.schemas import EngineError, Item, Sampling


class EngineBusy(EngineError):
    """The engine has no room for the request now. A retry may succeed."""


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

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        return None
