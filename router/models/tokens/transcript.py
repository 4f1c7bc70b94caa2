"""The tokens of one reply so far, from which the prompt of a further job is made. It parses nothing."""

from itertools import groupby
from typing import Any, cast

from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.writing import close_reasoning
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.schemas import Dialect, Ids, Item, Text

# No closing marker or character is spelled in more tokens than this.
_TAIL_TOKENS = 96


class Transcript:
    """Holds ids, or text where the engine gives no ids. `phase` is the one in which the prompt ends."""

    def __init__(self, dialect: Dialect, encoder: Encoder, phase: Phase) -> None:
        self.spent = 0
        """The tokens that count against the reply's limit, including those that were rewound."""
        self.rewound_phase = phase
        """The phase that the model is in after `rewind`."""
        self._dialect = dialect
        self._encoder = encoder
        self._tokens: list[int | str] = []
        self._mark = 0
        self._has_text = False
        self._chunks: list[str] = []  # of text, since the last `recount`

    def add(self, item: Item) -> None:
        """Note the ids or text that the engine, or steering, has written."""
        if isinstance(item, list):
            self._tokens += item
            self.spent += len(item)
        elif isinstance(item, Ids):
            self.add(list(item.ids))
        elif isinstance(item, str):
            self._tokens.append(item)
            self._chunks.append(item)
            self.spent += 1
            self._has_text = True
        elif isinstance(item, Text):
            self._tokens.append(item.text)
            self.spent += item.tokens
            self._has_text = True

    def recount(self) -> int:
        """Count the latest text by its tokens, and return how many that adds. Blocks.

        A chunk of text counts as one token when it comes, but may hold several.
        """
        chunks, self._chunks = self._chunks, []
        missed = max(0, len(self._encoder.encode("".join(chunks))) - len(chunks)) if chunks else 0
        self.spent += missed
        return missed

    def mark(self) -> None:
        """Note that a rewind keeps all up to here, since the model is still reasoning or has been heard."""
        self._mark, self.rewound_phase = len(self._tokens), "reasoning"

    def rewind(self, least: int) -> int:
        """Forget all that came after the last mark, and whatever had begun to close its part.

        At least `least` tokens stay. Returns how many do.
        """
        del self._tokens[max(self._mark, least) :]
        tail = self._tail()
        kept = len(tail.removesuffix(self._begun_closer(tail)).rstrip())
        # A token such as ".\n" stays, as it ends the thought too.
        while len(self._tokens) > least and len(tail) > kept:
            piece = self._text(self._tokens[-1:])
            if piece.strip() and len(tail.rstrip()) <= kept:
                break
            self._tokens.pop()
            tail = tail[: len(tail) - len(piece)]
        self._mark = len(self._tokens)
        return self._mark

    @property
    def at_boundary(self) -> bool:
        """Whether text could be added here without splitting a character or a closing marker."""
        tail = self._tail()
        return not (tail.endswith("\ufffd") or self._begun_closer(tail))

    def ids(self) -> list[int]:
        """All of it as ids. Blocks."""
        ids: list[int] = []
        for kind, group in groupby(self._tokens, type):
            run: list[Any] = list(group)
            ids += self._encoder.encode("".join(run)) if issubclass(kind, str) else map(int, run)
        return ids

    def sampled(self, *, unread: int) -> list[int] | None:
        """The ids as they came, less the last `unread`. `None` if any of the reply came as text."""
        if self._has_text:
            return None
        return cast(list[int], self._tokens[: len(self._tokens) - max(0, unread)])

    def _tail(self) -> str:
        return self._text(self._tokens[-_TAIL_TOKENS:])

    def _text(self, tokens: list[int | str]) -> str:
        runs: list[tuple[type, list[Any]]] = [(kind, list(group)) for kind, group in groupby(tokens, type)]
        return "".join(
            "".join(run) if issubclass(kind, str) else self._encoder.decode(run) for kind, run in runs
        )

    def _begun_closer(self, text: str) -> str:
        """The longest end of the text that begins what closes the reasoning or the turn."""
        closers = ((close_reasoning(self._dialect) or "").lstrip(), *self._dialect.ends)
        beginnings = (closer[:size] for closer in closers for size in range(1, len(closer) + 1))
        return max(filter(text.endswith, beginnings), key=len, default="")
