"""All the forms in which one dialect's calls may come, and the reading of a block that tries them in turn.

They are the dialect's own grammar, the siblings that may follow its opener (rule 22), and the forms with no
markers at all (rule 25). Most follow from the dialect's ordinary fields, so a derived dialect has them too.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars import GRAMMARS
from thinkroute.actors.parser.grammars.base import Framing, Grammar
from thinkroute.actors.parser.grammars.tags.lexer import misspelt_formats
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import (
    Dialect,
    HeadedCalls,
    JsonCalls,
    LiteralCalls,
    Messages,
    Repair,
    TagCalls,
    dialect,
)
from thinkroute.schemas.dialect import NO_MARKERS


class Guess(NamedTuple):
    """A form that counts only if the calls fit their tools, and the turn stops on them."""

    framing: Framing
    after_prose: bool


@dataclass(frozen=True, eq=False)
class Forms:
    own: Framing | None
    siblings: dict[str, list[Framing]]
    """By the marker that they begin with, after the opener."""
    guesses: tuple[Guess, ...] = ()
    guess_starts: frozenset[str] = frozenset()
    """The characters that a call with no opener can begin with, unless it begins with its name."""
    tags_after_prose: tuple[str, ...] = ()


NO_FORMS = Forms(None, {})


@lru_cache(maxsize=256)
def forms_of(value: Dialect, repairs: bool) -> Forms:
    spec = value.calls
    stops: tuple[str, ...] = (value.think.close,) if value.think else ()
    if isinstance(spec, Messages):
        stops = (value.turn.open, *spec.close)
        spec = spec.envelope

    def framing(form: dialect.CallSpec, foreign: Repair | None = None) -> Framing:
        return Framing(GRAMMARS[type(form)], form, stops, repairs=repairs, foreign=foreign)

    own = framing(spec) if spec else None
    siblings = [framing(spec.otherwise)] if isinstance(spec, HeadedCalls) and spec.otherwise else []
    if not repairs or value.calls is None:
        return Forms(own, _by_first_marker(siblings, spec))
    misspelt = misspelt_formats(spec) if isinstance(spec, TagCalls) else []
    if spec and spec.block.open:
        others = [*value.siblings, JsonCalls(spec.block, array=True)]
        if isinstance(spec, JsonCalls | LiteralCalls) and not spec.array:
            others.append(replace(spec, array=True))
        if not isinstance(spec, LiteralCalls):
            others += [LiteralCalls(spec.block), LiteralCalls(spec.block, array=True)]
        others += misspelt
        for form in others:
            siblings.append(
                framing(replace(form, block=spec.block, other_blocks=spec.other_blocks), "sibling_form")
            )

    # An array may stand for one object, and one object for an array.
    guesses = [
        Guess(framing(replace(form.calls, array=array), "unmarked_call"), form.after_prose)
        for form in value.unmarked
        for array in ((False, True) if isinstance(form.calls, JsonCalls) else (form.calls.array,))
    ]
    for whole in misspelt:
        without_block = replace(whole, block=whole.call, call=NO_MARKERS, other_blocks=())
        guesses += [
            Guess(framing(form, "misspelt_marker"), after_prose=True) for form in (whole, without_block)
        ]
    firsts = [guess.framing.entries[0] for guess in guesses if guess.framing.entries]
    if own:
        firsts += [
            *own.entries[len(own.openers) :],
            spec.numbered.open if isinstance(spec, HeadedCalls) else "",
        ]
    after_prose = {opener for guess in guesses if guess.after_prose for opener in guess.framing.openers}
    return Forms(
        own,
        _by_first_marker(siblings, spec),
        tuple(guesses),
        frozenset(text[:1] for text in firsts),
        tuple(sorted(after_prose)),
    )


def _by_first_marker(siblings: list[Framing], own: dialect.CallSpec | None) -> dict[str, list[Framing]]:
    table: dict[str, list[Framing]] = {}
    for framing in siblings:
        for marker in (framing.bracket, *framing.call_openers[1:]):
            table.setdefault(marker, []).append(framing)
        # One object may stand for an array, unless the dialect's own grammar has just failed to read it.
        spec = framing.spec
        if isinstance(spec, JsonCalls) and not (isinstance(own, JsonCalls) and own.name_key == spec.name_key):
            table.setdefault("{", []).append(framing)
    return table


def open_grammar(framing: Framing, reader: Reader, calls: Calls) -> Grammar[Any]:
    return framing.grammar(framing, reader, calls)


def read_block(grammar: Grammar[Any], forms: Forms, opener: str, slip: Repair | None = None) -> Reading[None]:
    """Read a block of calls in the dialect's own grammar or else a sibling. `opener` is next, and unread."""
    reader = grammar.reader
    start = reader.offset
    if (yield from grammar.block(slip)) or reader.cut or opener not in grammar.framing.openers:
        return
    furthest = reader.offset
    reader.seek(start + len(opener))
    first = yield from reader.skip_to(*forms.siblings)
    if reader.cut:
        return
    for framing in forms.siblings.get(first or "", ()):
        reader.seek(start)
        if (yield from open_grammar(framing, reader, grammar.calls).block()) or reader.cut:
            return
        furthest = max(furthest, reader.offset)
    reader.seek(furthest)  # text that was read in vain isn't searched for calls again
