"""The programs in examples/ do what they say."""

import json
import sys

import anthropic
import httpx
import openai
import pytest

from examples import fastapi_app, rollouts
from examples.moderation import moderate
from tests.router.models.support import ScriptedEngine, byte_tokenizer, encode, logprob_of, tiny_model
from tests.support.asking import CALL
from tests.support.commands import ROOT, run
from tests.support.server import in_process
from tests.support.templates import SOURCES
from thinkroute import Model
from thinkroute.router.server import create_app

HELLO = [{"role": "user", "content": "Hello there"}]


def example(name, *recordings):
    paths = [f"examples/{recording}.jsonl" for recording in recordings]
    return run(sys.executable, f"examples/{name}.py", *paths, cwd=ROOT).splitlines()


@pytest.fixture(scope="module")
def url():
    with in_process(fastapi_app.app) as server:
        yield server.url


def test_the_app_answers_all_three_apis(url):
    client = anthropic.Anthropic(base_url=url, api_key="none")
    with client, client.messages.stream(model="any", max_tokens=50, messages=HELLO) as stream:
        thinking, text = stream.get_final_message().content
    assert (thinking.thinking, text.text) == ("An echo will do.", "You said: Hello there")
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        assert client.responses.create(model="any", input="Hi").output_text == "You said: Hi"
        (choice,) = client.chat.completions.create(model="any", messages=HELLO, max_tokens=6).choices
    assert (choice.message.content, choice.finish_reason) == ("You said: Hello", "length")


def test_the_app_refuses_a_bad_request_and_an_unknown_stream(url):
    assert httpx.post(f"{url}/v1/messages", json={"model": "any"}).status_code == 400
    assert httpx.get(f"{url}/streams/unknown").status_code == 404


def test_the_app_cancels_a_stream_whose_client_leaves(url):
    body = {"model": "any", "stream": True, "messages": [{"role": "user", "content": "word " * 20_000}]}
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
        id = json.loads(next(response.iter_lines()).removeprefix("data: "))["id"]
    last = httpx.get(f"{url}/streams/{id}", timeout=60).text.splitlines()[-1]
    assert json.loads(last)["reason"] == "cancelled"


def test_the_audit_log_has_each_call_and_ending():
    lines = map(json.loads, example("audit_log", "parallel-calls", "thinking-off"))
    assert sorted((line["stream_id"], line["event"]["type"]) for line in lines) == [
        ("parallel-calls", "finished"),
        ("parallel-calls", "tool_call"),
        ("parallel-calls", "tool_call"),
        ("thinking-off", "finished"),
    ]


def test_the_moderation_step_stops_at_the_first_refusal():
    assert example("moderation", "one-call", "parallel-calls") == [
        """one-call: stop: '' ['{"city": "Oslo"}']""",
        """parallel-calls: filtered: '' ['{"city": "Lima"}']""",
    ]


def test_the_moderation_step_fits_the_server():
    model = tiny_model(ScriptedEngine("Lima is dry. Nairobi is wet. That is all."))
    with in_process(create_app(model, step=moderate)) as server:
        reply = httpx.post(f"{server.url}/v1/chat/completions", json={"model": "any", "messages": HELLO})
    (choice,) = reply.json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Lima is dry.", "content_filter")


def test_a_rollout_is_one_sample_whose_mask_covers_what_the_model_wrote():
    # The template would spell this call with spaces, and put a newline after the thought.
    turns = ["<think>\nLook.</think>\n\n" + CALL.replace(": ", ":"), "<think>\nSun.\n</think>\n\nSunny."]
    outputs = [encode(turn + "<|im_end|>") for turn in turns]
    engine = ScriptedEngine(*outputs)
    model = Model(byte_tokenizer(), engine, name="tiny", dialect="qwen3", chat_template=SOURCES["qwen3"])
    with in_process(create_app(model)) as server:
        sample = json.loads(run(sys.executable, "examples/rollouts.py", f"{server.url}/v1", cwd=ROOT))
    assert sample["ids"] == engine.jobs[1].ids + outputs[1]
    tokens = list(zip(sample["ids"], sample["loss_mask"], strict=True))
    assert [id for id, counts in tokens if counts] == outputs[0] + outputs[1]
    assert sample["logprobs"] == [logprob_of(id) * counts for id, counts in tokens]


def test_a_rollout_says_when_a_prompt_doesnt_extend_the_last():
    model = tiny_model(ScriptedEngine(CALL))  # Its template leaves calls out of the history.
    with (
        in_process(create_app(model)) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
        pytest.raises(ValueError, match="doesn't extend the last prompt"),
    ):
        rollouts.rollout(client, "Oslo?")
