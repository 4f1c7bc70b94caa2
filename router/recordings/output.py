"""A recording's raw output, token by token, with what became of each."""

from typing import Literal

from msgspec import Struct

from thinkroute.schemas import TokenPart


class OutputToken(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One token or, from an engine that gave text, one chunk. Its text may be empty."""

    text: str
    part: TokenPart | None = None
    """Where its text went. `None` if the recording doesn't tell, as for text that a chat upstream sent."""
    id: int | None = None
    at: float = 0.0
    """Seconds since the stream opened."""
    marker: bool = False
    """It is a special token, such as `<think>`, and not only spelled like one."""
    steered: bool = False
    """Steering wrote it for the model."""
    dropped: bool = False
    """It reached no client: steering went back to before it, or it is past a stop sequence."""
    joined: bool = False
    """It is the rest of the token before it, whose text went to more than one part."""


class Remark(Struct, frozen=True, kw_only=True):
    """Something that steering did before the token at the index `before`, which may be past the last."""

    before: int
    kind: Literal["early_end", "loop", "rewind"]
