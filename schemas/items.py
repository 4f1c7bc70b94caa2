"""What a source yields to a stream: text, token ids, ready-made events, and at last why it ends."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from thinkroute.schemas.events import Event, FinishReason, Usage
from thinkroute.schemas.options import Options

RescueCause: TypeAlias = Literal["early_end", "loop"]


class Text(Struct, frozen=True, gc=False, tag="text", tag_field="type"):
    """A piece of text that stands for `tokens` tokens. A bare `str` stands for one."""

    text: str
    tokens: int = 1


class Ids(Struct, frozen=True, gc=False, tag="ids", tag_field="type"):
    """Token ids with what the engine says of each, for a stream's `Tokens`. Bare ids need no `Ids`."""

    ids: Sequence[int]
    logprobs: Sequence[float] | None = None
    top_logprobs: Sequence[Mapping[int, float] | Mapping[str, float]] | None = None
    """For each id, the likeliest tokens in its place: by id or, if the engine gives none, by text."""
    sampled: bool = True
    """`False` if they were written for the model."""
    read_as: str | None = None
    """The parser reads only this end of their text, as with a stop token that it would print. Provisional."""

    def cut(self, start: int, stop: int) -> "Ids":
        """These ids from `start` to before `stop`."""
        logprobs, top = self.logprobs, self.top_logprobs
        return Ids(
            self.ids[start:stop],
            None if logprobs is None else logprobs[start:stop],
            None if top is None else top[start:stop],
            self.sampled,
            self.read_as,
        )


class _Ending(Struct, frozen=True, kw_only=True):
    """The keyword-only fields of `End`: msgspec sets `kw_only` for a whole class."""

    error: str | None = None
    stop_sequence: str | None = None
    cause: str | None = None
    fragment: str | None = None


class End(_Ending, frozen=True, tag="end", tag_field="type"):
    """Why the source stopped. `error` must be safe to show a client."""

    reason: FinishReason
    usage: Usage | None = None


class Restart(Struct, frozen=True, tag="restart", tag_field="type"):
    """The output so far ends with `reason`, and a new parser with `options` reads what follows.

    Steering sends this before the model writes its answer anew. Provisional.
    """

    reason: FinishReason
    options: Options
    kept_ids: int | None = None
    """How many of the reply's ids the model goes on from. `None` means all."""


class Rescue(Struct, frozen=True, tag="rescue", tag_field="type"):
    """Steering is about to close a think block in which the model failed. Provisional."""

    cause: RescueCause


Item: TypeAlias = str | Sequence[int] | Text | Ids | End | Event | Restart | Rescue
"""Anything that a source may yield, or that may be sent to a stream."""
