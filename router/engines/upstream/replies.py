"""What the readers of both protocols' replies share: token counts, finish reasons and the ending. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkroute.schemas import End, EngineError, EngineLost, InvalidRequest, Item, Usage

T = TypeVar("T")

# Before msgspec 0.21 a DecodeError isn't a ValueError, which is what bytes that aren't UTF-8 raise.
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)

ENDINGS = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "end_turn"), End("stop")),
    **dict.fromkeys(("eos_token", "stop_sequence"), End("stop")),  # as TGI words it
    **dict.fromkeys(("length", "repetition"), End("length")),
    "model_length": End("length", cause="context"),
    "abort": End("cancelled"),
    "content_filter": End("cancelled", cause="filtered"),
}
"""By the upstream's `finish_reason`."""


class ReportedDetails(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class ReportedUsage(Struct):
    """A reply's `usage`."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: ReportedDetails | None = None
    completion_tokens_details: ReportedDetails | None = None

    def as_usage(self) -> Usage:
        return Usage(
            input_tokens=self.prompt_tokens or 0,
            output_tokens=self.completion_tokens or 0,
            reasoning_tokens=(self.completion_tokens_details or ReportedDetails()).reasoning_tokens or 0,
            cached_tokens=(self.prompt_tokens_details or ReportedDetails()).cached_tokens or 0,
        )


class ReplyReader(ABC):
    """Turns the data of a reply's server-sent events into items."""

    continuable = False
    """Whether a reply that breaks off can be continued by another job."""
    json_lines = False
    """Whether the events come as JSON lines, in place of server-sent events."""

    def __init__(self) -> None:
        self.done = False
        """No more events are wanted."""
        self.error: bytes | None = None
        """The event in which the upstream reported an error."""
        self.reasoning_field: str | None = None
        """The field in which a chat upstream has sent reasoning."""
        self.hides_cache = False
        """Report no cached tokens, since they may be another caller's."""
        self.length_cause: str | None = None
        """Why the reply was cut, should it reach its limit."""
        self._failure: EngineError | InvalidRequest | None = None
        self._reason: str | None = None
        self._counts: ReportedUsage | None = None

    @abstractmethod
    def read(self, events: Iterable[bytes]) -> list[Item]:
        """The items in these events, up to the one that makes the reader `done`."""

    def flush(self) -> list[Item]:
        """The items that waited for the end of the reply, however it ended."""
        return []

    def ending(self) -> End:
        """How the reply ended.

        Raises:
            EngineError: it didn't end properly. That is an `EngineLost` if it just broke off.
            InvalidRequest: it lacks something that the job demands.
        """
        if self._failure:
            raise self._failure
        if not self._reason:
            raise EngineLost("The upstream engine's stream ended before the reply did.")
        if self._reason not in ENDINGS:
            raise EngineError(f"The upstream engine ended the reply with the reason {self._reason[:40]!r}.")
        end, usage = ENDINGS[self._reason], self._counts and self._counts.as_usage()
        if usage and self.hides_cache:
            usage = replace(usage, cached_tokens=0)
        return replace(end, usage=usage, cause=self.length_cause if self._reason == "length" else end.cause)

    def _fail(self, failure: EngineError | InvalidRequest) -> None:
        """Read no further, and end the reply with this error."""
        self._failure, self.done = failure, True

    def _reread(self, data: bytes, decode: Callable[[Any], T]) -> T | None:
        """Deal with an event that didn't decode. Returns its chunk, if it has one after all."""
        if data.strip() in (b"", b"[DONE]"):
            self.done = bool(data.strip())
            return None
        try:
            # The standard for server-sent events has a reader replace what isn't UTF-8.
            return decode(data.decode(errors="replace"))
        except UNREADABLE:
            self._fail(EngineError("The upstream engine sent something that isn't a completion chunk."))
            return None


def likeliest_of(logprobs: Mapping[T, float | None], count: int) -> dict[T, float]:
    """The `count` likeliest tokens. JSON has no minus infinity, so an impossible one comes as `None`."""
    possible = [(token, logprob) for token, logprob in logprobs.items() if logprob is not None]
    return dict(sorted(possible, key=lambda pair: -pair[1])[:count])
