"""Prompt text into token ids, such that nothing a client typed can become a special token."""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from thinkroute.schemas import InvalidRequest

# Tokenizing costs some hundred bytes of memory a character, so a longer text is measured in slices first.
WHOLE_CHARACTERS = 1 << 20
SLICE_CHARACTERS = 1 << 16


class Encoder:
    """A private copy of a tokenizer, safe to use from many threads.

    `escape` breaks each special token in a client's text with a secret mark. Neither the chat template
    nor the tokenizer then recognises the token, and the copy's normalizer takes the mark out again,
    which leaves the ids of the very text that was typed.
    """

    def __init__(self, tokenizer: Any, *, template: str, markers: Iterable[str]) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        markers = list(markers)
        framing = "\n".join([template, *markers])
        controls = [
            token
            for token in self._tokenizer.get_added_tokens_decoder().values()
            if len(token.content.strip()) > 1 and (token.special or token.content in framing)
        ]
        self.controls = {token.content: self._tokenizer.token_to_id(token.content) for token in controls}
        # A token that is matched after normalizing would be whole again by then.
        self._tokenizer.add_tokens([_matched_early(token) for token in controls if token.normalized])
        # Digits pass unchanged through whatever a template does: tojson, repr, upper, trim.
        self._mark = str(10**15 + secrets.randbelow(9 * 10**15))
        steps = [normalizers.Replace(self._mark, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        # Templates cut text at tags too, whether or not the vocabulary has them.
        words = sorted({*self.controls, *(marker for marker in markers if re.fullmatch(r"<.+>", marker))})
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(words)]
        self._special = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Mark every string of a JSON value, keys included, as text."""
        if isinstance(value, str):
            return self._special.sub(rf"\g<0>{self._mark}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str) -> list[int]:
        try:
            # Unlike `encode`, the batch call releases the GIL.
            (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise InvalidRequest("The request holds half a surrogate pair, which isn't text.") from None
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def overflow(self, text: str, limit: int) -> int | None:
        """An estimate of the tokens in a huge text that is surely over `limit`. Otherwise `None`."""
        if len(text) <= WHOLE_CHARACTERS:
            return None
        tokens = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            piece = text[start : start + SLICE_CHARACTERS]
            # Cutting a word or a mark in two adds a few tokens.
            tokens += max(0, len(self.encode(piece)) - 32)
            if tokens > limit:
                return tokens * len(text) // (start + len(piece))
        return None


def _matched_early(token: AddedToken) -> AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return AddedToken(token.content, normalized=False, **flags)


def _by_first(words: list[str]) -> list[tuple[str, list[str]]]:
    return [(first, [word[1:] for word in group]) for first, group in groupby(words, lambda word: word[0])]


def _any_of(words: list[str]) -> str:
    """A pattern for sorted words, as a trie, since a vocabulary can have thousands of special tokens.

    A word's beginning at the end of the text counts too: the template may put the next text right after it.
    """
    if "" in words:
        return ""
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first(words)]
    return rf"(?:{'|'.join(branches)}|\s*+\Z)"
