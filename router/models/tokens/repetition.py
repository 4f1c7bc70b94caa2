"""Tells when a sequence has repeated itself exactly for far longer than honest work does.

In 14 million tokens of source files, tables and logs, the longest such run had 656 tokens, and none with a
period above 100 tokens had three copies.
"""

from collections.abc import Sequence

LEAST_TOKENS = 1536
LEAST_COPIES = 5
LONGEST_PERIOD = 1024
# Where an engine gives text, characters stand for its tokens.
_CHARACTERS_PER_TOKEN = 4
_CODE_POINTS = 0x110000


class Repetition:
    """Keeps a window of the latest tokens, so each `add` takes a bounded time."""

    def __init__(self) -> None:
        self._backwards = ""  # a character for each token, the latest first

    def clear(self) -> None:
        self._backwards = ""

    def add(self, tokens: Sequence[int | str]) -> bool:
        """Take the next ids, or pieces of text, and say whether the sequence now ends in a loop."""
        scale = _CHARACTERS_PER_TOKEN if tokens and isinstance(tokens[-1], str) else 1
        least, longest = scale * LEAST_TOKENS, scale * LONGEST_PERIOD
        new = "".join([token if isinstance(token, str) else chr(token % _CODE_POINTS) for token in tokens])
        text = self._backwards = (new[::-1] + self._backwards)[: LEAST_COPIES * longest]
        if len(text) < least:
            return False
        # A loop's latest stretch stood one period earlier too. Searching forwards takes linear time.
        stretch = least - longest
        period = text.find(text[:stretch], 1, longest + stretch)
        length = max(least, LEAST_COPIES * period)
        return period > 0 and len(text) >= length and text.startswith(text[period:length])
