"""Dialects derived from made-up templates, in shapes and with markers that no model has."""

import ast
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from tests.support.template_corpus import TOOLS, misreading, renamed, writes_calls
from tests.support.templates import SOURCES
from tests.support.writing import calls_of
from thinkroute.actors import detect_dialect, get_dialect, parse
from thinkroute.actors.dialects.files import from_json, to_json
from thinkroute.actors.parser.writing import write_calls
from thinkroute.schemas import Markers, UnknownDialect

RAW = "{{ v if v is string else v | tojson }}"
JSON_CALL = '<do>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</do>'
THINK = "{% if m.reasoning_content %}<mull>{{ m.reasoning_content }}</mull>{% endif %}"


def template(call=JSON_CALL, *, block=("", ""), between="", think=THINK, text="{{ m.content }}", **more):
    """A chat template around these pieces. A call's piece sees the function as `f`."""
    start, end = more.get("turn", ("<|say|>{{ role }}\n", "<|over|>"))
    pieces = [
        more.get("system", ""),
        "{% for m in messages %}{% set role = m.role %}",
        start,
        f"{{% if role == 'assistant' %}}{think}{text}{{% else %}}{{{{ m.content }}}}{{% endif %}}",
        f"{{% if m.tool_calls %}}{block[0]}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}",
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{block[1]}{{% endif %}}",
        end,
        "{% endfor %}{% if add_generation_prompt %}{% set role = 'assistant' %}",
        start + more.get("prefill", ""),
        "{% endif %}",
    ]
    return "".join(pieces).replace("\n", "{{ '\\n' }}")


def each(argument, separator=""):
    comma = f"{{% if not loop.last %}}{separator}{{% endif %}}"
    return f"{{% for k, v in f.arguments.items() %}}{argument}{comma}{{% endfor %}}"


def in_messages(call):
    def message(kind, text):
        return f"{{% if {text} %}}<|say|>assistant<|kind|>{kind}<|body|>{{{{ {text} }}}}<|over|>{{% endif %}}"

    others = "{% if role != 'assistant' %}"
    return template(
        call and f"<|say|>assistant{call}<|over|>",
        think=message("inner", "m.reasoning_content"),
        text=message("outer", "m.content"),
        turn=(others + "<|say|>{{ role }}<|body|>{% endif %}", others + "<|over|>{% endif %}"),
        prefill="<|say|>assistant",
    )


ARGUMENTS = "{{ f.arguments | tojson }}"
SHAPES = {
    "other keys": template('«do»{"tool": "{{ f.name }}", "input": ' + ARGUMENTS + "}«/do»"),
    "arguments first": template('<do>{"arguments": ' + ARGUMENTS + ', "name": "{{ f.name }}"}</do>'),
    "an id and a type": template(
        '<do>{"id": "{{ c.id }}", "type": "function", "name": "{{ f.name }}", "arguments": '
        + ARGUMENTS
        + "}</do>"
    ),
    "the whole call as JSON": template("<do>{{ c | tojson }}</do>"),
    "arguments as a JSON string": template(
        '<do>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson | tojson }}}</do>'
    ),
    "the name as the key": template('<do>{"{{ f.name }}": ' + ARGUMENTS + "}</do>"),
    "objects in tags in a block": template(block=("<all>\n", "\n</all>"), between="\n"),
    "a fenced object": template("\n```tool_call\n{{ f | tojson }}\n```"),
    "an indented list": template(
        "{{ f | tojson(indent=2) }}", block=("@@RUN@@[\n", "\n]@@END@@"), between=",\n"
    ),
    "a list with no opener": template("{{ f | tojson }}", block=("\n[", "]"), between=", "),
    "ReAct": template("\nAction: {{ f.name }}\nAction Input: " + ARGUMENTS),
    "a name in an attribute": template('<use tool="{{ f.name }}">' + ARGUMENTS + "</use>", between="\n"),
    "a name in tags": template("<use>\n<n>{{ f.name }}</n>\n<a>" + ARGUMENTS + "</a>\n</use>"),
    "an id first": template("[[GO]]{{ c.id }}[[IS]]{{ f.name }}[[WITH]]" + ARGUMENTS + "[[DONE]]"),
    "an id after the name": template('<use tool="{{ f.name }}" id="{{ c.id }}">' + ARGUMENTS + "</use>"),
    "an id in place of the name": template(
        "<go>{{ c.id }}<with>" + ARGUMENTS + "</go>", block=("<all>", "</all>")
    ),
    "a number first": template("<go>{{ loop.index }}<is>{{ f.name }}<with>" + ARGUMENTS + "</go>"),
    "padded tags with JSON values": template(
        "<go {{ f.name }}>\n" + each("<p {{ k }}>\n{{ v | tojson }}\n</p>\n") + "</go>"
    ),
    "a wrapper only before calls": template(
        text="{{ '<pre>' + m.content + '</pre>' if m.tool_calls else m.content }}"
    ),
    "JSON in brackets": template("<go>{{ f.name }}(" + ARGUMENTS + ")</go>"),
    "keywords": template("<go>{{ f.name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")</go>"),
    "keywords in a fence": template(
        "{{ f.name }}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")",
        block=("\n```tool_code\n", "\n```"),
        between="\n",
    ),
    "tags named for their keys": template(
        "<go {{ f.name }}>\n" + each(f"<{{{{ k }}}}>{RAW}</{{{{ k }}}}>\n") + "</go>"
    ),
    "tags of other brackets": template("⟦go {{ f.name }}⟧" + each(f"⟦set {{{{ k }}}}⟧{RAW}⟦/set⟧") + "⟦/go⟧"),
    "square tags": template("[GO]{{ f.name }}" + each(f"[K]{{{{ k }}}}[V]{RAW}[/V]") + "[/GO]"),
    "tags with JSON values": template(
        '<go n="{{ f.name }}">' + each('<p n="{{ k }}">{{ v | tojson }}</p>') + "</go>"
    ),
    "tags with a name element": template(
        "<go>\n<name>{{ f.name }}</name>\n<args>\n"
        + each(f'<p n="{{{{ k }}}}">{RAW}</p>\n')
        + "</args>\n</go>"
    ),
    "tags with an id": template(
        '<go n="{{ f.name }}" id="{{ c.id }}">' + each(f'<p n="{{{{ k }}}}">{RAW}</p>') + "</go>"
    ),
    "a wrapped answer": template(text="{% if m.content %}<tell>{{ m.content }}</tell>{% endif %}"),
    "headings": template(
        think="{% if m.reasoning_content %}## Thinking\n{{ m.reasoning_content }}\n## Reply\n{% endif %}",
        turn=("{{ role | upper }}:\n", "<|over|>\n"),
    ),
    "headings of one shape": template(
        think="{% if m.reasoning_content %}### plan\n{{ m.reasoning_content }}\n### end plan\n{% endif %}"
    ),
    "a block in every turn": template(think="<mull>{{ m.reasoning_content }}</mull>", prefill="<mull>"),
    "unlike think markers": template(
        think="<|alpha|>{{ m.reasoning_content }}<|omega|>", prefill="<|alpha|>"
    ),
    "messages": in_messages("<|kind|>tool @{{ f.name }}<|body|>" + ARGUMENTS),
    "messages of whole calls": in_messages("<|kind|>tool<|body|>{{ f | tojson }}"),
    "messages of tags": in_messages(" for={{ f.name }}<|body|>" + each(f'<p n="{{{{ k }}}}">{RAW}</p>')),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_made_up_format_is_derived_and_read_back(shape):
    dialect = detect_dialect(SHAPES[shape])
    assert dialect.name == "derived"
    assert writes_calls(SHAPES[shape]) or shape == "an id in place of the name"
    assert misreading(SHAPES[shape], dialect) is None
    assert from_json(to_json(dialect)) == dialect
    calls = [("get_weather", {"city": "Oslo", "days": 2}), ("now", {})]
    assert (
        calls_of(parse(dialect, write_calls(dialect, calls), prompt=dialect.turn.open, tools=TOOLS)) == calls
    )


UNREADABLE = {
    "YAML": template("<do>\nname: {{ f.name }}\n" + each("{{ k }}: {{ v }}\n") + "</do>"),
    "escaped values": template("<go {{ f.name }}>" + each("<set {{ k }}>{{ v | e }}</set>") + "</go>"),
    "values without keys": template("<go>{{ f.name }}(" + each("{{ v | tojson }}", ", ") + ")</go>"),
    "values with no closer": template(
        "<|go|>{{ f.name }}" + each(f"<|k|>{{{{ k }}}}<|v|>{RAW}") + "<|done|>"
    ),
    "no name": template("<go>" + ARGUMENTS + "</go>"),
    "the name last": template("<go>" + ARGUMENTS + "<to>{{ f.name }}</go>"),
}


@pytest.mark.parametrize("shape", UNREADABLE)
def test_a_format_that_no_grammar_reads_exactly_is_refused(shape):
    with pytest.raises(UnknownDialect, match=r"no call grammar|misreads a test turn"):
        detect_dialect(UNREADABLE[shape])


@pytest.mark.parametrize("call", ["{% set _ = [].append(f) %}", "{% if messages[-1].role == 'tool' %}"])
@pytest.mark.parametrize("system", ["", "<|im_start|>system <think></think>"])
def test_a_template_whose_calls_cannot_be_seen_is_refused_and_not_taken_to_have_none(call, system):
    call += JSON_CALL + "{% endif %}" * call.startswith("{% if")
    source = template(call, system=system, turn=("<|im_start|>{{ role }}\n", "<|im_end|>"), think="")
    with pytest.raises(UnknownDialect, match="writes calls, but not for a test turn"):
        detect_dialect(source)


CUT = "{{ m.content.split('</mull>')[-1] }}"
OFF = "{% if enable_thinking is false %}<mull>\n</mull>{% endif %}"
DROPPED = {
    "the prompt opens it": template(think="", prefill="<mull>\n"),
    "the prompt closes it": template(think="", prefill=OFF),
    "earlier answers are cut": template(think="", text=CUT),
    "a closer alone turns it off": template(think="", prefill=OFF.replace("<mull>\n", "")),
    "both": template(think="", text=CUT, prefill="<mull>"),
    "the instructions name it": template(
        think="", system="Use this form: <mull> {Your thoughts} </mull> {Answer}."
    ),
}


@pytest.mark.parametrize("witness", DROPPED)
def test_reasoning_that_finished_turns_drop_is_still_found(witness):
    dialect = detect_dialect(DROPPED[witness])
    assert dialect.think == Markers("<mull>", "</mull>")
    assert misreading(DROPPED[witness], dialect, ("<mull>", "</mull>")) is None


@pytest.mark.parametrize(
    ("pieces", "tokens", "think"),
    [
        ({"prefill": "<|mull_start|>"}, [], ("<|mull_start|>", "<|mull_end|>")),
        ({"prefill": "<|mull|>"}, ["<|/mull|>"], ("<|mull|>", "<|/mull|>")),
        ({"prefill": "<|mull|>"}, [], None),
        ({"text": CUT.replace("</mull>", "[END_MULL]")}, ["[BEGIN_MULL]"], ("[BEGIN_MULL]", "[END_MULL]")),
        ({"text": CUT.replace("</mull>", "[END_MULL]")}, [], None),
        ({"system": "Think between <|begin_x|> and <|end_x|>."}, [], ("<|begin_x|>", "<|end_x|>")),
    ],
)
def test_a_think_markers_partner_is_found_or_else_the_template_is_refused(pieces, tokens, think):
    tokenizer = SimpleNamespace(chat_template=template(think="", **pieces), get_added_vocab=lambda: tokens)
    if think:
        assert detect_dialect(tokenizer).think == Markers(*think)
    else:
        with pytest.raises(UnknownDialect, match="but not its partner"):
            detect_dialect(tokenizer)


def test_a_prompt_that_opens_some_other_block_first_is_refused():
    with pytest.raises(UnknownDialect, match="misreads a test turn"):
        detect_dialect(template(think="", text=CUT, prefill="<judge>"))


def test_the_end_of_the_conversation_may_follow_that_of_the_turn():
    source = template() + "{% if not add_generation_prompt %}<|fin|>{% endif %}"
    assert parse(detect_dialect(source), "Yes.<|over|><|fin|>").content == "Yes."


def test_think_markers_in_a_system_prompt_do_not_make_a_template_qwens():
    """As in Phi-4-reasoning, whose turn opener only begins like ChatML's."""
    turn = ("<|im_start|>{{ role }}<|im_sep|>", "<|im_end|>")
    source = template(
        "", think="", turn=turn, system="Use the format: <think> {Thought} </think> {Solution}."
    )
    turn = parse(detect_dialect(source), "<think>Hm.</think>Yes.", prompt="<|im_start|>assistant<|im_sep|>")
    assert (turn.reasoning, turn.content) == ("Hm.", "Yes.")


def test_an_opener_that_ends_every_conversation_is_not_taken_for_the_end_of_a_turn():
    """As in Command A, whose generation prompt only adds the answer's wrapper."""
    source = template("", think="", text="<tell>{{ m.content }}</tell>").partition("{% if add_gen")[0]
    dialect = detect_dialect(source + "<|say|>assistant{{ '\\n' }}{{ '<tell>' if add_generation_prompt }}")
    assert parse(dialect, "Hi.</tell><|over|>", prompt="<|say|>assistant\n<tell>").content == "Hi."


@pytest.mark.parametrize("change", [str, renamed])
def test_llama_4s_own_template_is_read(change):
    module = Path(transformers.__file__).parent / "models/llama4/processing_llama4.py"
    statements = ast.parse(module.read_text(encoding="utf-8")).body
    source = change(
        max(
            (
                node.value.value
                for node in statements
                if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
            ),
            key=len,
        )
    )
    dialect = detect_dialect(source)
    assert dialect.name == ("llama4" if change is str else "derived")
    assert writes_calls(source)
    assert misreading(source, dialect) is None


def test_a_tokenizer_adds_its_end_token_but_no_think_tokens_that_the_template_lacks():
    source = template(think="", turn=("<|say|>{{ role }}\n", "{{ eos_token }}"))
    added = {"<|say|>": 1, "<reason>": 2, "</reason>": 3}
    dialect = detect_dialect(
        SimpleNamespace(chat_template=source, eos_token="<fin>", get_added_vocab=lambda: added)
    )
    assert (dialect.ends, dialect.think) == (("<fin>",), None)


def test_a_template_that_wants_its_calls_without_a_function_member_is_read():
    assert detect_dialect(template().replace("c.function", "c")).calls.block == Markers("<do>", "</do>")


def test_a_space_inside_a_tag_is_a_part_of_its_marker():
    dialect = detect_dialect(SHAPES["tags of other brackets"])
    assert write_calls(dialect, [("f", {"a": "b"})]) == "⟦go f⟧⟦set a⟧b⟦/set⟧⟦/go⟧"


def test_messages_without_calls_are_derived():
    output = "<|kind|>inner<|body|>Hm.<|over|><|say|>assistant<|kind|>outer<|body|>Yes.<|over|>"
    turn = parse(detect_dialect(in_messages("")), output)
    assert (turn.reasoning, turn.content) == ("Hm.", "Yes.")


def test_calls_that_only_the_instructions_show_are_read():
    example = '{% if tools %}Write <go>\n{"name": <name>, "arguments": <object>}\n</go> to call.{% endif %}'
    assert detect_dialect(template("", system=example)).calls.block == Markers("<go>", "</go>")


def test_a_template_that_takes_only_short_ids_gets_them():
    picky = "{% if c.id | length != 9 %}{{ raise_exception('Nine.') }}{% endif %}"
    assert [detect_dialect(template(check + JSON_CALL)).id_length for check in (picky, "")] == [9, None]


def test_the_templates_own_switches_are_found():
    think = THINK.replace("m.reasoning_content %}", "m.reasoning_content and (loop.last or hold_thoughts) %}")
    hints = detect_dialect(
        template(think=think, prefill=OFF.replace("enable_thinking", "deep_think"))
    ).template
    assert (hints.thinking, hints.keep_reasoning) == (("deep_think",), (("hold_thoughts", True),))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("qwen3", "qwen3"),
        ("qwen3_6", "qwen3_coder"),
        ("glm4moe", "glm45"),
        ("glm4_7", "glm47"),
        ("gemma4", "gemma4"),
        ("deepseekv3_v5", "deepseek_v31"),
        ("lfm2_2_5", "lfm2"),
    ],
)
def test_a_renamed_family_writes_and_repairs_as_the_built_in_one_does(name, family):
    derived, known = detect_dialect(renamed(SOURCES[name])), get_dialect(family)
    calls = [("get_weather", {"city": "Oslo", "days": 2, "metric": True}), ("now", {})]
    output = write_calls(known, calls)
    assert write_calls(derived, calls) == renamed(output)
    for marker in filter(None, (known.calls.block.open, known.calls.block.close)):
        for damaged in (output.replace(marker, "", 1), output.replace(marker, marker * 2, 1)):
            expected = parse(known, damaged, prompt=known.turn.open + known.think.close, tools=TOOLS)
            turn = parse(
                derived, renamed(damaged), prompt=derived.turn.open + derived.think.close, tools=TOOLS
            )
            assert json.dumps(calls_of(turn)) == renamed(json.dumps(calls_of(expected))), damaged
