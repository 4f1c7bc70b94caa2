"""The shape of a dialect's tool calls, as data from which an engine's constrained decoding can be set up.

Each call format describes itself in these terms, and `router/engines/constraints` translates them for each
engine. They are provisional.
"""

from typing import Any, TypeAlias

from msgspec import Struct


class Exact(Struct, frozen=True):
    """This text and no other. A marker stands alone in an `Exact`, since it may be one special token."""

    text: str


class JsonValue(Struct, frozen=True):
    """One JSON value that follows a JSON Schema. Each `$ref` must resolve within `schema`."""

    schema: dict[str, Any]


class Characters(Struct, frozen=True):
    """A run of the characters in `allowed`, as for an id. `most` is `None` for a run of any length."""

    allowed: str
    least: int = 1
    most: int | None = None


class Raw(Struct, frozen=True):
    """Any text up to the first `end`, and that `end` too."""

    end: str


class Series(Struct, frozen=True):
    """Each of the parts, in order."""

    parts: tuple["Shape", ...]


class OneOf(Struct, frozen=True):
    """Any one of the options."""

    options: tuple["Shape", ...]


class Maybe(Struct, frozen=True):
    """The part, or nothing."""

    part: "Shape"


class Many(Struct, frozen=True):
    """The part any number of times, or nothing."""

    part: "Shape"


Shape: TypeAlias = Exact | JsonValue | Characters | Raw | Series | OneOf | Maybe | Many


class CallFormat(Struct, frozen=True, kw_only=True):
    """Where calls may stand in an output, and how they look."""

    opener: str
    """The marker that starts a block of calls."""
    block: Shape
    """All that follows the opener, up to and including the block's closing marker."""
    required: bool = False
    """The output starts with a block, and holds only blocks and `separator`. Otherwise any text may
    stand before, between and after blocks, and there may be none."""
    repeats: bool = True
    """More than one block may come."""
    separator: str = ""
    """What stands between two blocks of a `required` output."""
