"""Finds the markers around a template's reasoning.

The best witness is a finished turn that has reasoning. Many templates drop that, so the others are,
in order: the generation prompt, the marker at which the template cuts earlier answers, and a pair
of markers that its instructions or its tokenizer mention.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from thinkroute.actors.dialects.derivation import markers
from thinkroute.actors.dialects.derivation.markers import (
    beginnings,
    best_pair,
    common_prefix,
    endings,
    gaps,
    likeness,
    markers_in,
    without_prefix,
    without_suffix,
)
from thinkroute.actors.dialects.derivation.template import ANSWER, NAME, ONE_CALL, THOUGHT, Reply, Template
from thinkroute.schemas import Markers

_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_STRING = re.compile(r"""(?=(['"])([^'"{}\n]{3,60})\1)""")
_PAIRED = 0.9  # The likeness from which two markers count as a pair with no other evidence.
_MAX_CANDIDATES = 200
_MAX_MENTIONS = 8


def find_think(
    template: Template, shared: str, heads: Sequence[str], tokens: Iterable[str]
) -> Markers | None:
    """The think markers, if the template shows any.

    Args:
        shared: what every prompt and turn begins with.
        heads: the generation prompts with thinking on, by default and off, then the text before an answer.
        tokens: the tokenizer's added tokens.
    """
    rests = [without_prefix(head, shared).strip() for head in heads]
    return (
        _from_turn(template, shared, rests[0])
        or _from_prompts(template, shared, rests)
        or _from_instructions(template.instructions(tools=False))
        or _from_tokens(tokens)
    )


def _from_turn(template: Template, shared: str, prefill: str) -> Markers | None:
    found = [
        gaps(template.turn(Reply(THOUGHT, ANSWER)), THOUGHT, ANSWER),
        gaps(template.turn(Reply(THOUGHT, calls=ONE_CALL)), THOUGHT, NAME),
    ]
    witnesses = [witness for witness in found if witness]
    if not witnesses:
        return None
    head, after, _ = witnesses[0]
    # The closer is what comes both before an answer and before a call, unless a call needs none.
    after = common_prefix(after, witnesses[-1][1]).strip() or after.strip()
    if call := gaps(template.turn(Reply(calls=ONE_CALL)), NAME):
        after = without_suffix(after, without_prefix(call[0], shared)).strip() or after
    own = without_prefix(head, shared).strip()
    if not after:
        return None
    whole = markers.MARKER.match(own) or (own and shared.endswith("\n"))
    if whole or (prefill and not own):
        return best_pair([own or prefill], beginnings(after))
    # Some or all of the opener is in every turn, so only its likeness to the closer shows where it begins.
    openers = [text for text in endings(head.strip()) if len(text) >= len(own)]
    return best_pair(openers[1:] or openers, beginnings(after))


def _from_prompts(template: Template, shared: str, rests: Sequence[str]) -> Markers | None:
    on, default, off, answer = rests
    opened = on or default
    written = [marker for rest in (on, default, off, answer) for marker in markers_in(rest)]
    if closer := _cut_at(template):
        for rest in (on, default, off):
            opener = rest.partition(closer)[0].strip()
            # The prompt may open some other tag first, which a closing tag's name then shows.
            other = "/" in closer and markers.is_marker(opener) and likeness(opener, closer) < _PAIRED
            if opener and not other:
                return Markers(opener, closer)
        return _with_opener(closer, [*written, *markers_in(shared)[-1:], *_markers_of(template)])
    # An empty block turns thinking off. Its opener may be in every prompt, and so be a part of `shared`.
    for rest in (off, answer, default):
        block = [*markers_in(shared)[-1:], *markers_in(rest)]
        for opener, closer in reversed(list(pairwise(block))):
            if opener != closer and likeness(opener, closer) >= _PAIRED:
                own = rest.partition(closer)[0].strip()
                return Markers(own if own.startswith(opener) else opener, closer)
    if not opened or answer.startswith(opened):
        return None
    if off and opened not in off:
        return best_pair([opened], beginnings(off))
    others = [marker for marker in _markers_of(template) if marker not in (shared + opened)]
    pair = best_pair([opened], others or [""])
    if likeness(pair.open, pair.close) >= _PAIRED and _closes(pair.close, opened):
        return pair
    return Markers(opened, _closing_tag(opened)) if markers.is_marker(opened) else None


def _markers_of(template: Template) -> list[str]:
    return list(dict.fromkeys(markers_in(template.source)))[:_MAX_CANDIDATES]


def _cut_at(template: Template) -> str:
    """The string in the template's source at which it cuts the reasoning off an earlier answer."""
    strings = (found[2].replace("\\n", "").strip() for found in _STRING.finditer(template.source))
    candidates = list(dict.fromkeys(filter(markers.is_marker, strings)))[:_MAX_CANDIDATES]
    # One rendering tries them all. The words that survive are those after the cut.
    words = [f"Zq{number}z" for number in range(len(candidates) + 1)]
    content = "".join(word + candidate for word, candidate in zip(words, [*candidates, ""], strict=True))
    text = template.earlier_turn(Reply(content=content)) or ""
    kept = [word in text for word in words]
    if all(kept) or not kept[-1]:
        return ""
    return candidates[len(kept) - 1 - kept[::-1].index(False)]


def _with_opener(closer: str, candidates: Sequence[str]) -> Markers | None:
    pair = best_pair([marker for marker in candidates if marker != closer] or [""], [closer])
    if likeness(pair.open, closer) >= _PAIRED and _closes(closer, pair.open):
        return pair
    return Markers(closer.replace("/", "", 1), closer) if "/" in closer else None


def _closes(closer: str, opener: str) -> bool:
    """Whether the two could be a pair, given that a closing tag differs from its opener only by a slash."""
    return closer.replace("/", "", 1) == opener if "/" in closer else "/" not in opener


def _closing_tag(opener: str) -> str:
    return re.sub(r"^(\W)", r"\1/", opener)


def _tag_pairs(names: Iterable[str]) -> list[Markers]:
    known = dict.fromkeys(names)
    pairs = (Markers(closer.replace("/", "", 1), closer) for closer in known if "/" in closer)
    return [pair for pair in pairs if pair.open in known]


def _from_instructions(text: str) -> Markers | None:
    """A pair of tags that a sentence about thinking mentions."""
    for pair in _tag_pairs(markers_in(text))[:_MAX_MENTIONS]:
        mention = rf"[\w:,][ \n]?{re.escape(pair.open)}.{{0,400}}?{re.escape(pair.close)}"
        found = re.search(mention, text, re.DOTALL)
        if found and _ABOUT_THINKING.search(text, max(found.start() - 60, 0), found.end()):
            return pair
    return None


def _from_tokens(tokens: Iterable[str]) -> Markers | None:
    return next(iter(_tag_pairs(filter(_ABOUT_THINKING.search, tokens))), None)
