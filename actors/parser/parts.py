"""Turns reasoning and content into events, and decides on their whitespace (rules 13 and 14).

`Parts` owns the state of the two parts. Others read its public attributes, and change it only through its
methods. Reasoning goes out through a `ReasoningGate`.
"""

from thinkroute.actors.parser.lines import Lines
from thinkroute.actors.parser.reasoning import ReasoningGate
from thinkroute.schemas import ContentChunk, Event, Options, ReasoningChunk
from thinkroute.schemas.dialect import Part


class Parts:
    __slots__ = (
        "_events",
        "_lead",
        "_reasoning",
        "_space",
        "_written",
        "after_call",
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
        self.lines = Lines()
        self._events = events
        self._space: list[str] = []
        self._written: set[Part] = set()
        self._lead = ""
        unclosed_is_answer = (options.unclosed or unclosed) == "content"
        self._reasoning = ReasoningGate(events, options, unclosed_is_answer=unclosed_is_answer)

    @property
    def answered(self) -> bool:
        """Whether there is content or a call."""
        return self._reasoning.answered

    @property
    def reasoned(self) -> bool:
        return "reasoning" in self._written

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
            self._reasoning.unclosed_is_answer &= "reasoning" not in self._written
            self._reasoning.close_block()
        self.part, self.lines = part, Lines()

    def call(self) -> None:
        """A call begins."""
        self.marker("content")
        self.after_call = True
        self._reasoning.answer()

    def end(self, *, cut: bool) -> None:
        if cut or not self.trim:
            self._flush_space()
        self._reasoning.end(stopped_in_block=not cut and self.part == "reasoning")

    def _flush_space(self) -> None:
        if self._space:
            self._emit("".join(self._space))
            self._space.clear()

    def _emit(self, text: str) -> None:
        self._written.add(self.part)
        if self.part == "reasoning":
            return self._reasoning.add(text)
        if not self._reasoning.answered:
            self._reasoning.answer()
            text = self._lead + text
        self._events.append(ContentChunk(text=text))

    def outlet(self) -> tuple[type[ReasoningChunk | ContentChunk] | None, list[str] | None] | None:
        """For the fast path: the event class and buffer for plain text, or `None` if it needs `write`."""
        if self._space or self.part not in self._written:
            return None
        if self.part == "content":
            return ContentChunk, None
        gate = self._reasoning
        return ReasoningChunk if gate.streams else None, gate.kept if gate.keeps else None
