"""A call format as one of xgrammar's structural tags, which vLLM and SGLang take in `response_format`."""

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


def structural_tag(calls: CallFormat) -> dict[str, Any]:
    """The whole value of `response_format`."""
    if calls.required:
        return {"type": "structural_tag", "format": _format(required_shape(calls))}
    # Free text in which the opener starts a block. `triggered_tags` would need a closing marker, too.
    dispatch = {"type": "dispatch", "rules": [[calls.opener, _format(calls.block)]], "loop": calls.repeats}
    return {"type": "structural_tag", "format": dispatch}


def _format(shape: Shape) -> dict[str, Any]:
    match shape:
        case Exact(text):
            return {"type": "const_string", "value": text}
        case JsonValue(schema):
            return {"type": "json_schema", "json_schema": loosened(schema)}
        case Characters():
            return {"type": "regex", "pattern": "".join(character_class(shape))}
        case Raw(end):
            return {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": end}
        case Series(parts):
            # xgrammar refuses a sequence with no elements.
            return {"type": "sequence", "elements": [_format(part) for part in parts or (Exact(""),)]}
        case OneOf(options):
            return {"type": "or", "elements": [_format(option) for option in options]}
        case Maybe(part):
            return {"type": "optional", "content": _format(part)}
        case Many(part):
            return {"type": "star", "content": _format(part)}
