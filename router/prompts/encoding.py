"""Turns a prompt's text into token ids, and tokenizes only the parts that it hasn't seen before.

A tokenizer never merges across a control token. So a prompt can be cut before each one, the pieces can be
tokenized and cached apart, and their ids, joined, equal those of the whole. An agent's next turn then costs
only its new messages, even where the template rewrites earlier ones.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from sys import getsizeof
from typing import Any, TypeAlias

from tokenizers import AddedToken, Tokenizer

from thinkroute.router.prompts.cache import PromptCache
from thinkroute.router.prompts.floor import TokenFloor
from thinkroute.router.prompts.marks import Marks
from thinkroute.schemas import PromptTooLong, RequestTooLarge

PieceIds: TypeAlias = tuple[int, ...]

# A prompt is counted exactly up to this many tokens past the context, so that a client knows how much to
# trim. There the counting stops, since it takes time and memory by the character.
COUNTED_PAST_CONTEXT = 32_768

# One message is tokenized whole, which takes about 75 bytes a character. A message of prose or code that
# fits in the context is a quarter of this length at most.
MESSAGE_CHARACTERS_PER_TOKEN = 20
LEAST_MESSAGE_CHARACTERS = 4 << 20

_RUN_CHARACTERS = 4096
_STEP_CHARACTERS = 65_536
# A cut in the middle of a word, or of a mark, makes a few more tokens. It never makes this many.
_TOKENS_PER_CUT = 32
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
        self._floor = TokenFloor(backend.get_vocab().keys() - self.controls.keys())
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
        return list(self.encode_marked(self.marks.mark(text)))

    def encode_marked(self, text: str) -> PieceIds:
        """The ids of a part of a prompt's text."""
        return self._tokenize([self.marks.settle(text)])[0]

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def encode_prompt(
        self, text: str, context: int, cache: PromptCache, given: Mapping[str, PieceIds] = {}
    ) -> list[int]:
        """The ids of a marked text. `given` has those of pieces that must not be tokenized.

        Raises:
            PromptTooLong: the prompt leaves no room in the context. Its count doesn't depend on the cache.
            RequestTooLarge: one message has millions of characters, though few tokens.
        """
        # A long conversation has thousands of pieces, so they are looked up in runs first.
        runs = self._cut(self.marks.settle(text), _RUN_CHARACTERS)
        known: dict[str, PieceIds] = cache.get(runs)
        missed = {run: self._cut(run) for run in runs if run not in known}
        pieces = dict.fromkeys(chain.from_iterable(missed.values()))
        self._check_longest(max(pieces, key=len, default=""), context)
        known |= cache.get(pieces) | {piece: given[piece] for piece in pieces if piece in given}

        room = context + COUNTED_PAST_CONTEXT - sum(map(len, known.values()))
        for batch in _batches(piece for piece in pieces if piece not in known):
            # One long piece can only be tokenized whole, so it is first measured in steps.
            is_long = sum(map(len, batch)) > max(room, 2 * _STEP_CHARACTERS)
            if is_long and _count_steps(_steps(batch), self._count, room) > room:
                raise far_too_long(context)
            for piece, ids in zip(batch, self._tokenize(batch), strict=True):
                # These are kept even if the prompt is too long: its client will trim it and try again.
                known[piece] = _keep(cache, piece, ids)
                room -= len(ids)
            if room < 0:
                raise far_too_long(context)

        count = sum(len(known[part]) for run in runs for part in missed.get(run, (run,)))
        if count > context + COUNTED_PAST_CONTEXT:
            raise far_too_long(context)
        if count >= context:
            raise PromptTooLong(count, context - 1)
        for run, parts in missed.items():
            if len(parts) > 1:
                known[run] = tuple(chain.from_iterable(map(known.__getitem__, parts)))
                if run is not runs[-1]:  # the last run will have grown by the next turn
                    _keep(cache, run, known[run])
        prompt: list[int] = []
        for run in runs:
            prompt += known[run]
        return prompt

    def _check_longest(self, piece: str, context: int) -> None:
        most = max(LEAST_MESSAGE_CHARACTERS, MESSAGE_CHARACTERS_PER_TOKEN * context)
        if len(piece) > most:
            if self.fewest_tokens([piece], context + COUNTED_PAST_CONTEXT) > context + COUNTED_PAST_CONTEXT:
                raise far_too_long(context)
            raise RequestTooLarge(f"One message has more than {most:,} characters.", param="messages")

    def fewest_tokens(self, texts: Sequence[str], enough: int, shrink: Callable[[str], str] = str) -> int:
        """A quick lower bound on the tokens of these texts. It stops counting once it is above `enough`.

        `shrink` takes out of each stretch of text what may not be tokenized as it stands.
        """
        if (floor := _count_steps(map(shrink, _steps(texts)), self._floor.of, enough)) > enough:
            return floor
        # Prose and code pass `enough` well within this many steps. Padding would only waste the time.
        first = islice(_steps(texts), 8 * max(enough, 0) // _STEP_CHARACTERS + 1)
        return max(floor, _count_steps(map(shrink, first), self._count, enough))

    def _count(self, text: str) -> int:
        return len(self._tokenize([text])[0])

    def _cut(self, text: str, least: int = 1) -> list[str]:
        """The text in parts of at least so many characters, each cut just before a marked token."""
        mark, parts = self.marks.token, []
        start, at = 0, text.find(mark, least)
        while at >= 0:
            if self._greedy and self._swallows(text, at):
                at = text.find(mark, at + 1)
            else:
                parts.append(text[start:at])
                start, at = at, text.find(mark, at + least)
        return [*parts, text[start:]]

    def last_cut(self, text: str, latest: int) -> int:
        """The last place, up to `latest`, at which a settled text can be cut into pieces."""
        mark = self.marks.token
        at = text.rfind(mark, 0, latest + len(mark))
        while at > 0 and self._swallows(text, at):
            at = text.rfind(mark, 0, at)
        return max(at, 0)

    def _swallows(self, text: str, at: int) -> bool:
        """Whether the token that is marked here takes the whitespace before it, which must stay with it."""
        return text[at - 1].isspace() and text.startswith(self._greedy, at + len(self.marks.token))

    def _tokenize(self, texts: list[str]) -> list[PieceIds]:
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

    def _true_ids(self, ids: list[int]) -> PieceIds:
        if self._spelled_out and not self._spelled_out.keys().isdisjoint(ids):
            ids = [part for id in ids for part in self._spelled_out.get(id, (id,))]
        return tuple(map(self._ids.__getitem__, ids))


def far_too_long(context: int) -> PromptTooLong:
    """The refusal of a prompt that wasn't counted to its end."""
    return PromptTooLong(context + COUNTED_PAST_CONTEXT + 1, context - 1, accuracy="lower_bound")


def _count_steps(steps: Iterable[str], count: Callable[[str], int], enough: int) -> int:
    """A lower bound on the tokens of a text that comes in steps. It stops once it is above `enough`."""
    fewest = 0
    for step in steps:
        if (fewest := fewest + max(0, count(step) - _TOKENS_PER_CUT)) > enough:
            break
    return fewest


def _steps(texts: Iterable[str]) -> Iterator[str]:
    """The texts one after another, cut anywhere into stretches of about `_STEP_CHARACTERS`."""
    size = _STEP_CHARACTERS
    return map("".join, _batches(text[at : at + size] for text in texts for at in range(0, len(text), size)))


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """The texts in groups, each of which ends once it has `_STEP_CHARACTERS`."""
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _STEP_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _keep(cache: PromptCache, text: str, ids: PieceIds) -> PieceIds:
    cache.put(text, ids, getsizeof(text) + getsizeof(ids))
    return ids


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
