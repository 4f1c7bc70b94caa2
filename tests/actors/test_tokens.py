"""`Tokens`: every id once, with the part that its text became."""

import math
import random
from itertools import groupby

import pytest
from msgspec.structs import replace

from tests.router.models.support import byte_tokenizer, decode, encode
from tests.support.cases import CASES, setup_of
from tests.support.streams import TOOLS, collect, ready, stalling, until
from thinkroute import End, Ids, Options, Router, Tokens, fold
from thinkroute.actors.policies.calls import ToolChoice
from thinkroute.schemas import InvalidItem, TopLogprob

pytestmark = pytest.mark.anyio

ASKED = Options(tokens=True)
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def events_of(dialect, items, **settings):
    settings = {"tokenizer": byte_tokenizer(), "options": ASKED, "tools": TOOLS} | settings
    async with Router() as router:
        stream = await router.open(dialect, id="s", source=ready(items), **settings)
        return await collect(stream.events())


def tokens_in(events):
    return [event for event in events if isinstance(event, Tokens)]


def parts_of(events):
    """Each run of ids in one part, as text."""
    runs = groupby(tokens_in(events), lambda event: event.part)
    return [
        (part, b"".join(piece for event in run for piece in event.pieces).decode(errors="replace"))
        for part, run in runs
    ]


@pytest.mark.parametrize(
    ("dialect", "parts", "settings"),
    [
        (
            "qwen3",
            [
                ("framing", "<think>\n"),
                ("reasoning", "Hm, é.\n\nSo."),
                ("framing", "\n</think>\n\n"),
                ("content", "🙂 One moment."),
                ("framing", "\n<tool_call>\n"),
                ("call", CALL),
                ("framing", "\n</tool_call>\n<tool_call>\n"),
                ("call", CALL),
                ("framing", "\n</tool_call><|im_end|>"),
            ],
            {},
        ),
        (
            "gpt_oss",
            [
                ("framing", "<|channel|>analysis<|message|>"),
                ("reasoning", "Hm."),
                ("framing", "<|end|><|start|>assistant<|channel|>final<|message|>"),
                ("content", "final"),
                ("framing", "<|return|>"),
            ],
            {"prompt": "<|start|>assistant"},
        ),
        ("qwen3", [("call", CALL), ("framing", "<|im_end|>")], {}),
        ("qwen3", [("content", f"Like this:\n```\n<tool_call>{CALL}</tool_call>\n```")], {}),
        ("qwen3", [("content", "Up to"), ("framing", " here")], {"stop": [" here"]}),
        (
            "qwen3",
            [("framing", "<think>"), ("content", "Never closed")],
            {"options": replace(ASKED, unclosed="content")},
        ),
        (
            "qwen3",
            [("framing", "<think>"), ("reasoning", "Unseen"), ("framing", "</think>"), ("content", " a\n")],
            {"options": replace(ASKED, include_reasoning=False, whitespace="preserve")},
        ),
    ],
    ids=["blocks", "messages", "unmarked call", "example", "stop sequence", "unclosed", "preserved"],
)
@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_each_id_has_the_part_that_its_text_became(dialect, parts, settings, size):
    ids = encode("".join(text for _, text in parts))
    items = [ids[at : at + size] for at in range(0, len(ids), size)]
    assert parts_of(await events_of(dialect, items, **settings)) == parts


async def test_the_cases_keep_every_id_and_their_other_events():
    """With a token for each byte, the ids of a part spell just what was published of it."""
    rng = random.Random(0)
    for case in CASES:
        setup, ids = setup_of(case), encode(case["output"])
        cuts = sorted(rng.sample(range(len(ids) + 1), min(len(ids), 5)))
        items = [*(ids[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)), End(case["finish"])]
        plain = await events_of(case["dialect"], items, **setup)
        setup["options"] = replace(setup["options"], tokens=True)
        events = await events_of(case["dialect"], items, **setup)

        turn, parts = fold(events), parts_of(events)
        assert (turn, tokens_in(plain)) == (fold(plain), []), case["id"]
        assert [id for event in tokens_in(events) for id in event.ids] == ids, case["id"]
        said = {
            name: "".join(text for part, text in parts if part == name) for name in ("content", "reasoning")
        }
        content = (turn.content or "").removeprefix("<think>" * ("<think>" not in said["content"]))
        assert "".join(said["content"].split()) == "".join(content.split()), case["id"]
        if setup["options"].include_reasoning:
            assert "".join(said["reasoning"].split()) == "".join((turn.reasoning or "").split()), case["id"]
        assert turn.tool_calls or all(part != "call" for part, _ in parts), case["id"]
        if any(call.arguments.count(":") for call in turn.tool_calls):
            assert any(part == "call" for part, _ in parts), case["id"]


async def test_a_token_with_framing_in_it_belongs_to_its_words(tokenizer):
    ids = tokenizer.encode("<think>\nYes.\n</think>\n\n Indeed.\n\n", add_special_tokens=False)
    assert parts_of(await events_of("qwen3", [ids], tokenizer=tokenizer))[1:] == [
        ("reasoning", "Yes.\n"),
        ("framing", "</think>\n\n"),
        ("content", " Indeed.\n\n"),
    ]


async def test_logprobs_stay_with_their_ids():
    a, b, c = encode("abc")
    items = [
        Ids([a], logprobs=[-0.5], top_logprobs=[{b: -2.0, a: -0.5, c: -math.inf}]),
        Ids([b], sampled=False),
        Ids((c,), logprobs=(-math.inf,), top_logprobs=[{"é": -1}]),
        [a],
    ]
    likeliest = [TopLogprob(a, b"a", -0.5), TopLogprob(b, b"b", -2.0), TopLogprob(c, b"c", -9999.0)]
    assert [
        (event.ids, event.sampled, event.logprobs, event.top_logprobs)
        for event in tokens_in(await events_of("plain", items))
    ] == [
        ([a], True, [-0.5], [likeliest]),
        ([b], False, [0.0], None),
        ([c], True, [-9999.0], [[TopLogprob(None, "é".encode(), -1.0)]]),
        ([a], True, None, None),
    ]


async def test_a_stream_that_doesnt_ask_reads_ids_as_bare_ones():
    ids = encode("<think>a</think>b")
    described = await events_of("qwen3", [Ids(ids, [-1.0] * len(ids))], options=None)
    assert described == await events_of("qwen3", [ids], options=None)


async def test_a_limit_cuts_ids_and_logprobs_alike():
    ids = encode("<think>a é")
    events = await events_of("qwen3", [Ids(ids, [-1.0, -2.0, -3.0, -4.0, -5.0])], max_tokens=4)
    assert [id for event in tokens_in(events) for id in event.ids] == ids[:4]
    assert [value for event in tokens_in(events) for value in event.logprobs] == [-1.0, -2.0, -3.0, -4.0]


async def test_a_cancel_flushes_the_ids_that_were_held():
    text = 'Now.\n<tool_call>\n{"name": "weather", "arguments": {"ci'
    async with Router() as router:
        source = stalling([encode(text)])
        stream = await router.open(
            "qwen3", source=source, tokenizer=byte_tokenizer(), options=ASKED, tools=TOOLS
        )
        await until(lambda: stream.phase == "call")
        await stream.cancel()
        events = await collect(stream.events())
    assert decode([id for event in tokens_in(events) for id in event.ids]) == text
    assert [part for part, _ in parts_of(events)] == ["content", "framing", "call"]


async def test_the_ids_of_a_call_that_a_policy_drops_wait_for_the_end():
    """Steering may yet go back to before it."""
    async with Router() as router:
        settings = {"tokenizer": byte_tokenizer(), "options": ASKED, "tools": TOOLS}
        stream = await router.open("qwen3", policies=[ToolChoice((), required=False)], **settings)
        await stream.send(ids := encode(f"<tool_call>{CALL}</tool_call>\n"))
        assert await router.snapshot(stream.id) == []
        await stream.finish()
        assert [id for event in tokens_in(await collect(stream.events())) for id in event.ids] == ids


async def test_an_answers_ids_come_while_it_streams_and_before_a_call():
    events = await events_of("qwen3", [[id] for id in encode(f"ab\n<tool_call>{CALL}</tool_call>")])
    assert [getattr(event, "part", event.type) for event in events[:6]] == [
        *("content", "content_chunk") * 2,
        "framing",
        "tool_call_start",
    ]


@pytest.mark.parametrize(
    "item",
    [Ids([1, 2], [-1.0]), Ids([1], ["low"]), Ids([1], [-1.0], [[(1, -1.0)]]), Ids([1], None, []), Ids("a")],
)
async def test_ids_that_dont_add_up_are_refused(item):
    async with Router() as router:
        stream = await router.open("plain", tokenizer=byte_tokenizer(), options=ASKED)
        with pytest.raises(InvalidItem):
            await stream.send(item)
        await stream.send(encode("a"))
        await stream.finish()
        assert parts_of(await collect(stream.events())) == [("content", "a")]
