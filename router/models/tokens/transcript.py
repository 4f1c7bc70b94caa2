"""The tokens of one reply so far, from which the prompt of a further job is made. It parses nothing."""

from itertools import groupby
from typing import Any

from thinkroute.actors.parser.writing import close_reasoning
from thinkroute.router.prompts.encoding import Encoder
from thinkroute.schemas import Dialect, Ids, Item, Text

# No closing marker or character is spelled in more tokens than this.
_TAIL_TOKENS = 96


class Transcript:
    """Holds ids, or text where the engine gives no ids. Each token that the actor counts has one entry."""

    def __init__(self, dialect: Dialect, encoder: Encoder) -> None:
        self.spent = 0
        """The tokens that count against the reply's limit, including those that were rewound."""
        self._dialect = dialect
        self._encoder = encoder
        self._tokens: list[int | str] = []
        self._kept = self._spent_at_rewind = 0  # as the last rewind left them
        self._unprinted: set[int] = set()  # the stop tokens that have come, and that aren't the dialect's
        self._has_text = False
        self._chunks: list[str] = []  # of text, since the last `recount`

    def add(self, item: Item) -> None:
        """Note the ids or text that the engine, or steering, has written."""
        if isinstance(item, list):
            self._tokens += item
            self.spent += len(item)
        elif isinstance(item, Ids):
            self.add(list(item.ids))
            if item.read_as == "":
                self._unprinted.update(item.ids)
        elif isinstance(item, str):
            self._tokens.append(item)
            self._chunks.append(item)
            self.spent += 1
            self._has_text = True
        elif isinstance(item, Text):
            self._add_text(item.text, item.tokens)

    def _add_text(self, text: str, tokens: int) -> None:
        if tokens:
            self._tokens += [*[""] * (tokens - 1), text]
        elif text:  # It has no entry of its own, so it joins the last.
            self._tokens[-1:] = [self._text(self._tokens[-1:]) + text]
        self.spent += tokens
        self._has_text |= bool(text)

    def recount(self, reported: int | None) -> int:
        """Correct the count at a job's end, and return how many tokens that adds. Blocks.

        `reported` is how many more the engine has counted, if it has said. Otherwise text is tokenized: a
        chunk of it counts as one token when it comes, but may hold several.
        """
        chunks, self._chunks = self._chunks, []
        if reported is None:
            reported = len(self._encoder.encode("".join(chunks))) - len(chunks) if chunks else 0
        self._add_text("", missed := max(0, reported))
        return missed

    def latest(self, count: int) -> list[int | str]:
        return self._tokens[-count:] if count else []

    def rewind(self, spent: int, least: int) -> int:
        """Go back to when so many tokens were spent, and forget whatever had begun to close the part there.

        At least `least` ids stay. Returns how many do.
        """
        del self._tokens[max(least, self._kept + max(0, spent - self._spent_at_rewind)) :]
        while len(self._tokens) > least and self._tokens[-1] in ("", *self._unprinted):
            self._tokens.pop()
        tail = self._tail()
        kept = len(tail.removesuffix(self._begun_closer(tail)).rstrip())
        # A token such as ".\n" stays, as it ends the thought too.
        while len(self._tokens) > least and len(tail) > kept:
            piece = self._text(self._tokens[-1:])
            if piece.strip() and len(tail.rstrip()) <= kept:
                break
            self._tokens.pop()
            tail = tail[: len(tail) - len(piece)]
        self._kept, self._spent_at_rewind = len(self._tokens), self.spent
        return self._kept - self._tokens.count("")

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
        read = self._tokens[: len(self._tokens) - max(0, unread)]
        return [token for token in read if isinstance(token, int)]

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
