"""The pieces that all three translations write alike."""

from collections.abc import Iterable

from thinkroute.schemas.constraint import CallFormat, Characters, Exact, Many, Series, Shape


def required_shape(calls: CallFormat) -> Shape:
    """The whole output, where it must consist of calls."""
    first = Series((Exact(calls.opener), calls.block))
    return Series((first, Many(Series((Exact(calls.separator), first))))) if calls.repeats else first


def character_class(run: Characters) -> tuple[str, str]:
    """A run as a regular expression, in two pieces: the class and the count."""
    return f"[{class_members(run.allowed)}]", f"{{{run.least},{'' if run.most is None else run.most}}}"


def class_members(characters: Iterable[str]) -> str:
    """Characters for use between square brackets. ASCII punctuation is escaped by its code."""
    return "".join(f"\\u{ord(one):04x}" if one.isascii() and not one.isalnum() else one for one in characters)
