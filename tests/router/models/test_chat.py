"""`ChatModel` on a scripted chat upstream: what is sent, and what becomes of the reply."""

import json

import openai
import pytest
from structlog.testing import capture_logs

from tests.support.asking import (
    CALL,
    CITY,
    CLOCK,
    WEATHER,
    ask,
    assistant,
    request,
    result,
    system,
    until,
    user,
)
from tests.support.chat import STALL, ChatUpstream, call, delta, says, usage
from thinkroute.router import Router
from thinkroute.router.engines import ChatSource, UpstreamEngine
from thinkroute.router.models import ChatModel, LeakedMarkers
from thinkroute.schemas import (
    Image,
    InvalidRequest,
    Message,
    ModelNotLoaded,
    Options,
    PromptTooLong,
    Sampling,
    Tool,
)

pytestmark = pytest.mark.anyio

OSLO = '{"city": "Oslo"}'
PICTURE = Image(url="http://127.0.0.1:1/never-fetched.png")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def chat():
    with ChatUpstream() as upstream:
        yield upstream


def model_on(upstream, **settings):
    return ChatModel(UpstreamEngine(upstream.url, protocol="chat"), **settings)


async def turn_of(upstream, *replies, asked=None, options=None, **settings):
    upstream.script(*replies or [says("Hi")])
    async with model_on(upstream, **settings) as model:
        return (await ask(model, asked or request(tools=(WEATHER, CLOCK)), options=options))[0]


def calls_of(turn):
    assert [one.index for one in turn.tool_calls] == list(range(len(turn.tool_calls)))
    assert len({one.id for one in turn.tool_calls}) == len(turn.tool_calls)
    return [(one.name, one.arguments, one.status) for one in turn.tool_calls]


async def test_split_reasoning_content_and_calls_pass_with_the_upstreams_counts(chat):
    both = delta(reasoning="Hm.", reasoning_content="Hm.")
    pieces = [call(0, "a", "get_weather", ""), call(0, arguments=OSLO[:5]), call(0, arguments=OSLO[5:])]
    turn = await turn_of(
        chat, [both, delta(content="\n\nOn it. "), *pieces, delta("tool_calls"), usage(9, 7)]
    )
    assert (turn.reasoning, turn.content, turn.finish) == ("Hm.", "On it.", "stop")
    assert (calls_of(turn), turn.tool_calls[0].id) == ([("get_weather", OSLO, "ok")], "a")
    assert (turn.usage.input_tokens, turn.usage.output_tokens, turn.usage.estimated) == (9, 7, False)


F, G = ("f", OSLO, "ok"), ("g", "{}", "ok")


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([call(0, "a", "f", OSLO), call(1, "b", "g")], [F, G]),
        ([call(0, "a", "f", OSLO), call(0, "b", "g", "{}")], [F, G]),
        ([call(None, "a", "f", OSLO), delta(content="\n"), call(None, "b", "g", "{}")], [F, G]),
        ([call(0, "a", "f", OSLO), call(1, "a", "g", "{}")], [F, G]),
        ([call(None, None, "f", OSLO), call(None, None, "g", "{}")], [F, G]),
        ([call(0, "", "f", OSLO), call(0, "", "f", OSLO)], [F, F]),
        ([call(0, "a", "f", OSLO), call(0, "a", "g")], [F, G]),
        ([call(0, "a", "f", OSLO), call(0, "a", "f", "")], [F]),
        ([call(0, "a", "g", "{}"), call(1, "a", "f", OSLO[:3]), call(1, "a", "f", OSLO[3:])], [G, F]),
        ([call(0, None, "f", OSLO[:3]), call(1, None, "g", "{}"), call(0, arguments=OSLO[3:])], [F, G]),
        ([call(0, "a", "f", OSLO[:3]), call(0, "a", "f", OSLO[3:])], [F]),
        ([call(0, "a", "f", OSLO[:3]), call(0, "b", None, OSLO[3:])], [F]),
        ([call(0, "a", None, OSLO[:3]), call(0, None, "f", OSLO[3:])], [F]),
        ([call(0, "a", "get_"), call(0, None, "time"), call(0, arguments="{}")], [("get_time", "{}", "ok")]),
        ([call(0, "a", "f", {"n": 1})], [("f", '{"n":1}', "ok")]),
        ([call(0, "a", "f", "[1]"), call(1, "b", "g", "{}")], [("f", "[1]", "malformed"), G]),
        ([call(0, "a", "f", '{"n": NaN}')], [("f", '{"n": NaN}', "malformed")]),
    ],
)
async def test_calls_in_every_upstreams_habit(chat, pieces, calls):
    turn = await turn_of(chat, [*pieces, delta("tool_calls")])
    assert (calls_of(turn), turn.content) == (calls, None)


@pytest.mark.parametrize("arguments", [OSLO[:-3], OSLO, ""], ids=["open", "closed for the model", "none"])
@pytest.mark.parametrize(
    ("ending", "finish"),
    [
        ([delta("length")], "length"),
        ([delta("tool_calls"), usage(5, 20)], "length"),
        ([delta("content_filter")], "cancelled"),
        ([{"error": {"message": "oom"}}], "error"),
        ([], "error"),
    ],
)
async def test_a_cut_call_is_truncated_and_the_one_before_it_is_not(chat, arguments, ending, finish):
    reply = [call(0, "a", "f", OSLO), call(1, "b", "g", arguments), *ending]
    turn = await turn_of(chat, reply, asked=request(tools=(WEATHER,), max_tokens=20))
    assert (calls_of(turn), turn.finish) == ([F, ("g", arguments, "truncated")], finish)


async def test_leaked_and_split_calls_share_one_numbering(chat):
    reply = [delta(content=f"First.{CALL}"), call(0, "a", "f", OSLO), *says("Then.", CALL)]
    turn = await turn_of(chat, reply)
    assert [name for name, *_ in calls_of(turn)] == ["get_weather", "f", "get_weather"]
    assert turn.content == "First.\nThen."


async def test_a_cancel_delivers_what_was_held_and_aborts_the_request(chat):
    chat.script([delta(content="So far "), delta(content="<"), STALL])
    async with model_on(chat) as model, Router() as router:
        stream = await model.open(router, model.prepare(request(tools=(WEATHER,))))
        await until(lambda: stream.output_tokens == 2)
        await stream.cancel()
        turn = await stream.result()
        await until(lambda: not chat.active)
    assert (turn.content, turn.finish, turn.usage.estimated) == ("So far <", "cancelled", True)


async def test_counts_that_the_upstream_doesnt_give_are_estimates(chat):
    turn = await turn_of(chat, says("a", " b"), asked=request(user("word " * 400)))
    assert (turn.usage.estimated, turn.usage.output_tokens) == (True, 2)
    assert 300 < turn.usage.input_tokens < 700


@pytest.mark.parametrize("thought", [delta(reasoning="Hm."), delta(content="<think>Hm.</think>")])
@pytest.mark.parametrize(
    ("options", "answer", "parts"),
    [
        (Options(include_reasoning=False), ["Hi"], (None, "Hi")),
        (Options(stream_reasoning=False), ["Hi"], ("Hm.", "Hi")),
        (Options(stream_reasoning=False), [], ("Hm.", None)),
        (Options(force_nonempty_content=True), [], (None, "Hm.")),
    ],
)
async def test_options_apply_to_split_and_leaked_reasoning_alike(chat, thought, options, answer, parts):
    turn = await turn_of(chat, [thought, *says(*answer)], options=options)
    assert (turn.reasoning, turn.content) == parts


async def test_content_in_parts_and_a_refusal_are_read(chat):
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "text", "text": "No"},
    ]
    turn = await turn_of(chat, [delta(content=parts), delta("stop", refusal=", sorry.")])
    assert (turn.reasoning, turn.content) == ("Hm.", "No, sorry.")


async def test_the_guarantees_hold_whatever_the_upstream_does(chat):
    strict = Tool(name="f", parameters=CITY, strict=True)
    turn = await turn_of(chat, [call(0, "a", "f", "{}"), delta("stop")], asked=request(tools=(strict,)))
    assert [one.status for one in turn.tool_calls] == ["malformed"]
    turn = await turn_of(chat, says("{}"), asked=request(output_schema=CITY))
    assert (turn.finish, chat.requests[-1]["response_format"]["json_schema"]["schema"]) == ("error", CITY)
    named = request(tools=(WEATHER, CLOCK), tool_choice="required", tool_name="get_time")
    turn = await turn_of(chat, says(CALL), asked=named)
    assert ([one for one in turn.tool_calls if one.status == "ok"], turn.finish) == ([], "error")
    assert [tool["function"]["name"] for tool in chat.requests[-1]["tools"]] == ["get_time"]


async def test_a_plain_request_has_only_standard_fields(chat):
    await turn_of(chat, asked=request(stop=("END",), thinking=True, sampling=Sampling(temperature=0)))
    assert chat.requests == [
        {
            "model": "scripted",
            "messages": [{"role": "user", "content": "Hello"}],
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]


@pytest.mark.parametrize(
    ("owner", "replies_in", "first", "later"),
    [
        ("vllm", "reasoning", "reasoning", "reasoning"),
        ("vllm", "reasoning_content", "reasoning", "reasoning_content"),
        ("sglang", "reasoning_content", "reasoning_content", "reasoning_content"),
        ("somebody", "reasoning", "reasoning_content", "reasoning"),
    ],
)
async def test_earlier_reasoning_goes_back_in_the_upstreams_field(chat, owner, replies_in, first, later):
    chat.cards = [{"id": "m", "owned_by": owner}]
    chat.script([delta(**{replies_in: "Hm."}), delta("stop")])
    async with model_on(chat) as model:
        for _ in range(2):
            await ask(model, request(user("a"), assistant("b", reasoning="why"), user("c")))
    sent = [body["messages"][1] for body in chat.requests]
    assert sent == [{"role": "assistant", "content": "b", field: "why"} for field in (first, later)]


async def test_history_is_put_as_the_strictest_upstream_takes_it(chat):
    history = [
        system("A"),
        system("B"),
        user("q"),
        assistant("", ("1", '{"a'), ("2", "")),
        result("2", "two"),
    ]
    await turn_of(chat, asked=request(*history, result("9", "stray"), assistant(), system("C"), user("r")))
    first, _, calls, *rest = chat.requests[0]["messages"]
    assert first == {"role": "system", "content": "A\n\nB"}
    assert [json.loads(one["function"]["arguments"]) for one in calls["tool_calls"]] == [
        {"invalid_arguments": '{"a'},
        {},
    ]
    assert [message["role"] for message in rest] == ["tool", "tool", "user", "user", "user"]
    assert "stray" in rest[2]["content"]


@pytest.mark.parametrize(
    ("message", "gone", "added"),
    [
        (
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
            "max_tokens",
            "max_completion_tokens",
        ),
        ("max_tokens=99 cannot be greater than max_model_len=50.", "max_tokens", None),
        ("Unrecognized request argument supplied: top_k", "top_k", None),
        ('"small" does not support thinking', "reasoning_effort", None),
        ("property 'reasoning_content' is unsupported", "reasoning_content", None),
        ('"auto" tool choice requires --enable-auto-tool-choice to be set', None, "tool_choice"),
    ],
)
async def test_a_request_is_tried_again_without_what_the_upstream_can_do_without(chat, message, gone, added):
    history = [user("a"), assistant("b", reasoning="why"), user("c")]
    asked = request(*history, tools=(WEATHER,), effort="low", sampling=Sampling(max_tokens=99, top_k=5))
    with capture_logs():
        assert (await turn_of(chat, (400, message), says("Hi"), asked=asked)).content == "Hi"
    before, after = ({*body, *body["messages"][1]} for body in chat.requests)
    assert (before - after, after - before) == ({gone} - {None}, {added} - {None})


async def test_the_upstreams_refusal_of_a_long_prompt_is_prompt_too_long(chat):
    message = (
        "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens."
    )
    with pytest.raises(PromptTooLong, match="9000 tokens > 8191 maximum"):
        await turn_of(chat, (400, message))
    with pytest.raises(PromptTooLong, match="> 9 maximum"):
        await turn_of(chat, asked=request(user("word " * 20)), context_length=10)
    assert len(chat.requests) == 1


async def test_a_call_is_text_for_a_client_that_offered_no_tools(chat):
    reply = [delta(content="Wait."), call(0, "a", "read", OSLO), delta("tool_calls")]
    turn = await turn_of(chat, reply, asked=request())
    assert (turn.content, turn.tool_calls) == (f'Wait.\n\n{{"name": "read", "arguments": {OSLO}}}', [])


async def test_template_variables_go_to_a_server_that_has_them(chat):
    chat.cards = [{"id": "m", "owned_by": "vllm"}]
    asked = request(thinking=False, template_kwargs={"a": 1})
    await turn_of(chat, asked=asked, template_kwargs={"a": 0, "b": 2})
    assert chat.requests[0]["chat_template_kwargs"] == {
        "enable_thinking": False,
        "thinking": False,
        "a": 1,
        "b": 2,
    }


async def test_the_name_may_be_left_out_only_where_there_is_one_model(chat):
    async with model_on(chat) as model:
        assert model.name == "scripted"
    chat.cards = [{"id": "a"}, {"id": "b:latest"}]
    with pytest.raises(ModelNotLoaded, match="--model"):
        await turn_of(chat)
    await turn_of(chat, name="b")
    async with ChatModel(UpstreamEngine(chat.url, protocol="chat", model="unlisted")) as model:
        await ask(model, request())
    assert [body["model"] for body in chat.requests] == ["b:latest", "unlisted"]


async def test_images_keep_their_places_and_a_results_follow_it(chat):
    shown = Message(role="user", content="Before.After.", images=(Image(url="data:a", at=7, detail="low"),))
    shot = Message(role="tool", content="Done.", tool_call_id="1", images=(PICTURE,))
    await turn_of(chat, asked=request(shown, assistant("", ("1", "{}"), ("2", "{}")), shot, result("2", "x")))
    first, _, one, two, last = chat.requests[0]["messages"]
    assert first["content"] == [
        {"type": "text", "text": "Before."},
        {"type": "image_url", "image_url": {"url": "data:a", "detail": "low"}},
        {"type": "text", "text": "After."},
    ]
    assert (one["content"], two["role"], last["role"]) == ("Done.", "tool", "user")
    assert last["content"][1] == {"type": "image_url", "image_url": {"url": PICTURE.url}}


async def test_where_the_upstream_refuses_images_a_new_one_is_a_400_and_an_old_one_a_note(chat):
    shown, blind = Message(role="user", images=(PICTURE,)), (500, "image input is not supported")
    with pytest.raises(InvalidRequest, match="image input is not supported"):
        await turn_of(chat, blind, asked=request(shown))
    turn = await turn_of(chat, blind, says("Hi"), asked=request(shown, assistant("Red."), user("Thanks.")))
    assert (turn.content, "image left out" in chat.requests[-1]["messages"][0]["content"]) == ("Hi", True)


async def test_the_sdks_chunks_are_a_source_which_is_closed_with_the_stream(chat):
    reply = [delta(reasoning_content="Hm."), delta(content=CALL), call(0, "a", "f", OSLO[:5])]
    async with openai.AsyncOpenAI(base_url=chat.url, api_key="none") as client, Router() as router:
        for ending in ([delta("length"), usage(3, 4)], [STALL]):
            chat.script([*reply, *ending])
            chunks = await client.chat.completions.create(model="m", messages=[], stream=True)
            stream = await router.open(
                "plain", source=ChatSource(chunks), policies=[LeakedMarkers(tools=[WEATHER])]
            )
            if STALL in ending:
                await until(lambda: stream.phase == "call")  # noqa: B023
                await stream.cancel()
            turn = await stream.result()
            assert turn.reasoning == "Hm."
            assert calls_of(turn) == [("get_weather", OSLO, "ok"), ("f", OSLO[:5], "truncated")]
            await until(lambda: not chat.active)
