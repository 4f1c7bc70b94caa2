"""Puts the ids that a model sampled in the place of the template's rendering of the same turn.

The template renders the whole conversation as usual, and so decides what is kept. A turn's ids replace its
text only if the prompt is the same up to there, and the parser reads the same turn in both. So nothing here
knows a family, and whatever doesn't fit is left as the template wrote it.
"""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple
from zlib import crc32

from msgspec.structs import replace

from thinkroute.router.prompts.comparing import Comparer, Rendering
from thinkroute.router.prompts.conversation import split_reasoning
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.router.prompts.fallbacks import Fallback
from thinkroute.router.prompts.memory import Head, SampledTurn
from thinkroute.router.prompts.template import MarkedText
from thinkroute.schemas import Dialect, Message, Messages, Request

_LONGEST_OPENING = 1024  # characters that a template writes for the model, with their marks


class SplicedText(NamedTuple):
    text: str
    fallbacks: tuple[Fallback, ...]
    pieces: dict[str, tuple[int, ...]]
    """The ids of the turns that are in it, by the text that stands for each."""
    exact: set[int]
    """The indexes of their messages."""
    head: Head
    """That of the turn to come."""


class Splicer:
    """One model's. `stop_ids` are the tokens that end a turn. Threads can share it."""

    def __init__(self, tokenizer: Any, dialect: Dialect, encoder: Encoder, stop_ids: frozenset[int]) -> None:
        self._dialect = dialect
        self._encoder = encoder
        self._comparer = Comparer(tokenizer, dialect, encoder, stop_ids)
        self._opener = self._marked(dialect.turn.open.rstrip())
        self._openers = list(filter(None, (self._opener, self._marked(dialect.result_end))))
        ends = [re.escape(self._marked(token)) for token, id in encoder.controls.items() if id in stop_ids]
        if isinstance(dialect.calls, Messages) and dialect.calls.close[0] in encoder.controls:
            # In a history, the last message of a turn may close as if another followed.
            follower = "|".join([re.escape(self._opener), *ends])
            ends.append(rf"{re.escape(self._marked(dialect.calls.close[0]))}(?!\s*(?:{follower}))")
        self._find_end = re.compile("|".join(sorted(ends, key=len, reverse=True)) or "(?!)").search

    def _marked(self, text: str) -> str:
        return self._encoder.marks.settle(self._encoder.marks.mark(text))

    def render(
        self,
        render: Callable[[Sequence[Message]], MarkedText],
        messages: Sequence[Message],
        turns: Mapping[int, SampledTurn],
        request: Request,
        *,
        moves_preambles: bool,
    ) -> SplicedText:
        """The prompt for these messages, of which `turns` are ours, by index.

        With `moves_preambles`, the text before a call isn't rendered where the model wrote it. The sampled
        ids hold that text, so it is left out for the template. Should they not fit, it is put back.
        """
        messages, bare = list(messages), {}
        for index, turn in turns.items():
            if (message := messages[index]).tool_calls and (moves_preambles or not message.reasoning):
                reasoning, content = split_reasoning(self._dialect, message)
                reasoning = reasoning or self._comparer.reasoning_of(turn, message, request)
                messages[index] = replace(message, reasoning=reasoning, content=content)
                if content and moves_preambles and turn.may_stay(request):
                    bare[index] = replace(message, reasoning=reasoning, content="")
        while True:
            marked = render([bare.get(index, message) for index, message in enumerate(messages)])
            spliced = self._splice(marked, messages, turns, bare.keys(), request)
            if not (failed := bare.keys() - spliced.exact):
                return spliced
            # One failure moves all later turns. Those of the current tool loop get a second chance.
            last_user = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
            for index in [index for index in failed if index < last_user] or failed:
                del bare[index]

    def _splice(
        self,
        marked: MarkedText,
        messages: Sequence[Message],
        turns: Mapping[int, SampledTurn],
        bare: Set[int],
        request: Request,
    ) -> SplicedText:
        """The rendered `messages`, with each of `turns` in the place of its message where it can be.

        The messages in `bare` were rendered without their content.
        """
        text = self._encoder.marks.settle(marked.text)
        parts: list[str] = []
        pieces: dict[str, tuple[int, ...]] = {}
        exact: set[int] = set()
        # How much of `text` is in `parts`, how long they are, and the checksum of all that.
        done = size = checksum = 0
        for index, turn in turns.items():
            head = turn.head
            start = done + head.start - size
            if not turn.may_stay(request) or not done <= start < len(text):
                continue
            if (body := self._body(text, start, head)) is None:
                continue
            parts.append(text[done:start])
            done, size, checksum = start, head.start, _checksum(parts[-1], checksum)
            if checksum != head.before or not (end := self._find_end(text, body)):
                continue
            # After a tool's result, a template may write an opener that it didn't give the model.
            written = text[body : end.start()].removeprefix(self._opener)
            rendering = Rendering(written, end[0], has_content=index not in bare)
            if spliced := self._comparer.substitute(turn, rendering, messages[index], request):
                exact.add(index)
                parts.append(spliced.text)
                pieces[spliced.text] = spliced.ids
                done, size, checksum = (
                    end.start(),
                    size + len(spliced.text),
                    _checksum(spliced.text, checksum),
                )
        parts.append(text[done:])
        text = "".join(parts)
        start, body = self._open_turn(text, size)
        head = Head(start, _checksum(text[size:start], checksum), text[start:body])
        return SplicedText(text, marked.fallbacks, pieces, exact, head)

    def _open_turn(self, text: str, after: int) -> tuple[int, int]:
        """Where the head of the turn that a prompt leaves open begins and ends. It comes `after` a cut."""
        start = end = len(text)
        least = max(after, start - _LONGEST_OPENING)
        while found := [one for one in self._openers if one in text[least:start]]:
            at, opener = max((text.rfind(one, least, start), one) for one in found)
            if self._find_end(text, at + len(opener)):  # That one opened an earlier turn.
                break
            start, end = at, at + len(opener)
            # In a turn made of messages, the template may have written a first one, such as an empty thought.
            if not isinstance(self._dialect.calls, Messages):
                break
        # The control tokens that close the last message count too. Templates space them otherwise later.
        encoder, start = self._encoder, self._encoder.last_cut(text, start)
        while start > least:
            earlier = encoder.last_cut(text, start - 1)
            if text[earlier:start].removeprefix(encoder.marks.token).rstrip() not in encoder.controls:
                break
            start = earlier
        return max(start, after), end

    def _body(self, text: str, start: int, head: Head) -> int | None:
        """Where a turn's own text begins, if its head stands at `start`, in any spacing."""
        if text.startswith(head.opener, start):
            return start + len(head.opener)
        mark = self._encoder.marks.token
        if len(head.opener) > _LONGEST_OPENING or not text.startswith(mark, start):
            return None
        words = map(re.escape, head.opener.replace(mark, f" {mark}").split())
        if found := re.compile(r"\s*".join(words)).match(text, start):
            return found.end()
        # After a tool's result, a template may leave out the opener that it gave the model.
        return start if head.opener == self._opener else None


def _checksum(text: str, so_far: int) -> int:
    """The messages are known to be the same, so this need only notice a template that moves things."""
    return crc32(text.encode(errors="replace"), so_far)
