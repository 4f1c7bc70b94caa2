"""Finds a built-in dialect by its name, or by the name of a parser of vLLM or SGLang. No I/O."""

from difflib import get_close_matches

from thinkroute.actors.dialects.catalog import CATALOG
from thinkroute.actors.dialects.families import FAMILIES
from thinkroute.schemas import Dialect, UnknownDialect

BUILT_IN = (*CATALOG, *FAMILIES)

_NO_FORMAT = (
    "That parser has no format of its own: it reads a description that comes with the tokenizer. "
    "Leave the dialect out, and it is detected from the chat template."
)
_NOT_BUILT_IN = (
    "That parser's format isn't built in. Leave the dialect out, and it is detected or derived from the chat "
    "template, or give a dialect file."
)
REFUSED = {
    "deepseek_v3": "It means different formats in vLLM and SGLang. Choose deepseek_r1 (R1, V3, V3-0324), "
    "deepseek_v31 (V3.1, V3.2-Exp) or deepseek_v32 (V3.2).",
    "hf": _NO_FORMAT,
    "response_template": _NO_FORMAT,
    **dict.fromkeys(("ergo", "ernie55", "flint", "gigachat4", "granite_toolcall_parser"), _NOT_BUILT_IN),
    **dict.fromkeys(("inkling2", "qwen4", "ripple", "xing4_0"), _NOT_BUILT_IN),
    **dict.fromkeys(("zaya", "zaya_xml", "zyphra_xml"), _NOT_BUILT_IN),
}
"""Parser names that stand for no one built-in format, each with what to do instead."""


_BY_NAME = {name: dialect for dialect in BUILT_IN for name in (dialect.name, *dialect.aliases)}


def dialect_names() -> list[str]:
    """The names of the built-in dialects."""
    return sorted(dialect.name for dialect in BUILT_IN)


def by_name(given: str) -> Dialect:
    """The built-in dialect with this name or alias, in any letter case, with `-` or `_`.

    Raises:
        UnknownDialect
    """
    name = given.strip().lower().replace("-", "_")
    if found := _BY_NAME.get(name):
        return found
    choices = f"The dialects are: {', '.join(dialect_names())}."
    if name in REFUSED:
        raise UnknownDialect(f"{given!r} names no one dialect. {REFUSED[name]} {choices}")
    nearest = get_close_matches(name, _BY_NAME, n=1)
    hint = f" Did you mean {_BY_NAME[nearest[0]].name!r}?" if nearest else ""
    raise UnknownDialect(
        f"Unknown dialect {given!r}.{hint} {choices} "
        "The path of a dialect's file has a slash in it, or ends in .json."
    )
