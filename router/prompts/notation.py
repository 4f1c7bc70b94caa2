"""Text in a dialect's own notation, for what a chat template doesn't write itself."""

import json
from collections.abc import Sequence
from typing import Any

from thinkroute.actors.dialects.steering import close_reasoning
from thinkroute.schemas import Dialect, HeadedCalls, JsonCalls, LiteralCalls, Messages, TagCalls

Call = tuple[str, dict[str, Any]]


def open_answer(dialect: Dialect, phase: str) -> str:
    """What must be written in this phase before the answer's first character."""
    if phase == "reasoning":
        return close_reasoning(dialect) or ""
    return dialect.calls.answer if isinstance(dialect.calls, Messages) and phase == "undecided" else ""


def next_message(dialect: Dialect) -> str | None:
    """In a dialect made of messages, what ends the reasoning and leaves the next header to the model."""
    return dialect.calls.close[0] + dialect.turn.open if isinstance(dialect.calls, Messages) else None


def write_thought(dialect: Dialect, reasoning: str) -> str:
    think = dialect.think
    return f"{think.open.rstrip()}\n{reasoning}\n{think.close}\n\n" if think else ""


def split_thought(dialect: Dialect, reasoning: str | None, content: str) -> tuple[str | None, str]:
    """Some clients send earlier reasoning back as a think block at the start of the content."""
    think = dialect.think
    if reasoning is None and think and content.lstrip().startswith(think.open):
        reasoning, _, content = content.lstrip().removeprefix(think.open).partition(think.close)
        return reasoning.strip(), content.lstrip()
    return reasoning, content


def write_prefill(dialect: Dialect, phase: str, reasoning: str | None, content: str) -> str:
    """The start of the assistant's turn, left open. Reasoning without content is still going on."""
    thought = ""
    if reasoning is not None and dialect.think and phase != "content":
        opener = "" if phase == "reasoning" else f"{dialect.think.open.rstrip()}\n"
        thought, phase = opener + reasoning, "reasoning"
    return thought + (open_answer(dialect, phase) + content if content else "")


def write_tools(dialect: Dialect, specs: Sequence[dict[str, Any]]) -> str:
    listing = "\n".join(_json(spec) for spec in specs)
    example = write_calls(dialect, [("tool_name", {"argument_name": "value"})])
    return f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"


def write_calls(dialect: Dialect, calls: Sequence[Call]) -> str:
    """Calls as the dialect's models write them. Plain JSON where that takes more than a message's text."""
    spec = dialect.calls
    if isinstance(spec, JsonCalls):
        objects = [
            _json({spec.name_key: name, spec.argument_keys[0]: given} if spec.name_key else {name: given})
            for name, given in calls
        ]
        bodies = (
            [f"[{', '.join(objects)}]"] if spec.array else [spec.gap + body + spec.gap for body in objects]
        )
    elif isinstance(spec, HeadedCalls):
        headed = [_headed(spec, index, call) for index, call in enumerate(calls)]
        bodies = ["".join(headed)] if spec.call.open else headed
    elif isinstance(spec, TagCalls):
        bodies = [_tagged(spec, call) for call in calls]
    elif isinstance(spec, LiteralCalls):
        literals = [_literal(spec, call) for call in calls]
        bodies = [f"[{', '.join(literals)}]"] if spec.array else literals
    else:
        return "\n".join(_json({"name": name, "arguments": given}) for name, given in calls)
    return "\n".join(spec.block.open + body + spec.block.close for body in bodies)


def _headed(spec: HeadedCalls, index: int, call: Call) -> str:
    name, given = call
    if spec.numbered.close:
        name = f"{spec.numbered.open}{name}{spec.numbered.close}{index}"
    gap = "" if spec.arguments.open.startswith(spec.name_end) else spec.name_end
    arguments = spec.arguments.open + gap + _json(given) + gap + spec.arguments.close
    return spec.call.open + "".join(spec.lead) + name + gap + arguments + spec.call.close


def _tagged(spec: TagCalls, call: Call) -> str:
    name, given = call
    pad = "\n" if spec.padded else ""
    tags = []
    for key, value in given.items():
        typed, text = (spec.string_key, value) if isinstance(value, str) else (spec.json_key, _json(value))
        closer = spec.value.close + (key + spec.key.close if spec.item else "")
        tags.append(
            f"{spec.key.open}{key}{typed or spec.key.close}{spec.value.open}{pad}{text}{pad}{closer}{pad}"
        )
    name_end = "" if spec.key.open.startswith(spec.name_end) else spec.name_end
    return f"{pad}{spec.call.open}{name}{name_end}{pad}{''.join(tags)}{spec.call.close}{pad}"


def _literal(spec: LiteralCalls, call: Call) -> str:
    name, given = call
    quote = spec.delimiter
    pairs = [
        key + spec.assign + (quote + value + quote if quote and isinstance(value, str) else _json(value))
        for key, value in given.items()
    ]
    return f"{spec.lead}{name}{spec.arguments.open}{', '.join(pairs)}{spec.arguments.close}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
