"""Token ids and log-probabilities in each API's frames, from hand-made events."""

import json

import pytest

from tests.router.adapters.support import BODIES, call, data_of, read, stream, whole
from thinkroute.router.adapters import CHAT, RESPONSES
from thinkroute.schemas import (
    ContentChunk,
    Finished,
    ReasoningChunk,
    Tokens,
    TopLogprob,
)

INCLUDE = {"include": ["message.output_text.logprobs"]}


def token(id, piece, part="content", sampled=True):
    logprob = -id / 8 if sampled else 0.0
    top = [[TopLogprob(id, piece, logprob), TopLogprob(None, b"x", -9.0)]] if sampled else None
    return Tokens(ids=[id], part=part, sampled=sampled, logprobs=[logprob], top_logprobs=top, pieces=[piece])


START, OPENS, CLOSES, CALL = call("{", "}")
EVENTS = [
    token(1, b"Hm", "reasoning"),
    ReasoningChunk(text="Hm"),
    token(2, b"</think>", "framing", sampled=False),
    token(3, b"\xc3"),
    token(4, b"\xa9"),
    ContentChunk(text="é"),
    token(5, b"h"),
    ContentChunk(text="h"),
    ContentChunk(text="!"),
    token(6, b"!\n"),
    START,
    token(7, b"{", "call"),
    OPENS,
    token(8, b"}", "call"),
    CLOSES,
    CALL,
    token(9, b"<|im_end|>", "framing"),
    Finished(reason="stop"),
]
WITHOUT_TOKENS = [event for event in EVENTS if not isinstance(event, Tokens)]
ANSWER = [
    ("\\xc3", [0xC3], -3 / 8),
    ("\\xa9", [0xA9], -4 / 8),
    ("h", [104], -5 / 8),
    ("!\n", [33, 10], -6 / 8),
]


def summary(entries):
    return [(entry.token, entry.bytes, entry.logprob) for entry in entries]


def test_tokens_that_nobody_asked_for_change_no_byte(adapter):
    assert stream(adapter, EVENTS) == stream(adapter, WITHOUT_TOKENS)
    assert whole(adapter, EVENTS) == whole(adapter, WITHOUT_TOKENS)


def test_ids_cost_no_frame(adapter):
    assert len(data_of(stream(adapter, EVENTS, return_token_ids=True))) == len(
        data_of(stream(adapter, EVENTS))
    )


def test_tokens_dont_keep_a_whole_replys_chunks_apart():
    def frames(count):
        writer = CHAT.writer(read(CHAT, logprobs=True).style, id="a")
        return len(list(writer.whole_payloads([token(1, b"a"), ContentChunk(text="a")] * count)))

    assert frames(50) == frames(1)


@pytest.mark.parametrize("alternatives", [0, 1, 20])
def test_chat_gives_the_answers_logprobs_as_its_sdk_types_them(clients, alternatives):
    clients.events, completions = EVENTS, clients.openai.chat.completions
    asked = BODIES[CHAT] | {"logprobs": True, "top_logprobs": alternatives}
    logprobs = completions.create(**asked).choices[0].logprobs
    with completions.stream(**asked) as events:
        assert events.get_final_completion().choices[0].logprobs.to_dict() == logprobs.to_dict()
    assert summary(logprobs.content) == ANSWER
    assert summary(logprobs.content[2].top_logprobs) == [ANSWER[2], ("x", [120], -9.0)][:alternatives]


def test_responses_gives_the_answers_logprobs_as_its_sdk_types_them(clients):
    clients.events, asked = EVENTS, BODIES[RESPONSES] | INCLUDE | {"top_logprobs": 1}
    response = clients.openai.responses.create(**asked)
    events = list(clients.openai.responses.create(**asked, stream=True))
    (part,) = response.output[1].content
    assert (summary(part.logprobs), response.top_logprobs) == (ANSWER, 1)
    assert events[-1].response == response
    for kind in ("response.output_text.delta", "response.output_text.done"):
        entries = [entry.to_dict() for event in events if event.type == kind for entry in event.logprobs]
        assert entries == part.to_dict()["logprobs"]


@pytest.mark.parametrize(
    ("fields", "logprobs"), [({"top_logprobs": 0}, None), ({"top_logprobs": 3}, 3), (INCLUDE, 0)]
)
def test_on_responses_either_field_asks_for_logprobs(fields, logprobs):
    assert read(RESPONSES, **fields).request.logprobs == logprobs


def test_a_resumed_response_has_the_same_frames():
    style = read(RESPONSES, **INCLUDE, return_token_ids=True).style

    def frames(after):
        return data_of(b"".join(RESPONSES.writer(style, id="a", prompt_ids=[5], after=after).frames(EVENTS)))

    everything = frames(-1)
    for after in range(len(everything)):
        assert frames(after) == everything[after + 1 :]


def test_a_failed_chat_stream_sends_its_last_ids_before_the_error():
    *_, last, error = data_of(stream(CHAT, [token(1, b"a"), Finished(reason="error")], return_token_ids=True))
    assert (last["choices"][0]["token_ids"], list(error)) == ([1], ["error"])


def test_choices_whose_model_writes_the_same_call_id_get_different_ones():
    writers = CHAT.writers(read(CHAT, n=3).style, id="a")
    reply = json.loads(CHAT.whole(writers, [WITHOUT_TOKENS] * 3).body)
    assert len({choice["message"]["tool_calls"][0]["id"] for choice in reply["choices"]}) == 3
