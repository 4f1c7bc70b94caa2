"""`n` on Chat Completions: one stream for each choice, and one reply."""

from contextlib import asynccontextmanager

import anyio
import pytest

from tests.router.models.support import ScriptedEngine, encode, tiny_model
from tests.router.server.wire import CHAT, body, frames, gpt, post, refusal, streamed_or_not, streaming
from tests.support.asking import CALL, CITY
from tests.support.server import eventually, http, in_process
from thinkroute import InvalidRequest, create_app
from thinkroute.router.server import Settings

TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
STALLS = "So far"


class StallingEngine(ScriptedEngine):
    """It never ends a job whose reply is `STALLS`, and counts the jobs that are running."""

    running = 0

    @asynccontextmanager
    async def generate(self, job):
        async with super().generate(job) as items:
            self.running += 1
            try:
                yield items
            finally:
                self.running -= 1

    async def items(self, job, text, error):
        if text == STALLS:
            yield encode(text)
            await anyio.sleep_forever()
        async for item in super().items(job, text, error):
            yield item


@pytest.fixture(scope="module")
def engine():
    return StallingEngine()


@pytest.fixture(scope="module")
def server(engine):
    with in_process(create_app(tiny_model(engine), settings=Settings(max_streams=4))) as server:
        yield server


@pytest.fixture(autouse=True)
def every_job_ends(server, engine):
    engine.jobs = []
    yield
    eventually(lambda: engine.running == server.app.router.open_streams == 0)


def seeded(job):
    # The lengths differ, so that the choices don't end in the order of their indexes.
    return f"<think>Hm.</think>{job.sampling.seed}{'!' * (9 if job.sampling.seed == 7 else 1)}\n{CALL}"


def test_choices_differ_repeatably_and_stream_as_they_are_whole(server, engine):
    engine.replies = [seeded]
    asked = body(CHAT, n=3, seed=7, tools=TOOLS, logprobs=True, extra_body={"return_token_ids": True})
    with gpt(server) as client:
        whole = client.chat.completions.create(**asked)
        with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
            streamed = events.get_final_completion()

    def summary(reply):
        return [(c.index, c.message.content, c.finish_reason, c.logprobs.to_dict()) for c in reply.choices]

    assert (summary(streamed), streamed.usage) == (summary(whole), whole.usage)
    assert [(choice.index, choice.finish_reason) for choice in whole.choices] == [
        (index, "tool_calls") for index in range(3)
    ]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert len({choice.message.tool_calls[0].id for choice in whole.choices}) == 3
    assert whole.choices[0].message.content == "7!!!!!!!!!"
    assert sorted(choice.token_ids for choice in whole.choices) == sorted(
        encode(seeded(job)) for job in engine.jobs[:3]
    )
    assert whole.usage.prompt_tokens == len(whole.prompt_token_ids) == len(engine.jobs[0].ids)
    assert whole.usage.completion_tokens == sum(len(choice.token_ids) for choice in whole.choices)


def test_each_choice_is_a_stream_and_the_reply_ends_once(server, engine):
    engine.replies = ["Hi."]
    reply = post(server, CHAT, n=2, stream=True)
    id = reply.headers["x-stream-id"]
    assert reply.text.count("[DONE]") == 1 and reply.text.endswith("data: [DONE]\n\n")
    assert {chunk["id"] for chunk in frames(reply.iter_lines())} == {id}
    for stream_id in (id, f"{id}-1"):
        *_, last = frames(http.get(f"{server.url}/v1/streams/{stream_id}/events").iter_lines())
        assert last["reason"] == "stop"
    assert [job.sampling.seed for job in engine.jobs] == [None, None]


def test_a_client_that_leaves_cancels_every_choice(server, engine):
    engine.replies = [STALLS]
    with streaming(server, CHAT, n=3):
        assert engine.running == 3
    eventually(lambda: engine.running == 0)


@streamed_or_not
def test_a_choice_that_cant_be_opened_cancels_the_others(server, engine, stream):
    engine.replies = [STALLS, STALLS, InvalidRequest("No.")]
    assert refusal(post(server, CHAT, n=3, stream=stream), 400) == "No."


@streamed_or_not
def test_each_choice_counts_against_the_limit_on_streams(server, engine, stream):
    engine.replies = [STALLS]
    assert "max_streams" in refusal(post(server, CHAT, n=5, stream=stream), 429)


@streamed_or_not
def test_a_failed_choice_fails_the_reply_as_a_single_one_would(server, engine, stream):
    engine.replies = ["No JSON."]
    asked = {"stream": stream, "response_format": {"type": "json_object"}}
    single = post(server, CHAT, **asked)
    engine.replies = [STALLS, "No JSON.", STALLS]
    several = post(server, CHAT, n=3, **asked)
    assert several.status_code == single.status_code == (200 if stream else 502)
    assert several.text.split("\n\n")[-3:] == single.text.split("\n\n")[-3:]
    assert several.text.count('{"error"') == 1
