"""The parser's public face: it drives the machine, and takes shortcuts past it where it can.

Most tokens are plain words in the middle of prose or of a value. The machine would only pass
them on, so whenever it comes to rest in such a run it says so (`Reader.waiting`), and `feed` then
passes plain tokens on itself. A shortcut decides nothing: what it isn't sure of goes to the machine.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, get_args

from thinkroute.actors.dialects import get_dialect
from thinkroute.actors.parser.blocks import BlockMachine
from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.lexicon import Run, lexicon_of
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.messages import MessageMachine
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.prompt import Opening, read_prompt
from thinkroute.actors.parser.reader import Reader, discard
from thinkroute.actors.parser.steps import Steps
from thinkroute.actors.parser.tools import Tools, read_tools
from thinkroute.actors.parser.vocabulary import Decoder, Vocabulary, vocabulary_of
from thinkroute.schemas import (
    ContentChunk,
    Dialect,
    Event,
    Finished,
    FinishReason,
    InvalidItem,
    InvalidOptions,
    Messages,
    MissingTokenizer,
    Options,
    ReasoningChunk,
    StreamClosed,
    Usage,
)

_REASONS = get_args(FinishReason)
_DEFAULTS = Options()
_MAX_HELD = 64  # whitespace that a shortcut holds; it rereads that, so the machine holds any more
_NO_IDS: dict[int, str] = {}

Chunk: TypeAlias = type[ReasoningChunk | ContentChunk]


class Parser:
    """Splits one model output into events, piece by piece. It does no I/O.

    Args:
        dialect: a dialect's name or alias, or a `Dialect`.
        prompt: the rendered prompt, as text or token ids. Only its last turn is read.
        tools: tool definitions, spelled as any of the three APIs spells them.
        tokenizer: a transformers tokenizer, needed only for ids.
        id: the stream's id. Call ids derive from it, so give each stream its own.

    Raises:
        UnknownDialect, InvalidTools, MissingTokenizer
    """

    __slots__ = (
        "_alert1",
        "_alert2",
        "_alert3",
        "_calls",
        "_chunk",
        "_decoder",
        "_direct",
        "_events",
        "_halves",
        "_held",
        "_keep",
        "_life",
        "_machine",
        "_max_held",
        "_plain_ids",
        "_prose",
        "_reader",
        "_run",
        "_tokenizer",
        "_value",
        "dialect",
    )

    def __init__(
        self,
        dialect: str | Dialect,
        *,
        prompt: str | Sequence[int] | None = None,
        tools: Tools | None = None,
        options: Options | None = None,
        tokenizer: Any = None,
        id: str = "",
    ) -> None:
        dialect = self.dialect = get_dialect(dialect)
        options = options or _DEFAULTS
        if not isinstance(options, Options):
            raise InvalidOptions(f"options must be an Options, not {type(options).__name__}.")
        self._tokenizer = tokenizer
        self._decoder: Decoder | None = None
        self._plain_ids = _NO_IDS
        self._events: list[Event] = []
        reader = self._reader = Reader(lexicon_of(dialect))
        parts = Parts(self._events, options, dialect.unclosed)
        self._calls = Calls(self._events, parts, dialect, read_tools(tools) if tools else {}, id)

        # The shortcuts' state. At most one of `_prose` and `_value` is set.
        self._prose = False
        self._value: Steps | None = None
        self._held = ""
        self._max_held = _MAX_HELD if parts.trim else 0
        self._run: Run
        self._alert1 = self._alert2 = self._alert3 = ""  # `Run.alerts`, which is slow to unpack
        self._halves: frozenset[str]
        self._chunk: Chunk | None
        self._keep: Callable[[str], None]
        self._direct: Chunk | None  # `_chunk`, unless the prose must also be kept

        if options.constrained:  # rule 6
            opening = Opening("content")
            dialect = Dialect(name=dialect.name, other_ends=dialect.ends)
        else:
            opening = read_prompt(dialect, "" if prompt is None else prompt, options, self._vocabulary)
        kind = MessageMachine if isinstance(dialect.calls, Messages) else BlockMachine
        self._machine = kind(dialect, reader, parts, self._calls)
        self._machine.prompt_size = len(opening.tail)
        self._life = self._machine.run(opening.start)  # each `next` reads all that has been pushed
        if opening.decoder:
            self._use(opening.decoder)
        reader.push(opening.tail, opening.mask)
        next(self._life)
        reader.compact()
        self._calls.forget_prompt()

    @property
    def phase(self) -> Phase:
        """What the model is writing now: `undecided`, `reasoning`, `content` or `call`."""
        return self._machine.phase

    def feed(self, text: str) -> Sequence[Event]:
        """Parse the next piece of text.

        Raises:
            StreamClosed: after `finish`.
        """
        try:
            text = self._held + text
        except TypeError:
            raise InvalidItem(
                f"feed() takes text, not {type(text).__name__}. For token ids, call feed_ids()."
            ) from None

        # From here on this runs for every token, so it is flat and calls no helper.
        if self._prose:
            if self._alert1 not in text and self._alert2 not in text and self._alert3 not in text:
                body = text.rstrip()
                if body is text and text and (chunk := self._direct) is not None:
                    self._held = ""
                    return (chunk(text=text),)
            elif text.lstrip() in self._halves:
                body = ""
            elif (found := self._run.search(text)) is None:
                body = text.rstrip()
            elif found[0] in self._halves:
                body = text[: found.start()].rstrip()
            else:
                return self._advance(text)
            held = text.removeprefix(body)
            if len(held) > self._max_held:
                return self._advance(text)
            self._held = held
            if not body:
                return ()
            if (chunk := self._direct) is None:
                self._keep(body)
                if (chunk := self._chunk) is None:
                    return ()
            return (chunk(text=body),)

        if (value := self._value) is None or (step := value[text]) is None:
            return self._advance(text)
        events, body, self._held = step
        if body:
            self._keep(body)
        return events

    def feed_ids(self, ids: Iterable[int]) -> Sequence[Event]:
        """Parse the next token ids. A marker that is one token counts only as that id.

        Raises:
            MissingTokenizer, InvalidItem, StreamClosed
        """
        # A `match` statement would cost more than all the rest.
        if type(ids) is list and len(ids) == 1:
            token = ids[0]
            if type(token) is int and (text := self._plain_ids.get(token)) is not None:
                return self.feed(text)
        decoder = self._decoder or self._use(Decoder(self._vocabulary()))
        text, mask = decoder.decode(ids)
        self._plain_ids = _NO_IDS if decoder.pending else decoder.vocabulary.plain
        self._reader.push(self._held)
        return self._advance(text, mask)

    def finish(
        self,
        reason: FinishReason = "stop",
        *,
        usage: Usage | None = None,
        error: str | None = None,
        stop_sequence: str | None = None,
    ) -> Sequence[Event]:
        """Flush all that is held. The last event is `Finished`, which carries the other arguments.

        Raises:
            InvalidOptions: the reason isn't one of the four.
            StreamClosed: when called again.
        """
        if reason not in _REASONS:
            raise InvalidOptions(f"The finish reason must be one of {', '.join(_REASONS)}; not {reason!r}.")
        reader = self._reader
        events = self._advance(self._held + (self._decoder.flush() if self._decoder else ""))
        if reader.drop_end_of_turn() and reason == "length":
            reason = "stop"
        reader.end(cut=reason != "stop")
        next(self._life, None)
        self._machine.parts.end(cut=reader.cut)
        self._prose, self._value = False, None
        finished = Finished(
            reason=reason,
            fragment=reader.fragment or None,
            usage=usage,
            error=error,
            stop_sequence=stop_sequence,
        )
        events = (*events, *self._events, finished)
        self._events.clear()
        return events

    def _advance(self, text: str, mask: str = "") -> Sequence[Event]:
        """Run the machine over `text`, then see whether it has come to rest where a shortcut will do."""
        reader = self._reader
        if reader.ended:
            raise StreamClosed("This parser has finished. Make a new Parser for each output.")
        reader.push(text, mask)
        next(self._life)
        reader.compact()
        self._held, self._prose, self._value, self._keep = "", False, None, discard
        if reader.waiting:
            self._open_shortcut(*reader.waiting)
        events = tuple(self._events)
        self._events.clear()
        return events

    def _open_shortcut(self, run: Run, sink: Callable[[str], None]) -> None:
        machine, calls = self._machine, self._calls
        if sink == machine.say:
            if (outlet := machine.parts.outlet()) and (shortcut := machine.shortcut()):
                self._chunk, kept = outlet
                self._keep = discard if kept is None else kept.append
                self._direct = self._chunk if kept is None else None
                self._run, self._halves = shortcut
                self._alert1, self._alert2, self._alert3 = self._run.alerts
                self._prose = True
        # The reader records a draft or a provisional call, so it must see all of it.
        elif calls.streaming:
            streamed = sink == calls.write
            self._keep = calls.call.pieces.append if streamed else sink
            self._value = calls.call.steps(run, streamed=streamed)

    def _vocabulary(self) -> Vocabulary:
        if self._tokenizer is None:
            raise MissingTokenizer(
                "This parser can't decode token ids because it has no tokenizer. "
                "Pass tokenizer= to Parser(), or give it text."
            )
        return vocabulary_of(self._tokenizer, self.dialect)

    def _use(self, decoder: Decoder) -> Decoder:
        self._decoder = decoder
        self._reader.counts = decoder.vocabulary.counts
        return decoder
