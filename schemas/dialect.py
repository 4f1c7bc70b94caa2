"""A model family's output format, as a value.

The fields are provisional: they may change when a new family needs something that they can't say.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from thinkroute.schemas.errors import InvalidDialect

Part: TypeAlias = Literal["reasoning", "content"]


class Markers(Struct, frozen=True):
    """The text on either side of something. An empty string means that the format writes none."""

    open: str
    close: str = ""


NO_MARKERS = Markers("")


class JsonCalls(Struct, frozen=True):
    """A call is one JSON object that holds both the name and the arguments."""

    block: Markers
    array: bool = False
    """The block holds a JSON array of such objects."""
    name_key: str | None = "name"
    """`None`: the object's one key is the name, and its value the arguments."""
    argument_keys: tuple[str, ...] = ("arguments", "parameters")
    separator: str = ""
    """What may stand between two objects, where they aren't in an array."""
    bare: bool = False
    """An object that starts a line and names a declared tool is a call without the block."""
    gap: str = ""
    """The whitespace that the model writes after the block's opener."""


class HeadedCalls(Struct, frozen=True):
    """A call is a header that gives the name, then the arguments as JSON."""

    block: Markers
    name_end: str
    """The name runs up to this."""
    arguments: Markers
    call: Markers = NO_MARKERS
    """Around each call, where a block holds several."""
    lead: tuple[str, ...] = ()
    """Fixed pieces that come before the name."""
    id_marker: str = ""
    """Introduces the call's id, between the name and the arguments."""
    numbered: Markers = NO_MARKERS
    """The header is the call's id: this prefix (optional), the name, this separator and a number."""
    otherwise: JsonCalls | None = None
    """A form that follows the same opener when an array comes in place of a name."""


class TagCalls(Struct, frozen=True):
    """A call has one tag per argument, and raw text for values."""

    block: Markers
    name_end: str
    key: Markers
    value: Markers
    call: Markers = NO_MARKERS
    """Around each call. Without it the name follows the block's opener, and `name_end` may begin a tag."""
    padded: bool = False
    """One newline on each side of a value is framing."""
    string_key: str = ""
    """Stands for `key.close` when the value is a string, whatever the schema says."""
    json_key: str = ""
    """Stands for `key.close` when the value is JSON."""
    item: str = ""
    """Values nest, and an array's elements have this key. The key and `key.close` follow `value.close`."""


class LiteralCalls(Struct, frozen=True):
    """A call is a name, then keyword arguments in a notation like Python's. Values type themselves."""

    block: Markers
    arguments: Markers = Markers("(", ")")
    assign: str = "="
    lead: str = ""
    """Comes before each name."""
    array: bool = False
    """The calls stand in square brackets."""
    delimiter: str = ""
    """Encloses a raw string. Where there is one, keys are bare at every level."""


class Messages(Struct, frozen=True, kw_only=True):
    """A turn is a series of messages, each with a header that says what its body is.

    A message begins with the dialect's turn opener.
    """

    close: tuple[str, ...]
    bodies: tuple[tuple[str, Part], ...]
    """The markers that end a header, each with the part that its body is unless a channel says otherwise."""
    answer: str
    """The header of an answer."""
    labels: tuple[str, ...] = ()
    """Markers in a header that are followed by a word."""
    channels: tuple[tuple[str, Part], ...] = ()
    """Such words, and the part that each makes of the body."""
    recipient: str = ""
    """In a header, introduces a tool's name. The body is then its arguments."""
    namespace: str = ""
    """A prefix that the recipient loses."""
    call_header: Markers = NO_MARKERS
    """What the model writes on either side of the name in a call's header."""
    envelope: JsonCalls | None = None
    """A kind of body that is a whole call. A name before its opener is framing."""


Calls: TypeAlias = JsonCalls | HeadedCalls | TagCalls | LiteralCalls


class Dialect(Struct, frozen=True, kw_only=True, cache_hash=True):
    """How one model family frames its reasoning, answer and calls.

    Raises:
        InvalidDialect: a marker that the parser needs is missing.
    """

    name: str
    models: str = ""
    turn: Markers = NO_MARKERS
    """What opens and what ends an assistant's turn."""
    other_ends: tuple[str, ...] = ()
    result_end: str = ""
    """The end of a tool result, where no turn opener follows it."""
    think: Markers | None = None
    start: Literal["undecided", "reasoning", "content"] = "undecided"
    """Where a stream starts when neither the prompt nor `Options.thinking` says."""
    unclosed: Part = "reasoning"
    """The default of `Options.unclosed`."""
    inline_think: bool = False
    """The think block, markers and all, is a part of the content."""
    answer: tuple[Markers, ...] = ()
    """Markers that the content may be wrapped in."""
    calls: Calls | Messages | None = None
    call_ends_reasoning: bool = False
    """A call inside reasoning is real at once, never a draft."""
    id_length: int | None = None
    """The template accepts only call ids of this many letters and digits."""
    signs: tuple[tuple[str, ...], ...] = ()
    """A chat template is of this dialect if it holds every string of any one of these."""

    def __post_init__(self) -> None:
        if self.think and not (self.think.open.strip() and self.think.close.strip()):
            raise InvalidDialect(f"{self.name}: think needs an opening and a closing marker.")
        if self.start not in ("undecided", "reasoning", "content"):
            raise InvalidDialect(f"{self.name}: start must be 'undecided', 'reasoning' or 'content'.")
        if self.start == "reasoning" and not self.think:
            raise InvalidDialect(f"{self.name}: start='reasoning' needs think markers.")
        if isinstance(self.calls, Calls) and not self.calls.block.open.strip():
            raise InvalidDialect(f"{self.name}: the calls' block needs an opening marker.")
        try:
            hash(self)
        except TypeError:
            raise InvalidDialect(f"{self.name}: use tuples, not lists or dicts, in a dialect.") from None

    @property
    def ends(self) -> tuple[str, ...]:
        """Every end-of-turn marker."""
        return tuple(filter(None, (self.turn.close, *self.other_ends)))
