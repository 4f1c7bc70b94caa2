"""Finds the markers around a template's reasoning.

The best witness is a finished turn that has reasoning. Many templates drop that, so the others are,
in order: the generation prompt, the marker at which the template cuts earlier answers, and a pair
of markers that its instructions mention.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from thinkroute.actors.detection.derivation.markers import (
    MARKER,
    beginnings,
    best_pair,
    common_prefix,
    endings,
    gaps,
    is_marker,
    likeness,
    markers_in,
    without_prefix,
    without_suffix,
)
from thinkroute.actors.detection.derivation.turns import (
    ANSWER,
    NAME,
    ONE_CALL,
    THOUGHT,
    TurnRenderer,
    Utterance,
)
from thinkroute.schemas import Markers

_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_OPENING_WORD = re.compile("(?<![a-z])(?:begin|start)(?![a-z])", re.IGNORECASE)
_CLOSING_WORD = re.compile("(?<![a-z])(?:end|close)(?![a-z])", re.IGNORECASE)
_STRING = re.compile(r"""(?=(['"])([^'"{}\n]{3,60})\1)""")
_PAIRED = 0.9  # The likeness from which two markers count as a pair with no other evidence.
_MAX_CANDIDATES = 200
_MAX_MENTIONS = 8


def find_think(
    template: TurnRenderer, shared: str, heads: Sequence[str], tokens: Collection[str]
) -> Markers | None:
    """The think markers, if the template shows any. If it shows only one of the two, the other is empty.

    Args:
        shared: what every prompt and turn begins with.
        heads: the generation prompts with thinking on, by default and off, then the text before an answer.
        tokens: the tokenizer's added tokens. They can only supply the partner of a marker that the template
            has, since models that never think, such as Granite 4.0, have think tokens too.
    """
    rests = [without_prefix(head, shared).strip() for head in heads]
    return (
        _from_turn(template, shared, rests[0])
        or _from_prompts(template, shared, rests, [*_markers_of(template), *tokens])
        or _from_instructions(template.instructions(tools=False))
    )


def _from_turn(template: TurnRenderer, shared: str, prefill: str) -> Markers | None:
    found = [
        gaps(template.turn(Utterance(THOUGHT, ANSWER)), THOUGHT, ANSWER),
        gaps(template.turn(Utterance(THOUGHT, calls=ONE_CALL)), THOUGHT, NAME),
    ]
    witnesses = [witness for witness in found if witness]
    if not witnesses:
        return None
    head, after, _ = witnesses[0]
    # The closer is what comes both before an answer and before a call, unless a call needs none.
    after = common_prefix(after, witnesses[-1][1]).strip() or after.strip()
    if call := gaps(template.turn(Utterance(calls=ONE_CALL)), NAME):
        after = without_suffix(after, without_prefix(call[0], shared)).strip() or after
    own = without_prefix(head, shared).strip()
    if not after:
        return None
    whole = MARKER.match(own) or (own and shared.endswith("\n"))
    if whole or (prefill and not own):
        return best_pair([own or prefill], beginnings(after))
    # Some or all of the opener is in every turn, so only its likeness to the closer shows where it begins.
    openers = [text for text in endings(head.strip()) if len(text) >= len(own)]
    return best_pair(openers[1:] or openers, beginnings(after))


def _from_prompts(
    template: TurnRenderer, shared: str, rests: Sequence[str], known: Sequence[str]
) -> Markers | None:
    on, default, off, answer = rests
    # A marker that ends `shared` may be an opener that every prompt has.
    always = [marker for marker in markers_in(shared)[-1:] if shared.rstrip().endswith(marker)]
    if closer := _cut_at(template):
        for rest in (on, default, off):
            opener = rest.partition(closer)[0].strip()
            # The prompt may open some other tag first, which a closing tag's name then shows.
            other = "/" in closer and is_marker(opener) and likeness(opener, closer) < _PAIRED
            if opener and not other:
                return Markers(opener, closer)
        return _with_opener(closer, known)
    # An empty block turns thinking off.
    for rest in (off, answer, default):
        for opener, closer in reversed(list(pairwise([*always, *markers_in(rest)]))):
            if opener != closer and likeness(opener, closer) >= _PAIRED and closer not in on:
                own = rest.partition(closer)[0].strip()
                return Markers(own if own.startswith(opener) else opener, closer)
    opened = on or default
    if opened and off and opened not in off and not answer.startswith(opened):
        return best_pair([opened], beginnings(off))
    if lone := next((rest for rest in (off, answer, default) if is_marker(rest) and _openers_for(rest)), ""):
        return _with_opener(lone, known)
    return _with_closer(opened, known) if is_marker(opened) and not answer.startswith(opened) else None


def _markers_of(template: TurnRenderer) -> list[str]:
    return list(dict.fromkeys(markers_in(template.source)))[:_MAX_CANDIDATES]


def _cut_at(template: TurnRenderer) -> str:
    """The string in the template's source at which it cuts the reasoning off an earlier answer."""
    strings = (found[2].replace("\\n", "").strip() for found in _STRING.finditer(template.source))
    candidates = list(dict.fromkeys(filter(is_marker, strings)))[:_MAX_CANDIDATES]
    # One rendering tries them all. The words that survive are those after the cut.
    words = [f"Zq{number}z" for number in range(len(candidates) + 1)]
    content = "".join(word + candidate for word, candidate in zip(words, [*candidates, ""], strict=True))
    text = template.earlier_turn(Utterance(content=content)) or ""
    kept = [word in text for word in words]
    if all(kept) or not kept[-1]:
        return ""
    return candidates[len(kept) - 1 - kept[::-1].index(False)]


def _openers_for(closer: str) -> list[str]:
    """What this marker would close, by the usual ways to spell a pair. Empty if it looks like no closer."""
    if "/" in closer:
        return [closer.replace("/", "", 1)]
    if found := re.fullmatch(r"(\W)(\w+)\|(\W)", closer):
        return [f"{found[1]}|{found[2]}{found[3]}"]
    if not (found := _CLOSING_WORD.search(closer)):
        return []
    words = (word.upper() if found[0].isupper() else word for word in ("begin", "start", "open"))
    return [closer[: found.start()] + word + closer[found.end() :] for word in words]


def _with_opener(closer: str, known: Sequence[str]) -> Markers:
    """The pair that this closes. Its opener is empty if nothing says what it is."""
    openers = _openers_for(closer)
    if len(openers) != 1:
        openers = [opener for opener in openers if opener in known]
    return Markers(openers[0] if openers else "", closer)


def _with_closer(opener: str, known: Sequence[str]) -> Markers:
    """The pair that this opens. Its closer is empty if nothing says what it is."""
    if closer := next((marker for marker in known if opener in _openers_for(marker)), ""):
        return Markers(opener, closer)
    if found := _OPENING_WORD.search(opener):
        return Markers(opener, opener.replace(found[0], "END" if found[0].isupper() else "end", 1))
    # A plain tag has only one way to close.
    return Markers(opener, f"{opener[0]}/{opener[1:]}" if re.fullmatch(r"\W[\w:]+\W", opener) else "")


def _tag_pairs(names: Iterable[str]) -> list[Markers]:
    known = dict.fromkeys(names)
    return [Markers(opener, closer) for closer in known for opener in _openers_for(closer) if opener in known]


def _from_instructions(text: str) -> Markers | None:
    """A pair of tags that a sentence about thinking mentions."""
    for pair in _tag_pairs(markers_in(text))[:_MAX_MENTIONS]:
        mention = rf"[\w:,][ \n]?{re.escape(pair.open)}.{{0,400}}?{re.escape(pair.close)}"
        found = re.search(mention, text, re.DOTALL)
        if found and _ABOUT_THINKING.search(text, max(found.start() - 60, 0), found.end()):
            return pair
    return None
