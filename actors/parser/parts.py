"""Turns reasoning and content into events, and decides on whitespace, buffering and retraction.

These are rules 10 to 14. `Parts` owns the state of the two parts. Others read its public attributes, and
change it only through its methods.
"""

from thinkroute.actors.parser.lines import Lines
from thinkroute.schemas import ContentChunk, Event, Options, ReasoningChunk, ReasoningRetracted
from thinkroute.schemas.dialect import Part


class Parts:
    __slots__ = (
        "_events",
        "_lead",
        "_options",
        "_sent",
        "_space",
        "_streams_thoughts",
        "_thoughts",
        "_unclosed_is_answer",
        "_written",
        "after_call",
        "answered",
        "content_begun",
        "lines",
        "part",
        "running",
        "trim",
    )

    def __init__(self, events: list[Event], options: Options, unclosed: Part) -> None:
        self.part: Part = "content"
        self.running = False
        """The part has had text since the last marker."""
        self.content_begun = False
        self.trim = options.whitespace == "trim"
        self.after_call = False
        """No text has come since the last call."""
        self.answered = False
        """There is content or a call."""
        self.lines = Lines()
        self._events = events
        self._options = options
        self._space: list[str] = []
        self._written: set[Part] = set()
        self._lead = ""
        self._unclosed_is_answer = (options.unclosed or unclosed) == "content"
        self._thoughts: list[str] = []  # reasoning that is buffered, or may yet turn out to be the answer
        self._streams_thoughts = options.stream_reasoning and options.include_reasoning
        self._sent = False

    def prefill(self, text: str) -> None:
        """Take note of text that the prompt wrote. The output continues it (rule 4)."""
        self.lines.see(text)
        if not text.isspace():
            self._begin()

    def lead_with(self, text: str) -> None:
        """Put this text before the first content, if any comes."""
        self._lead = text

    def write(self, text: str) -> None:
        self.lines.see(text)
        if not self.running:
            if text.isspace():
                if not self.trim:
                    self._space.append(text)  # framing, if a think marker or another call follows
                return
            self._begin()
            if self.trim:
                text = "\n" * (self.part in self._written) + text.lstrip()
        body = text.rstrip() if self.trim else text
        if body:
            self._emit("".join(self._space) + body)
            self._space.clear()
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def _begin(self) -> None:
        self.running, self.after_call = True, False
        self.content_begun |= self.part == "content"

    def marker(self, part: Part, *, framed: bool = False) -> None:
        """A marker came, and `part` follows it. `framed`: whitespace before it is framing in any case."""
        if self.trim or framed or self.after_call:
            self._space.clear()
        if self._space:
            self._flush_space()
        self.running = False
        if part == self.part:
            self.lines.see("\n")
            return
        if self.part == "reasoning":
            self._unclosed_is_answer &= "reasoning" not in self._written
            self._release()
        self.part, self.lines = part, Lines()

    def call(self) -> None:
        """A call begins."""
        self.marker("content")
        self.after_call = True
        self._answer()

    def end(self, *, cut: bool) -> None:
        if cut or not self.trim:
            self._flush_space()
        never_closed = self._unclosed_is_answer and not cut and self.part == "reasoning"
        if self._thoughts and not self.answered and (never_closed or self._options.force_nonempty_content):
            if self._sent:
                self._events.append(ReasoningRetracted())
            self._events.append(ContentChunk(text="".join(self._thoughts)))
        else:
            self._answer()

    def _flush_space(self) -> None:
        if self._space:
            self._emit("".join(self._space))
            self._space.clear()

    def _emit(self, text: str) -> None:
        self._written.add(self.part)
        if self.part == "content":
            if not self.answered:
                self._answer()
                text = self._lead + text
            self._events.append(ContentChunk(text=text))
            return
        if self._keeps_thoughts:
            self._thoughts.append(text)
        if self._streams_thoughts:
            self._sent = True
            self._events.append(ReasoningChunk(text=text))

    def _answer(self) -> None:
        self.answered = True
        self._release()

    def _release(self) -> None:
        """A think block has ended: emit it if it was buffered, unless it may yet be the answer (rule 12)."""
        options = self._options
        if self._thoughts and (self.answered or not options.force_nonempty_content):
            if options.include_reasoning and not options.stream_reasoning:
                self._events.append(ReasoningChunk(text="".join(self._thoughts)))
            self._thoughts.clear()

    @property
    def _keeps_thoughts(self) -> bool:
        options = self._options
        may_be_answer = not self.answered and (self._unclosed_is_answer or options.force_nonempty_content)
        return may_be_answer or (options.include_reasoning and not options.stream_reasoning)

    def outlet(self) -> tuple[type[ReasoningChunk | ContentChunk] | None, list[str] | None] | None:
        """For the fast path: the event class and buffer for plain text, or `None` if it needs `write`."""
        if self._space or self.part not in self._written:
            return None
        if self.part == "content":
            return ContentChunk, None
        return (
            ReasoningChunk if self._streams_thoughts else None,
            self._thoughts if self._keeps_thoughts else None,
        )
