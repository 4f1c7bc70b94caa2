"""Turns a prompt's text into token ids, and tokenizes only the parts that it hasn't seen before.

A tokenizer never merges across a control token. So a prompt can be cut before each one, the pieces can be
tokenized and cached apart, and their ids, joined, equal those of the whole. An agent's next turn then costs
only its new messages, even where the template rewrites earlier ones.
"""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from sys import getsizeof
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

from thinkroute.router.prompts.cache import PromptCache
from thinkroute.router.prompts.marks import Marks
from thinkroute.schemas import PromptTooLong, RequestTooLarge
from thinkroute.schemas.ids import SharedIds, Tokens, count_ids

# Real text has three to five characters a token. Tokenizing takes time and memory by the character.
MAX_CHARACTERS_PER_TOKEN = 12
# A text shorter than this is cheap enough to count exactly, whatever the context.
_SHORT = 256 * 1024
_LONG = 1024 * 1024
# With its mark, a control token may have this many times the characters that are allowed for a token.
_FRAMING_FACTOR = 6
_SAMPLES, _MORE_SAMPLES, _SAMPLE_SIZE = 64, 512, 256
_RUN_CHARACTERS = 4096
_WORTH_THREADS = 8192  # characters


class Encoder:
    """A model's tokenizer, such that only marked control tokens are tokens. Threads can share it.

    Args:
        template: the chat template's source.
        markers: the dialect's markers.
    """

    def __init__(self, tokenizer: Any, *, template: str, markers: Iterable[str]) -> None:
        backend = self._backend = tokenizer.backend_tokenizer
        markers = list(markers)
        framing = "\n".join([template, *markers])
        added = backend.get_added_tokens_decoder()
        self.controls: dict[str, int] = {
            token.content: id for id, token in added.items() if _is_control(token, backend.model, framing)
        }
        """The id of each token that a client can't write."""
        self.marks = Marks(self.controls, [marker for marker in markers if marker[0] + marker[-1] == "<>"])
        self._greedy = tuple(token.content for token in added.values() if token.lstrip)
        # A vocabulary may hold a control token as an ordinary piece too, as T5's does with `</s>`. If text
        # ever comes out as that piece, it is written a character at a time instead.
        self._spelled_out = {
            id: [part.id for char in token for part in backend.model.tokenize(char)]
            for token, id in self.controls.items()
            if backend.model.token_to_id(token) == id and token != getattr(tokenizer, "unk_token", None)
        }

        # This copy shares the vocabulary, which is most of a tokenizer's memory. It knows each control
        # token only by its marked spelling, and so numbers the added tokens in its own way.
        copy = self._copy = Tokenizer(backend.model)
        copy.normalizer, copy.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        spelled = {id: self._spell(token) for id, token in added.items()}
        copy.add_tokens(list(spelled.values()))
        true_ids = {copy.token_to_id(token.content): id for id, token in spelled.items()}
        # Cached ids all point into this list, so each takes eight bytes and no object of its own.
        self._ids = [true_ids.get(id, id) for id in range(copy.get_vocab_size() + len(added))]

    def _spell(self, token: AddedToken) -> AddedToken:
        if token.content not in self.controls:
            return token
        marked = self.marks.token + token.content
        return AddedToken(marked, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)

    def escape(self, value: Any) -> Any:
        """Protect a client's text, or JSON value, that will be a part of the text given to `encode`."""
        return self.marks.escape(value)

    def encode(self, text: str) -> list[int]:
        """The ids of a text of our own, in which control tokens are meant as tokens."""
        return list(self._tokenize([self.marks.settle(self.marks.mark(text))])[0])

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def encode_prompt(self, text: str, context: int, cache: PromptCache) -> SharedIds:
        """The ids of a marked text.

        Raises:
            PromptTooLong: the prompt leaves no room in the context.
        """
        if len(text) > _FRAMING_FACTOR * most_characters(context):
            self.check_characters([text], context)
        # A long conversation has thousands of pieces, so they are looked up in runs first.
        runs = self._cut(self.marks.settle(text), _RUN_CHARACTERS)
        known: dict[str, Tokens] = cache.get(runs)
        missed = {run: self._cut(run) for run in runs if run not in known}
        pieces = dict.fromkeys(chain.from_iterable(missed.values()))
        known |= self._encode_pieces(pieces, count_ids(known.values()), context, cache)
        for run, parts in missed.items():
            if len(parts) > 1:
                known[run] = SharedIds([known[part] for part in parts]).joined()
                if run is not runs[-1]:  # the last run will have grown by the next turn
                    _keep(cache, run, known[run])
        ids = SharedIds([known[run] for run in runs])
        if len(ids) >= context:
            raise PromptTooLong(len(ids), context - 1)
        return ids

    def _encode_pieces(
        self, pieces: Collection[str], other_tokens: int, context: int, cache: PromptCache
    ) -> dict[str, Tokens]:
        known = cache.get(pieces)
        if new := [piece for piece in pieces if piece not in known]:
            self._check_length(new, other_tokens + count_ids(known.values()), context)
            # These are kept even if the prompt is a little too long: its client will trim it and try again.
            for piece, ids in zip(new, self._tokenize(new), strict=True):
                known[piece] = Tokens(ids, msgspec.json.encode(ids)[1:-1])
                _keep(cache, piece, known[piece])
        return known

    def estimate(self, text: str, count: int = _SAMPLES) -> int:
        """About how many tokens a long text has, from random samples, at a cost that doesn't grow with it."""
        stride = len(text) // count
        if stride <= _SAMPLE_SIZE:
            return len(self._tokenize([text])[0])
        starts = (n * stride + random.randrange(stride - _SAMPLE_SIZE) for n in range(count))
        samples = self._tokenize([text[start : start + _SAMPLE_SIZE] for start in starts])
        # Each sample begins and ends inside a word, which adds about one token.
        return sum(len(ids) - 1 for ids in samples) * stride // _SAMPLE_SIZE

    def check_characters(self, texts: Sequence[str], context: int) -> None:
        """Refuse texts with more characters than any real prompt that fits in the context."""
        if (length := sum(map(len, texts))) > most_characters(context):
            # To join them all for the estimate would pause other threads, so a random pick stands for them.
            picks = Counter(random.choices(texts, list(map(len, texts)), k=_SAMPLES))
            rate = sum(self.estimate(text, n) / len(text) * n for text, n in picks.items()) / _SAMPLES
            raise PromptTooLong(max(context, round(rate * length)), context - 1)

    def _check_length(self, new: list[str], cached_tokens: int, context: int) -> None:
        """Refuse what is far too long without tokenizing it. A character takes at most four tokens."""
        if sum(map(len, new)) > max(_SHORT // 4, (context - cached_tokens) // 4):
            text = self.marks.without_tokens("".join(new))
            self.check_characters([text], context)
            tokens = cached_tokens + len(new) + self.estimate(text)
            if tokens > context * 5 // 4:
                raise PromptTooLong(tokens, context - 1)
            # Where an exact count would take long, more samples settle all but the closest cases.
            if len(text) > _LONG and tokens > context * 4 // 5:
                tokens = cached_tokens + len(new) + self.estimate(text, _MORE_SAMPLES)
                if tokens > context * 21 // 20:
                    raise PromptTooLong(tokens, context - 1)

    def _cut(self, text: str, least: int = 1) -> list[str]:
        """The text in parts of at least so many characters, each cut just before a marked token."""
        mark, parts = self.marks.token, []
        start, at = 0, text.find(mark, least)
        while at >= 0:
            # Some tokens swallow the whitespace before them, so it must stay in the same part.
            if self._greedy and text[at - 1].isspace() and text.startswith(self._greedy, at + len(mark)):
                at = text.find(mark, at + 1)
            else:
                parts.append(text[start:at])
                start, at = at, text.find(mark, at + least)
        return [*parts, text[start:]]

    def _tokenize(self, texts: list[str]) -> list[tuple[int, ...]]:
        texts = list(map(_whole_characters, texts))
        # Unlike `encode`, the batch call releases the GIL. A batch of one also leaves its threads asleep.
        batches = [texts] if sum(map(len, texts)) > _WORTH_THREADS else [[text] for text in texts]
        try:
            return [
                self._true_ids(encoding.ids)
                for batch in batches
                for encoding in self._copy.encode_batch_fast(batch, add_special_tokens=False)
            ]
        except BaseException as error:
            # The tokenizer's regex engine gives up with a Rust panic, whose class can't be imported.
            if type(error).__name__ != "PanicException":
                raise
            raise RequestTooLarge(
                "The model's tokenizer fails on this text. A run of millions of spaces does that."
            ) from None

    def _true_ids(self, ids: list[int]) -> tuple[int, ...]:
        if self._spelled_out and not self._spelled_out.keys().isdisjoint(ids):
            ids = [part for id in ids for part in self._spelled_out.get(id, (id,))]
        return tuple(map(self._ids.__getitem__, ids))


def most_characters(context: int) -> int:
    """How much text a prompt may hold, besides its control tokens."""
    return max(_SHORT, MAX_CHARACTERS_PER_TOKEN * context)


def _keep(cache: PromptCache, text: str, tokens: Tokens) -> None:
    cache.put(text, tokens, sum(map(getsizeof, (text, tokens, *tokens))))


def _is_control(token: AddedToken, model: Any, framing: str) -> bool:
    """Whether an added token structures a prompt. Others are words, spaces or pieces such as `<table>`."""
    text = token.content.replace("▁", " ").strip()
    if len(text) < 2 or text.isalnum():
        return False
    if token.special:
        return True
    return not text.isidentifier() and (token.content in framing or model.token_to_id(token.content) is None)


def _whole_characters(text: str) -> str:
    """Half of a surrogate pair, which a client makes by cutting a string inside an emoji, becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
