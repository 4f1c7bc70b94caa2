"""Finds the tokens that llama-server leaves out of its stream.

It sends no event for a token that ends inside a UTF-8 character. If "🦩" is three tokens, one event has the
whole text, the third token's id, and a count that has risen by three. The vocabulary mostly has just one way
to spell that. Where it has several, or log-probabilities are wanted, llama-server is asked after the reply.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias

from msgspec import Struct

from thinkroute.actors import get_dialect
from thinkroute.actors.parser.vocabulary import byte_names, vocabulary_of
from thinkroute.router.engines.upstream.replies import likeliest_of
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import End, EngineError, Ids, Item

Likeliest: TypeAlias = Callable[[list[int], int], Awaitable[Mapping[int, float]]]
"""Given a reply's ids so far and a count, gives the log-probabilities of that many next tokens."""

# A sampled token is nearly always among the first few. The last number exceeds every vocabulary.
_WIDTHS = (32, 4096, 1 << 20)
# Bounds on the search, far above what a real character needs.
_MAX_SPELLINGS = 64
_MAX_TOKEN_BYTES = 64


class SplitCharacter(Struct, frozen=True):
    """Text whose last token is the only one that llama-server has reported."""

    spellings: list[list[int]]
    last: list[int] | Ids
    last_logprob: float
    """It depends on the tokens before it, and so tells which of the spellings the model wrote."""


def spellings(tokenizer: Any, text: bytes, skipped: int, last: int) -> list[list[int]]:
    """Each way to write `text` as `skipped` tokens that end inside a character, and then `last`.

    The tokenizer's own way comes first, if it is one of them.
    """
    vocabulary = vocabulary_of(tokenizer, get_dialect("plain"))
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)

    def ids_of(piece: bytes) -> list[int]:
        # The names that byte-level BPE and SentencePiece would give it.
        names = ("".join(map(byte_names().__getitem__, piece)), f"<0x{piece.hex().upper()}>")
        ids = map(backend.token_to_id, names)
        return [id for id in ids if id is not None and vocabulary.utf8(id) == piece]

    if not text.endswith(vocabulary.utf8(last)):
        return []
    size = len(text) - len(vocabulary.utf8(last))
    ways: dict[int, list[list[int]]] = {0: [[]]}  # by the number of bytes that they cover
    for _ in range(skipped):
        longer: dict[int, list[list[int]]] = defaultdict(list)
        for start, begun in ways.items():
            for end in range(start + 1, min(size, start + _MAX_TOKEN_BYTES) + 1):
                if _ends_inside_character(text[:end]):
                    longer[end] += [[*way, id] for id in ids_of(text[start:end]) for way in begun]
        ways = {end: begun for end, begun in longer.items() if begun}
        if sum(map(len, ways.values())) > _MAX_SPELLINGS:
            return []
    usual = backend.encode(text.decode(errors="replace"), add_special_tokens=False).ids
    return sorted(([*way, last] for way in ways.get(size, ())), key=lambda way: way != usual)


def _ends_inside_character(text: bytes) -> bool:
    """As llama-server judges it: one of the last bytes begins a character that is longer than the rest."""
    return any(byte >= least for byte, least in zip(text[:-4:-1], (0xC0, 0xE0, 0xF0), strict=False))


async def with_held_tokens(
    items: AsyncIterator[Item], held: Sequence[Item | SplitCharacter], job: TokenJob, likeliest: Likeliest
) -> AsyncGenerator[Item, None]:
    """A reply's items, and before its end those that its reader has `held`.

    The questions wait for the end because the reply's slot, which has the prompt cached, is busy until then.
    """
    reply: list[int] = []
    async for item in items:
        for next_one in (*held, item) if isinstance(item, End) else (item,):
            if isinstance(next_one, SplitCharacter):
                settled = await _settled(next_one, reply, job, likeliest)
            else:
                settled = [next_one]
            for known in settled:
                if isinstance(known, Ids | list):
                    reply += known.ids if isinstance(known, Ids) else known
                yield known


async def _settled(
    split: SplitCharacter, reply: list[int], job: TokenJob, likeliest: Likeliest
) -> list[Item]:
    """The tokens of a split character that follows `reply`."""

    async def odds_at(way: list[int], index: int) -> Mapping[int, float]:
        for width in _WIDTHS:
            if way[index] in (odds := await likeliest(reply + way[:index], width)):
                return odds
        raise EngineError("llama-server gives no log-probability for a token that it has sampled.")

    way = split.spellings[0]
    if len(split.spellings) > 1:
        errors = [abs((await odds_at(one, -1))[one[-1]] - split.last_logprob) for one in split.spellings]
        way = split.spellings[errors.index(min(errors))]
    if job.logprobs is None:
        return [way]
    skipped = way[:-1]
    rows = [await odds_at(way, index) for index in range(len(skipped))]
    top = [likeliest_of(row, job.logprobs) for row in rows] if job.logprobs else None
    return [Ids(skipped, [row[id] for id, row in zip(skipped, rows, strict=True)], top), split.last]
