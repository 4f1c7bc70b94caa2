"""Ollama's own chat route, scripted. tests/e2e/test_engines.py runs the real one."""

import json

import pytest
from aiohttp import web

from tests.support.asking import WEATHER, ask, assistant, request, result, user
from tests.support.upstream import Upstream
from thinkroute import ChatModel, InvalidRequest, Message, Sampling, UpstreamEngine
from thinkroute.schemas import EngineError, Image, ModelNotLoaded, OutputGrammar, PromptTooLong

pytestmark = pytest.mark.anyio

DONE = {"done": True, "done_reason": "stop", "prompt_eval_count": 7, "eval_count": 5}


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Ollama(Upstream):
    """A scripted reply is a list of lines, or the message of a 400."""

    route = "/api/chat"

    def __init__(self, version="0.24.0", owner="library", capabilities=("completion",)):
        routes = {"/api/version": {"version": version}, "/api/show": {"capabilities": capabilities}}
        routes["/api/ps"] = {"models": [{"name": "m:latest", "context_length": 64}]}
        super().__init__(cards=[{"id": "m:latest", "owned_by": owner}], routes=routes)
        self.script([DONE])

    async def _complete(self, request):
        self.requests.append(body := await request.json())
        if isinstance(reply := self.respond(body), str):
            return web.json_response({"error": reply}, status=400)
        return web.Response(text="".join(json.dumps(line) + "\n" for line in reply))

    def model(self):
        return ChatModel(UpstreamEngine(self.url, protocol="chat"), name="m")


async def test_a_request_forbids_cutting_and_has_ollamas_own_fields():
    shown = Message(role="user", content="See.", images=(Image(url="data:image/png;base64,AAAA"),))
    history = shown, assistant("", ("c1", '{"city": "Oslo"}'), reasoning="Hm."), result("c1", "Rain.")
    sampling = Sampling(max_tokens=9, repetition_penalty=1.1)
    with Ollama(capabilities=["vision"]) as ollama:
        async with ollama.model() as model:
            await ask(model, request(*history, sampling=sampling, thinking=False, output_schema={}))
    call = {"id": "c1", "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    assert ollama.requests[0] == {
        "model": "m:latest",
        "messages": [
            {"role": "system", "content": "Your final answer must be JSON alone, following this schema:\n{}"},
            {"role": "user", "content": "See.", "images": ["AAAA"]},
            {"role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": [call]},
            {"role": "tool", "content": "Rain.", "tool_call_id": "c1", "tool_name": "get_weather"},
        ],
        "options": {"repeat_penalty": 1.1, "num_predict": 9},
        "truncate": False,
        "shift": False,
        "think": False,
        "format": {},
    }


async def test_a_reply_has_its_reasoning_calls_and_counts_and_an_effort_that_is_refused_is_dropped():
    calls = [{"function": {"name": "get_weather", "arguments": given}} for given in ({}, {"city": "Oslo"})]
    lines = [
        {"message": part} for part in ({"thinking": "Hm."}, {"content": "On it."}, {"tool_calls": calls})
    ]
    with Ollama() as ollama:
        ollama.script('"m" does not support thinking', [*lines, DONE])
        async with ollama.model() as model:
            turn, _ = await ask(model, request(tools=(WEATHER,), effort="max"))
    assert [body.get("think") for body in ollama.requests] == ["high", None]
    assert (turn.reasoning, turn.content, turn.usage.input_tokens) == ("Hm.", "On it.", 7)
    assert [(one.arguments, one.status) for one in turn.tool_calls] == [
        ("{}", "ok"),
        ('{"city":"Oslo"}', "ok"),
    ]


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        ([DONE | {"done_reason": "length"}], ("length", "context")),
        ([DONE | {"done_reason": "length", "eval_count": 9}], ("length", None)),
        ([{"error": "the runner died"}], ("error", None)),
        ([], ("error", None)),
    ],
)
async def test_a_reply_that_is_cut_says_why(last, ending):
    with Ollama() as ollama:
        ollama.script([{"message": {"content": "So far"}}, *last])
        async with ollama.model() as model:
            turn, finished = await ask(model, request(max_tokens=9))
    assert (turn.content, finished.reason, finished.cause) == ("So far", *ending)


async def test_a_prompt_that_doesnt_fit_is_too_long_with_ollamas_context():
    with Ollama() as ollama:
        ollama.script("the input length exceeds the context length")
        async with ollama.model() as model:
            with pytest.raises(
                PromptTooLong, match=r"64 tokens > 63 maximum \(a lower.*OLLAMA_CONTEXT_LENGTH"
            ):
                await ask(model, request())


async def test_an_ollama_that_can_only_cut_is_refused_and_an_imitation_is_not():
    with Ollama("0.11.4") as old, pytest.raises(ModelNotLoaded, match="Upgrade"):
        await old.model().__aenter__()
    with Ollama("0.7.0", owner="koboldcpp") as other:
        async with other.model() as model:
            with pytest.raises(EngineError, match="404"):
                await ask(model, request())
    assert other.requests == [], "it is asked on OpenAI's route, which this one lacks"


async def test_what_ollama_cant_honour_is_refused_or_listed_by_name():
    with Ollama() as ollama:
        async with ollama.model() as model:
            for name, asked in {
                "prefill": request(user("a"), assistant("b"), prefill=True),
                "tool_choice": request(tools=(WEATHER,), tool_choice="required"),
                "structured_outputs": request(output_grammar=OutputGrammar(regex="a")),
                "cache_salt": request(sampling=Sampling(cache_salt="team")),
                "image": request(Message(role="user", images=(Image(url="data:a"),))),
            }.items():
                with pytest.raises(InvalidRequest, match=name):
                    model.prepare(asked)
            asked = request(thinking_budget=9, template_kwargs={"a": 1}, sampling=Sampling(min_tokens=1))
            assert set(model.prepare(asked).ignored) == {
                "thinking_budget",
                "chat_template_kwargs",
                "min_tokens",
            }
