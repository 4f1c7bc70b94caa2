"""The token route and the chat route are one pipeline, so the same output gives the same turn on both."""

from itertools import product

import pytest

from tests.router.models.support import Yields, tiny_model
from tests.support.asking import CALL, CITY, WEATHER, ask, request
from thinkroute.actors import dialect_names, get_dialect
from thinkroute.actors.parser.writing import close_reasoning
from thinkroute.router.models import ChatModel
from thinkroute.schemas import End, EngineError, Messages, Options, ReasoningChunk

pytestmark = pytest.mark.anyio

OPEN_THE_BLOCK = [
    dialect
    for dialect in map(get_dialect, dialect_names())
    if dialect.start == "reasoning" and not isinstance(dialect.calls, Messages)
]
REASONING_OPTIONS = [
    Options(stream_reasoning=streams, include_reasoning=includes, force_nonempty_content=forces)
    for streams, includes, forces in product([True, False], repeat=3)
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def parts(model, asked=None, **settings):
    turn, _ = await ask(model, asked or request(tools=(WEATHER,) * bool(model.dialect.calls)), **settings)
    calls = [(call.arguments, call.status) for call in turn.tool_calls]
    return turn.reasoning, turn.content, calls, turn.finish


@pytest.mark.parametrize("dialect", OPEN_THE_BLOCK, ids=lambda dialect: dialect.name)
@pytest.mark.parametrize(
    "ending", [End("length"), End("cancelled"), EngineError("Broken.")], ids=["length", "cancelled", "error"]
)
async def test_reasoning_that_is_cut_before_its_closing_marker_is_never_the_answer(dialect, ending):
    thought = "Let me see. Is 1 < 2"
    closed = f"{thought}{close_reasoning(dialect)}Ye"
    for text in (thought, closed):
        on_tokens = await parts(tiny_model(Yields(*text, ending), dialect.name, dialect.think.open))
        assert await parts(ChatModel(Yields(*text, ending), name="m", dialect=dialect)) == on_tokens
        assert dialect.inline_think or on_tokens[:2] == (thought, "Ye" if text is closed else None)


@pytest.mark.parametrize("options", REASONING_OPTIONS)
@pytest.mark.parametrize("finish", ["stop", "length"])
@pytest.mark.parametrize("rest", [None, "", "Yes.", CALL], ids=["unclosed", "empty", "answer", "call"])
async def test_the_options_about_reasoning_mean_the_same_however_it_arrives(options, finish, rest):
    text = "<think>Hm." + ("" if rest is None else f"</think>{rest}")
    expected = await parts(tiny_model(Yields(*text, End(finish)), rescue=False), options=options)
    for items in (text, [ReasoningChunk(text="Hm"), ReasoningChunk(text="."), *(rest or "")]):
        model = ChatModel(Yields(*items, End(finish)), name="m", dialect="qwen3")
        assert await parts(model, options=options) == expected


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [(' {"city": "Os', None, '{"city": "Os'), ("The city is", "The city is", None)],
)
async def test_under_a_schema_a_cut_that_began_as_json_is_the_answer(text, reasoning, content):
    model = ChatModel(Yields(*text, End("length")), name="m", dialect="qwen3_thinking")
    assert await parts(model, request(output_schema=CITY)) == (reasoning, content, [], "length")


@pytest.mark.parametrize(("unclosed", "is_answer"), [(None, True), ("content", True), ("reasoning", False)])
async def test_a_reply_that_stops_with_no_marker_is_the_answer_unless_told_otherwise(unclosed, is_answer):
    model = ChatModel(Yields("Hi"), name="m", dialect="qwen3_thinking")
    reasoning, content, *_ = await parts(model, options=Options(unclosed=unclosed))
    assert (reasoning, content) == ((None, "Hi") if is_answer else ("Hi", None))


async def test_an_unclosed_block_doesnt_retract_the_upstreams_own_reasoning():
    model = ChatModel(Yields(ReasoningChunk(text="Hm."), "<think>More"), name="m", dialect="glm47")
    assert (await parts(model))[0].startswith("Hm.")
