"""The parser's public face. It checks its input, builds the machine for the dialect, and drives it."""

from collections.abc import Iterable, Sequence
from typing import Any, get_args

from thinkroute.actors.dialects import get_dialect
from thinkroute.actors.parser.blocks import BlockMachine
from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.fastpath import FastPath
from thinkroute.actors.parser.lexicon import lexicon_of
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.messages import MessageMachine
from thinkroute.actors.parser.parts import Parts
from thinkroute.actors.parser.prompt import Opening, read_prompt
from thinkroute.actors.parser.reader import Reader
from thinkroute.actors.parser.spans import TracedParts
from thinkroute.actors.parser.tools import Tools, read_tools
from thinkroute.actors.parser.vocabulary import Decoder, Vocabulary, vocabulary_of
from thinkroute.schemas import (
    Dialect,
    Event,
    Finished,
    FinishReason,
    InvalidOptions,
    Messages,
    MissingTokenizer,
    Options,
    StreamClosed,
    Usage,
)

_REASONS = get_args(FinishReason)
_DEFAULTS = Options()
_NO_TOOLS = read_tools(())
_NO_IDS: dict[int, str] = {}


class Parser(FastPath):
    """Splits one model output into events, piece by piece. It does no I/O.

    Args:
        dialect: a dialect's name or alias, or a `Dialect`.
        prompt: the rendered prompt, as text or token ids. Only its last turn is read.
        tools: tool definitions, as `Tool`s or as any of the three APIs spells them. A call that breaks a
            `strict` tool's schema is `malformed`.
        tokenizer: a transformers tokenizer, needed only for ids.
        id: the stream's id. Call ids derive from it, so give each stream its own.

    Raises:
        UnknownDialect, InvalidTools, MissingTokenizer
    """

    __slots__ = (
        "_decoder",
        "_events",
        "_life",
        "_machine",
        "_plain_ids",
        "_reader",
        "_tokenizer",
        "dialect",
        "validators",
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
        super().__init__()
        dialect = self.dialect = get_dialect(dialect)
        options = options or _DEFAULTS
        if not isinstance(options, Options):
            raise InvalidOptions(f"options must be an Options, not {type(options).__name__}.")
        self._tokenizer = tokenizer
        self._decoder: Decoder | None = None
        self._plain_ids = _NO_IDS
        self._events: list[Event] = []
        reader = self._reader = Reader(lexicon_of(dialect))
        parts = (
            TracedParts(self._events, options, dialect, reader)
            if options.tokens
            else Parts(self._events, options, dialect.unclosed)
        )
        declared = read_tools(tools) if tools else _NO_TOOLS
        self.validators = declared.validators
        calls = Calls(self._events, parts, dialect, declared, id, repairs=options.repairs)

        if options.constrained:  # rule 6
            opening = Opening("content")
            dialect = Dialect(name=dialect.name, other_ends=dialect.ends)
        else:
            opening = read_prompt(dialect, "" if prompt is None else prompt, options, self.vocabulary)
        kind = MessageMachine if type(dialect.calls) is Messages else BlockMachine
        self._machine = kind(dialect, reader, parts, calls, len(opening.tail))
        self._life = self._machine.run(opening.start)  # each `next` reads all that has been pushed
        if opening.decoder:
            self._use(opening.decoder)
        if opening.tail:
            calls.begin_prompt()
            reader.push(opening.tail, opening.mask)
        next(self._life)
        if opening.tail:
            calls.forget_prompt()

    @property
    def phase(self) -> Phase:
        """What the model is writing now: `undecided`, `reasoning`, `content` or `call`."""
        return self._machine.phase

    @property
    def has_reasoned(self) -> bool:
        """Whether there has been any reasoning, even if the options leave it out."""
        return self._machine.parts.reasoned

    @property
    def has_answered(self) -> bool:
        """Whether there has been content or a call."""
        return self._machine.parts.answered

    @property
    def trace(self) -> TracedParts | None:
        """With `Options.tokens`, what became of the input. This and the next two serve a stream's ledger."""
        return self._machine.trace

    @property
    def received(self) -> int:
        """How many characters have come, as `trace` counts them."""
        return self._reader.size + len(self._held)

    @property
    def in_character(self) -> bool:
        """The last id has begun a character and not ended it."""
        return self._decoder is not None and self._decoder.pending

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
        decoder = self._decoder or self._use(Decoder(self.vocabulary()))
        text, mask = decoder.decode(ids)
        self._plain_ids = _NO_IDS if decoder.pending else decoder.vocabulary.plain
        self._reader.push(self._close())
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
        rest = self._close() + (self._decoder.flush() if self._decoder else "")
        events = self._advance(rest) if rest or reader.ended else ()
        self._close()
        if reader.drop_end_of_turn() and reason == "length":
            reason = "stop"
        reader.end(cut=reason != "stop")
        next(self._life, None)
        self._machine.parts.end(cut=reason != "stop")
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
        reader = self._reader
        if reader.ended:
            raise StreamClosed("This parser has finished. Make a new Parser for each output.")
        self._held = ""  # What was held is at the start of `text`.
        if self._is_open:
            self._close()
        reader.push(text, mask)
        next(self._life)
        self._halves = reader.halves
        # Text that takes the fast path has no offsets, which a trace needs.
        if (waiting := reader.waiting) and self._machine.trace is None:
            self._open(self._machine, waiting[0], waiting[1])
        if not (emitted := self._events):
            return ()
        events = tuple(emitted)
        emitted.clear()
        return events

    def vocabulary(self) -> Vocabulary:
        """What the tokenizer's ids stand for. Raises `MissingTokenizer`."""
        if self._tokenizer is None:
            raise MissingTokenizer(
                "This parser can't decode token ids because it has no tokenizer. "
                "Pass tokenizer= to Parser(), or give it text."
            )
        return vocabulary_of(self._tokenizer, self.dialect)

    def _use(self, decoder: Decoder) -> Decoder:
        self._decoder = decoder
        self._reader.use_masks(decoder.vocabulary.counts)
        return decoder
