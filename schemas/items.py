"""What a source yields to a stream: text, token ids, ready-made events, and at last why it ends."""

from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct

from thinkroute.schemas.events import Event, FinishReason, Usage
from thinkroute.schemas.options import Options


class Text(Struct, frozen=True, gc=False, tag="text", tag_field="type"):
    """A piece of text that stands for `tokens` tokens. A bare `str` stands for one."""

    text: str
    tokens: int = 1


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


Item: TypeAlias = str | Sequence[int] | Text | End | Event | Restart
