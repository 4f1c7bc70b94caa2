"""Gathers texts, images, reasoning, calls and results into the whole turns that a chat template expects.

Neighbours of one role merge, since many templates insist that roles alternate. Nothing here knows how an
API spells any of them.
"""

from collections import deque
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from thinkroute.router.adapters.round_trip import written_id
from thinkroute.schemas import Image, Message, PastCall

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]


class MessageDraft(Struct):
    """One message, while its pieces are still arriving."""

    role: Role
    call_id: str | None = None
    texts: list[str] = []
    length: int = 0
    images: list[Image] = []
    thoughts: list[str] = []
    foreign_thoughts: list[str] = []
    calls: list[PastCall] = []

    def message(self) -> Message:
        # A finished answer's reasoning is kept so that the engine's cache still matches, and no cache holds
        # another server's. The reasoning that led to a call still matters to the model.
        thoughts = self.thoughts or (self.foreign_thoughts if self.calls else None)
        return Message(
            role=self.role,
            content="".join(self.texts),
            reasoning="".join(thoughts) if thoughts else None,
            tool_calls=tuple(self.calls),
            tool_call_id=self.call_id,
            images=tuple(self.images),
        )

    def add(self, piece: str | Image, gap: str = "\n") -> None:
        """Append text, after `gap` if text came before it, or place an image at the text's end."""
        if not isinstance(piece, str):
            self.images.append(replace(piece, at=self.length))
        elif piece:
            if self.texts and self.role == "assistant":
                piece = _resumed(piece)
            elif self.texts:
                self.texts.append(gap)
                self.length += len(gap)
            self.texts.append(piece)
            self.length += len(piece)


class TurnBuilder:
    """The turns of one request, in the order of its history."""

    def __init__(self) -> None:
        self._turns: list[MessageDraft] = []
        self._open: MessageDraft | None = None
        self._unanswered: deque[str] = deque()
        self.call_ids: set[str] = set()
        self.answered = False
        """The model has had a turn, so an engine may have cached the prompt's head."""

    def next_message(self, *, merge: bool = True) -> None:
        """Mark where one of the client's messages begins."""
        # A model that can't see refuses images in the newest message only, so older ones must stay out of it.
        if not merge or (self._open and self._open.images):
            self._open = None

    def add(self, role: Role, piece: str | Image, gap: str = "\n\n") -> None:
        if piece or role != "system":
            self._turn(role).add(piece, gap)

    def reasoning(self, text: str, *, foreign: bool = False) -> None:
        """Add to the assistant's reasoning. It is `foreign` if our replies never put it there."""
        if text:
            turn = self._turn("assistant")
            thoughts = turn.foreign_thoughts if foreign else turn.thoughts
            thoughts.append(_resumed(text) if thoughts else text)

    def call(self, id: str | None, name: str, arguments: str) -> None:
        if id is None:
            id = f"call_unnamed_{len(self.call_ids)}"
        turn = self._turn("assistant")
        if not turn.calls:
            self._unanswered.clear()
        turn.calls.append(PastCall(id=written_id(id), name=name, arguments=arguments))
        self.call_ids.add(id)
        self._unanswered.append(id)

    def result(self, call_id: str | None) -> MessageDraft | None:
        """A new turn for a call's result.

        Results without an id answer the latest calls in order. If no call is left for one, this is `None`.
        """
        in_order = self._unanswered.popleft() if self._unanswered else None
        if (call_id := in_order if call_id is None else call_id) is None:
            return None
        self._open = None
        self._turns.append(turn := MessageDraft("tool", written_id(call_id)))
        return turn

    def messages(self) -> tuple[Message, ...]:
        return tuple([turn.message() for turn in self._turns])

    def _turn(self, role: Role) -> MessageDraft:
        if self._open is None or self._open.role != role:
            self._open = MessageDraft(role)
            self._turns.append(self._open)
            self.answered |= role == "assistant"
        return self._open


def _resumed(text: str) -> str:
    """A model's later piece of text. Where the parser split the two, it starts with its own separator."""
    return text if text[0].isspace() else "\n" + text
