"""A model family's output format, as a value. This module holds data and the checks on it, and nothing else.

A `Dialect` gives the markers of a turn and of its reasoning, and picks one of five grammars for its calls.
The parser reads by these values and writes by them. Each grammar carries a tag, so a dialect can be stored
as JSON. The fields are provisional: they may change when a new family needs something that they can't say.
"""

from collections.abc import Iterator
from typing import Literal, TypeAlias, get_args

from msgspec import Struct

from thinkroute.schemas.errors import InvalidDialect

Part: TypeAlias = Literal["reasoning", "content"]
Start: TypeAlias = Literal["undecided", "reasoning", "content"]


class _Value(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A piece of a dialect. A misspelt field in its JSON is an error."""


class Markers(_Value, frozen=True):
    """The text on either side of something. An empty string means that the format writes none."""

    open: str
    close: str = ""


NO_MARKERS = Markers("")


class Layout(_Value, frozen=True, kw_only=True):
    """How the model lays its calls out. We write exactly this, and read any amount of whitespace."""

    before: str = ""
    """Comes before the first block, even when no text does."""
    gap: str = ""
    """Follows the block's opener, or its array's bracket. Less any indent, it precedes the closer too."""
    between: str = ""
    """Stands between two calls, after the comma or separator if there is one."""
    one_block: bool = False
    """All of a turn's calls share one block. Calls in an array always do."""
    after_name: str = ""
    """Follows a name's closing tag. In `HeadedCalls` it stands on both sides of the arguments."""
    after_key: str = ""
    after_value: str = ""
    no_arguments: str = ""
    """The body of a tagged call that has no arguments."""
    values: Literal["json", "python", "python_scalars"] = "json"
    """How tags and literals spell values. With `python_scalars`, arrays and objects are still JSON."""
    compact: bool = False
    """No space follows a comma or a colon."""
    sorted_keys: bool = False


class _CallSpecFields(_Value, frozen=True, kw_only=True, tag_field="grammar"):
    """What the four grammars of a block of calls have in common."""

    layout: Layout = Layout()
    other_blocks: tuple[Markers, ...] = ()
    """Misspellings of the block's markers that are repaired. A singular for a plural needs no listing."""


class JsonCalls(_CallSpecFields, frozen=True, tag="json"):
    """A call is one JSON object that holds both the name and the arguments."""

    block: Markers
    """Without an opener, a call must name a declared tool, and start the answer or end the turn."""
    array: bool = False
    """The block holds a JSON array of such objects."""
    name_key: str | None = "name"
    """`None`: the object's one key is the name, and its value the arguments."""
    argument_keys: tuple[str, ...] = ("arguments", "parameters")
    """The first is the format's own. The others are slips."""
    separator: str = ""
    """What may stand between two objects, where they aren't in an array."""
    bare: bool = False
    """The opener is optional: a call that starts a line and names a declared tool needs none."""
    index_key: str = ""
    """A member that comes before the name, and holds the call's number, from 0, as a string."""
    literals: bool = False
    """The arguments may be a Python dict."""


class HeadedCalls(_CallSpecFields, frozen=True, tag="headed"):
    """A call is a header that gives the name, then the arguments as JSON."""

    block: Markers
    name_end: str
    """The name runs up to this. It may be `arguments.open`, or the beginning of that."""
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
    id_end: str = ""
    """The call's id comes before the name, and runs up to this."""


class TagCalls(_CallSpecFields, frozen=True, tag="tags"):
    """A call has one tag per argument, and raw text for values."""

    block: Markers
    """Where each call stands alone, these are the call's own tags."""
    name_end: str
    """Closes the name. If it is empty or whitespace, the name runs up to whitespace or the next tag."""
    key: Markers
    value: Markers
    call: Markers = NO_MARKERS
    """Around each call, inside the block. Without it the name follows the block's opener."""
    padded: bool = False
    """One newline on each side of a value is framing."""
    string_key: str = ""
    """Stands for `key.close` when the value is a string."""
    json_key: str = ""
    """Stands for `key.close` when the value is JSON."""
    item: str = ""
    """Values nest, and an array's elements have this key. The key and `key.close` follow `value.close`."""
    index_end: str = ""
    """`name_end` is followed by the call's number, from 1, and then by this."""
    type_end: str = ""
    """`key.close` is followed by the name of the value's JSON type, and then by this."""
    verbatim: Markers = NO_MARKERS
    """May enclose a string, as a CDATA section does."""


class LiteralCalls(_CallSpecFields, frozen=True, tag="literal"):
    """A call is a name, then keyword arguments in a notation like Python's. Values type themselves."""

    block: Markers
    """Without an opener, a call must name a declared tool, and start the answer or end the turn."""
    arguments: Markers = Markers("(", ")")
    assign: str = "="
    lead: str = ""
    """Comes before each name."""
    array: bool = False
    """The calls stand in square brackets."""
    delimiter: str = ""
    """Encloses a raw string. Where there is one, keys are bare at every level."""


CallSpec: TypeAlias = JsonCalls | HeadedCalls | TagCalls | LiteralCalls


class Messages(_Value, frozen=True, kw_only=True, tag_field="grammar", tag="messages"):
    """A turn is a series of messages, each with a header that says what its body is.

    A message begins with the dialect's turn opener.
    """

    close: tuple[str, ...]
    """The markers that end a message. The first is the one that another message may follow."""
    bodies: tuple[tuple[str, Part], ...]
    """The markers that end a header, each with the part that its body is unless the header says otherwise."""
    answer: str
    """The header of an answer."""
    labels: tuple[str, ...] = ()
    """Markers in a header that are followed by a word. The first introduces the channel."""
    channels: tuple[tuple[str, Part], ...] = ()
    """Such words, and the part that each makes of the body."""
    recipient: str = ""
    """In a header, introduces a tool's name. The body is then its arguments, or the `envelope`."""
    recipients: tuple[tuple[str, Part], ...] = ()
    """The recipients that are no tools, and the part that each makes of the body."""
    namespace: str = ""
    """A prefix that the recipient loses."""
    call_header: Markers = NO_MARKERS
    """What the model writes on either side of the name in a call's header."""
    envelope: CallSpec | None = None
    """A kind of body that is a block of whole calls. A name in the header before it is framing."""
    named_envelope: bool = False
    """The model writes the tool's name before the envelope, though no `recipient` marker introduces it."""


class Unmarked(_Value, frozen=True):
    """A form in which models write a call when they leave out their dialect's markers (rule 25)."""

    calls: JsonCalls | LiteralCalls
    after_prose: bool = False
    """The call needn't be the whole answer. It must still end the turn."""


UNMARKED_JSON = tuple(
    Unmarked(JsonCalls(block)) for block in (NO_MARKERS, Markers("```json", "```"), Markers("```", "```"))
)
"""A JSON object, bare or in a code fence. Models of every family fall into it."""


class TemplateHints(_Value, frozen=True, kw_only=True):
    """What a family's chat templates need to be told. A template ignores a variable that it doesn't know."""

    thinking: tuple[str, ...] = ("enable_thinking", "thinking")
    """The variables that turn thinking on and off."""
    keep_reasoning: tuple[tuple[str, bool], ...] = ()
    """The variables, with their values, that stop a template from dropping earlier turns' reasoning."""
    effort_flags: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Variables that stand for a reasoning effort, each with the efforts at which it is true."""
    tool_result: Markers = Markers("<tool_response>\n", "\n</tool_response>")
    """Goes around a tool's result, in a user's message, if the template has no role for it."""
    raw_results: bool = False
    """The model reads a tool's result raw, so a template that makes a JSON string of it is corrected."""
    typescript_tools: bool = False
    """The model reads tools as TypeScript types, so a template whose types leave fields out is corrected."""


class Dialect(_Value, frozen=True, kw_only=True, cache_hash=True):
    """How one model family frames its reasoning, answer and calls.

    Raises:
        InvalidDialect: a marker that the parser needs is missing, or can't be told from another.
    """

    name: str
    models: str = ""
    aliases: tuple[str, ...] = ()
    """Other names for it, such as those of vLLM's and SGLang's parsers."""
    turn: Markers = NO_MARKERS
    """What opens and what ends an assistant's turn."""
    other_ends: tuple[str, ...] = ()
    result_end: str = ""
    """The end of a tool result, where no turn opener follows it."""
    think: Markers | None = None
    think_padding: Markers = Markers("\n", "\n\n")
    """The whitespace that the model writes before and after the closing think marker."""
    start: Start = "undecided"
    """Where a stream starts when neither the prompt nor `Options.thinking` says."""
    unclosed: Part = "reasoning"
    """The default of `Options.unclosed`."""
    inline_think: bool = False
    """The think block, markers and all, is a part of the content."""
    answer: tuple[Markers, ...] = ()
    """Markers that the content may be wrapped in."""
    calls: CallSpec | Messages | None = None
    siblings: tuple[CallSpec, ...] = ()
    """Other grammars that its models slip into after the same opener (rule 22). JSON needs no listing."""
    unmarked: tuple[Unmarked, ...] = UNMARKED_JSON
    """Its own grammar without the block's markers needs no listing."""
    call_ends_reasoning: bool = False
    """A call inside reasoning is real at once, never a draft."""
    id_length: int | None = None
    """The template accepts only call ids of this many letters and digits."""
    template: TemplateHints = TemplateHints()
    signs: tuple[tuple[str, ...], ...] = ()
    """A chat template may be of this dialect if it holds every string of any one of these."""

    def __post_init__(self) -> None:
        try:
            hash(self)
        except TypeError:
            raise InvalidDialect(f"{self.name}: use tuples, not lists or dicts, in a dialect.") from None
        for fault in _faults(self):
            raise InvalidDialect(f"{self.name}: {fault}.")

    @property
    def ends(self) -> tuple[str, ...]:
        """Every end-of-turn marker."""
        return tuple(filter(None, (self.turn.close, *self.other_ends)))


def _faults(dialect: Dialect) -> Iterator[str]:
    """The reasons why a dialect can't work."""
    think, calls = dialect.think, dialect.calls
    if dialect.start not in get_args(Start):
        yield "start must be 'undecided', 'reasoning' or 'content'"
    if dialect.unclosed not in get_args(Part):
        yield "unclosed must be 'reasoning' or 'content'"
    if dialect.id_length is not None and not 0 < dialect.id_length <= 128:
        yield "id_length must be from 1 to 128"
    if any(end.isspace() for end in dialect.ends):
        yield "an end-of-turn marker can't be whitespace alone"
    if think is None:
        if dialect.start == "reasoning":
            yield "start='reasoning' needs think markers"
    elif not (think.open.strip() and think.close.strip()):
        yield "think needs an opening and a closing marker"
    elif think.open.strip() == think.close.strip():
        yield "the opening and the closing think marker must differ"

    if isinstance(calls, Messages):
        if not (dialect.turn.open.strip() and calls.close and calls.bodies):
            yield "messages need a turn opener, a closing marker and a marker that begins a body"
        if not (calls.recipient or calls.envelope):
            yield "messages need a recipient or an envelope for their calls"
        if calls.envelope and not calls.envelope.block.open.strip():
            yield "an envelope needs an opening marker"
        calls = calls.envelope
    elif calls and calls.block.open:
        others = (*dialect.ends, *((think.open, think.close) if think else ()))
        if calls.block.open in (*others, *(pair.open for pair in dialect.answer)):
            yield "the calls' opening marker must differ from the think, answer and end-of-turn markers"
    for spec in (calls, *dialect.siblings, *(form.calls for form in dialect.unmarked)):
        if spec is not None:
            yield from _call_faults(spec)


def _call_faults(spec: CallSpec) -> Iterator[str]:
    if not isinstance(spec, CallSpec):
        yield f"calls must be one of the call grammars, not {type(spec).__name__}"
    elif spec.block.open.isspace() or (not spec.block.open and isinstance(spec, HeadedCalls | TagCalls)):
        yield "the calls' block needs an opening marker"
    elif isinstance(spec, JsonCalls):
        if not spec.argument_keys or spec.name_key in spec.argument_keys:
            yield "JSON calls need a key for the arguments that isn't the name's"
    elif isinstance(spec, HeadedCalls):
        if not spec.name_end:
            yield "headed calls need a name_end"
    elif isinstance(spec, TagCalls):
        if not all(marker.strip() for marker in (spec.key.open, spec.value.close)) or not spec.key.close:
            yield "tagged calls need both of a key's markers, and a value's closing marker"
        if not (spec.call.close or spec.block.close).strip():
            yield "tagged calls need a closing marker"
        if spec.key.open == spec.value.close:
            yield "a key's opening marker and a value's closing marker must differ"
    elif not (spec.arguments.open and spec.arguments.close and spec.assign):
        yield "literal calls need brackets for their arguments, and an assign"
    elif not (spec.block.open or spec.array or spec.lead):
        yield "literal calls need an opening marker, an array or a lead"
