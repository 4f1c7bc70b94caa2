import json
import urllib.request

import pytest

from tests.support.asking import ask, request, until, user
from tests.support.hub import SMALL_MODEL, model_folder
from tests.support.llama import llama_server
from thinkroute.router import Router
from thinkroute.router.engines import Job, Model, UpstreamEngine
from thinkroute.schemas import EngineError, InvalidRequest, PromptTooLong, Sampling

pytestmark = pytest.mark.anyio

KEY = "dummy"
FRANCE = user("What is the capital of France?")


def greedy(max_tokens):
    return Sampling(max_tokens=max_tokens, temperature=0)


@pytest.fixture(scope="module")
def url():
    with llama_server("--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--api-key", KEY) as url:
        yield url


@pytest.fixture(scope="module")
def small(url):
    return Model.load(model_folder(SMALL_MODEL), UpstreamEngine(url, api_key=KEY), dialect="qwen3")


@pytest.fixture
async def model(small):
    async with small:
        yield small


async def test_it_answers_and_counts(model):
    asked = request(FRANCE, sampling=greedy(30), stop=(".",))
    turn, finished = await ask(model, asked)
    assert (turn.content, finished.stop_sequence) == ("The capital of France is Paris", ".")
    turn, _ = await ask(model, request(FRANCE, sampling=greedy(3)))
    assert (turn.finish, turn.usage.output_tokens, turn.usage.input_tokens) == (
        "length",
        3,
        model.count(asked),
    )
    assert turn.usage.cached_tokens > 0


async def test_it_follows_an_output_schema(model):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    turn, _ = await ask(model, request(FRANCE, sampling=greedy(40), output_schema=schema))
    assert (json.loads(turn.content), turn.finish) == ({"city": "Paris"}, "stop")
    with pytest.raises(InvalidRequest, match="schema"):
        await ask(model, request(output_schema={"type": "nope"}))


async def test_the_context_is_the_servers_not_the_models(model):
    assert model.context_length == 2048
    with pytest.raises(PromptTooLong, match="3000 tokens > 2047 maximum"):
        async with model.engine.generate(Job(ids=[100] * 3000, max_tokens=1)):
            pass


async def test_a_wrong_key_is_named(url):
    async with UpstreamEngine(url, api_key="wrong") as engine:
        with pytest.raises(EngineError, match="API key"):
            async with engine.generate(Job(ids=[100], max_tokens=1)):
                pass


async def test_cancelling_frees_its_slot(model, url):
    def slot():
        query = urllib.request.Request(
            url.replace("/v1", "/slots"), headers={"Authorization": f"Bearer {KEY}"}
        )
        with urllib.request.urlopen(query) as response:
            return json.load(response)[0]

    # The schema keeps it writing for some thousand tokens, unless it is stopped.
    endless = request(
        sampling=greedy(1900), output_schema={"type": "array", "items": {"const": 1}, "minItems": 900}
    )
    async with Router() as router:
        async with await model.open(router, model.prepare(endless), wait=60) as stream:
            await anext(stream.events())
            assert slot()["is_processing"]
        await until(lambda: not slot()["is_processing"])
    assert slot()["next_token"][0]["n_decoded"] < 200
