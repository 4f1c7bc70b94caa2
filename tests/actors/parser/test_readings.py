"""Each kind of slip in tests/cases/readings.jsonl, in every dialect where it can occur (rules 8 and 22)."""

import json
import re
from typing import get_args

import pytest

from tests.support.cases import CASES, setup_of
from tests.support.commands import ROOT
from tests.support.damage import damaged
from tests.support.damage import read as read_damaged
from tests.support.parsing import streamed
from tests.support.writing import CALLERS, calls_of, calls_text, js, prompt_of, tools_for
from thinkroute.actors import dialect_names, get_dialect, parse
from thinkroute.actors.parser.writing import open_answer
from thinkroute.schemas import HeadedCalls, JsonCalls, LiteralCalls, Messages, Options, Repair, TagCalls

FIND = ("find", {"pattern": "lunch", "dir": "menus"})
PICK = ("pick", {"size": ["s", "m"]})
TOOLS = tools_for([FIND, PICK])
BLOCKS = [name for name in CALLERS if not isinstance(get_dialect(name).calls, Messages)]


def spec_of(name):
    return get_dialect(name).calls


def having(grammar):
    return [name for name in CALLERS if isinstance(spec_of(name), grammar)]


TAGGED = having(TagCalls)
PYTHONIC = [name for name in having(LiteralCalls) if not spec_of(name).delimiter]


def over(names):
    return pytest.mark.parametrize("name", list(names))


def read(name, output, finish="stop", **options):
    setup = {"prompt": prompt_of(name), "tools": TOOLS, "options": Options(thinking=False, **options)}
    turn = parse(name, output, finish=finish, **setup)
    assert streamed(name, output, finish, **setup) == turn
    return turn


def written(name, old="", new="", call=FIND):
    text = calls_text(name, [call])
    assert old in text
    return text.replace(old, new, 1)


def assert_repaired(name, output, repair, content=None, call=FIND):
    turn = read(name, output)
    assert (turn.content, calls_of(turn)) == (content, [call])
    assert turn.tool_calls[0].repaired and repair in turn.tool_calls[0].repairs
    assert not any(call.repaired for call in read(name, output, repairs=False).tool_calls)


def assert_text(name, text):
    turn = read(name, text)
    assert (turn.content, turn.tool_calls) == (text, [])


@over(TAGGED)
@pytest.mark.parametrize(("key", "value"), FIND[1].items())
def test_a_spare_closer(name, key, value):
    spec = spec_of(name)
    closer = spec.value.close + (key + spec.key.close if spec.item else "")
    end = value + "\n" * spec.padded + closer
    for gap in ("", "\n"):
        output = written(name, end, end + gap + closer)
        assert_repaired(name, output, "spare_closer")
        assert calls_of(read(name, calls_text(name, [FIND]) + output)) == [FIND, FIND]
        # The strict reading is that the first closer is text.
        [(_, strict)] = calls_of(read(name, output, repairs=False))
        assert closer in strict[key]


@over(name for name in TAGGED if '"' not in spec_of(name).key.open)
def test_a_key_in_quotes(name):
    opener = spec_of(name).key.open
    assert_repaired(name, written(name, opener + "dir", opener + '"dir"'), "misspelt_key")
    quoted = ("find", {"pattern": '"lunch"'})
    assert calls_of(read(name, calls_text(name, [quoted]))) == [quoted]


@over(
    name for name in BLOCKS if '"find' not in calls_text(name, [FIND]) and name not in ("kimi_k2", *PYTHONIC)
)
def test_a_name_in_quotes(name):
    assert_repaired(name, written(name, "find", '"find"'), "mangled_name")


@over(
    name for name in CALLERS if not calls_text(name, [FIND]).startswith(("[f", "[{", "{"))
)  # Those need a declared name.
def test_a_name_in_a_namespace(name):
    repair = "garbled_header" if name == "gpt_oss" else "mangled_name"
    assert_repaired(name, calls_text(name, [("google:mcp:find", FIND[1])]), repair)
    assert calls_of(read(name, calls_text(name, [("mcp:other", {})]))) == [("mcp:other", {})]


@over(name for name in BLOCKS if spec_of(name).block.close and spec_of(name).block.close[0] != "]")
def test_closing_tags_of_another_format_before_the_blocks_own(name):
    closer = spec_of(name).block.close
    turn = read(name, written(name, closer, f"</function_invocation>\n</call>\n{closer}"))
    assert (turn.content, calls_of(turn)) == (None, [FIND])
    turn = read(name, calls_text(name, [FIND]) + "\n</div> is the tag.")
    assert (turn.content, calls_of(turn)) == ("</div> is the tag.", [FIND])


@over(name for name in having(JsonCalls) if spec_of(name).name_key and spec_of(name).block.open)
def test_the_calls_own_keys_as_attributes(name):
    spec = spec_of(name)
    for key in (spec.name_key, spec.argument_keys[0]):
        for slip in (f'"{key}=', f'"{key}"='):
            assert_repaired(name, written(name, f'"{key}": ', slip), "misspelt_key")


def has_inner_opener(name):
    spec = spec_of(name)
    inner = isinstance(spec, JsonCalls) or getattr(spec, "call", spec.block) not in (
        spec.block,
        type(spec.block)(""),
    )
    return inner and spec.block.close and name != "phi4_mini_json"


@over(filter(has_inner_opener, BLOCKS))
@pytest.mark.parametrize("text", ["One moment.", "\nOne moment.\n"])
def test_a_sentence_inside_the_block(name, text):
    opener = spec_of(name).block.open
    assert_repaired(name, written(name, opener, opener + text), "text_in_block", "One moment.")
    assert_text(name, f"{opener}{text}Nothing follows.")


@over(name for name in TAGGED if '"' in spec_of(name).key.open)
def test_curly_quotes(name):
    def curled(text):
        return re.sub('"(.*?)"', r"“\1”", text)

    output = calls_text(name, [FIND])
    assert_repaired(name, curled(output), "misspelt_key")
    in_one_tag = re.sub(r'"dir".*?>', lambda tag: curled(tag[0]), output)
    assert_repaired(name, in_one_tag, "misspelt_key")


@over(name for name in TAGGED if re.search(r"｜\w+｜", spec_of(name).key.open))
@pytest.mark.parametrize("spelling", [r"｜｜\1｜｜\2", ""])
def test_a_special_token_that_is_misspelt_or_missing_in_every_tag(name, spelling):
    def misspelt(text):
        return re.sub(r"｜(\w+)｜( ?)", spelling, text)

    block, output = spec_of(name).block, calls_text(name, [FIND])
    inner = misspelt(output.removeprefix(block.open).removesuffix(block.close))
    for text in (misspelt(output), misspelt(output).replace("calls>", "call>"), inner):
        assert_repaired(name, text, "misspelt_marker")
        assert_repaired(name, f"Looking.\n{text}", "misspelt_marker", "Looking.")
        assert_text(name, f"It reads:\n{text}\nKeep it last.")
    assert_repaired(name, block.open + inner + block.close, "sibling_form")
    call = ("find", {"pattern": misspelt(output)})
    assert calls_of(read(name, calls_text(name, [call]))) == [call]


@over(name for name in TAGGED if name not in ("kimi_k3", "minimax_m3"))
@pytest.mark.parametrize("key", FIND[1])
def test_the_calls_opener_for_a_keys(name, key):
    spec = spec_of(name)
    assert_repaired(
        name, written(name, spec.key.open + key, (spec.call.open or spec.block.open) + key), "misspelt_key"
    )


@over(PYTHONIC)
def test_more_of_pythons_literals(name):
    def value(old, new, call):
        output = calls_text(name, [call]).replace('"', "'")
        assert old in output
        return calls_of(read(name, output.replace(old, new)))[0][1]

    assert value("['s', 'm']", "{'s', 'm'}", PICK) == PICK[1]
    assert value("['s', 'm']", "{'s'}", PICK) == {"size": ["s"]}
    assert value("['s', 'm']", "{'s': 'm'}", PICK) == {"size": {"s": "m"}}
    for literal in ("f'lunch'", 'f"{{x}}\\n"', r"r'\d\'\\'"):
        assert value("'lunch'", literal, FIND)["pattern"] == eval(literal)
    assert value("'lunch'", "f'{item}'", FIND) == "malformed"


@over(TAGGED)
def test_a_set_as_a_tags_value(name):
    call = ("pick", {"size": "{'s', 'm'}"})
    if not spec_of(name).item:
        assert calls_of(read(name, calls_text(name, [call]))) == [PICK]
    text = ("find", {"pattern": "{'s', 'm'}"})
    assert calls_of(read(name, calls_text(name, [text]))) == [text]


@over(
    name for name in having(JsonCalls | HeadedCalls | TagCalls) if spec_of(name).block.open[-1:] in (">", "]")
)
def test_a_python_call_after_the_opener(name):
    block = spec_of(name).block
    assert_repaired(name, f'{block.open}find(pattern="lunch", dir="menus"){block.close}', "sibling_form")
    assert_text(name, f"{block.open}print(2 ** 10)")


@over(name for name in CALLERS if js(FIND[1]) in calls_text(name, [FIND]) and name not in ("xlam", "llama4"))
def test_slips_inside_arguments_that_are_a_json_string(name):
    def with_pattern(text):
        return written(name, js(FIND[1]), json.dumps(js(FIND[1]).replace("lunch", text)))

    for text in (r"echo \$HOME", "a\n\tb"):
        assert_repaired(
            name, with_pattern(text), "string_arguments", call=("find", FIND[1] | {"pattern": text})
        )
    for two_readings in (r"D:\Work\new.txt", r"it\'s"):
        assert calls_of(read(name, with_pattern(two_readings))) == [("find", "malformed")]


@over(name for name in dialect_names() if get_dialect(name).think and not isinstance(spec_of(name), Messages))
def test_a_closing_think_marker_that_ends_the_answer(name):
    closer = get_dialect(name).think.close
    assert read(name, f"At nine.{closer}\n").content == "At nine."
    assert_text(name, f"Split at `{closer}` and keep the rest.")
    assert read(name, f"At nine.{closer}", "length").content == f"At nine.{closer}"


@pytest.mark.parametrize(
    "last", ["<|close|>think", "<|close|>response", "<|close|>response<|sep|><|close|>message"]
)
def test_a_marker_without_its_last_token(last):
    output = f"<|open|>think<|sep|>Hm.<|close|>think<|open|>responseYes.{last}\n"
    turn = read("kimi_k3", output)
    assert (turn.reasoning, turn.content) == ("Hm.", "Yes.")


@over(name for name in BLOCKS if spec_of(name).block.close)
def test_an_empty_block_that_opens_the_answer(name):
    block = spec_of(name).block
    assert read(name, f"{block.open}{block.close}Nothing to run.").content == "Nothing to run."
    text = f"{block.open}{block.close} tags hold the calls."
    assert read(name, text).content == text.strip()


@over(name for name in having(Messages) if spec_of(name).envelope)
def test_an_envelope_after_the_answers_text(name):
    before = open_answer(get_dialect(name), "undecided") + "On it."
    opener = spec_of(name).envelope.block.open
    output = calls_text(name, [FIND])
    assert_repaired(name, before + output[output.index(opener) :], "garbled_header", "On it.")
    turn = read(name, before + opener[:-1], "length")
    assert (turn.content, turn.fragment) == ("On it.", opener[:-1])


def test_every_repair_has_a_row_in_the_docs_and_an_output_that_needs_it():
    turns = [parse(c["dialect"], c["output"], finish=c["finish"], **setup_of(c)) for c in CASES]
    turns += [read_damaged(name, case.output) for name in ("gemma4", "gpt_oss") for case in damaged(name)]
    turns += [read("lfm2", written("lfm2", ",", "")), read("qwen3", '<tool_call>{"name": "find"}')]
    turns.append(read("qwen3", written("qwen3", js(FIND[1]), f"{{{js(FIND[1])}}}")))
    calls = [call for turn in turns for call in turn.tool_calls]
    assert all(call.repaired == bool(call.repairs) for call in calls)
    assert {name for call in calls for name in call.repairs} == set(get_args(Repair))
    page = (ROOT / "docs/parsing.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", page.partition("## Repairs")[2])) == set(get_args(Repair))
