"""A client's regular expressions, compiled so that none can take unbounded time or memory.

Schemas use lookahead often (zod writes it for every email address), so a linear-time engine won't do. The
`regex` library can match under a timeout. But it unrolls repeats when it compiles, so each pattern's
unrolled size is counted first.
"""

import re
from functools import lru_cache
from typing import Any

MAX_PATTERN_LENGTH = 2_000
MAX_UNROLLED_SIZE = 50_000

_TOKEN = re.compile(
    r"""(?P<open> \( (?: \? (?: [:=!] | <[=!] | P?<\w+> | [ims]+: ) )? (?!\?) )
      | (?P<close> \) )
      | (?P<repeat> (?: [*+?] | \{ (?P<least> \d* ) (?: ,\d* )? \} ) [?+]? )
      | (?P<set> \[\^\] (?! [^[]* \] ) | \[ \^? \]? (?: \\. | [^]\\] )* \] )
      | \(\? [imsu]+ \) | \\[pPu]\{[\w=]+\} | \\k<\w+> | \\. | [^(\[]""",
    re.VERBOSE | re.DOTALL,
)


@lru_cache(maxsize=128)
def compile_pattern(pattern: str) -> Any:
    """A compiled pattern, whose `search` takes `timeout=`.

    Raises:
        ValueError, regex.error: the pattern is too large, or isn't one that JSON Schema allows.
    """
    import regex

    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError("The pattern is too long.")
    pieces: list[str] = []
    sizes, last, position = [0], 0, 0  # the size of each open group, and of what a repeat would apply to
    while position < len(pattern):
        token = _TOKEN.match(pattern, position)
        if token is None or (token["close"] and len(sizes) == 1):
            raise ValueError("The pattern can't be read.")
        text, position = token[0], token.end()
        if token["open"]:
            sizes.append(0)
        elif token["repeat"]:
            extra = last * int(token["least"] or text[0] == "+")
            sizes[-1] += extra
            last += extra
        else:
            last = sizes.pop() + 1 if token["close"] else len(text)
            sizes[-1] += last
        if sizes[-1] > MAX_UNROLLED_SIZE:
            raise ValueError("The pattern repeats too much.")
        pieces.append(_as_python(text))
    return regex.compile("".join(pieces), cache_pattern=False)


def _as_python(token: str) -> str:
    """JSON Schema's patterns are JavaScript's, and this library would read a few tokens otherwise."""
    if token == "[^]":
        return r"[\s\S]"
    if token.startswith(r"\k<"):
        return r"\g" + token[2:]
    token = re.sub(r"\\u\{(\w+)\}|\\.", lambda found: rf"\U{found[1]:0>8}" if found[1] else found[0], token)
    if token.startswith("["):
        return "[" + re.sub(r"(\\.)|\[", lambda found: found[1] or r"\[", token[1:], flags=re.DOTALL)
    return {"$": r"\Z", "{": r"\{"}.get(token, token)
