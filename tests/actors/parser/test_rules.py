"""Single points of docs/parsing.md that the cases and the fault kinds don't reach."""

import json
import re

import msgspec
import pytest

from tests.support.parsing import events_of, streamed
from tests.support.writing import CALLS, FAMILIES, M3, calls_of, tools_for, write_turn
from thinkroute.actors import Parser, get_dialect, parse
from thinkroute.schemas import (
    ContentChunk,
    Dialect,
    Finished,
    HeadedCalls,
    InvalidDialect,
    InvalidItem,
    InvalidOptions,
    InvalidTools,
    JsonCalls,
    LiteralCalls,
    Markers,
    Messages,
    Options,
    ReasoningChunk,
    ReasoningRetracted,
    StreamClosed,
    TagCalls,
    Tool,
)

TURN = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
LS = ("ls", {"path": "."})
TOOLS = tools_for([LS])
CALL = CALLS["qwen3"]([LS])


def read(output, finish="stop", *, dialect="qwen3", prompt=TURN, tools=TOOLS, **options):
    setup = {"prompt": prompt, "tools": tools, "options": Options(**options)}
    turn = parse(dialect, output, finish=finish, **setup)
    assert streamed(dialect, output, finish, **setup) == turn
    return turn


def parts(output, finish="stop", **setup):
    turn = read(output, finish, **setup)
    return turn.reasoning, turn.content


def test_text_is_emitted_as_soon_as_no_rule_holds_it():
    parser = Parser("qwen3", prompt=TURN + "<think>\n")
    steps = [("a ", "a"), ("<", ""), ("/th", ""), ("in", ""), ("g", " </thing"), ("</think>\n\n", "")]
    steps += [("b </th", "b"), ("e <tool", " </the <tool"), ("<|im", ""), ("!", "<|im!")]
    assert [(text, "".join(event.text for event in parser.feed(text))) for text, _ in steps] == steps


def test_an_end_of_turn_marker_counts_only_at_the_end():
    turn = read("a<|im_end|>b<|im_end|>\n", "length")
    assert (turn.content, turn.finish) == ("a<|im_end|>b", "stop")
    assert read("a<|im_end|>", "cancelled").finish == "cancelled"


@pytest.mark.parametrize(
    ("prompt", "output", "expected"),
    [
        (TURN + "<think>\nSo far", " so good</think>Yes", (" so good", "Yes")),
        (TURN + "The capital is ", "Lima", (None, "Lima")),
        (TURN + "<think>a</thi", "nk>Yes", (None, "Yes")),
        (TURN + "a <tool_call>", " is a tag", (None, " is a tag")),
        ("No opener here <think>\n", "a</think>b", ("a", "b")),
        ("No opener here </think>\n", "a", (None, "a")),
        ("A <think> in the middle", "a", (None, "a")),
        (TURN + "<think>x<|im_end|>\n<|im_start|>user\nHi", "a", (None, "a")),
        ("filler " * 5000 + TURN + "<think>" + "long " * 5000, "a</think>b", ("a", "b")),
    ],
    ids=range(9),
)
def test_the_output_continues_the_prompt(prompt, output, expected):
    assert parts(output, prompt=prompt) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (" \n<think>a</think>b", ("a", "b")),
        ("</think></think>b", (None, "b")),
        ("Use <think> tags", (None, "Use <think> tags")),
        ("<think>a <think> b</think>c", ("a <think> b", "c")),
        ("<think>a</think><think>b</think>c", ("a\nb", "c")),
        ("<think>`x`</think>`y`", ("`x`", "`y`")),
        ("<think>`x` `</think>` z</think>y", ("`x` `</think>` z", "y")),
        ("<think>a `\n`</think>`</think>y", ("a `\n`</think>`", "y")),
        ("<think>a `</think>y", ("a `", "y")),
    ],
)
def test_think_markers(output, expected):
    assert parts(output) == expected


def test_reasoning_that_becomes_the_answer_is_retracted_first():
    assert events_of("glm47", ["It is", " 4."]) == [
        ReasoningChunk(text="It is"),
        ReasoningChunk(text=" 4."),
        ReasoningRetracted(),
        ContentChunk(text="It is 4."),
        Finished(reason="stop"),
    ]
    assert parts("<think>a</think>", force_nonempty_content=True) == (None, "a")
    assert parts(f"<think>a</think>{CALL}", force_nonempty_content=True) == ("a", None)
    assert parts(f"<think>a\n{CALL}", unclosed="content") == ("a", None)


def test_buffered_reasoning_is_one_chunk_at_the_blocks_end():
    parser = Parser("qwen3", options=Options(stream_reasoning=False))
    assert [list(parser.feed(text)) for text in ("<think>", "a", " b", "</think>")] == [
        *([], [], []),
        [ReasoningChunk(text="a b")],
    ]


def test_preserved_whitespace_still_loses_framing():
    assert parts(f"\n<think> a </think> b {CALL}\n{CALL} c ", whitespace="preserve") == (" a ", " b  c ")


@pytest.mark.parametrize(
    ("output", "content", "fragment"),
    [
        ("a \n<to", "a \n", "<to"),
        ("a \n<", "a \n<", None),
        ('a <tool_call>\n{"name": "l', "a ", '<tool_call>\n{"name": "l'),
        ("a <|im_e", "a ", "<|im_e"),
        (" \n", None, None),
    ],
)
def test_a_cut_flushes_whitespace_and_reports_half_a_marker(output, content, fragment):
    turn = read(output, "cancelled")
    assert (turn.content, turn.fragment) == (content, fragment)


@pytest.mark.parametrize(
    ("name", "is_call"), [("n" * 256, True), ("n" * 257, False), ("a b", False), ("a<b", False), ("", False)]
)
@pytest.mark.parametrize("dialect", ["qwen3", "qwen3_coder", "kimi_k2", "mistral", "gemma4", "lfm2"])
def test_what_a_name_may_be(dialect, name, is_call):
    output = CALLS[dialect]([(name, {})])
    turn = read(output, dialect=dialect, prompt=None)
    assert (calls_of(turn), turn.content) == (([(name, {})], None) if is_call else ([], output))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"name": "ls"}', {}),
        ('{"name": "ls", "parameters": {"path": "."}}', {"path": "."}),
        ('{"type": "function", "name": "l\\u0073", "arguments": {}, "id": "7"}', {}),
        ('{"name": "ls", "arguments": {"path": "."}', {"path": "."}),
        (
            '{"name": "ls", "arguments": {"a": ' + "[" * 127 + "]" * 127 + "}}",
            json.loads('{"a": ' + "[" * 127 + "]" * 127 + "}"),
        ),
        ('{"name": "ls", "arguments": {"a": ' + "[" * 128 + "]" * 128 + "}}", "malformed"),
        ('{"name": "ls", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}", "malformed"),
        ('{"name": "ls", "arguments": {"a": {"b": 1}', "malformed"),
        ('{"name": "ls", "arguments": {"a": 1,}}', "malformed"),
        ('{"name": "ls", "arguments": [1]}', "malformed"),
        ('{"name": "ls", "arguments": "."}', "malformed"),
        ('{"name": "ls", "path": "."}', "malformed"),
    ],
    ids=range(12),
)
@pytest.mark.parametrize("closer", ["", "\n</tool_call>"])
def test_a_json_calls_status(body, expected, closer):
    turn = read(f"<tool_call>\n{body}{closer}")
    assert (calls_of(turn), turn.content) == ([("ls", expected)], None)


@pytest.mark.parametrize(
    ("rest", "finish", "expected"),
    [
        ("</parameter>\n", "stop", {"path": "."}),
        ("</parameter>\n", "length", "truncated"),
        ("</parameter>\n</function>", "length", {"path": "."}),
        ("</parameter>\n</tool_call>", "stop", {"path": "."}),
        ("</parameter>\n</parameter>\n</function>", "stop", {"path": "."}),
        ("</parameter>\n\n</parameter>\n</function>", "stop", {"path": ".\n</parameter>\n"}),
        ("<parameter=other>\n</parameter>", "stop", {"path": ".\n<parameter=other>"}),
        ("</function>\nmore\n</parameter>", "stop", {"path": ".\n</function>\nmore"}),
        ("", "stop", "malformed"),
    ],
)
def test_where_tagged_arguments_close(rest, finish, expected):
    turn = read(f"<tool_call>\n<function=ls>\n<parameter=path>\n.\n{rest}", finish, dialect="qwen3_coder")
    assert (calls_of(turn), turn.content) == ([("ls", expected)], None)


def test_a_block_that_text_interrupts_goes_on():
    output = CALLS["deepseek_v31"]([LS, LS]).replace("}<", "} oops <", 1)
    turn = read(output, dialect="deepseek_v31", prompt=None)
    assert (calls_of(turn), turn.content) == ([LS, LS], "oops")


def doubling(levels):
    links = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return links | {f"d{levels}": {"type": "integer"}}


DEFS = doubling(60) | {"loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "string"}]}}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "integer"}, "140.0", "140"),
        ({"type": "integer"}, "18446744073709551629.0", "18446744073709551629"),
        ({"type": "integer"}, " 1_000 ", "1000"),
        ({"type": "integer"}, "9" * 4300, "9" * 4300),
        ({"type": "integer"}, "9" * 5000, '"' + "9" * 5000 + '"'),
        ({"type": "integer"}, "1e-9999999999999999999999", '"1e-9999999999999999999999"'),
        ({"type": "number"}, "7", "7"),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "integer"]}, '"7"', '"\\"7\\""'),
        ({"const": 3}, "3", "3"),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"oneOf": [{"type": "boolean"}, {"type": "array"}]}, "False", "false"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "3", '"3"'),
        ({"type": "array"}, "('a', None, true, {1: -.5},)", '["a", null, true, {"1": -0.5}]'),
        ({"type": "array"}, "[NaN]", '"[NaN]"'),
        ({"type": "object"}, "[1]", '"[1]"'),
        ({}, "1,000", '"1,000"'),
        ({}, "(1)", '"(1)"'),
        ({}, "007", '"007"'),
        ({"$ref": "#/$defs/d0"}, "2.0", "2"),
        ({"$ref": "#/$defs/loop"}, "2", '"2"'),
        ({"$ref": "#/$defs/missing"}, "2", "2"),
        ({"type": {"not": "a type"}, "anyOf": 3, "enum": None, "$ref": []}, "2", "2"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_schema_types_a_raw_value(schema, text, expected):
    tools = [{"name": "f", "input_schema": {"properties": {"v": schema}, "$defs": DEFS}}]
    [call] = read(CALLS["qwen3_coder"]([("f", {"v": text})]), dialect="qwen3_coder", tools=tools).tool_calls
    assert (call.arguments, call.status) == (f'{{"v": {expected}}}', "ok")


def test_nested_tags_without_a_schema_are_an_array_only_if_all_are_items():
    call = ("unknown", {"a": [1, "x"], "b": {"item": 1, "other": True}, "c": ""})
    assert calls_of(read(CALLS["minimax_m3"]([call]), dialect="minimax_m3", prompt=None)) == [call]
    deep = f'{M3}<tool_call>{M3}<invoke name="f">' + f"{M3}<a>" * 2000
    assert calls_of(read(deep, dialect="minimax_m3", prompt=None)) == [("f", "malformed")]


@pytest.mark.parametrize(
    "literal",
    [r"'\x41\u00e9\U0001F389\101\0\'\a'", r'"\ud83c\udf89"', "'''it's\n\"so\"'''", "''", "'a\\\nb'"],
)
def test_python_strings_read_as_python_reads_them(literal):
    turn = read(f"<function_calls>f(a={literal})</function_calls>", dialect="olmo3")
    assert calls_of(turn) == [("f", json.loads(json.dumps({"a": eval(literal)})))]


@pytest.mark.parametrize(
    ("body", "expected"),
    [('cmd:echo a, b<|"|>,n:1', {"cmd": "echo a, b", "n": 1}), ('a:oops,b:<|"|>x<|"|>', "malformed")],
)
def test_a_string_without_its_opening_delimiter(body, expected):
    turn = read(f"<|tool_call>call:f{{{body}}}<tool_call|>", dialect="gemma4", prompt=None)
    assert calls_of(turn) == [("f", expected)]


@pytest.mark.parametrize(
    "tool",
    [
        {
            "type": "function",
            "function": {"name": "f", "parameters": {"properties": {"input": {"type": "string"}}}},
        },
        {"type": "function", "name": "f", "parameters": {"properties": {"input": {"type": "string"}}}},
        {"name": "f", "input_schema": {"properties": {"input": {"type": "string"}}}},
        {"type": "namespace", "name": "group", "tools": [{"type": "custom", "name": "f"}]},
    ],
)
def test_tools_may_be_spelled_as_any_api_spells_them(tool):
    call = ("f", {"input": "12"})
    turn = read(CALLS["qwen3_coder"]([call]), dialect="qwen3_coder", tools=[{"type": "web_search"}, tool])
    assert calls_of(turn) == [call]


def test_tools_may_be_our_own():
    call = ("f", {"input": "12"})
    tools = (Tool(name="f", parameters={"properties": {"input": {"type": "string"}}}),)
    assert calls_of(read(CALLS["qwen3_coder"]([call]), dialect="qwen3_coder", tools=tools)) == [call]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"think": Markers("<t>", "<t>")}, "must differ"),
        ({"think": Markers("<t>", "</t>"), "calls": JsonCalls(Markers("<t>"))}, "must differ"),
        (
            {"calls": TagCalls(Markers("<c>", "</c>"), ">", Markers("<k ", ">"), Markers(""))},
            "value's closing",
        ),
        ({"calls": HeadedCalls(Markers("<c>"), "", Markers(""))}, "name_end"),
        ({"calls": LiteralCalls(Markers(""))}, "opening marker"),
        ({"calls": Messages(close=(), bodies=(), answer="")}, "turn opener"),
    ],
)
def test_a_dialect_that_cannot_work_is_refused(fields, cause):
    with pytest.raises(InvalidDialect, match=cause):
        Dialect(name="mine", **fields)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "<" in CALLS[name]([LS])])
def test_no_grammar_needs_angle_brackets(name):
    def rebracketed(text):
        return text.replace("<", "⟦").replace(">", "⟧")

    dialect = msgspec.json.decode(rebracketed(msgspec.json.encode(get_dialect(name)).decode()), type=Dialect)
    calls = [LS, ("now", {}), LS]
    output = rebracketed(write_turn(name, None, "On it.", calls))
    turn = read(output, dialect=dialect, prompt=dialect.turn.open, tools=tools_for(calls))
    assert (turn.content, calls_of(turn)) == ("On it.", calls)


def test_call_ids():
    def ids(dialect, output, stream_id="s"):
        return [call.id for call in parse(dialect, output, tools=TOOLS, id=stream_id).tool_calls]

    assert ids("kimi_k2", CALLS["kimi_k2"]([LS])) == ["functions.ls:0"]
    assert ids("mistral", "[TOOL_CALLS]ls[CALL_ID]a1B2c3D4e[ARGS]{}") == ["a1B2c3D4e"]
    for output in (
        "[TOOL_CALLS]ls[ARGS]{}",
        "[TOOL_CALLS]ls[CALL_ID]too-odd[ARGS]{}",
        '[TOOL_CALLS] [{"name": "ls"}]',
    ):
        assert re.fullmatch("[a-zA-Z0-9]{9}", *ids("mistral", output))
    assert ids("qwen3", CALL) == ids("qwen3", CALL) != ids("qwen3", CALL, "another")


def test_a_json_answer_is_not_held_back_as_a_bare_call():
    for text in ('{"answer": "It is', '{"name": "Alice'):
        assert "".join(event.text for event in Parser("llama3_json", tools=TOOLS).feed(text)) == text


def test_messages_without_a_header_and_built_in_recipients():
    assert parts("Just text.", dialect="gpt_oss", prompt=None) == (None, "Just text.")
    assert parts("Just text.", dialect="inkling", prompt=None) == (None, "Just text.")
    turn = read(
        "<|channel|>analysis to=python code<|message|>print(1)<|call|>",
        dialect="gpt_oss",
        tools=None,
        prompt=None,
    )
    assert [(call.name, call.arguments, call.status) for call in turn.tool_calls] == [
        ("python", "print(1)", "malformed")
    ]


def test_bad_input_is_named():
    with pytest.raises(InvalidTools, match=r"tools\[1\] has no name"):
        Parser("qwen3", tools=[*TOOLS, {"type": "function", "function": {}}])
    with pytest.raises(InvalidTools, match="must be a list"):
        Parser("qwen3", tools=TOOLS[0])
    with pytest.raises(InvalidOptions, match="whitespace"):
        Options(whitespace="keep")
    parser = Parser("qwen3")
    for _ in range(2):  # before the shortcut opens, and after
        with pytest.raises(InvalidItem, match="feed_ids"):
            parser.feed([1, 2])
        with pytest.raises(InvalidItem, match="not bytes"):
            parser.feed(b"text")
        parser.feed("word")
    with pytest.raises(InvalidOptions, match="'done'"):
        parser.finish("done")
    parser.finish()
    with pytest.raises(StreamClosed):
        parser.feed("more")
