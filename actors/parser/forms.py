"""All the forms in which one dialect's calls may come, and the reading of a block that tries them in turn.

They are the dialect's own grammar, the siblings that may follow its opener (rule 22), and the forms with no
markers at all (rule 25). Most follow from the dialect's ordinary fields, so a derived dialect has them too.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars import GRAMMARS
from thinkroute.actors.parser.grammars.base import Framing, Grammar
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.schemas import Dialect, HeadedCalls, JsonCalls, LiteralCalls, Messages, dialect


class Guess(NamedTuple):
    """A form that counts only if the calls fit their tools, and the turn stops on them."""

    framing: Framing
    after_prose: bool


class Forms(NamedTuple):
    own: Framing | None
    siblings: tuple[Framing, ...]
    guesses: tuple[Guess, ...]
    guess_starts: frozenset[str]
    """The characters that a call with no opener can begin with, unless it begins with its name."""
    tags_after_prose: tuple[str, ...]


NO_FORMS = Forms(None, (), (), frozenset(), ())


@lru_cache(maxsize=256)
def forms_of(value: Dialect, repairs: bool) -> Forms:
    spec = value.calls
    stops = (value.think.close,) if value.think else ()
    if isinstance(spec, Messages):
        spec, stops = spec.envelope, (value.turn.open, *spec.close)

    def framing(form: dialect.Calls, *, foreign: bool) -> Framing:
        return Framing(GRAMMARS[type(form)], form, stops, repairs=repairs, foreign=foreign)

    own = framing(spec, foreign=False) if spec else None
    siblings = (
        [framing(spec.otherwise, foreign=False)] if isinstance(spec, HeadedCalls) and spec.otherwise else []
    )
    if not repairs or value.calls is None:
        return NO_FORMS._replace(own=own, siblings=tuple(siblings))
    if spec and spec.block.open:
        others = [*value.siblings, JsonCalls(spec.block, array=True)]
        if isinstance(spec, JsonCalls | LiteralCalls) and not spec.array:
            others.append(replace(spec, array=True))
        for form in others:
            siblings.append(
                framing(replace(form, block=spec.block, other_blocks=spec.other_blocks), foreign=True)
            )

    # An array may stand for one object, and one object for an array.
    guesses = [
        Guess(framing(replace(form.calls, array=array), foreign=True), form.after_prose)
        for form in value.unmarked
        for array in ((False, True) if isinstance(form.calls, JsonCalls) else (form.calls.array,))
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
        tuple(siblings),
        tuple(guesses),
        frozenset(text[:1] for text in firsts),
        tuple(sorted(after_prose)),
    )


def open_grammar(framing: Framing, reader: Reader, calls: Calls) -> Grammar[Any]:
    return framing.grammar(framing, reader, calls)


def read_block(grammar: Grammar[Any], forms: Forms, opener: str) -> Reading[None]:
    """Read a block of calls in the dialect's own grammar or else a sibling. `opener` is next, and unread."""
    reader = grammar.reader
    start = reader.offset
    if (yield from grammar.block()) or reader.cut or opener not in grammar.framing.openers:
        return
    furthest = reader.offset
    for framing in forms.siblings:
        reader.seek(start)
        if (yield from open_grammar(framing, reader, grammar.calls).block()) or reader.cut:
            return
        furthest = max(furthest, reader.offset)
    reader.seek(furthest)  # text that was read in vain isn't searched for calls again
