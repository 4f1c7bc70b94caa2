"""Each kind of fault in tests/cases/reports.jsonl, in every dialect where it can occur."""

import jiter
import pytest

from tests.support.parsing import events_of, streamed
from tests.support.writing import (
    CALLS,
    FAMILIES,
    OF_MESSAGES,
    THINKERS,
    calls_of,
    prompt_of,
    tools_for,
    write_turn,
)
from thinkroute.actors import Parser, get_dialect, parse
from thinkroute.schemas import Options, TagCalls, ToolCallDelta

GREP = ("grep", {"pattern": "panic", "limit": 31})
STATUS = ("git_status", {})
TOOLS = tools_for([GREP, STATUS])
BLOCKS = [name for name in FAMILIES if name not in OF_MESSAGES]
DRAFTERS = [name for name in BLOCKS if name in THINKERS and name != "apertus"]
TAGGED = [name for name in BLOCKS if isinstance(get_dialect(name).calls, TagCalls)]
SCHEMA_TYPED = [name for name in TAGGED if not name.startswith("deepseek")]
PLAIN_XML = ["qwen3_coder", "nemotron3", "seed_oss", "minimax_m2"]
TWO_OPENERS = [name for name in TAGGED if not name.startswith("glm")] + [
    "deepseek_r1",
    "deepseek_v31",
    "kimi_k2",
]
IN_JSON = [name for name in FAMILIES if name not in (*TAGGED, "gemma4", "lfm2", "olmo3")]


def over(names):
    return pytest.mark.parametrize("name", names)


def read(name, output, finish="stop", *, tools=TOOLS, prefill="", **options):
    setup = {"prompt": prompt_of(name) + prefill, "tools": tools, "options": Options(**options)}
    turn = parse(name, output, finish=finish, **setup)
    assert streamed(name, output, finish, **setup) == turn
    return turn


def result(turn):
    return turn.reasoning, turn.content, calls_of(turn)


def edited(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


@over(BLOCKS)
def test_text_after_a_call_is_kept(name):
    turn = read(name, f"Looking.\n{CALLS[name]([GREP])}\nThat should do.")
    assert result(turn) == (None, "Looking.\nThat should do.", [GREP])


@over(FAMILIES)
def test_empty_repeated_and_unknown_calls_all_come_out_with_ids_of_their_own(name):
    calls = [STATUS, GREP, GREP, ("not.listed-here", {"path": "a.md"}), STATUS]
    turn = read(name, write_turn(name, calls=calls))
    assert result(turn) == (None, None, calls)
    assert len({call.id for call in turn.tool_calls}) == len(calls)


@over(FAMILIES)
def test_a_cut_call_is_a_fragment_or_truncated_and_never_text(name):
    before, output = write_turn(name, content="Wait."), write_turn(name, content="Wait.", calls=[GREP])
    statuses = []
    for size in range(len(before) + 2, len(output) + 1):
        turn = parse(name, output[:size], finish="length", prompt=prompt_of(name), tools=TOOLS)
        assert turn.content.startswith("Wait.") and len(turn.content.removeprefix("Wait.").strip()) <= 1
        statuses.append("".join(call.status for call in turn.tool_calls))
        if statuses[-1] == "truncated":
            # Anthropic's SDK parses the arguments so far with this call, and raises if they aren't JSON.
            arguments = turn.tool_calls[0].arguments or "{"
            assert isinstance(jiter.from_json(arguments.encode(), partial_mode="trailing-strings"), dict)
            assert not arguments.endswith("}")
    assert statuses == sorted(statuses, key=["", "truncated", "ok"].index)
    assert {"truncated", "ok"} <= set(statuses)


@over(FAMILIES)
def test_a_string_argument_streams_as_it_arrives(name):
    output = CALLS[name]([("grep", {"pattern": "one two three"})])
    parser = Parser(name, prompt=prompt_of(name), tools=TOOLS)
    parser.feed(output[: output.index(" two")])
    assert list(parser.feed(" two")) == [ToolCallDelta(index=0, text=" two")]


@over(BLOCKS)
def test_an_opener_in_prose_is_text(name):
    text = f"The log has a {get_dialect(name).calls.block.open} with nothing in it.\nOdd."
    turn = read(name, write_turn(name, text, text))
    assert result(turn) == (text if name in THINKERS else None, text, [])


@over(DRAFTERS)
def test_a_call_in_reasoning_is_real_only_if_the_turn_stops_on_it(name):
    think, call = get_dialect(name).think, CALLS[name]([GREP])
    thought = f"I could send\n{call}"
    assert result(read(name, think.open + thought)) == ("I could send", None, [GREP])
    assert result(read(name, f"{think.open}{thought}\n{think.close}\n")) == ("I could send", None, [GREP])
    assert result(read(name, think.open + thought, "length")) == (thought, None, [])
    assert result(read(name, write_turn(name, thought, "No."))) == (thought, "No.", [])
    drafted = write_turn(name, f"{thought}\nbut no.", calls=[STATUS])
    assert result(read(name, drafted)) == (f"{thought}\nbut no.", None, [STATUS])
    followed = write_turn(name, thought, calls=[STATUS])
    assert result(read(name, followed)) == ("I could send", None, [GREP, STATUS])
    assert result(read(name, followed + "\nDone.")) == (thought, "Done.", [STATUS])


@over(BLOCKS)
@pytest.mark.parametrize("fence", ["```", "~~~", "````"])
def test_a_call_in_a_fenced_block_is_an_example(name, fence):
    call = CALLS[name]([GREP])
    text = f"Like so:\n{fence}xml\n{call}\n{fence}\nNothing was run."
    assert result(read(name, text)) == (None, text, [])
    assert result(read(name, f"{text}\n{call}")) == (None, text, [GREP])


@over(THINKERS)
def test_a_quoted_think_closer_is_text(name):
    text = f"It stops at `{get_dialect(name).think.close}` too soon."
    assert result(read(name, write_turn(name, text, "Patched."))) == (text, "Patched.", [])


@over([name for name in THINKERS if name in BLOCKS])
def test_think_markers_in_the_answer_are_text(name):
    think = get_dialect(name).think
    text = f"Strip {think.open}scratch{think.close} pairs."
    assert result(read(name, write_turn(name, "Hm.", text))) == ("Hm.", text, [])


@over(THINKERS)
@pytest.mark.parametrize("reason", ["length", "cancelled", "error"])
@pytest.mark.parametrize("stream", [True, False])
def test_cut_reasoning_stays_reasoning(name, reason, stream):
    turn = read(
        name, "First bisect,\n", reason, prefill=get_dialect(name).think.open, stream_reasoning=stream
    )
    assert result(turn) == ("First bisect,\n", None, [])


@over(THINKERS)
def test_only_the_prompts_last_turn_decides(name):
    dialect = get_dialect(name)
    answer = write_turn(name, content="Yes.")
    earlier = f"{prompt_of(name)}{dialect.think.open}x{dialect.ends[0]} What is {dialect.think.open}"
    assert result(parse(name, answer, prompt=earlier + dialect.turn.open)) == (None, "Yes.", [])
    closed = dialect.think.open + "x" + dialect.think.close + dialect.turn.open * (name in OF_MESSAGES)
    assert result(read(name, answer, prefill=closed, thinking=True)) == (None, "Yes.", [])


@over(FAMILIES)
def test_constrained_output_is_all_content(name):
    output = write_turn(name, "Hm.", "Yes.", [GREP])
    assert result(read(name, output + get_dialect(name).ends[0], constrained=True)) == (None, output, [])


@over(FAMILIES)
def test_a_call_that_the_prompt_left_open_is_emitted_whole(name):
    output = write_turn(name, calls=[STATUS, GREP])
    first = len(write_turn(name, calls=[STATUS]))
    for size in range(first, output.index("panic") + 3):
        setup = {"prompt": prompt_of(name) + output[:size], "tools": TOOLS}
        if name != "gpt_oss" or "assistant" in output[:size]:  # its calls end the turn, until the next opener
            turn = streamed(name, output[size:], **setup)
            assert result(turn) == (None, None, [GREP])


@over([*TWO_OPENERS, "llama3_json"])
def test_a_missing_outer_opener_is_repaired_only_for_a_declared_tool_at_a_lines_start(name):
    def without_opener(call):
        return CALLS[name]([call]).removeprefix(get_dialect(name).calls.block.open).lstrip()

    assert result(read(name, without_opener(GREP))) == (None, None, [GREP])
    assert result(read(name, "Checking.\n" + without_opener(GREP))) == (None, "Checking.", [GREP])
    text = "See\n" + without_opener(("example", {}))
    assert result(read(name, text)) == (None, text, [])
    # In mid-line only a special token will do.
    text = "See " + without_opener(GREP)
    plain = name in (*PLAIN_XML, "llama3_json")
    assert result(read(name, text)) == ((None, text, []) if plain else (None, "See", [GREP]))


@over(TAGGED)
def test_a_missing_value_closer_is_repaired(name):
    spec = get_dialect(name).calls
    output = CALLS[name]([GREP, STATUS])
    for value, key in (("panic", "pattern"), ("31", "limit")):
        closer = spec.value.close + (f"{key}>" if spec.item else "")
        before, after = output.split(value + "\n" * spec.padded + closer)
        newline = spec.layout.after_value  # where the dialect writes none, one would be the value's
        assert result(read(name, f"{before}{value}{newline}{after.lstrip()}")) == (None, None, [GREP, STATUS])


@over(TAGGED)
def test_a_stray_closing_tag_after_the_name_is_framing(name):
    spec = get_dialect(name).calls
    named = "git_status" + (spec.name_end if spec.call.open else "")
    stray = spec.value.close + ("x>" if spec.item else "")
    assert result(read(name, edited(CALLS[name]([STATUS]), named, named + stray))) == (None, None, [STATUS])


@over(FAMILIES)
@pytest.mark.parametrize("key", ["arguments", "input"])
def test_a_wrapper_key_is_removed_unless_it_is_declared(name, key):
    wrapped = ("grep", {key: GREP[1]})
    output = CALLS[name]([wrapped])
    assert calls_of(read(name, output)) == [GREP]
    assert calls_of(read(name, output, tools=tools_for([wrapped]))) == [wrapped]
    beside = ("grep", {key: {"limit": 1}, "pattern": "x"})
    assert calls_of(read(name, CALLS[name]([beside]))) == [beside]


@over(IN_JSON)
def test_json_slips_are_repaired(name):
    output, written = CALLS[name]([GREP]), '{"pattern": "panic", "limit": 31}'
    as_string = edited(output, written, '"' + written.replace('"', '\\"') + '"')
    assert result(read(name, as_string)) == (None, None, [GREP])
    with_controls = edited(output, "panic", "a\n\tb")
    assert calls_of(read(name, with_controls)) == [("grep", {"pattern": "a\n\tb", "limit": 31})]


@over([name for name in FAMILIES if name not in SCHEMA_TYPED])
@pytest.mark.parametrize("bad", [",", "NaN", "3 4", "nope", "[" * 200 + "]" * 200])
def test_a_bad_call_does_not_harm_the_next(name, bad):
    turn = read(name, edited(CALLS[name]([GREP, STATUS, GREP]), "31", bad))
    assert result(turn) == (None, None, [("grep", "malformed"), STATUS, GREP])


@over(IN_JSON)
def test_a_stray_quote_does_not_harm_the_next_call(name):
    turn = read(name, edited(CALLS[name]([GREP, STATUS]), "panic", 'a 5" disk'))
    assert result(turn) == (None, None, [("grep", "malformed"), STATUS])


@over(FAMILIES)
@pytest.mark.parametrize(
    "text",
    [
        "2031_04_17",
        "1.10",
        "null",
        "None",
        "",
        '"\\d+\\.\\n"',
        "  x += 1\n\n",
        "\n",
        "构建 🎉",
        "xs[0]}",
        "&lt;",
    ],
)
def test_a_string_stays_exactly_as_written(name, text):
    call = ("grep", {"pattern": text, "limit": 18446744073709551629})
    assert calls_of(read(name, CALLS[name]([call]))) == [call]


@over(SCHEMA_TYPED)
@pytest.mark.parametrize("text", ["all of them", "inf", "NaN", "1e999", "1.5", "true"])
def test_a_value_of_no_admitted_type_is_a_string(name, text):
    call = ("grep", {"limit": text})
    assert calls_of(read(name, CALLS[name]([call]))) == [call]


@over(FAMILIES)
def test_no_blank_content_comes_with_a_call(name):
    events = events_of(
        name, write_turn(name, "Hm.\n", "\n\n", [GREP]) + "\n", prompt=prompt_of(name), tools=TOOLS
    )
    assert not any(event.type == "content_chunk" for event in events)
