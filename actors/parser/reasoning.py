"""Rules 11 and 12: when reasoning is emitted, and when it turns out to be the answer.

The parser uses this for the reasoning that it reads, and a policy uses it for reasoning that an upstream
has split already. So the options mean the same for both.
"""

from thinkroute.schemas import ContentChunk, Event, Options, ReasoningChunk, ReasoningRetracted


class ReasoningGate:
    """Takes a turn's reasoning, and appends to `events` what the options let out."""

    __slots__ = (
        "_events",
        "_forces_content",
        "_holds",
        "_sent",
        "answered",
        "kept",
        "streams",
        "unclosed_is_answer",
    )

    def __init__(self, events: list[Event], options: Options, *, unclosed_is_answer: bool = False) -> None:
        self.answered = False
        """There is content or a call."""
        self.unclosed_is_answer = unclosed_is_answer
        """Rule 10: a think block that is still open when the turn stops is the answer."""
        self.streams = options.include_reasoning and options.stream_reasoning
        self.kept: list[str] = []
        """Reasoning that is held until its block ends, or that may yet turn out to be the answer."""
        self._events = events
        self._holds = options.include_reasoning and not options.stream_reasoning
        self._forces_content = options.force_nonempty_content
        self._sent = False

    @property
    def may_be_answer(self) -> bool:
        """Whether more reasoning may yet turn out to be the answer."""
        return not self.answered and (self.unclosed_is_answer or self._forces_content)

    @property
    def keeps(self) -> bool:
        """Whether more reasoning must go into `kept`."""
        return self._holds or self.may_be_answer

    def add(self, text: str) -> None:
        if self.keeps:
            self.kept.append(text)
        if self.streams:
            self._sent = True
            self._events.append(ReasoningChunk(text=text))

    def close_block(self) -> None:
        """A think block has ended. If it was held, it goes out now, unless it may yet be the answer."""
        if self.kept and (self.answered or not self._forces_content):
            self._release()

    def _release(self) -> None:
        if self.kept and self._holds:
            self._events.append(ReasoningChunk(text="".join(self.kept)))
        self.kept.clear()

    def answer(self) -> None:
        """Content or a call is about to be emitted."""
        self.answered = True
        self.close_block()

    def retract(self) -> None:
        """The reasoning so far is about to be emitted as content."""
        self.kept.clear()
        if self._sent:
            self._events.append(ReasoningRetracted())

    def end(self, *, stopped_in_block: bool = False) -> None:
        """The turn has ended."""
        is_answer = self._forces_content or (stopped_in_block and self.unclosed_is_answer)
        if self.kept and is_answer and not self.answered:
            text = "".join(self.kept)
            self.retract()
            self._events.append(ContentChunk(text=text))
            self.answered = True
        else:
            self._release()
