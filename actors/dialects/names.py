"""Finding a dialect by its name, or by the name that vLLM or SGLang gives its parser."""

from difflib import get_close_matches

from thinkroute.actors.dialects.catalog import CATALOG
from thinkroute.schemas import Dialect, UnknownDialect

_ALIASES = {
    "apertus": ("apertus2509",),
    "cohere_command4": ("cohere_command3",),
    "deepseek_r1": ("deepseekv3",),
    "deepseek_v31": ("deepseekv31",),
    "deepseek_v32": ("deepseekv32",),
    "deepseek_v4": ("deepseekv4",),
    "deepseek_v41": ("deepseekv41",),
    "glm45": ("glm",),
    "gpt_oss": ("openai", "openai_gptoss"),
    "llama3_json": ("llama3", "llama4_json"),
    "minimax_m2": ("minimax",),
    "minimax_m2_append_think": ("minimax_append_think",),
    "nemotron3": ("nemotron_3", "nemotron_v3"),
    "qwen3": ("hermes", "qwen", "qwen25", "qwen3_json"),
    "qwen3_coder": ("qwen3_xml",),
}

# Names that people have, and that would mislead them if we took the nearest dialect.
_REFUSED = {
    "deepseek_v3": "It means different formats in vLLM and SGLang. Choose deepseek_r1 (R1, V3, V3-0324), "
    "deepseek_v31 (V3.1, V3.2-Exp) or deepseek_v32 (V3.2).",
    "kimi": "SGLang's parser of that name reads ◁think▷ blocks, which no dialect does. "
    "For Kimi K2, choose kimi_k2.",
}

_BY_NAME = {name: dialect for dialect in CATALOG for name in (dialect.name, *_ALIASES.get(dialect.name, ()))}


def dialect_names() -> list[str]:
    """The names of the built-in dialects."""
    return sorted(dialect.name for dialect in CATALOG)


def aliases_of(name: str) -> tuple[str, ...]:
    return _ALIASES.get(get_dialect(name).name, ())


def get_dialect(dialect: str | Dialect) -> Dialect:
    """The dialect with this name or alias, in any letter case and with `-` or `_`. A `Dialect` is itself.

    Raises:
        UnknownDialect
    """
    if isinstance(dialect, Dialect):
        return dialect
    name = str(dialect).strip().lower().replace("-", "_")
    if found := _BY_NAME.get(name):
        return found
    if name in _REFUSED:
        raise UnknownDialect(f"{dialect!r} names no one dialect. {_REFUSED[name]}")
    nearest = get_close_matches(name, _BY_NAME, n=1)
    hint = f" Did you mean {_BY_NAME[nearest[0]].name!r}?" if nearest else ""
    raise UnknownDialect(
        f"Unknown dialect {dialect!r}.{hint} The dialects are: {', '.join(dialect_names())}."
    )
