"""Turns the parser's events into what both engines' servers send: reasoning, content and pieces of calls."""

from collections.abc import Iterable

from msgspec import Struct

from thinkroute.router.adapters.arguments import ArgumentGate
from thinkroute.schemas import (
    ContentChunk,
    Event,
    ReasoningChunk,
    ReasoningRetracted,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
)


class CallPiece(Struct):
    """More of one call's arguments. Only a call's first piece has its id and name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None
    broken: bool = False
    """The call has ended, and must not be run."""


class Delta(Struct):
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = []


class Deltas:
    """Gathers one stream's events. The engines give a call no status, so a bad one never reads as JSON."""

    def __init__(self) -> None:
        self._gate = ArgumentGate()
        self._unsent: ToolCallStart | None = None
        self._sent = 0

    def gather(self, events: Iterable[Event]) -> Delta:
        """One delta for all the events, with one piece for each call. For a whole output, it is the reply."""
        reasoning: list[str] = []
        content: list[str] = []
        calls: list[CallPiece] = []
        arguments: list[str] = []
        for event in events:
            if isinstance(event, ReasoningChunk):
                reasoning.append(event.text)
            elif isinstance(event, ContentChunk):
                content.append(event.text)
            elif isinstance(event, ToolCallDelta):
                arguments.append(self._gate.more(event.text))
            elif isinstance(event, ToolCallStart):
                self._gate, self._unsent = ArgumentGate(), event
            elif isinstance(event, ToolCall):
                calls += self._piece("".join(arguments) + self._gate.end(event.status), event.status != "ok")
                arguments.clear()
            elif isinstance(event, ReasoningRetracted):
                reasoning.clear()
        return Delta("".join(reasoning), "".join(content), calls + self._piece("".join(arguments), False))

    def _piece(self, arguments: str, broken: bool) -> list[CallPiece]:
        start = self._unsent
        if start is None:
            return [CallPiece(self._sent - 1, arguments, broken=broken)] if arguments or broken else []
        # Empty arguments look like a whole call, so a call opens with its first text.
        if not arguments:
            return []
        self._unsent, self._sent = None, self._sent + 1
        return [CallPiece(self._sent - 1, arguments, start.id, start.name, broken)]
