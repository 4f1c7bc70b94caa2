"""Each kind of slip in tests/cases/slips.jsonl, in every dialect where it can occur (rules 21, 22 and 25)."""

import json
import re

import pytest
from msgspec.structs import replace

from tests.support.cases import CASES, case_id, setup_of
from tests.support.parsing import streamed
from tests.support.writing import (
    CALLERS,
    CALLS,
    FAMILIES,
    M3,
    OF_MESSAGES,
    THINKERS,
    calls_of,
    calls_text,
    js,
    prompt_of,
    schema_of,
    tools_for,
    write_turn,
)
from thinkroute.actors import Parser, get_dialect, parse
from thinkroute.actors.parser.writing import write_calls
from thinkroute.schemas import HeadedCalls, JsonCalls, LiteralCalls, Options, TagCalls
from thinkroute.schemas.dialect import Layout

READ = ("read", {"path": "a.txt", "limit": 5})
WRITE = ("write", {"text": "TEXT", "path": "b.md"})
STATUS = ("status", {})
TOOLS = tools_for([READ, WRITE, STATUS])
TOOLS[0]["function"]["parameters"]["required"] = ["path"]
OBJECT = js({"name": "read", "arguments": READ[1]})
BLOCKS = [name for name in FAMILIES if name not in OF_MESSAGES]


def having(grammar):
    return [name for name in FAMILIES if isinstance(get_dialect(name).calls, grammar)]


TAGGED, LITERAL = having(TagCalls), having(LiteralCalls)
IN_JSON = [*having(JsonCalls | HeadedCalls), *OF_MESSAGES]


def over(names):
    return pytest.mark.parametrize("name", names)


def read(name, output, finish="stop", *, tools=TOOLS, **options):
    setup = {"prompt": prompt_of(name), "tools": tools, "options": Options(**options)}
    turn = parse(name, output, finish=finish, **setup)
    assert streamed(name, output, finish, **setup) == turn
    return turn


def edited(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def assert_repaired(name, output, calls=(READ,), content=None):
    turn = read(name, output)
    assert (turn.content, calls_of(turn)) == (content, list(calls))
    assert turn.tool_calls[0].repaired
    assert calls[0] not in calls_of(read(name, output, repairs=False))


def assert_text(name, text, finish="stop"):
    turn = read(
        name,
        write_turn(name, content=text).removesuffix("<|END_TEXT|>").removesuffix("<|end_message|>"),
        finish,
    )
    assert (turn.content, turn.tool_calls, turn.fragment) == (text, [], None)


@pytest.mark.parametrize("case", [case for case in CASES if case["expect"]["tool_calls"]], ids=case_id)
def test_a_call_is_marked_repaired_exactly_if_it_needs_the_repairs(case):
    def calls(repairs):
        setup = setup_of(case) | {"options": Options(**case.get("options", {}), repairs=repairs)}
        return parse(case["dialect"], case["output"], finish=case["finish"], **setup).tool_calls

    plain = [(call.name, call.arguments) for call in calls(False) if call.status == "ok"]
    for call in calls(True):
        assert call.repaired == (call.status == "ok" and (call.name, call.arguments) not in plain)


@over(CALLERS)
def test_good_calls_need_no_repair(name):
    turn = read(name, calls_text(name, [READ, STATUS, WRITE]))
    assert calls_of(turn) == [READ, STATUS, WRITE]
    assert read(name, calls_text(name, [READ, STATUS, WRITE]), repairs=False) == turn


# Rule 25


@over([name for name in FAMILIES if name != "llama3_json"])
@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```", "```\n{}\n```\n", "[{}]"])
def test_an_answer_that_is_only_a_json_call_is_a_call(name, form):
    assert_repaired(name, write_turn(name, "Hm.", form.format(OBJECT)))


@over([name for name in FAMILIES if name != "llama3_json"])
def test_json_that_is_not_wholly_a_fitting_call_is_text(name):
    for text in (
        f"Send this:\n{OBJECT}",
        f"Send this:\n```json\n{OBJECT}\n```",
        f"{OBJECT}\nThat is a request.",
        f"```json\n{OBJECT}\n```\nThat is a request.",
        edited(OBJECT, "read", "Ada"),
        edited(OBJECT, "limit", "pages"),
        edited(OBJECT, '"path": "a.txt", ', ""),
        OBJECT[:-1] + ', "pages": 3}',
        '{"name": "status"}',
        '{"name": "read", "pages": 120}',
        "status",
        "read the file",
    ):
        assert_text(name, text)
    assert_text(name, OBJECT, "length")
    assert_text(name, OBJECT[:12], "cancelled")


def test_a_record_is_no_call_even_where_calls_have_no_opener():
    assert_text("llama3_json", '{"name": "read", "pages": 120}')


@pytest.mark.parametrize(
    "text",
    [
        '{"b',
        '{"name": "A',
        '{"name": "read", "pag',
        '{"name": "read", "arguments": {"pag',
        "```python",
        '```json\n{"c',
        "[1",
        "reading",
        '{"arguments": [',
        '{"parameters": {"lr',
        '{"type": {',
        OBJECT + " S",
    ],
)
def test_an_answer_is_held_only_while_it_could_be_a_call(text):
    parser = Parser("qwen3", tools=TOOLS)
    assert "".join(event.text for char in text for event in parser.feed(char)) == text


def test_a_call_in_tools_tags_may_follow_prose_but_must_end_the_turn():
    assert_repaired("qwen3", f"Reading it.\n<tools>\n{OBJECT}\n</tools>", content="Reading it.")
    assert_text("qwen3", f"Like <tools>{OBJECT}</tools> here.")
    assert_text("qwen3", f"Like\n```\n<tools>{OBJECT}</tools>")


@over(["llama3_json", "lfm2", "olmo3"])
def test_a_python_list_is_a_call_only_as_the_whole_answer(name):
    calls = '[read(path="a.txt", limit=5), status()]'
    assert_repaired(name, calls, [READ, STATUS])
    for text in (f"Try:\n{calls}", f"{calls} is the form.", '[read(page="a")]', "[read](a.txt)"):
        assert_text(name, text)


# Rule 22


@over([*TAGGED, *LITERAL, *having(HeadedCalls)])
def test_json_after_the_opener_of_another_format(name):
    block = get_dialect(name).calls.block
    assert calls_of(read(name, f"{block.open}\n{OBJECT}\n{block.close}")) == [READ]
    text = f"{block.open}\n{edited(OBJECT, 'read', 'other')}\n{block.close}"
    assert_text(name, text.strip())


@pytest.mark.parametrize(
    ("name", "own", "other"),
    [("minimax_m2", "minimax:", ""), ("seed_oss", "seed:", ""), ("deepseek_v32", "function_", "tool_")],
)
def test_a_sibling_versions_outer_tag(name, own, other):
    assert calls_of(turn := read(name, CALLS[name]([READ]).replace(own, other))) == [READ]
    assert (turn.content, turn.tool_calls[0].repaired) == (None, True)


def test_tags_after_the_opener_of_a_json_format():
    assert_repaired("qwen3", CALLS["qwen3_coder"]([READ]))


@over(TAGGED)
def test_a_json_body_for_tags(name):
    spec = get_dialect(name).calls
    closer = spec.call.close or spec.block.close
    assert_repaired(name, edited(CALLS[name]([("read", {})]), closer, js(READ[1]) + closer))


@over(["cohere_command4", "apertus", "lfm2"])
def test_one_call_for_an_array(name):
    assert_repaired(name, edited(edited(CALLS[name]([READ]), "[", ""), "]", ""))


@over([*IN_JSON, "gemma4"])
def test_doubled_braces_round_the_arguments(name):
    output = CALLS[name]([READ])
    start = output.index('{"path' if name in IN_JSON else "{path")
    assert_repaired(name, output[:start] + "{" + edited(output[start:], "5}", "5}}"))


@over(
    [
        name
        for name in BLOCKS
        if "calls" in get_dialect(name).calls.block.open and "▁" not in CALLS[name]([READ])
    ]
)
def test_a_singular_for_a_plural(name):
    assert_repaired(name, CALLS[name]([READ]).replace("calls", "call"))


@over([name for name in BLOCKS if get_dialect(name).calls.block.close])
def test_an_empty_block_is_dropped_unless_a_sentence_names_it(name):
    block = get_dialect(name).calls.block
    turn = read(name, f"Nothing to run.{block.open}\n{block.close}")
    assert (turn.content, turn.tool_calls) == ("Nothing to run.", [])
    assert_text(name, f"Calls go in {block.open}{block.close} tags.")


@over(FAMILIES)
@pytest.mark.parametrize("mangled", ["functions.read", "functions_read_2", "read:0"])
def test_a_mangled_id_round_a_declared_tool(name, mangled):
    assert calls_of(read(name, CALLS[name]([(mangled, READ[1])]))) == [READ]


@over(FAMILIES)
@pytest.mark.parametrize("other", ["read_file", "read_2", "unread"])
def test_another_name_is_never_taken_for_a_declared_one(name, other):
    assert calls_of(read(name, CALLS[name]([(other, {})]))) == [(other, {})]


@over(IN_JSON)
def test_a_backslash_that_starts_no_escape(name):
    def with_path(path):
        return edited(CALLS[name]([READ]), "a.txt", path)

    assert_repaired(name, with_path(r"D:\users\Work"), [("read", {"path": r"D:\users\Work", "limit": 5})])
    assert_repaired(name, with_path(r"\d+\n"), [("read", {"path": "\\d+\n", "limit": 5})])
    for two_readings in (r"D:\Work\new.txt", r"it\'s"):
        assert calls_of(read(name, with_path(two_readings))) == [("read", "malformed")]


@over([name for name in TAGGED if name != "minimax_m3"])
@pytest.mark.parametrize("sign", ["", "="])
def test_a_keys_closing_bracket_is_left_out_or_typed_as_a_sign(name, sign):
    spec = get_dialect(name).calls
    close = spec.string_key or spec.key.close
    assert_repaired(name, edited(CALLS[name]([READ]), f"path{close}", f"path{close[:-1]}{sign}"))


@over(TAGGED)
@pytest.mark.parametrize("line", ["\n", " "])
def test_a_whole_call_inside_a_file_is_its_text(name, line):
    for example in (READ, STATUS, ("undeclared", {"text": "x"})):
        call = ("write", {"text": f"Like so:{line}{CALLS[name]([example])}\nThe end.", "path": "b.md"})
        turn = read(name, CALLS[name]([call]))
        assert (turn.content, calls_of(turn), turn.tool_calls[0].repaired) == (None, [call], False)


@over(TAGGED)
def test_a_key_that_ended_a_value_and_comes_again_has_two_readings(name):
    spec = get_dialect(name).calls
    tag = f"{spec.key.open}path{spec.string_key or spec.key.close}{spec.value.open}"
    turn = read(name, edited(CALLS[name]([WRITE, READ]), "TEXT", f"Write\n{tag}\nfor the file."))
    # Where closers name their keys, one is then left over, and the next call may be inside the value too.
    assert calls_of(turn) == [("write", "malformed"), *[READ] * (not spec.item)]
    with pytest.raises(json.JSONDecodeError):
        json.loads(turn.tool_calls[0].arguments)


@over([name for name in TAGGED if name != "minimax_m3"])
def test_a_value_and_its_call_both_unclosed_before_the_next_call(name):
    """This is also how a file looks that ends in half a call."""
    spec = get_dialect(name).calls
    output = CALLS[name]([WRITE, READ])
    following = output.rindex(spec.block.open if not spec.layout.one_block else spec.call.open)
    turn = read(name, output[: output.index("b.md") + 4] + spec.layout.after_value + output[following:])
    assert (turn.content, calls_of(turn)) == (None, [("write", "malformed")])
    assert "a.txt" in turn.tool_calls[0].arguments


@over(TAGGED)
@pytest.mark.parametrize("key", ["span", "path", "text"])
def test_a_keys_whole_tag_is_missing(name, key):
    spec, call = get_dialect(name).calls, ("put", {"span": {"a": "x"}, "path": "", "text": "body"})
    tools = [{"name": "put", "parameters": schema_of(call[1]) | {"required": list(call[1])}}]
    tag = f"{re.escape(spec.key.open)}{key}.*?>"
    output, count = re.subn(tag, "", CALLS[name]([call]), count=1)
    assert count and calls_of(read(name, output, tools=tools)) == [("put", "malformed")]


@over(TAGGED)
def test_a_keys_whole_tag_is_doubled(name):
    call = ("put", {"tags": ["p", "q"], "text": "body"})
    for key in call[1]:
        output = re.sub(
            f"{re.escape(get_dialect(name).calls.key.open)}{key}.*?>", r"\g<0>\g<0>", CALLS[name]([call])
        )
        assert calls_of(read(name, output, tools=tools_for([call]))) == [call]


def test_arguments_that_close_before_a_declared_key_have_two_readings():
    output = edited(CALLS["qwen3"]([READ]), '"a.txt", "limit": 5}', '"a.txt"}, "limit": 5')
    assert calls_of(read("qwen3", output)) == [("read", "malformed")]


def test_a_python_string_can_hold_a_misread_path_too():
    assert calls_of(read("lfm2", edited(CALLS["lfm2"]([READ]), "a.txt", r"C:\Work\new"))) == [
        ("read", "malformed")
    ]


@over(["xlam", "pythonic", "llama4"])
def test_with_no_opener_a_call_after_prose_must_end_the_turn(name):
    text = f"Example:\n{calls_text(name, [READ])}"
    assert calls_of(read(name, text)) == [READ]
    assert_text(name, f"{text}\nThat is how.")


@pytest.mark.parametrize(
    "fields", [{"layout": Layout(after_name="\n  ", after_value="\n  ")}, {"json_key": '">'}]
)
def test_tags_that_are_indented_or_hold_only_json(fields):
    dialect = get_dialect("minimax_m2")
    dialect = replace(dialect, calls=replace(dialect.calls, **fields))
    output = write_calls(dialect, [READ])
    assert ('"a.txt"' in output) == ("json_key" in fields)
    for text in (output, edited(output, "</parameter>", ""), edited(output, "5</parameter>", "5")):
        assert calls_of(read(dialect, text)) == [READ]


@over(LITERAL)
def test_a_bare_word_is_a_string_only_where_the_schema_says_so(name):
    output = CALLS[name]([READ])
    start = output.index("path") + len("path=")
    assert_repaired(name, output[:start] + "a.txt" + output[output.index(",", start) :])
    assert calls_of(read(name, edited(output, "5", "five"))) == [("read", "malformed")]


@pytest.mark.parametrize(
    ("output", "reasoning", "content"),
    [
        ("<|channel|>finalNine.<|return|>", None, "Nine."),
        ("<|channel|>final It is nine, as we saw.", None, "It is nine, as we saw."),
        ("<|channel|>final<|channel|>final<|message|><|message|>Nine.", None, "Nine."),
        (
            "<|channel|>analysis? to=assistant<|message|>Hm.<|end|>assistant<|channel|>final<|message|>Nine.",
            "Hm.",
            "Nine.",
        ),
        ("<|channel|>final<|end|><|start|>analysis<|message|>Hm.", "Hm.", None),
    ],
)
def test_no_part_of_a_garbled_header_reaches_the_content(output, reasoning, content):
    turn = read("gpt_oss", output)
    assert (turn.reasoning, turn.content, turn.tool_calls) == (reasoning, content, [])


def test_two_recipients_are_two_readings():
    output = " to=functions.read<|channel|>commentary to=functions.status<|message|>{}"
    assert calls_of(read("gpt_oss", output)) == [("read", "malformed")]


# Rules 8 and 21


@over([name for name in THINKERS if name in BLOCKS])
def test_an_empty_think_block_is_dropped_only_where_it_ends_the_turn(name):
    think = get_dialect(name).think
    assert read(name, f"Done. {think.open}\n{think.close}\n").content == "Done."
    assert_text(name, f"Use {think.open}{think.close} to skip it.")


@over([*TAGGED, *LITERAL])
def test_the_schema_settles_a_type_if_the_text_converts_exactly(name):
    turn = read(
        name, CALLS[name]([("read", {"path": 12, "limit": "5"}), ("read", {"path": "a", "limit": "5 or 6"})])
    )
    assert calls_of(turn) == [
        ("read", {"path": "12", "limit": 5}),
        ("read", {"path": "a", "limit": "5 or 6"}),
    ]
    assert not turn.tool_calls[0].repaired


@over([*TAGGED, *LITERAL])
def test_an_empty_optional_value_that_cannot_be_a_string_is_left_out(name):
    output = CALLS[name]([("read", {"limit": "", "path": ""}), ("read", {"limit": ""})])
    assert calls_of(read(name, output)) == [("read", {"path": ""}), ("read", {})]
    required = [{"name": "read", "parameters": TOOLS[0]["function"]["parameters"] | {"required": ["limit"]}}]
    assert calls_of(read(name, output, tools=required))[1] == ("read", {"limit": ""})


def test_a_nested_key_that_repeats_makes_a_list_of_the_schemas_items():
    ids = {"type": "array", "items": {"type": "integer"}}
    tools = [
        {"name": "f", "parameters": {"properties": {"meta": {"type": "object", "properties": {"id": ids}}}}}
    ]
    output = edited(
        CALLS["minimax_m3"]([("f", {"meta": {"id": 1}})]), f"{M3}</id>", f"{M3}</id>{M3}<id>2{M3}</id>"
    )
    assert calls_of(read("minimax_m3", output, tools=tools)) == [("f", {"meta": {"id": [1, 2]}})]


@over(IN_JSON)
@pytest.mark.parametrize("value", ["1e999", "9" * 5000, r'"\ud800"'], ids=["infinite", "long", "surrogate"])
def test_what_a_client_could_not_decode_is_not_ok(name, value):
    assert calls_of(read(name, edited(CALLS[name]([READ]), "5}", value + "}"))) == [("read", "malformed")]
