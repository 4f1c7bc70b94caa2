"""Gathers blocks and items into the whole turns that a chat template expects."""

from typing import Literal, TypeAlias

from msgspec import Struct

from thinkroute.router.adapters.carried import written_id
from thinkroute.schemas import Message, PastCall

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]


class _Turn(Struct):
    role: Role
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[PastCall] = []
    call_id: str | None = None


class History:
    """Neighbours of one role merge, since many templates insist that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self.call_ids: set[str] = set()
        self.answered = False
        """The model has had a turn, so an engine may have cached the prompt's head."""

    def text(self, role: Role, text: str) -> None:
        if text:
            self._turn(role).texts.append(text)
        elif role != "system":
            self._turn(role)

    def reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, id: str, name: str, arguments: str) -> None:
        self.call_ids.add(id)
        self._turn("assistant").calls.append(PastCall(id=written_id(id), name=name, arguments=arguments))

    def result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], call_id=written_id(call_id)))

    def messages(self) -> tuple[Message, ...]:
        return tuple(
            Message(
                role=turn.role,
                content=_resume(turn.texts) if turn.role == "assistant" else "\n\n".join(turn.texts),
                reasoning=_resume(turn.thoughts) or None,
                tool_calls=tuple(turn.calls),
                tool_call_id=turn.call_id,
            )
            for turn in self._turns
        )

    def _turn(self, role: Role) -> _Turn:
        self.answered |= role == "assistant"
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _resume(pieces: list[str]) -> str:
    # A part that the model resumed starts with the parser's own separator (rule 13).
    return "".join(
        piece if index == 0 or piece[0].isspace() else "\n" + piece for index, piece in enumerate(pieces)
    )
