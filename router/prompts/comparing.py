"""Decides whether a turn's sampled ids may stand for its rendering: the parser must read the same in both."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from thinkroute.actors import Parser, fold
from thinkroute.router.prompts.conversation import split_reasoning
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.router.prompts.memory import CallMeanings, SampledTurn, Spliced
from thinkroute.schemas import Dialect, Message, Request, ToolCall, Turn
from thinkroute.schemas.request import declared_tools


class Rendering(NamedTuple):
    """A turn as the template wrote it, between its opener and the token that ends it."""

    text: str
    end: str
    has_content: bool


class Comparer:
    """One model's. `stop_ids` are the tokens that end a turn. Threads can share it."""

    def __init__(self, tokenizer: Any, dialect: Dialect, encoder: Encoder, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._encoder = encoder
        self._stop_ids = stop_ids
        self._controls = {id: token for token, id in encoder.controls.items()}

    def reasoning_of(self, turn: SampledTurn, message: Message, request: Request) -> str | None:
        """A turn's reasoning, even where its stream published none."""
        if turn.reply and turn.reasoning is None and not turn.options.include_reasoning:
            parser = self._parser_maker(turn, message, request)(prompt=turn.prompt)
            turn.reasoning = _read(parser, turn.reply).reasoning or ""
        return turn.reasoning or None

    def substitute(
        self, turn: SampledTurn, rendering: Rendering, message: Message, request: Request
    ) -> Spliced | None:
        """What takes the place of a turn's `rendering`. An agent asks again with each request."""
        digest = hash((rendering, request.return_token_ids))
        if (verdict := turn.verdict) is None or verdict[0] != digest:
            ids = self._ids_for(turn, rendering, message, request)
            spliced = Spliced(f"{self._encoder.marks.token}\0{hash(ids)}", ids) if ids else None
            verdict = turn.verdict = digest, spliced
        return verdict[1]

    def _ids_for(
        self, turn: SampledTurn, rendering: Rendering, message: Message, request: Request
    ) -> tuple[int, ...] | None:
        """The turn's ids, from its head to before its rendering's end. `None` if the template's must stay."""
        reply, is_exact = turn.reply, request.return_token_ids
        assert reply
        reasoning, content = split_reasoning(self._dialect, message)
        stop = reply[-1] if reply[-1] in self._stop_ids else None
        marks, new_parser = self._encoder.marks, self._parser_maker(turn, message, request)
        opener, rendered = marks.strip(turn.head.opener), self._encoder.encode_marked(rendering.text)
        written = _read(new_parser(prompt=opener), rendered)
        if _words(written.reasoning) != _words(reasoning):
            return None
        if not _answers(written, content if rendering.has_content else "", message):
            return None

        # A limit on calls ends a reply before the markers that close them, so the template supplies those.
        closing: Sequence[int] = ()
        if stop is None and _after_calls(new_parser(prompt=turn.prompt), reply) == ():
            closing = _after_calls(new_parser(prompt=opener), rendered) or ()
            closing = closing if self._encoder.decode(list(closing)).strip() else ()
        reply = (*reply, *closing) if stop is None else reply[:-1]
        sampled = _read(new_parser(prompt=turn.prompt), reply)
        if _words(sampled.reasoning) != _words(reasoning):
            return None
        if not (is_exact or self._is_clean(sampled, reply, content, message, request)):
            return None
        # A template may end the turn with another token, which may also begin the next message.
        if is_exact and stop is not None and self._controls.get(stop) != marks.strip(rendering.end):
            return (*turn.prompt, *reply, stop)
        return (*turn.prompt, *reply)

    def _parser_maker(self, turn: SampledTurn, message: Message, request: Request) -> Callable[..., Parser]:
        """It takes the `prompt` that a reading of this turn follows."""
        # A think block that was left open is a slip, so it must not read as an answer here.
        options = replace(turn.options, include_reasoning=True, constrained=False, tokens=False)
        if not request.return_token_ids:
            options = replace(options, unclosed="reasoning", force_nonempty_content=False)
        called = {call.name for call in message.tool_calls}
        # An agent has dozens of tools. The parser needs only these or, to read calls at all, any one.
        tools = [tool for tool in request.tools if tool.name in called] or list(declared_tools(request)[:1])
        tools = [replace(tool, strict=False) for tool in tools]
        return partial(Parser, self._dialect, tools=tools, options=options, tokenizer=self._tokenizer)

    def _is_clean(
        self, sampled: Turn, ids: Sequence[int], content: str, message: Message, request: Request
    ) -> bool:
        """Whether the ids say just what the client was sent, with no slip."""
        calls = sampled.tool_calls
        if not _answers(sampled, content, message):
            return False
        if any(call.status != "ok" or call.repaired for call in calls):
            return False
        meaning = CallMeanings(request.tools).of
        if list(map(meaning, calls)) != list(map(meaning, message.tool_calls)):
            return False
        # A client can talk a model into writing a control token in its text. The template makes that text.
        said = "\n".join([sampled.reasoning or "", content, *(call.arguments for call in calls)])
        quoted = [id for id in self._controls.keys() & ids if self._controls[id] in said]
        text = self._encoder.decode(list(ids)) if quoted else ""
        spelled = {id: text.count(self._controls[id]) - ids.count(id) for id in quoted}
        return all(said.count(self._controls[id]) <= count for id, count in spelled.items())


def _read(parser: Parser, ids: Sequence[int]) -> Turn:
    return fold([*parser.feed_ids(ids), *parser.finish()])


def _after_calls(parser: Parser, ids: tuple[int, ...]) -> tuple[int, ...] | None:
    """The ids that follow the one at which the last call ends. `None` if none ends before the turn does."""
    end = None
    for count, id in enumerate(ids, 1):
        if any(type(event) is ToolCall for event in parser.feed_ids([id])):
            end = count
    return None if end is None else ids[end:]


def _answers(turn: Turn, content: str, message: Message) -> bool:
    """Whether a turn has this content, and calls to the message's tools."""
    if [call.name for call in turn.tool_calls] != [call.name for call in message.tool_calls]:
        return False
    return _words(turn.content) == _words(content)


def _words(text: str | None) -> str:
    return "".join((text or "").split())
