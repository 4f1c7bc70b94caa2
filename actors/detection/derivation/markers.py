"""Comparing rendered texts without cutting a marker in half.

No marker is known here by name, only by shape: a short text in brackets or between two signs.
Everything in this module is a pure function of strings.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import accumulate, chain, product

from thinkroute.schemas import Markers


def _brackets(*categories: str) -> str:
    """The characters of these Unicode categories, from the blocks that have brackets outside ASCII."""
    codes = chain(range(0x80, 0x100), range(0x2000, 0x3020), range(0xFE30, 0xFF64))
    return "".join(char for char in map(chr, codes) if unicodedata.category(char) in categories)


_LEFT, _RIGHT = _brackets("Ps", "Pi"), _brackets("Pe", "Pf")
_SIGN = r"[^\x00-\x7f\w\s]"  # Any other symbol outside ASCII, as in ◁x▷.
_WORDS = r"[/|]?\w[\w/|:.▁-]{0,80}"
MARKER = re.compile(
    r"<<[^<>\n]{1,80}>>|<[^<>\n]{1,80}>"
    rf"|[{_LEFT}][^{_LEFT}{_RIGHT}\n]{{1,80}}[{_RIGHT}]"
    rf"|\[\[{_WORDS}\]\]|\[{_WORDS}(?: [A-Z]+){{0,5}}\]|\({_WORDS}\|\)|\{{{_WORDS}\}}"
    rf"|{_SIGN}{{1,2}}?[/|]?[A-Za-z][\w/|:.-]{{0,80}}{_SIGN}"
    rf"|(?P<fence>[@#%$~*^!|]{{1,3}})/?\w[\w/:.-]{{0,80}}(?P=fence)"
)
_MAX_PIECES = 6  # No marker is made of more tokens than this.
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """The text as pieces that are never split: markers, words and single characters."""
    return [found[0] for found in _ATOM.finditer(text)]


def is_marker(text: str) -> bool:
    return MARKER.fullmatch(text) is not None


def markers_in(text: str) -> list[str]:
    return [found[0] for found in MARKER.finditer(text)]


def _shared(ours: Iterable[str], theirs: Iterable[str]) -> int:
    """How many characters of `ours` the two share from their start. Whitespace may differ."""
    others = (atom for atom in theirs if not atom.isspace())
    size = 0
    for atom in ours:
        if not atom.isspace() and atom != next(others, None):
            break
        size += len(atom)
    return size


def common_prefix(text: str, *others: str) -> str:
    """The beginning of `text` that the others begin with too, with the whitespace that follows it."""
    ours = atoms(text)
    return text[: min((_shared(ours, atoms(other)) for other in others), default=len(text))]


def common_suffix(text: str, other: str) -> str:
    """The end of `text` that `other` ends with too, with the whitespace before it."""
    return text[len(text) - _shared(reversed(atoms(text)), reversed(atoms(other))) :]


def starts_with(text: str, prefix: str) -> bool:
    return common_prefix(prefix, text) == prefix


def without_prefix(text: str, prefix: str) -> str:
    """`str.removeprefix`, where whitespace may differ. Whitespace after the prefix stays."""
    return text[len(common_prefix(text, prefix).rstrip()) :] if starts_with(text, prefix) else text


def without_suffix(text: str, suffix: str) -> str:
    """`str.removesuffix`, where whitespace may differ. Whitespace before the suffix stays."""
    if common_suffix(suffix, text) != suffix:
        return text
    return text[: len(text) - len(common_suffix(text, suffix).lstrip())]


def gaps(text: str | None, *words: str) -> list[str] | None:
    """What stands before, between and after these words. `None` unless they all come, in this order."""
    if text is None:
        return None
    found = []
    for word in words:
        gap, present, text = text.partition(word)
        if not present:
            return None
        found.append(gap)
    return [*found, text]


def borders(text: str) -> list[int]:
    """The places inside a text where one marker could end and the next begin."""
    places = {place for found in MARKER.finditer(text) for place in found.span()}
    places |= {found.start() for found in re.finditer("\n", text)}
    return sorted(place for place in places if text[:place].strip() and text[place:].strip())


def likeness(opener: str, closer: str) -> float:
    """How much two texts look like a pair. A closer tends to have its opener's letters and shape."""
    same_shape = len(atoms(opener)) == len(atoms(closer)) and is_marker(opener) == is_marker(closer)
    return SequenceMatcher(None, opener, closer).ratio() + 0.3 * same_shape


def best_pair(openers: Iterable[str], closers: Iterable[str]) -> Markers:
    pairs = product(map(str.strip, openers), map(str.strip, closers))
    return Markers(*max(pairs, key=lambda pair: likeness(*pair)))


def beginnings(text: str) -> list[str]:
    """The text, and each beginning of it that ends at a border."""
    return [text, *(text[:place] for place in borders(text)[:_MAX_PIECES])]


def endings(text: str) -> list[str]:
    """The text, and each ending of it that begins at a border."""
    return [text, *(text[place:] for place in borders(text)[-_MAX_PIECES:])]


def splits(between: str, *, last: str, first: str) -> Iterator[tuple[str, str, str]]:
    """Ways to read the text between two items as a closer, a separator and an opener, the likeliest first.

    The closer also begins `last`, the text after the last item. The opener also ends `first`, the
    text before the first. Where the two overlap, the texts don't say who owns the overlap.
    """
    high = len(common_prefix(between, last))
    low = len(between) - len(common_suffix(between, first))
    if high <= low:
        yield between[:high].strip(), between[high:low].strip(), between[low:].strip()
        return

    def doubt(place: int) -> tuple[bool, bool, bool]:
        closer, opener = between[:place], between[place:]
        at_space = closer != closer.rstrip() or opener != opener.lstrip()
        # Tags of one family end alike.
        ends_alike = atoms(closer.strip())[-1:] == atoms(last.strip())[-1:]
        return not at_space, not ends_alike, closer[-1:] != last.rstrip()[-1:]

    places = [place for place in accumulate(map(len, atoms(between)), initial=0) if low <= place <= high]
    cuts = ((between[:place].strip(), "", between[place:].strip()) for place in sorted(places, key=doubt))
    yield from dict.fromkeys(cuts)
