"""Gives a raw value the type that its schema admits (rule 21)."""

from decimal import Decimal, DecimalException

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.grammars.notation import Notation, scalar
from thinkroute.actors.parser.lexicon import Lexicon
from thinkroute.actors.parser.reader import Reader
from thinkroute.actors.parser.tools import Types, type_of

_LEXICON = Lexicon(ends=())
_WORD_TYPES = {"true": "boolean", "false": "boolean", "null": "null"}


def typed(text: str, types: Types) -> str:
    """The JSON for a raw value."""
    literal = text.strip()
    if literal.startswith(("{", "[", "(")):
        value = json_text.load(literal)
        if value is json_text.INVALID:
            value = json_text.load(_from_python(literal, sets="string" not in types))
        if value is not json_text.INVALID and type_of(value) in types:
            return json_text.dump(value)
    elif word := scalar(literal):
        if _WORD_TYPES.get(word, "number") in types:
            return word
        if "integer" in types and word not in _WORD_TYPES and (integer := _integer(word)):
            return integer
    return json_text.dump(text)


def admitted(text: str, types: Types) -> str | None:
    """Like `typed`, but `None` if the value is of no admitted type."""
    value = typed(text, types)
    return value if value[0] != '"' or "string" in types else None


def _integer(number: str) -> str | None:
    try:
        exact = Decimal(number)  # a float would round a long one
        whole = exact.to_integral_value()
    except DecimalException:
        return None
    return (f"{whole:f}" if whole else "0") if exact == whole else None


def _from_python(literal: str, *, sets: bool) -> str:
    """The JSON for a container in Python's notation. Empty if it is none."""
    reader = Reader(_LEXICON)
    reader.push(literal)
    reader.end(cut=False)
    pieces: list[str] = []
    try:
        next(Notation(reader, sets=sets).value(pieces.append))  # with all its input there, it never waits
    except StopIteration as result:
        # "(1)" is a number in brackets, or prose, and no tuple.
        if result.value and reader.exhausted and (literal[0] != "(" or "," in literal or literal == "()"):
            return "".join(pieces)
    return ""
