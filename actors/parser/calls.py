"""Turns what a grammar reads into call events: ids, status, and the repairs that need whole arguments."""

from hashlib import blake2b

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.lexicon import Run
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.steps import Steps
from thinkroute.actors.parser.tools import WRAPPERS, Schema
from thinkroute.schemas import CallStatus, Dialect, Event, ToolCall, ToolCallDelta, ToolCallStart


def fits(dialect: Dialect, call_id: str) -> bool:
    """Whether the dialect's template accepts this id."""
    size = dialect.id_length
    return bool(call_id) and (
        size is None or (len(call_id) == size and call_id.isascii() and call_id.isalnum())
    )


def derive_id(dialect: Dialect, origin: str) -> str:
    digest = blake2b(origin.encode(errors="replace")).hexdigest()
    return digest[: dialect.id_length] if dialect.id_length else f"call_{digest[:24]}"


class Call:
    __slots__ = (
        "id",
        "index",
        "name",
        "pieces",
        "prefilled",
        "probe",
        "schema",
        "status",
        "tables",
        "written_id",
    )

    def __init__(self, name: str, call_id: str, schema: Schema) -> None:
        self.name, self.written_id, self.schema = name, call_id, schema
        self.index, self.id = 0, ""  # set when it is announced
        self.prefilled = False
        """The prompt wrote all of it."""
        self.pieces: list[str] = []
        self.status: CallStatus | None = None
        self.probe: str | None = ""
        """While the arguments may need unwrapping, and so are held: how they begin, less whitespace."""
        self.tables: dict[tuple[Run, bool], Steps] = {}

    def steps(self, run: Run, *, streamed: bool) -> Steps:
        steps = self.tables.get((run, streamed))
        if steps is None:
            steps = self.tables[run, streamed] = Steps(run, self.index if streamed else None)
        return steps


class Calls:
    __slots__ = ("_count", "_dialect", "_events", "_parts", "_schemas", "_stream_id", "call", "held", "tools")

    def __init__(
        self, events: list[Event], parts: Parts, dialect: Dialect, tools: dict[str, object], stream_id: str
    ) -> None:
        self.tools = tools
        self.call = Call("", "", Schema(None))
        """The latest call."""
        self.held: list[Call] | None = None
        """While calls may be drafts (rule 18) they gather here, and no event is emitted."""
        self._events, self._parts, self._dialect, self._stream_id = events, parts, dialect, stream_id
        self._schemas: dict[str, Schema] = {}
        self._count = 0

    def start(self, name: str, call_id: str = "") -> None:
        if name in self.tools and name not in self._schemas:
            self._schemas[name] = Schema(self.tools[name])
        self.call = Call(name, call_id, self._schemas.get(name) or Schema(None))
        if self.held is None:
            self._announce(self.call)
        else:
            self.held.append(self.call)

    @property
    def streaming(self) -> bool:
        """A real call is open, and `write` does no more than keep the text and emit it."""
        return self.held is None and self.call.probe is None and self.call.status is None

    def write(self, text: str) -> None:
        call = self.call
        if not text:
            return
        call.pieces.append(text)
        if call.probe is not None:
            if self._may_be_wrapped(call, text):
                return
            call.probe, text = None, "".join(call.pieces)
        if self.held is None:
            self._events.append(ToolCallDelta(index=call.index, text=text))

    def _may_be_wrapped(self, call: Call, text: str) -> bool:
        """Rule 22: the arguments may be inside a JSON string, or under a key that isn't declared."""
        openings = ['"', *(f'{{"{key}"' for key in WRAPPERS if key not in call.schema.keys)]
        probe = call.probe = (f"{call.probe}{''.join(text.split())}")[: max(map(len, openings))]
        return any(probe.startswith(opening) or opening.startswith(probe) for opening in openings)

    def end(self, *, closed: bool, cut: bool) -> None:
        call = self.call
        arguments = "".join(call.pieces)
        if closed and call.probe is not None:
            arguments = _unwrap(arguments, call.schema)
        call.pieces = [arguments]
        call.tables.clear()
        if closed:
            call.status = "ok" if json_text.is_object(arguments) else "malformed"
        else:
            call.status = "truncated" if cut else "malformed"
        if self.held is None:
            self._conclude(call, sent=call.probe is None)

    def release(self, drafts: int = 0) -> None:
        """Stop holding. The first `drafts` calls were not real; emit the others."""
        held, self.held = self.held or [], None
        for call in held[drafts:]:
            if not call.prefilled:
                self._announce(call)
                self._conclude(call, sent=False)

    def forget_prompt(self) -> None:
        """The prompt has been read. Of its calls, the output has only one that it left open (rule 4)."""
        self._events.clear()
        self._count = 0
        call = self.call
        if self.held:
            for draft in self.held:
                draft.prefilled = draft.status is not None
        elif call.name and call.status is None:
            self._announce(call)
            if call.probe is None:
                self._events.append(ToolCallDelta(index=call.index, text="".join(call.pieces)))

    def _announce(self, call: Call) -> None:
        self._parts.call()
        call.index = self._count
        self._count += 1
        keep = fits(self._dialect, call.written_id)  # rule 23
        call.id = call.written_id if keep else derive_id(self._dialect, f"{self._stream_id}:{call.index}")
        self._events.append(ToolCallStart(index=call.index, id=call.id, name=call.name))

    def _conclude(self, call: Call, *, sent: bool) -> None:
        assert call.status
        arguments = call.pieces.pop()
        if arguments and not sent:
            self._events.append(ToolCallDelta(index=call.index, text=arguments))
        self._events.append(
            ToolCall(index=call.index, id=call.id, name=call.name, arguments=arguments, status=call.status)
        )


def _unwrap(arguments: str, schema: Schema) -> str:
    def unquoted(value: object) -> object:
        return json_text.load(value) if isinstance(value, str) else value

    written = json_text.load(arguments)
    value = unquoted(written)
    if isinstance(value, dict) and len(value) == 1:
        [(key, inner)] = value.items()
        if key in WRAPPERS and key not in schema.keys and isinstance(inner := unquoted(inner), dict):
            value = inner
    return json_text.dump(value) if isinstance(value, dict) and value is not written else arguments
