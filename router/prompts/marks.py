"""Tells the control tokens that we and the template write from those that a client typed.

A client's text can't be made safe before it is rendered, because the template may cut, join or delete parts
of it: SmolLM3's turns `<|im_/thinkstart|>` into `<|im_start|>`. So it is the trusted text that is changed.
Each control token in the template's constants and in our own notes gets a secret mark in front of it, and the
encoder makes a token only of what has the mark. No client knows the secret, so whatever a template does to
a client's text, it stays text. Marks are digits, which survive `tojson`, `upper` and `trim`.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any


class Marks:
    """The secret marks of one model.

    Args:
        controls: the tokens that a client must not be able to write.
        tags: markers that aren't tokens of this vocabulary. They get the weak mark, so that a template that
            cuts a message at `</think>` cuts at ours and never at a client's.
    """

    def __init__(self, controls: Collection[str], tags: Iterable[str] = ()) -> None:
        self.token = _secret()
        """Stands before a control token that is meant as one."""
        self._weak = _secret()
        self._shield = _secret()
        self._controls = frozenset(controls)
        self._control = re.compile(_any_of(controls))
        words = {*controls, *(tag for tag in tags if not self._control.search(tag))}
        self._word = re.compile(_any_of(words))
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(words)]
        self._word_start = re.compile("|".join(starts) or "(?!)")
        self._assembled_tokens: set[str] = set()
        self._assembled = re.compile("(?!)")

    def mark(self, text: str) -> str:
        """Mark the tokens and tags in a text of ours. A client's words in it must have passed `escape`."""
        return self._word.sub(self._marked, text).replace(self._shield, "")

    def _marked(self, found: re.Match[str]) -> str:
        return (self.token if found[0] in self._controls else self._weak) + found[0]

    def escape(self, value: Any) -> Any:
        """Shield each string of a client's JSON value from `mark`, for use inside a text of ours."""
        if isinstance(value, str):
            # The start is shielded too, since our text may put `<` and `>` around a key such as `think`.
            return value and value[0] + self._shield + self._word_start.sub(self._shielded, value[1:])
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def _shielded(self, found: re.Match[str]) -> str:
        return found[0] + self._shield

    def unmarked_tokens(self, text: str) -> set[str]:
        """The control tokens in a rendered text that have no mark."""
        return {
            found[0]
            for found in self._control.finditer(text)
            if not text.endswith(self.token, 0, found.start())
        }

    def mark_beginnings(self, tokens: Collection[str], constants: Iterable[str]) -> dict[str, str]:
        """Allow tokens that a template assembles, as in `'<|' + role + '|>'` or `'<eos{}>'.format(suffix)`.

        The constant that holds the most of such a token's beginning gets the weak mark there, and `settle`
        makes a token of it if the rest follows. Returns those constants, each with its replacement.

        `tokens` are those that the trials at start have seen. So one that a template assembles only in a
        branch that no trial reaches is encoded as text.
        """
        ends = [(text, end.start()) for text in set(constants) for end in re.finditer(r"\{\d*\}|%s|\Z", text)]
        places: dict[str, set[int]] = {}
        for token in tokens:
            for size in range(len(token) - 1, 0, -1):
                if found := [(text, end - size) for text, end in ends if text.endswith(token[:size], 0, end)]:
                    for text, start in found:
                        places.setdefault(text, set()).add(start)
                    break
        self._assembled_tokens.update(tokens)  # a model may have two templates
        self._assembled = re.compile(f"{self._weak}(?={_any_of(self._assembled_tokens)})")
        return {
            text: "".join(self._weak * (at in starts) + char for at, char in enumerate(text))
            for text, starts in places.items()
        }

    def settle(self, text: str) -> str:
        """A rendered text as the encoder takes it, with no mark left but the one before each token."""
        if self._weak not in text:
            return text
        return self._assembled.sub(self.token, text).replace(self._weak, "")

    def strip(self, text: str) -> str:
        """The text as the model will read it."""
        return text.replace(self.token, "").replace(self._weak, "").replace(self._shield, "")


def _secret() -> str:
    # A mark begins with the only 9 in it, so it can't seem to begin earlier, among a client's own digits.
    return "9" + "".join(secrets.choice("012345678") for _ in range(19))


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of these words. It is a trie, since a vocabulary can have thousands."""
    words = set(words)
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first(words)]
    if not branches:
        return "" if words else "(?!)"
    if len(branches) == 1 and "" not in words:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}"


def _by_first(words: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Each first character of these words, with what follows it in them."""
    groups = groupby(sorted(filter(None, words)), lambda word: word[0])
    return [(first, [word[1:] for word in group]) for first, group in groups]
