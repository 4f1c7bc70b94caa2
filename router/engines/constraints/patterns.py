"""Picks out the regular expressions that every engine's grammar reads as JSON Schema does.

Engines match a pattern against the whole string, and some against its JSON text, escapes and all. So
`^https://` admits only that text, and `^.+$` no quote. What they all get right is a pattern that is anchored
at both ends, and lists the characters that it takes, all ASCII and none escaped in JSON: `^[A-Z]{2}-\\d+$`.
"""

import re

MAX_LENGTH = 1000
_SHORTHANDS = {r"\d": "0-9", r"\w": "0-9A-Z_a-z"}
_PUNCTUATION = r"[ !#-/:-@\[\]-`{-~]"  # without the double quote and the backslash
_RANGE = r"[0-9]-[0-9]|[A-Z]-[A-Z]|[a-z]-[a-z]"
_MEMBER = rf"{_RANGE}|\\[dw]|\\{_PUNCTUATION}|[0-9A-Za-z !#-%'-,./:-@_`{{|}}]|(?<=\[)-|-(?=\])"
_PIECE = re.compile(
    rf"\[(?P<members>(?:{_MEMBER})+)\]"
    r"|(?P<shorthand>\\[dw])"
    rf"|(?P<literal>\\{_PUNCTUATION}|[0-9A-Za-z !#%&',\-/:-=>@_`~])"
    r"|(?P<count>[?*+]|\{\d{1,3}(?:,\d{0,3})?\})"
    r"|\((?:\?:)?|[|)]"
)


def plain_pieces(pattern: str) -> list[str] | None:
    """What stands between a pattern's anchors, or `None` if an engine might misread it.

    Each piece is a class in square brackets, a count, one of `(`, `|` and `)`, or a character that stands for
    itself. They are spelled in the syntax that regular expressions share with GBNF.
    """
    if not (pattern.startswith("^") and pattern.endswith("$")) or len(pattern) > MAX_LENGTH:
        return None
    pieces: list[str] = []
    position, depth, repeatable = 1, 0, False
    while position < len(pattern) - 1:
        found = _PIECE.match(pattern, position, len(pattern) - 1)
        # A count after `(` or after another count is a lookahead, or a lazy repeat.
        if found is None or (found["count"] and not repeatable):
            return None
        pieces.append(piece := _respell(found))
        depth += (piece == "(") - (piece == ")")
        # In `^a|b$`, each alternative has only one anchor.
        if depth < 0 or (piece == "|" and depth == 0):
            return None
        position, repeatable = found.end(), not found["count"] and piece not in ("(", "|")
    return None if depth else pieces


def _respell(found: re.Match[str]) -> str:
    if members := found["members"] or found["shorthand"]:
        return "[" + re.sub(r"\\.", lambda one: _SHORTHANDS.get(one[0]) or _by_code(one[0]), members) + "]"
    if literal := found["literal"]:
        return literal if literal[-1] in "^$.[]()|{}*+?" else literal[-1]
    return found[0].removesuffix("?:")


def _by_code(escaped: str) -> str:
    return f"\\x{ord(escaped[-1]):02x}"
