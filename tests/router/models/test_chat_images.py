"""A `Model`'s requests with images, which take the upstream's chat route and still our parser."""

import pytest

from tests.support.asking import CALL, WEATHER, ask, request
from tests.support.chat import ChatUpstream, call, delta, says
from thinkroute.router.engines import Model, UpstreamEngine
from thinkroute.router.models.engine import ModelProfile
from thinkroute.schemas import Image, Message

pytestmark = pytest.mark.anyio

SHOWN = Message(role="user", content="Look.", images=(Image(url="data:image/png;base64,AAAA"),))
OPENS_THINK = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
OPENS_THINK += "<|im_start|>assistant\n<think>\n"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def seeing(tokenizer):
    engine = UpstreamEngine("http://127.0.0.1:1/v1")
    return Model(
        tokenizer, engine, dialect="qwen3", chat_template=OPENS_THINK, template_kwargs={"tone": "dry"}
    )


async def turn_of(model, owner, reply):
    """The turn, and the body that the upstream got."""
    with ChatUpstream(cards=[{"id": "m", "owned_by": owner}]) as upstream:
        upstream.script(reply)
        model.engine = UpstreamEngine(upstream.url)
        async with model:
            await model.engine.match(ModelProfile(name="m", tokenizer=model.tokenizer, sees=True))
            asked = request(SHOWN, tools=(WEATHER,), thinking=True)
            assert [model.count(one).accuracy for one in (asked, request())] == ["estimate", "exact"]
            return (await ask(model, asked))[0], upstream.requests[0]


def parts(turn):
    return turn.reasoning, turn.content, [(one.name, one.status) for one in turn.tool_calls]


async def test_vllms_ids_are_parsed_and_its_own_deltas_are_not(seeing, tokenizer):
    spelled = [id for letter in "</think>" for id in tokenizer.encode(letter)]
    chunks = []
    for id in [*spelled, *tokenizer.encode(f"</think>Hi{CALL}<|im_end|>")]:
        chunks.append(delta(content="wrong"))
        chunks[-1]["choices"][0]["token_ids"] = [id]
    turn, body = await turn_of(seeing, "vllm", [*chunks, delta("stop")])
    assert parts(turn) == ("</think>", "Hi", [("get_weather", "ok")])
    assert (body["return_token_ids"], body["tool_choice"]) == (True, "none")
    assert {"tone": "dry", "enable_thinking": True}.items() <= body["chat_template_kwargs"].items()


@pytest.mark.parametrize(
    "reply",
    [
        says("Hm.</think>Hi", CALL),
        [
            delta(reasoning_content="Hm."),
            delta(content="Hi"),
            call(0, "a", "get_weather", "{}"),
            delta("stop"),
        ],
    ],
    ids=["raw", "split"],
)
async def test_without_ids_the_text_continues_the_prompt_unless_it_was_split(seeing, reply):
    turn, body = await turn_of(seeing, "sglang", reply)
    assert parts(turn) == ("Hm.", "Hi", [("get_weather", "ok")])
    assert (body["separate_reasoning"], "return_token_ids" in body) == (False, False)


def test_the_count_of_a_long_prompt_with_images_is_only_a_lower_bound(tokenizer):
    engine = UpstreamEngine("http://127.0.0.1:1/v1", protocol="chat")
    model = Model(tokenizer, engine, dialect="qwen3", chat_template=OPENS_THINK, context_length=8)
    assert [model.count(one).accuracy for one in (request(SHOWN), request())] == ["lower_bound", "exact"]
