"""A reply's token ids and log-probabilities, as all three APIs spell them.

`Tokens` events have no frames of their own, which would double a reply's frames. A writer keeps them here
until it has a frame to put them in.
"""

from collections.abc import Sequence
from itertools import repeat

from thinkroute.router.adapters.exchange import Style
from thinkroute.schemas import Tokens
from thinkroute.schemas.wire.common import Alternative, Json, TokenLogprob


class KeptTokens:
    """The `Tokens` that a request asked for. A writer clears a list once it has sent what is in it."""

    def __init__(self, style: Style) -> None:
        self._keeps_all, self._keeps_answer = style.token_ids, style.logprobs is not None
        self.all: list[Tokens] = []
        """With `return_token_ids`, those of every part."""
        self.answer: list[Tokens] = []
        """With log-probabilities, those of the answer."""

    def add(self, tokens: Tokens) -> None:
        if self._keeps_all:
            self.all.append(tokens)
        if self._keeps_answer and tokens.part == "content":
            self.answer.append(tokens)


def id_fields(events: Sequence[Tokens]) -> Json:
    ids: list[int] = []
    mask: list[int] = []
    for tokens in events:
        ids += tokens.ids
        mask += [int(tokens.sampled)] * len(tokens.ids)
    return {"token_ids": ids, "sampled_mask": mask}


def logprob_entries(events: Sequence[Tokens], alternatives: int) -> list[TokenLogprob]:
    """One entry for each id, with at most this many `alternatives`.

    A token that is only a part of a character is written with escapes, such as `\\xe2`.
    """
    entries = []
    for tokens in events:
        columns = (tokens.pieces or repeat(b""), tokens.logprobs or (), tokens.top_logprobs or repeat(()))
        for piece, logprob, likeliest in zip(*columns, strict=False):
            entry = TokenLogprob(piece.decode(errors="backslashreplace"), logprob, list(piece), [])
            for one in likeliest[:alternatives]:
                text = one.piece.decode(errors="backslashreplace")
                entry.top_logprobs.append(Alternative(text, one.logprob, list(one.piece)))
            entries.append(entry)
    return entries
