"""What holds of any output, in every dialect. Inputs are made of markers and their halves."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.damage import damage
from tests.support.parsing import SlowParser, by_feed, even_chunks, events_of, streamed
from tests.support.writing import (
    FAMILIES,
    SAMPLE,
    calls_of,
    calls_text,
    prompt_of,
    sampled,
    tools_for,
    write_turn,
)
from thinkroute.actors import Parser, dialect_names, fold, get_dialect, parse
from thinkroute.actors.parser.lexicon import first_token, markers_of
from thinkroute.schemas import HeadedCalls, Messages, Options, ReasoningChunk, ReasoningRetracted, TagCalls
from thinkroute.schemas.dialect import NO_MARKERS

TOOLS = tools_for(SAMPLE)
WORD = re.compile(r"Ж\d+Ж")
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
UNMARKED = ['{"name": "now", "arguments": {}}', "```json\n", "<tools>", "[now()]", "get"]
REASONS = st.sampled_from(["stop", "stop", "length", "cancelled", "error"])
OPTIONS = st.builds(
    Options,
    thinking=st.sampled_from([None, True, False]),
    unclosed=st.sampled_from([None, "reasoning", "content"]),
    stream_reasoning=st.booleans(),
    include_reasoning=st.booleans(),
    force_nonempty_content=st.booleans(),
    whitespace=st.sampled_from(["trim", "preserve"]),
    repairs=st.sampled_from([True, True, False]),
)
quick = settings(max_examples=25)


@cache
def pieces_of(name):
    whole = markers_of(get_dialect(name))
    halves = [half for marker in whole for half in (marker[: len(marker) // 2], marker[len(marker) // 2 :])]
    call = calls_text(name, SAMPLE)
    beginnings = [call[:size] for size in range(9, len(call), 9)]
    endings = [call[size:] for size in range(9, len(call), 27)]
    slips = [text for text, _ in damage(name, call)] + UNMARKED
    kinds = (PROSE, whole, halves, [call], beginnings, endings, slips)
    return st.one_of(*(st.sampled_from(kind or PROSE) for kind in kinds))


def outputs(name):
    return st.lists(pieces_of(name), max_size=12)


@sampled(dialect_names())
@quick
@given(data=st.data(), reason=REASONS, options=OPTIONS, tools=st.sampled_from([TOOLS, TOOLS, None]))
def test_no_output_raises_and_chunking_never_changes_the_turn(name, data, reason, options, tools):
    """Rules 1 and 3, and the fast path's invariant."""
    chunks, prefill = data.draw(outputs(name)), "".join(data.draw(outputs(name))[:3])
    prompt = data.draw(st.sampled_from([None, prompt_of(name), prompt_of(name) + prefill]))
    setup = {"prompt": prompt, "tools": tools, "options": options}
    output = "".join(chunks)
    whole = parse(name, output, finish=reason, **setup)
    assert streamed(name, chunks, reason, **setup) == whole
    assert streamed(name, output, reason, **setup) == whole
    pieces = even_chunks(output, len(chunks) % 4 + 1)
    assert by_feed(Parser(name, **setup), pieces, reason) == by_feed(
        SlowParser(name, **setup), pieces, reason
    )


def framing_patterns(name):
    """The only places where a word is framing, as patterns for the text before it and the text after it."""
    dialect = get_dialect(name)
    spec, patterns = dialect.calls, []

    def one_of(*texts):
        return "(?:" + "|".join(re.escape(text) for text in texts if text) + ")"

    if isinstance(spec, Messages):
        # A header starts at a border, and its words run up to the next marker of a header.
        starts = one_of(first_token(dialect.turn.open), *spec.close)
        ends = one_of(
            *dict(spec.bodies), *spec.labels, spec.recipient, *spec.close, first_token(dialect.turn.open)
        )
        if spec.envelope:
            inner = getattr(spec.envelope, "call", NO_MARKERS).open
            ends = f"(?:{ends}|{one_of(spec.envelope.block.open, '{', inner)})"
        body = one_of(*dict(spec.bodies), spec.envelope and spec.envelope.block.open)
        in_header = f"(?:(?!{body}).)*"
        patterns.append((f"(?:^|{starts}){in_header}", f"(?:(?!{starts}).){{0,300}}?{ends}"))
        spec = spec.envelope
    # A JSON call may have members besides its name and arguments, and any format may slip into JSON. Those
    # are at the first level of the call's object, where the arguments' own members never are.
    nested = r"\{(?:[^{}]|\{[^{}]*\})*\}"
    patterns.append((rf'\{{\s*"(?!city|n"|tags|b")(?:[^{{}}]|{nested})*', ""))
    if isinstance(spec, HeadedCalls) and (spec.id_marker or spec.id_end):
        patterns.append((one_of(spec.id_marker or spec.call.open) + r"\s*\S*", ""))
    if isinstance(spec, TagCalls):  # a call's number, and a stray closing tag after its name
        patterns.append((one_of(spec.value.close[:2], spec.index_end and spec.name_end) + r"[^\s>]*", ""))
    return patterns


def lost_words(name, output, turn):
    """The numbered words that are neither in the turn nor in a place where they are framing."""
    calls = [call.name + call.arguments + call.id * (call.name not in call.id) for call in turn.tool_calls]
    kept = WORD.findall("".join(filter(None, [turn.reasoning, turn.content, turn.fragment, *calls])))
    assert len(kept) == len(set(kept))
    return [
        word[0]
        for word in WORD.finditer(output)
        if word[0] not in kept
        and not any(
            re.search(f"(?s){before}\\Z", output[: word.start()])
            and re.match(f"(?s){after}", output[word.end() :])
            for before, after in framing_patterns(name)
        )
    ]


@sampled(dialect_names())
@quick
@given(data=st.data(), reason=REASONS)
def test_nothing_but_framing_is_lost(name, data, reason):
    """Rule 3. Numbered words stand between the pieces, and each must come out once."""
    chunks = [f"{piece}Ж{number}Ж" for number, piece in enumerate(data.draw(outputs(name)))]
    turn = streamed(name, chunks, reason, prompt=prompt_of(name), tools=TOOLS)
    assert lost_words(name, "".join(chunks), turn) == []


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("part", ["reasoning", "content", "tool_calls"])
def test_the_check_for_lost_words_notices_a_loss_in_any_part(name, part):
    output = write_turn(name, "Ж1Ж", "Ж2Ж", [("get", {"city": "Ж3Ж"})])
    turn = parse(name, output, prompt=prompt_of(name), tools=TOOLS)
    assert lost_words(name, output, turn) == []
    if getattr(turn, part):
        assert (
            len(lost_words(name, output, replace(turn, **{part: [] if part == "tool_calls" else None}))) == 1
        )


@sampled(FAMILIES)
@quick
@given(data=st.data(), reason=REASONS)
def test_without_a_whole_marker_every_character_is_kept(name, data, reason):
    """Rules 14 and 15: held whitespace and half markers come out, as text or as the fragment."""
    dialect = get_dialect(name)
    halves = [
        marker[:size] + " " * space for marker in markers_of(dialect) for size in (1, 2) for space in (0, 1)
    ]
    chunks = ["So", *data.draw(st.lists(st.sampled_from(PROSE + halves), max_size=12))]
    prompt = prompt_of(name) + (dialect.think.open if dialect.think else "")
    turn = streamed(name, chunks, reason, prompt=prompt, tools=TOOLS, options=Options(whitespace="preserve"))
    assert (turn.reasoning or turn.content) + (turn.fragment or "") == "".join(chunks)
    trimmed = streamed(name, chunks, reason, prompt=prompt, tools=TOOLS)
    text = (trimmed.reasoning or trimmed.content) + (trimmed.fragment or "")
    assert text == ("".join(chunks).rstrip() if reason == "stop" else "".join(chunks))


@sampled(FAMILIES)
@quick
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
    own = [marker for marker in markers_of(get_dialect(name)) if marker != '<|"|>']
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


@sampled(FAMILIES)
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
