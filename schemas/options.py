"""How one output is to be read."""

from typing import Literal

import msgspec

from thinkroute.schemas.errors import InvalidOptions


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Parsing options. `docs/parsing.md` gives the rule behind each.

    Raises:
        InvalidOptions: a value isn't one of its choices.
    """

    thinking: bool | None = None
    """Where to start when the prompt doesn't say. `None` takes the dialect's default."""
    constrained: bool = False
    """A grammar was applied from the first token, so everything is content."""
    unclosed: Literal["reasoning", "content"] | None = None
    """What a think block that never closes is, on `stop`. `None` takes the dialect's default."""
    stream_reasoning: bool = True
    """`False` holds reasoning until its block ends."""
    include_reasoning: bool = True
    """`False` emits no reasoning."""
    force_nonempty_content: bool = False
    """A turn with nothing but reasoning gives that text as content."""
    whitespace: Literal["trim", "preserve"] = "trim"
    """Whether the whitespace around each part is dropped."""
    repairs: bool = True
    """Whether a slip in a call is repaired, and a call with no markers is read as one."""
    tokens: bool = False
    """Whether a stream also publishes its ids, as `Tokens`."""

    def __post_init__(self) -> None:
        if self.unclosed not in (None, "reasoning", "content"):
            raise InvalidOptions(f"unclosed must be 'reasoning' or 'content', not {self.unclosed!r}.")
        if self.whitespace not in ("trim", "preserve"):
            raise InvalidOptions(f"whitespace must be 'trim' or 'preserve', not {self.whitespace!r}.")
