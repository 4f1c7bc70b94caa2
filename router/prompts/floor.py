"""A lower bound on a text's tokens that follows from the vocabulary alone, and costs almost nothing.

It is far below the true count. But for a body many times the size of the context it is enough, and so such
a body is refused without being tokenized.
"""

import re
from collections.abc import Collection
from string import ascii_letters, punctuation

# How byte-level and SentencePiece vocabularies spell whitespace.
_WHITESPACE = str.maketrans("Ġ▁Ċ", "  \n")


class TokenFloor:
    """`vocabulary` holds every token that a client's text can become."""

    def __init__(self, vocabulary: Collection[str]) -> None:
        self._longest = max(map(len, vocabulary))
        joined = "\0".join(vocabulary)
        with_signs = re.findall(r"[,\[{][^\0]*", joined)
        self._most_signs = max(map(count_json_signs, with_signs), default=1)
        # If no token has a space after a letter, then a token ends wherever the text has one.
        after_letters = "".join(set(re.findall("(?<=[A-Za-z])[^A-Za-z\0]", joined))).translate(_WHITESPACE)
        borders = set(punctuation + " \n") - set(after_letters)
        self._classes = bytes(
            ord("a" if chr(byte) in ascii_letters else "|" if chr(byte) in borders else ".")
            for byte in range(256)
        )

    def of(self, text: str) -> int:
        word_ends = text.encode(errors="surrogatepass").translate(self._classes).count(b"a|")
        return max(word_ends, len(text) // self._longest, count_json_signs(text) // self._most_signs)


def count_json_signs(text: str) -> int:
    """A comma or an opening bracket comes before each value of a JSON text."""
    return sum(map(text.count, ",[{"))
