"""Tool loops as the official SDKs run them: each prompt starts with the last prompt and its reply."""

from itertools import pairwise

import pytest

from tests.router.models.support import ScriptedEngine, byte_tokenizer, encode
from tests.router.prompts.support import source_of
from tests.router.server.wire import claude, gpt
from tests.support.asking import CITY
from tests.support.server import in_process
from thinkroute import Model, create_app

CALL = '<tool_call>{"name":"get_weather","arguments":{"days":[1,2.0],"city":"Oslo"}}</tool_call>'
REPLIES = [
    f"<think>First.</think>Wait. \n{CALL}{CALL}<|im_end|>",
    f"<think>\n\nThen.</think>{CALL}<|im_end|>",
    "<think>So.</think>Rain.<|im_end|>",
]
WEATHER = {"name": "get_weather", "parameters": CITY}


def on_messages(server, stream, keeps, extra):
    messages, tools = [{"role": "user", "content": "Oslo?"}], [{"name": "get_weather", "input_schema": CITY}]
    with claude(server) as client:
        for _ in REPLIES:
            asked = {
                "model": "m",
                "max_tokens": 999,
                "messages": messages,
                "tools": tools,
                "extra_body": extra,
            }
            if stream:
                with client.messages.stream(**asked) as events:
                    blocks = events.get_final_message().content
            else:
                blocks = client.messages.create(**asked).content
            messages.append(
                {"role": "assistant", "content": [b for b in blocks if keeps or b.type != "thinking"]}
            )
            results = [
                {"type": "tool_result", "tool_use_id": b.id, "content": "Wet."}
                for b in blocks
                if b.type == "tool_use"
            ]
            messages.append(
                {"role": "user", "content": results or "<tool_response>Bad call.</tool_response>"}
            )


def on_responses(server, stream, keeps, extra):
    """It streams as Codex does, with the whole history. Otherwise it continues the stored response."""
    items, previous, tools = [{"role": "user", "content": "Oslo?"}], {}, [{"type": "function", **WEATHER}]
    with gpt(server) as client:
        for _ in REPLIES:
            asked = {"model": "m", "input": items, "tools": tools, "extra_body": extra}
            if stream:
                *_, last = client.responses.create(**asked, stream=True, store=False)
                output = last.response.output
                items += [item.to_dict() for item in output if keeps or item.type != "reasoning"]
            else:
                response = client.responses.create(**asked, **previous)
                output, items, previous = response.output, [], {"previous_response_id": response.id}
            calls = [item for item in output if item.type == "function_call"]
            items += [
                {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."} for call in calls
            ]


def on_chat(server, stream, keeps, extra):
    messages, tools = [{"role": "user", "content": "Oslo?"}], [{"type": "function", "function": WEATHER}]
    with gpt(server) as client:
        for _ in REPLIES:
            asked = {"model": "m", "messages": messages, "tools": tools, "extra_body": extra}
            if stream:
                with client.chat.completions.stream(**asked) as events:
                    message = events.get_final_completion().choices[0].message.to_dict()
            else:
                message = client.chat.completions.create(**asked).choices[0].message.to_dict()
            messages.append({key: message[key] for key in message if keeps or "reasoning" not in key})
            calls = message.get("tool_calls") or ()
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": "Wet."} for call in calls]


@pytest.fixture(scope="module")
def engine():
    return ScriptedEngine(batch=5)


@pytest.fixture(scope="module")
def server(engine):
    model = Model(byte_tokenizer(), engine, name="m", chat_template=source_of("qwen3"))
    with in_process(create_app(model)) as server:
        yield server


def extended(engine, replies):
    """For each prompt after the first, whether it starts with the last prompt and its reply."""
    sampled = [job.ids + encode(reply) for job, reply in zip(engine.jobs, replies, strict=True)]
    return [later[: len(earlier)] == earlier for earlier, later in pairwise(sampled)]


every_loop = pytest.mark.parametrize("loop", [on_messages, on_responses, on_chat])


@every_loop
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("keeps", [True, False], ids=["keeps reasoning", "discards it"])
def test_each_prompt_extends_the_last(server, engine, loop, stream, keeps):
    engine.replies, engine.jobs, before = list(REPLIES), [], server.metrics()
    loop(server, stream, keeps, {})
    assert extended(engine, REPLIES) == [True, True]
    names = [f"thinkroute_history_turns_total{{form={form}}}" for form in ("exact", "rendered")]
    assert [server.metrics()[name] - before[name] for name in names] == [3, 0]


@every_loop
@pytest.mark.parametrize("asks", [True, False])
def test_a_malformed_call_stays_only_for_a_trainer(server, engine, loop, asks):
    replies = [REPLIES[0].replace('"Oslo"}', '"Oslo" 7 7}', 1), *REPLIES[1:]]
    engine.replies, engine.jobs = list(replies), []
    loop(server, False, True, {"return_token_ids": asks})
    assert extended(engine, replies) == [asks, True]
