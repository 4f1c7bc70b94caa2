"""A call format in llguidance's Lark syntax, for the embedded engine."""

import json
from typing import Any

from thinkroute.router.engines.constraints.loosening import loosened
from thinkroute.router.engines.constraints.shapes import character_class, required_shape
from thinkroute.schemas.constraint import (
    CallFormat,
    Characters,
    Exact,
    JsonValue,
    Many,
    Maybe,
    OneOf,
    Raw,
    Series,
    Shape,
)

_JSON_OPTIONS = {
    # With free whitespace a small model can write blank lines until its limit.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Without this, a model that has begun to escape a letter can only end it as a control character.
    "json_allow_general_unicode_escapes": True,
}
_ANY_TEXT = "/(?s:.*)/"


def lark(calls: CallFormat) -> str:
    """The grammar's source. It matches markers as text, so use it with a `text_vocabulary`."""
    rules: dict[str, str] = {}
    if calls.required:
        start = _expression(required_shape(calls), rules)
    else:
        block = _expression(Series((Raw(calls.opener), calls.block)), rules)
        start = f"{block}* {_ANY_TEXT}" if calls.repeats else f"{block} | {_ANY_TEXT}"
    return "\n".join([f"start: {start}", *(f"{name}{body}" for body, name in rules.items())])


def guidance_schema(schema: dict[str, Any]) -> str:
    """llguidance's copy of a JSON Schema."""
    return json.dumps(loosened(schema, lengths=True) | {"x-guidance": _JSON_OPTIONS})


def text_vocabulary(vocabulary: Any) -> Any:
    """A copy of an `LLTokenizer` in which a special token is just its text, as it is to the other engines.

    llguidance otherwise lets no text match a special token, and most markers are such tokens.
    """
    from llguidance import LLTokenizer, TokenizerWrapper

    class Plain:
        eos_token_id = vocabulary.eos_token
        bos_token_id = None
        special_token_ids = vocabulary.eos_tokens
        tokens = tuple(vocabulary.decode_bytes([token]) for token in range(vocabulary.vocab_size))

        def __call__(self, text: bytes) -> list[int]:
            return list(vocabulary.tokenize_bytes(text, parse_special=True))

    return LLTokenizer(TokenizerWrapper(Plain()), eos_token=vocabulary.eos_tokens)


def _expression(shape: Shape, rules: dict[str, str]) -> str:
    """Lark for a shape. `rules` gathers the rules that it needs, as each one's body and then its name."""
    match shape:
        case Exact(text):
            # llguidance's lexer never backs up, so whole strings that begin alike would hide each other.
            return f"({' '.join(map(_string, text))})" if text else '""'
        case JsonValue(schema):
            return rules.setdefault(f": %json {guidance_schema(schema)}", f"rule{len(rules)}")
        case Characters():
            return "(/{}/{})".format(*character_class(shape))
        case Raw(end):
            return rules.setdefault(f"[lazy]: {_ANY_TEXT} {_string(end)}", f"rule{len(rules)}")
        case Series(parts):
            return f"({' '.join(_expression(part, rules) for part in parts)})" if parts else '""'
        case OneOf(options):
            return f"({' | '.join(_expression(option, rules) for option in options)})"
        case Maybe(part):
            return f"({_expression(part, rules)}?)"
        case Many(part):
            return f"({_expression(part, rules)}*)"


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
