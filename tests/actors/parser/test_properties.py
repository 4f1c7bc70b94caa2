"""What holds of any output, in every dialect. Inputs are made of markers and their halves."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.parsing import even_chunks, events_of, streamed
from tests.support.writing import CALLS, FAMILIES, SAMPLE, calls_of, prompt_of, tools_for, write_turn
from thinkroute.actors import dialect_names, fold, get_dialect, parse
from thinkroute.actors.dialects.steering import markers
from thinkroute.schemas import Options, ReasoningChunk, ReasoningRetracted

TOOLS = tools_for(SAMPLE)
PROSE = [
    "word",
    " ",
    "\n",
    "\n\n",
    "\u2003",
    "é",
    "🎉",
    "`",
    "```",
    "~~~",
    "<",
    "[",
    "{",
    '"',
    "\\",
    "'",
    ",",
    "}",
]
REASONS = st.sampled_from(["stop", "stop", "length", "cancelled", "error"])
OPTIONS = st.builds(
    Options,
    thinking=st.sampled_from([None, True, False]),
    unclosed=st.sampled_from([None, "reasoning", "content"]),
    stream_reasoning=st.booleans(),
    include_reasoning=st.booleans(),
    force_nonempty_content=st.booleans(),
    whitespace=st.sampled_from(["trim", "preserve"]),
)
quick = settings(max_examples=40)


@cache
def pieces_of(name):
    whole = markers(get_dialect(name))
    halves = [half for marker in whole for half in (marker[: len(marker) // 2], marker[len(marker) // 2 :])]
    call = CALLS[name](SAMPLE) if name in CALLS else CALLS["minimax_m2"](SAMPLE)
    beginnings = [call[:size] for size in range(9, len(call), 9)]
    endings = [call[size:] for size in range(9, len(call), 27)]
    return st.one_of(
        *(st.sampled_from(kind or PROSE) for kind in (PROSE, whole, halves, [call], beginnings, endings))
    )


def outputs(name):
    return st.lists(pieces_of(name), max_size=12)


@pytest.mark.parametrize("name", dialect_names())
@quick
@given(data=st.data(), reason=REASONS, options=OPTIONS, tools=st.sampled_from([TOOLS, TOOLS, None]))
def test_no_output_raises_and_chunking_never_changes_the_turn(name, data, reason, options, tools):
    """Rules 1 and 3."""
    chunks, prefill = data.draw(outputs(name)), "".join(data.draw(outputs(name))[:3])
    prompt = data.draw(st.sampled_from([None, prompt_of(name), prompt_of(name) + prefill]))
    setup = {"prompt": prompt, "tools": tools, "options": options}
    output = "".join(chunks)
    whole = parse(name, output, finish=reason, **setup)
    assert streamed(name, chunks, reason, **setup) == whole
    assert streamed(name, output, reason, **setup) == whole


@pytest.mark.parametrize("name", dialect_names())
@quick
@given(data=st.data(), reason=REASONS)
def test_nothing_but_framing_is_lost(name, data, reason):
    """Rule 3. Numbered words stand between the pieces, and each must come out once."""
    chunks = [f"{piece}Ж{number}Ж" for number, piece in enumerate(data.draw(outputs(name)))]
    output = "".join(chunks)
    turn = streamed(name, chunks, reason, prompt=prompt_of(name), tools=TOOLS)
    calls = [call.name + call.arguments + call.id * (call.name not in call.id) for call in turn.tool_calls]
    kept = "".join(filter(None, [turn.reasoning, turn.content, turn.fragment, *calls]))
    lost = set(re.findall(r"Ж\d+Ж", output)) - set(re.findall(r"Ж\d+Ж", kept))
    # A word can also land where the format has framing: in a header, an id or a JSON call's other members.
    has_headers = name in ("gpt_oss", "inkling")
    has_members = name in ("qwen3", "mistral", "cohere_command4", "apertus", "llama3_json", "kimi_k2")
    assert not lost or has_headers or (has_members and turn.tool_calls)
    assert len(re.findall(r"Ж\d+Ж", kept)) == len(set(re.findall(r"Ж\d+Ж", kept)))


@pytest.mark.parametrize("name", FAMILIES)
@quick
@given(data=st.data(), reason=REASONS)
def test_without_a_whole_marker_every_character_is_kept(name, data, reason):
    """Rules 14 and 15: held whitespace and half markers come out, as text or as the fragment."""
    dialect = get_dialect(name)
    halves = [
        marker[:size] + " " * space for marker in markers(dialect) for size in (1, 2) for space in (0, 1)
    ]
    chunks = ["So", *data.draw(st.lists(st.sampled_from(PROSE + halves), max_size=12))]
    prompt = prompt_of(name) + (dialect.think.open if dialect.think else "")
    turn = streamed(name, chunks, reason, prompt=prompt, tools=TOOLS, options=Options(whitespace="preserve"))
    assert (turn.reasoning or turn.content) + (turn.fragment or "") == "".join(chunks)
    trimmed = streamed(name, chunks, reason, prompt=prompt, tools=TOOLS)
    text = (trimmed.reasoning or trimmed.content) + (trimmed.fragment or "")
    assert text == ("".join(chunks).rstrip() if reason == "stop" else "".join(chunks))


@pytest.mark.parametrize("name", dialect_names())
@settings(max_examples=25)
@given(data=st.data(), reason=REASONS, options=OPTIONS)
def test_the_streaming_options_never_change_content_or_calls(name, data, reason, options):
    """Rules 11 and 12."""
    chunks = data.draw(outputs(name))
    usual = replace(options, stream_reasoning=True, include_reasoning=True)
    expected = parse(name, "".join(chunks), finish=reason, tools=TOOLS, options=usual)
    events = events_of(name, chunks, reason, tools=TOOLS, options=options)
    assert fold(events) == replace(
        expected, reasoning=expected.reasoning if options.include_reasoning else None
    )
    if not (options.stream_reasoning and options.include_reasoning):
        assert ReasoningRetracted() not in events
    if not options.include_reasoning:
        assert not any(isinstance(event, ReasoningChunk) for event in events)


@cache
def arguments_in(name):
    # One marker to a string: two in a row can spell the value's real end (rule 20).
    own = [marker for marker in markers(get_dialect(name)) if marker != '<|"|>']
    noise = st.lists(st.sampled_from([*PROSE, "\t", "\x00", "12", "null", "\\n", ")"]), max_size=4).map(
        "".join
    )
    strings = noise | st.tuples(noise, st.sampled_from(own), noise).map(lambda s: f"{s[0]}-{s[1]}-{s[2]}")
    keys = st.sampled_from(["a", "b", "long_key", "é", "name", "arguments", "input"])
    leaves = (
        strings | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none()
    )
    values = st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=4,
    )
    return st.dictionaries(keys, values, max_size=3)


@pytest.mark.parametrize("name", FAMILIES)
@quick
@given(
    data=st.data(), reasoning=st.sampled_from([None, "Hm, a < b."]), content=st.sampled_from([None, "On it."])
)
def test_what_a_model_writes_comes_back(name, data, reasoning, content):
    """Rules 19 to 21, with values full of the dialect's own markers."""
    calls = [(f"tool_{n}", data.draw(arguments_in(name))) for n in range(data.draw(st.integers(0, 3)))]
    output = write_turn(name, reasoning, content, calls)
    chunks = even_chunks(output, data.draw(st.sampled_from([1, 3, 1000])))
    turn = streamed(name, chunks, prompt=prompt_of(name), tools=tools_for(calls))
    assert (turn.reasoning, turn.content) == (reasoning if get_dialect(name).think else None, content)
    assert json.dumps(calls_of(turn)) == json.dumps(calls)  # as text, so that 1, 1.0 and True differ
