"""Remembers the turns that a model has sampled, and knows them again in a later request's messages.

A turn is known by the messages before it, and by all that a client was sent of it. One with calls is known
without its reasoning too. Turns live in the token cache, so they are one caller's, and in this process only.
That is why Python's own `hash` can name them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from sys import getsizeof
from typing import NamedTuple

import msgspec

from thinkroute.router.prompts.cache import PromptCache
from thinkroute.router.prompts.conversation import split_reasoning
from thinkroute.schemas import Dialect, Message, Options, PastCall, Request, Tool, ToolCall, Turn

# An id is an object of its own, to which two tuples may point.
_ID_BYTES = 48
_TURN_BYTES = 1024


class Head(NamedTuple):
    """Where an assistant's turn begins in a prompt's text: at a cut just before the template's opener."""

    start: int
    before: int
    """A checksum of the text before `start`."""
    opener: str
    """The text from `start` to the end of the opener."""


class Spliced(NamedTuple):
    """What stands in a prompt for a turn: a piece of text that no client can write, and the ids of it."""

    text: str
    ids: tuple[int, ...]


@dataclass(slots=True)
class SampledTurn:
    head: Head
    prompt: tuple[int, ...]
    """The prompt's ids from the head on."""
    reply: tuple[int, ...] | None
    """`None` if the engine gave text. Encoded again, that could turn a client's words into control tokens."""
    reasoning: str | None
    options: Options
    is_sound: bool
    """It stopped by itself or at its limit of calls, and no call was bad or repaired."""
    verdict: tuple[int, Spliced | None] | None = None
    """A digest of how the template last rendered it, and what may take the place of that."""

    def may_stay(self, request: Request) -> bool:
        """Whether its ids could stand in this request's prompt. A model mustn't learn from its own slips."""
        return bool(self.reply) and (self.is_sound or request.return_token_ids)


class TurnMemory:
    """One caller's turns. `tools` are those of its request."""

    def __init__(self, dialect: Dialect, cache: PromptCache, tools: Sequence[Tool]) -> None:
        self._meanings = CallMeanings(tools)
        self._dialect = dialect
        self._cache = cache

    def recall(self, messages: Sequence[Message]) -> tuple[dict[int, SampledTurn], int]:
        """The turns that are among these messages, by index, and a digest of all the messages."""
        history, keys = 0, {}
        for index, message in enumerate(messages):
            if message.role != "assistant":
                history = hash((history, message.role, message.content, message.tool_call_id))
                continue
            reasoning, content = split_reasoning(self._dialect, message)
            # Clients keep earlier reasoning for a while and then drop it, so it is no part of the history.
            history = self._after(history, content, message.tool_calls)
            keys[index] = _key(history, reasoning)
        known = self._cache.get(keys.values())
        return {index: known[key] for index, key in keys.items() if key in known}, history

    def keep(self, history: int, published: Turn, turn: SampledTurn) -> None:
        """Remember a turn. `history` is the digest of the messages that it answers."""
        ids = len(turn.prompt) + len(turn.reply or ())
        size = _TURN_BYTES + _ID_BYTES * ids + getsizeof(turn.reasoning) + getsizeof(turn.head.opener)
        for content, calls in _as_returned(published):
            after = self._after(history, content, calls)
            for reasoning in {published.reasoning, None if calls else published.reasoning}:
                self._cache.put(_key(after, reasoning), turn, size)

    def _after(self, history: int, content: str, calls: Sequence[PastCall]) -> int:
        meaning = self._meanings.of
        return hash((history, content.strip(), *[(call.id, call.name, meaning(call)) for call in calls]))


def _as_returned(turn: Turn) -> Iterator[tuple[str, list[PastCall]]]:
    """The contents and calls in which a client may send a turn back."""

    def past(call: ToolCall) -> PastCall:
        return PastCall(id=call.id, name=call.name, arguments=call.arguments if call.status == "ok" else "")

    yield turn.content or "", list(map(past, turn.tool_calls))
    if any(call.status != "ok" for call in turn.tool_calls):
        # An API that has no way to show a bad call gives it as text or, if it was cut, not at all.
        texts = [turn.content, *(call.arguments for call in turn.tool_calls if call.status == "malformed")]
        yield "\n".join(filter(None, texts)), [past(call) for call in turn.tool_calls if call.status == "ok"]


def _key(history: int, reasoning: str | None) -> int:
    return hash((history, (reasoning or "").strip()))


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


_decode = msgspec.json.Decoder(dict, float_hook=_number).decode
_encode = msgspec.json.Encoder(order="sorted").encode


class CallMeanings:
    """Tells calls apart by what they mean. Clients write their JSON anew, and some fill in defaults."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._defaults = {tool.name: _defaults_of(tool) for tool in tools}

    def of(self, call: PastCall | ToolCall) -> bytes:
        """A call's arguments in one spelling. Broken ones count as none."""
        try:
            given = _decode(call.arguments)
            defaults = self._defaults.get(call.name, {})
            for key in given.keys() & defaults.keys() if defaults else ():
                value, default = given[key], defaults[key]
                # To Python, `False` and 0 are equal.
                if value == default and (type(value) is bool) == (type(default) is bool):
                    del given[key]
            return _encode(given)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return b"{}"


def _defaults_of(tool: Tool) -> dict[str, object]:
    properties = tool.parameters.get("properties")
    schemas = properties.items() if isinstance(properties, dict) else ()
    return {key: one["default"] for key, one in schemas if isinstance(one, dict) and "default" in one}
