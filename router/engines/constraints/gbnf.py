"""A call format or an answer's schema in GBNF, the grammar language of llama-server."""

from typing import Any

from thinkroute.router.engines.constraints.gbnf_json import JSON_RULES, Rules, json_rule, literal
from thinkroute.router.engines.constraints.shapes import character_class, class_members, required_shape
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


def gbnf(calls: CallFormat) -> str:
    """The value of a request's `grammar`. It covers the text around the calls too, so it needs no trigger."""
    rules = Rules()
    if calls.required:
        root = _expression(required_shape(calls), rules)
    else:
        block = _expression(calls.block, rules)
        root = _text_until(calls.opener, rules, then=f"{block} root" if calls.repeats else block)
    return _grammar(root, rules)


def answer_gbnf(schema: dict[str, Any]) -> str:
    """The same for an output that is one JSON value."""
    rules = Rules()
    return _grammar(json_rule(schema, rules), rules)


def _grammar(root: str, rules: Rules) -> str:
    return "\n".join([f"root ::= {root}", *rules.lines(), JSON_RULES])


def _expression(shape: Shape, rules: Rules) -> str:
    match shape:
        case Exact(text):
            return literal(text)
        case JsonValue(schema):
            return json_rule(schema, rules)
        case Characters():
            return rules.add("".join(character_class(shape)))
        case Raw(end):
            return _text_until(end, rules, then=None)
        case Series(parts):
            return rules.add(" ".join(_expression(part, rules) for part in parts) or '""')
        case OneOf(options):
            return rules.add(" | ".join(_expression(option, rules) for option in options))
        case Maybe(part):
            return rules.add(f"{_expression(part, rules)}?")
        case Many(part):
            return rules.add(f"{_expression(part, rules)}*")


def _text_until(marker: str, rules: Rules, *, then: str | None) -> str:
    """Any text up to and including the first `marker`. If `then` follows it, the marker needn't come.

    GBNF can't exclude a string, so this spells out a string search: one rule for each count of the marker's
    characters that the text so far ends with.
    """
    key = f"until {marker!r} then {then}"
    if key in rules.named:
        return rules.named[key]
    states = [rules.reserve() for _ in marker]
    rules.named[key] = states[0]
    targets = [*states, then or ""]
    for matched, state in enumerate(states):
        steps = {one: _overlap(marker[:matched] + one, marker) for one in sorted(set(marker))}
        onward = {one: count for one, count in steps.items() if count}
        options = [f"{literal(one)} {targets[count]}" for one, count in onward.items()]
        options.append(f"[^{class_members(onward)}] {states[0]}")
        rules.define(state, " | ".join(options if then is None else [*options, '""']))
    return states[0]


def _overlap(text: str, marker: str) -> int:
    """The length of the longest start of `marker` that `text` ends with."""
    return next(count for count in range(len(text), -1, -1) if text.endswith(marker[:count]))
