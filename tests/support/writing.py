"""Writes a turn as each family's models do. The call formats are spelled out, not read from the dialects."""

import json

from thinkroute.actors import dialect_names, get_dialect
from thinkroute.actors.dialects.catalog import CATALOG
from thinkroute.actors.parser.writing import write_calls
from thinkroute.schemas import Messages

FAMILIES = sorted(dialect.name for dialect in CATALOG if dialect.signs)
CALLERS = [name for name in dialect_names() if get_dialect(name).calls]
THINKERS = [name for name in FAMILIES if get_dialect(name).think]
OF_MESSAGES = ["gpt_oss", "inkling"]
M3 = "]<]minimax[>["
SAMPLE = [("get", {"city": "Oslo\n", "n": 3, "tags": ["a", {"b": True}]}), ("now", {})]


def sampled(names):
    """Run a slow test in these dialects. `make test` takes one for each kind of grammar, and CI takes all."""
    import pytest  # the benchmarks import this module where there is no pytest

    light = ("qwen3", "qwen3_coder", "glm47", "minimax_m3", "mistral", "gemma4", "gpt_oss", "llama3_json")
    cases = [pytest.param(name, marks=() if name in light else pytest.mark.heavy) for name in names]
    return pytest.mark.parametrize("name", cases)


def js(value):
    return json.dumps(value, ensure_ascii=False)


def raw(value, spell=js):
    return value if isinstance(value, str) else spell(value)


def each(form, items, separator=""):
    return separator.join(form(*item) for item in items)


def functions(block, pad, spell):
    def call(name, arguments):
        values = each(
            lambda k, v: f"<parameter={k}>{pad}{raw(v, spell)}{pad}</parameter>\n", arguments.items()
        )
        return f"<{block}>\n<function={name}>\n{values}</function>\n</{block}>"

    return lambda calls: each(call, calls, "\n")


def dsml(block, space=""):
    tag = f"｜DSML｜{space}"

    def value(key, v):
        return f'<{tag}parameter name="{key}" string="{js(isinstance(v, str))}">{raw(v)}</{tag}parameter>\n'

    def call(name, arguments):
        return f'<{tag}invoke name="{name}">\n{each(value, arguments.items())}</{tag}invoke>\n'

    return lambda calls: f"<{tag}{block}>\n{each(call, calls)}</{tag}{block}>"


def deepseek(body, gap):
    def call(name, arguments):
        return f"<｜tool▁call▁begin｜>{body(name, js(arguments))}<｜tool▁call▁end｜>"

    return lambda calls: f"<｜tool▁calls▁begin｜>{each(call, calls, gap)}<｜tool▁calls▁end｜>"


def glm(gap):
    def value(key, v):
        return f"<arg_key>{key}</arg_key>{gap}<arg_value>{raw(v)}</arg_value>{gap}"

    return lambda calls: each(
        lambda n, a: f"<tool_call>{n}{gap}{each(value, a.items())}</tool_call>", calls, gap
    )


def kimi(calls):
    body = "".join(
        f"<|tool_call_begin|>functions.{name}:{n}<|tool_call_argument_begin|>{js(arguments)}<|tool_call_end|>"
        for n, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{body}<|tool_calls_section_end|>"


def minimax_m2(calls):
    def call(name, arguments):
        values = each(lambda k, v: f'<parameter name="{k}">{raw(v)}</parameter>\n', arguments.items())
        return f'<invoke name="{name}">\n{values}</invoke>\n'

    return f"<minimax:tool_call>\n{each(call, calls)}</minimax:tool_call>"


def element(key, value):
    if isinstance(value, list | dict):
        value = each(element, value.items() if isinstance(value, dict) else [("item", v) for v in value])
    return f"{M3}<{key}>{raw(value)}{M3}</{key}>"


def minimax_m3(calls):
    body = each(lambda n, a: f'{M3}<invoke name="{n}">{each(element, a.items())}{M3}</invoke>\n', calls)
    return f"{M3}<tool_call>\n{body}{M3}</tool_call>"


def gemma(value):
    if isinstance(value, dict):
        return "{" + each(lambda k, v: f"{k}:{gemma(v)}", value.items(), ",") + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else js(value)


def pythonic(calls, spell, separator):
    return each(
        lambda n, a: f"{n}({each(lambda k, v: f'{k}={spell(v)}', a.items(), ', ')})", calls, separator
    )


def cohere(calls):
    objects = [{"tool_call_id": str(i), "tool_name": n, "parameters": a} for i, (n, a) in enumerate(calls)]
    return "<|START_ACTION|>[\n    " + ",\n    ".join(map(js, objects)) + "\n]<|END_ACTION|>"


def hermes(name, arguments):
    return f"<tool_call>\n{js({'name': name, 'arguments': arguments})}\n</tool_call>"


def harmony(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{js(arguments)}"


def inkling(name, arguments):
    return f"{name}<|content_invoke_tool_json|>{js({'name': name, 'args': arguments})}<|end_message|>"


CALLS = {
    "qwen3": lambda calls: each(hermes, calls, "\n"),
    "qwen3_coder": functions("tool_call", "\n", js),
    "nemotron3": functions("tool_call", "\n", repr),
    "seed_oss": functions("seed:tool_call", "", repr),
    "deepseek_r1": deepseek(lambda name, text: f"function<｜tool▁sep｜>{name}\n```json\n{text}\n```", "\n"),
    "deepseek_v31": deepseek(lambda name, text: f"{name}<｜tool▁sep｜>{text}", ""),
    "deepseek_v32": dsml("function_calls"),
    "deepseek_v4": dsml("tool_calls"),
    "deepseek_v41": dsml("calls", " "),
    "glm45": glm("\n"),
    "glm47": glm(""),
    "kimi_k2": kimi,
    "minimax_m2": minimax_m2,
    "minimax_m3": minimax_m3,
    "mistral": lambda calls: each(lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{js(a)}", calls),
    "cohere_command4": cohere,
    "gpt_oss": lambda calls: each(harmony, calls, "<|call|><|start|>assistant"),
    "apertus": lambda calls: f"<|tools_prefix|>{js([{n: a} for n, a in calls])}<|tools_suffix|>",
    "gemma4": lambda calls: each(lambda n, a: f"<|tool_call>call:{n}{gemma(a)}<tool_call|>", calls),
    "inkling": lambda calls: each(inkling, calls, "<|message_model|>"),
    "llama3_json": lambda calls: (
        "<|python_tag|>" + "; ".join(js({"name": n, "parameters": a}) for n, a in calls)
    ),
    "lfm2": lambda calls: f"<|tool_call_start|>[{pythonic(calls, repr, ', ')}]<|tool_call_end|>",
    "olmo3": lambda calls: "<function_calls>" + pythonic(calls, js, "\n") + "</function_calls>",
}


def calls_text(dialect, calls):
    """Calls as spelled out here, or by the product's own writer for the families that aren't."""
    return CALLS[dialect](calls) if dialect in CALLS else write_calls(get_dialect(dialect), calls)


def call_spec(dialect):
    """The dialect's call format. In one made of messages, that is its envelope, if it has one."""
    spec = get_dialect(dialect).calls
    return spec.envelope if isinstance(spec, Messages) else spec


SHOWN = {
    "inline": ("Write `{}` to run it.", ""),
    "inline, at the end": ("Write `{}`", ""),
    "inline, doubled": ("Write ``run: {}`` to run it.", ""),
    "inline, over lines": ("Write `run:\n{}` to run it.", ""),
    "indented": ("For example:\n\n    {}\n\nI have not run it.", "    "),
    "indented by a tab": ("For example:\n\n\t$ echo\n\t{}\n\nI have not run it.", "\t"),
    "quoted": ("The log shows:\n\n> {}\n\nThat was the cause.", "> "),
    "quoted, lazily": ("The log shows:\n> Sent {}\n\nThat was the cause.", ""),
    "fenced": ("Like so:\n~~~\n{}\n~~~\nNothing was run.", ""),
    "fenced, in a list": ("1. ```\n   {}\n   ```\n2. Wait.", "   "),
}
"""The ways in which Markdown shows an example: a text, and what goes before each further line."""


def shown(dialect, form, calls):
    """An answer that shows these calls."""
    value, (text, prefix) = get_dialect(dialect), SHOWN[form]
    opener = value.turn.open if isinstance(value.calls, Messages) else ""
    return text.format((opener + calls_text(dialect, calls)).replace("\n", "\n" + prefix))


def prompt_of(dialect):
    """A prompt that leaves the model to open its think block."""
    return "Hello." + get_dialect(dialect).turn.open


def write_turn(dialect, reasoning=None, content=None, calls=()):
    """The output that follows `prompt_of(dialect)`. `calls` are pairs of name and arguments."""
    value = get_dialect(dialect)
    pieces = []
    if reasoning and value.think:
        pieces.append(value.think.open + reasoning + value.think.close)
    if content:
        opener, closer = {
            "gpt_oss": ("<|channel|>final<|message|>", "<|end|>" if calls else ""),
            "inkling": ("<|content_text|>", "<|end_message|>"),
            "cohere_command4": ("<|START_TEXT|>", "<|END_TEXT|>"),
        }.get(dialect, ("", ""))
        pieces.append(opener + content + closer)
    if calls:
        pieces.append(CALLS[dialect](calls))
    return (value.turn.open if dialect in OF_MESSAGES else "").join(pieces)


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(item) for key, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [schema_of(item) for item in value]}
    return {
        "type": {str: "string", int: "integer", float: "number", bool: "boolean"}.get(type(value), "null")
    }


def tools_for(calls):
    return [
        {
            "type": "function",
            "function": {"name": name, "description": "A tool.", "parameters": schema_of(arguments)},
        }
        for name, arguments in calls
    ]


def calls_of(turn):
    """A turn's calls in the form that `write_turn` takes. A bad call has its status for arguments."""
    return [(c.name, json.loads(c.arguments) if c.status == "ok" else c.status) for c in turn.tool_calls]
