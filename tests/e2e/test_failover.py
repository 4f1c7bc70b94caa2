"""Replies outlive a real vLLM that hangs, is told to stop, or is killed under them."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import anthropic
import httpx
import openai
import pytest

from tests.support.engines import MODEL_FOLDER, launch_engine
from tests.support.server import eventually, serve

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]

TOOL = {"name": "write", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
OPENING = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]


def words(key):
    """The script finds its reply by a key near the prompt's end, so the key recurs all through."""
    return " ".join(f"{key} {number}" for number in range(100))


CALL = json.dumps({"name": "write", "arguments": {"text": words("gamma")}})
RULES = [
    ("alpha", f"<think>\n{words('alpha')}\n</think>\n\nDone."),
    ("beta", f"<think>\nHm.\n</think>\n\n{words('beta')}"),
    ("gamma", f"<think>\nHm.\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>"),
]


def conversation(key):
    """All three open alike, so the pool sends them to one upstream."""
    return [*OPENING, {"role": "user", "content": key}]


def in_reasoning(url, midway):
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        asked = {"model": "m", "max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": 1024}}
        with client.messages.stream(messages=conversation("alpha"), **asked) as stream:
            for event in stream:
                if event.type == "thinking" and "alpha" in event.thinking:
                    midway.set()
            message = stream.get_final_message()
    usage = message.usage
    counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
    return message.content[0].thinking, message.content[1].text, message.stop_reason, counts


def in_the_answer(url, midway):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        deltas = []
        with client.responses.stream(model="m", input=conversation("beta")) as stream:
            for event in stream:
                if event.type == "response.output_text.delta":
                    deltas.append(event.delta)
                    midway.set()
            response = stream.get_final_response()
    usage = response.usage
    counts = usage.input_tokens, usage.output_tokens, usage.output_tokens_details.reasoning_tokens
    return "".join(deltas), response.status, counts


def in_a_call(url, midway):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        asked = {"tools": [{"type": "function", "function": TOOL}], "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(model="m", messages=conversation("gamma"), **asked) as stream:
            for event in stream:
                if event.type == "tool_calls.function.arguments.delta" and "gamma" in event.arguments:
                    midway.set()
            completion = stream.get_final_completion()
    (choice,), usage = completion.choices, completion.usage
    (call,) = choice.message.tool_calls
    return (
        json.loads(call.function.arguments),
        choice.finish_reason,
        (usage.prompt_tokens, usage.completion_tokens),
    )


def hang(engine):
    for process in engine.processes():
        process.send_signal(signal.SIGSTOP)


def test_no_client_notices_that_its_engine_hung_or_was_stopped_or_killed():
    with ExitStack() as stack:
        engines = [stack.enter_context(launch_engine("vllm")) for _ in range(3)]
        flags = [word for engine in engines for word in ("--upstream", engine.wait_until_ready().url)]
        server = stack.enter_context(serve(*flags, model=MODEL_FOLDER))

        def are_up():
            page = httpx.get(f"{server.url}/metrics").text
            return [f'upstream="{engine.url}"}} 1.0' in page for engine in engines]

        def disturbed(fault):
            """The engine that was doing the work when `fault` befell it."""
            clients = {in_reasoning: Event(), in_the_answer: Event(), in_a_call: Event()}
            before = [len(engine.requests()) for engine in engines]
            for engine in engines:
                engine.script(rules=RULES, delay=0.2)
            with ThreadPoolExecutor(3) as threads:
                replies = [threads.submit(client, server.url, midway) for client, midway in clients.items()]
                eventually(lambda: all(midway.is_set() for midway in clients.values()), 120)
                (victim,) = [one for one, seen in zip(engines, before, strict=True) if one.requests()[seen:]]
                for engine in engines:
                    engine.script(rules=RULES)
                fault(victim)
                assert [reply.result() for reply in replies] == undisturbed
            eventually(lambda: not are_up()[engines.index(victim)])
            return victim

        for engine in engines:
            engine.script(rules=RULES)
        undisturbed = [client(server.url, Event()) for client in (in_reasoning, in_the_answer, in_a_call)]
        assert undisturbed[0][:2] == (words("alpha"), "Done.")
        assert (undisturbed[1][0], undisturbed[2][0]) == (words("beta"), {"text": words("gamma")})

        for process in disturbed(hang).processes():
            process.send_signal(signal.SIGCONT)
        eventually(lambda: all(are_up()), 60)
        disturbed(lambda engine: engine.process.terminate())
        disturbed(lambda engine: engine.kill())
        assert sum(are_up()) == 1
        assert server.metrics()["thinkroute_stream_retries_total"] == 9
