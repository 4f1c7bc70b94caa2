"""Turns what a grammar reads into call events: ids, status, and the repairs that need whole arguments.

`Calls` owns the state of the stream's calls. Grammars and machines change it only through its methods.
"""

import re
from collections.abc import Hashable, Iterable
from hashlib import blake2b

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.lexicon import repeated
from thinkroute.actors.parser.outline import Outline
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.reader import Sink
from thinkroute.actors.parser.tools import WRAPPERS, Declared, Schema
from thinkroute.actors.parser.validation import checked
from thinkroute.schemas import CallStatus, Dialect, Event, Repair, ToolCall, ToolCallDelta, ToolCallStart

_UNDECLARED = Schema(None)
_WRAPPER_OPENINGS = {f'{{"{key}"': key for key in WRAPPERS}
_LONGEST_OPENING = max(map(len, _WRAPPER_OPENINGS))
_UNDECIDED = frozenset(opening[:size] for opening in _WRAPPER_OPENINGS for size in range(len(opening)))
# A backslash, with the rest of the escape that it starts. One before an apostrophe stays an error.
_BACKSLASH = re.compile(r"""\\(["'\\/bfnrt]|u[0-9a-fA-F]{4})?""")
# A Windows path in which a backslash reads as a control character.
_MISREAD_PATH = re.compile(r'"[A-Za-z]:(?=\\)' + repeated(r'[^"\\]', r"\\[^bfnrt]") + r"\\[bfnrt]")


def fits(dialect: Dialect, call_id: str) -> bool:
    """Whether the dialect's template accepts this id."""
    size = dialect.id_length
    return bool(call_id) and (
        size is None or (len(call_id) == size and call_id.isascii() and call_id.isalnum())
    )


def derive_id(dialect: Dialect, origin: str) -> str:
    digest = blake2b(origin.encode(errors="replace")).hexdigest()
    return digest[: dialect.id_length] if dialect.id_length else f"call_{digest[:24]}"


def history_id(dialect: Dialect, call_id: str) -> str:
    """A client's call id in a form that the dialect's template accepts. The same id always gives the same."""
    return call_id if fits(dialect, call_id) else derive_id(dialect, call_id)


class _CallState:
    """What is known of one call. Only `Calls` touches it."""

    __slots__ = (
        "doubtful",
        "id",
        "index",
        "name",
        "pieces",
        "prefilled",
        "probe",
        "repairs",
        "schema",
        "status",
        "stray_backslash",
        "written_id",
    )

    def __init__(
        self, name: str, call_id: str, schema: Schema, slips: Iterable[Repair], probe: str | None
    ) -> None:
        self.name, self.written_id, self.schema = name, call_id, schema
        self.repairs = dict.fromkeys(slips)
        self.index, self.id = 0, ""  # set when it is announced
        self.prefilled = False
        """The prompt wrote all of it."""
        self.doubtful = False
        """It has two readings, so it can't be `ok`."""
        self.stray_backslash = False
        self.pieces: list[str] = []
        self.status: CallStatus | None = None
        self.probe = probe
        """While the arguments may need unwrapping, and so are held: how they begin, less whitespace."""


class Calls:
    __slots__ = (
        "_call",
        "_count",
        "_dialect",
        "_events",
        "_held",
        "_parts",
        "_schemas",
        "_stream_id",
        "_validators",
        "guessing",
        "in_prompt",
        "must_end_turn",
        "outlines",
        "repairs",
        "tools",
    )

    def __init__(
        self,
        events: list[Event],
        parts: Parts,
        dialect: Dialect,
        tools: Declared,
        stream_id: str,
        *,
        repairs: bool,
    ) -> None:
        self.tools, self._validators = tools
        self.repairs = repairs
        self.guessing = False
        """The calls that are held have no opening marker, so only a perfect fit makes them real (rule 25)."""
        self.must_end_turn = False
        """The calls that are held become text if anything else follows them."""
        self.in_prompt = False
        """The prompt's open turn is being read (rule 4)."""
        self.outlines: dict[Hashable, Outline] = {}
        """By the form of call that has read ahead. Its readers come and go, and must do that only once."""
        self._call: _CallState | None = None  # the one that is open
        self._held: list[_CallState] | None = None
        self._events, self._parts, self._dialect, self._stream_id = events, parts, dialect, stream_id
        self._schemas: dict[str, Schema] = {}
        self._count = 0

    def schema_of(self, name: str) -> Schema:
        schema = self._schemas.get(name)
        if schema is None and name in self.tools:
            schema = self._schemas[name] = Schema(self.tools[name])
        return schema or _UNDECLARED

    @property
    def opens_answer(self) -> bool:
        """No text has come since the last marker."""
        return not self._parts.running

    # One call

    def start(self, name: str, call_id: str = "", slips: Iterable[Repair] = ()) -> None:
        call = self._call = _CallState(
            name, call_id, self.schema_of(name), slips, "" if self.repairs else None
        )
        if self._held is None:
            self._announce(call)
        else:
            self._held.append(call)

    def write(self, text: str) -> None:
        """Add to the arguments of the open call."""
        call = self._call
        assert call
        if not text:
            return
        call.pieces.append(text)
        if call.probe is not None:
            if _may_be_wrapped(call, call.probe + "".join(text.split())):
                return
            call.probe, text = None, "".join(call.pieces)
        if self._held is None:
            self._events.append(ToolCallDelta(index=call.index, text=text))

    @property
    def name(self) -> str:
        """The open call's tool."""
        assert self._call
        return self._call.name

    @property
    def schema(self) -> Schema:
        """The schema of the open call's tool."""
        assert self._call
        return self._call.schema

    @property
    def written(self) -> list[str]:
        """The pieces of the open call's arguments."""
        assert self._call
        return self._call.pieces

    def repair(self, name: Repair) -> bool:
        """Take note of a slip in the open call, which fails if repairs are off. Gives whether they are on."""
        if call := self._call:
            call.repairs[name] = None
            call.doubtful |= not self.repairs
        return self.repairs

    def stray_backslash(self) -> None:
        """A backslash has started no escape. In a path, the others may not have been meant as escapes."""
        if call := self._call:
            call.stray_backslash = True

    def doubt(self) -> None:
        """The open call has two readings."""
        assert self._call
        self._call.doubtful = True

    def close(self) -> None:
        """End arguments that were translated into JSON. Doubtful ones stay open, so no client runs them."""
        call = self._call
        assert call
        self.write(("" if call.pieces else "{") + ("" if call.doubtful else "}"))
        self.end(closed=True, cut=False)

    def end(self, *, closed: bool, cut: bool) -> None:
        call, self._call = self._call, None
        assert call
        arguments = "".join(call.pieces)
        if closed and call.probe is not None:
            arguments = _unwrap(arguments, call)
        call.pieces = [arguments]
        if not closed:
            call.status = "truncated" if cut else "malformed"
        elif call.doubtful or (call.stray_backslash and _MISREAD_PATH.search(arguments)):
            call.status = "malformed"
        else:
            call.status = "ok" if json_text.is_object(arguments) else "malformed"
        if self._held is None:
            self._conclude(call, sent=call.probe is None)

    # Calls that may not be real (rules 18 and 25)

    def hold(self, *, guessing: bool = False, must_end_turn: bool) -> None:
        """Gather calls, and emit nothing, until `release`."""
        self._held, self.guessing, self.must_end_turn = [], guessing, must_end_turn

    def trust_the_rest(self) -> None:
        """Go on holding, though the calls that come now are real whatever follows them."""
        self.must_end_turn = False

    @property
    def holding(self) -> bool:
        return self._held is not None

    @property
    def held(self) -> int:
        return len(self._held or ())

    @property
    def all_ok(self) -> bool:
        """Whether every held call could be run."""
        return all(call.status == "ok" for call in self._held or ())

    def fit(self, first: int) -> bool:
        """Whether the held calls, from number `first` on, have their required keys and no undeclared ones."""
        for call in (self._held or [])[first:]:
            arguments = json_text.load(call.pieces[0]) if call.status == "ok" else None
            if call.name not in self.tools or not isinstance(arguments, dict):
                return False
            if not call.schema.required <= set(arguments) <= call.schema.known_keys:
                return False
        return True

    def release(self, unreal: int = 0) -> None:
        """Stop holding. The first `unreal` calls were text; emit the others."""
        held, self._held = self._held or [], None
        self.guessing = self.must_end_turn = False
        for call in held[unreal:]:
            if not call.prefilled:
                self._announce(call)
                self._conclude(call, sent=False)

    def begin_prompt(self) -> None:
        self.in_prompt = True

    def forget_prompt(self) -> None:
        """The prompt has been read. Of its calls, the output has only one that it left open (rule 4)."""
        self._events.clear()
        self._count, self.in_prompt = 0, False
        if self._held is not None:
            for draft in self._held:
                draft.prefilled = draft.status is not None
        elif call := self._call:
            self._announce(call)
            if call.probe is None and call.pieces:
                self._events.append(ToolCallDelta(index=call.index, text="".join(call.pieces)))

    # For the fast path

    def outlet(self, sink: Sink) -> tuple[int | None, Sink] | None:
        """What `sink` does with a value's text: the call whose deltas it emits, if any, and what keeps it.

        `None` if it may do more, or if no call is open that is surely real.
        """
        call = self._call
        if call is None or self._held is not None:
            return None
        if sink != self.write:
            return None, sink
        return (call.index, call.pieces.append) if call.probe is None else None

    def _announce(self, call: _CallState) -> None:
        self._parts.call()
        call.index = self._count
        self._count += 1
        keep = fits(self._dialect, call.written_id)  # rule 23
        call.id = call.written_id if keep else derive_id(self._dialect, f"{self._stream_id}:{call.index}")
        self._events.append(ToolCallStart(index=call.index, id=call.id, name=call.name))

    def _conclude(self, call: _CallState, *, sent: bool) -> None:
        assert call.status
        arguments = call.pieces.pop()
        if arguments and not sent:
            self._events.append(ToolCallDelta(index=call.index, text=arguments))
        repairs = tuple(call.repairs) if call.status == "ok" else ()
        ended = ToolCall(
            index=call.index,
            id=call.id,
            name=call.name,
            arguments=arguments,
            status=call.status,
            repaired=bool(repairs),
            repairs=repairs,
        )
        self._events.append(checked(ended, self._validators))


def _may_be_wrapped(call: _CallState, beginning: str) -> bool:
    """Rule 22: the arguments may be inside a JSON string, or under a key that isn't declared."""
    call.probe = beginning = beginning[:_LONGEST_OPENING]
    if beginning in _UNDECIDED or beginning[0] == '"':
        return True
    key = _WRAPPER_OPENINGS.get(beginning[: beginning.find('"', 2) + 1])
    return key is not None and key not in call.schema.keys


def _unwrap(arguments: str, call: _CallState) -> str:
    """The arguments inside a JSON string or an undeclared key, if that is where they are."""
    written = json_text.load(arguments)
    slips: list[Repair] = []
    value = _unquoted(written, slips)
    if isinstance(value, dict) and len(value) == 1:
        [(key, inner)] = value.items()
        more: list[Repair] = ["misplaced_arguments"]
        if (
            key in WRAPPERS
            and key not in call.schema.keys
            and isinstance(inner := _unquoted(inner, more), dict)
        ):
            value, slips = inner, slips + more
    if not isinstance(value, dict) or value is written:
        return arguments
    call.repairs |= dict.fromkeys(slips)
    call.stray_backslash |= "stray_backslash" in slips
    return json_text.dump(value)


def _unquoted(value: object, slips: list[Repair]) -> object:
    """If the value is a string, the JSON in it. That gets the same repairs as JSON anywhere else."""
    if not isinstance(value, str):
        return value
    slips.append("string_arguments")
    text = value.strip()
    if text.startswith("{{") and text.endswith("}}"):
        slips.append("doubled_braces")
        text = text[1:-1]
    if (mended := _BACKSLASH.sub(lambda found: found[0] if found[1] else r"\\", text)) != text:
        slips.append("stray_backslash")
    return json_text.load(mended)
