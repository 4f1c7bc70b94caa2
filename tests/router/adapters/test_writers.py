"""What the three writers have in common: endings, bad calls, framing and errors."""

import json

import anthropic
import msgspec
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.router.adapters.support import BODIES, HI, Seen, call, data_of, read, stream, whole
from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES, Style, model_body, models_body
from thinkroute.schemas import (
    ContentChunk,
    EngineBusy,
    EngineError,
    EngineUnavailable,
    Finished,
    InvalidRequest,
    PromptTooLong,
    ReasoningChunk,
    ReasoningRetracted,
    RouterClosed,
    StreamNotFound,
    TooManyStreams,
    Usage,
)

STOP, LENGTH = Finished(reason="stop"), Finished(reason="length")
THINK, SAY = ReasoningChunk(text="Hm."), ContentChunk(text="Yes.")
TURN = [THINK, THINK, SAY, SAY, *call('{"a', '": {}', "}"), *call("{}", index=1), STOP]
both_ways = pytest.mark.parametrize("streamed", [True, False])


def arguments_sent(adapter, events):
    """The text of the one call in a stream, as a client that reads the frames itself joins it."""
    frames = data_of(stream(adapter, events))
    if adapter is MESSAGES:
        return "".join(data.get("delta", {}).get("partial_json", "") for data in frames)
    if adapter is RESPONSES:
        return "".join(item["arguments"] for item in frames[-1]["response"]["output"])
    deltas = [choice["delta"] for data in frames for choice in data.get("choices", [])]
    return "".join(
        piece["function"]["arguments"] for delta in deltas for piece in delta.get("tool_calls", [])
    )


@both_ways
def test_a_turn_with_everything(clients, api, streamed):
    seen = clients.see(api, TURN, streamed=streamed)

    first, second = ({"a": {}}, {}) if api == "messages" else ('{"a": {}}', "{}")
    ending = {"messages": "tool_use", "responses": "completed", "chat": "tool_calls"}[api]
    assert seen == Seen("Hm.Hm.", "Yes.Yes.", [("call_0", "ls", first), ("call_1", "ls", second)], ending)


@both_ways
def test_an_empty_turn(clients, api, streamed):
    ending = {"messages": "end_turn", "responses": "completed", "chat": "stop"}[api]
    assert clients.see(api, [STOP], streamed=streamed) == Seen(ending=ending)


def test_keep_alives_change_nothing(clients, api):
    plain = clients.see(api, TURN, streamed=True)
    clients.keep_alive = True
    assert clients.see(api, TURN, streamed=True) == plain


def test_messages_keeps_an_open_block_alive_with_an_empty_delta():
    writer = MESSAGES.writer(read(MESSAGES).style, id="m")
    writer.feed(THINK)
    assert data_of(writer.keep_alive())[-1]["delta"] == {"type": "thinking_delta", "thinking": ""}


def test_retracted_reasoning_stays_and_the_answer_follows(clients, api):
    seen = clients.see(api, [ReasoningChunk(text="Yes."), ReasoningRetracted(), SAY, STOP], streamed=True)
    assert (seen.reasoning, seen.content) == ("Yes.", "Yes.")


@pytest.mark.parametrize(("reason", "status"), [("error", 502), ("cancelled", 503)])
def test_a_failure_comes_after_the_text_so_far(clients, api, adapter, reason, status):
    events = [THINK, SAY, Finished(reason=reason, error="It died.")]

    seen = clients.see(api, events, streamed=True)

    assert (seen.reasoning, seen.content) == ("Hm.", "Yes.")
    streamed = (
        {"error": "failed", "cancelled": "cancelled"}[reason] if api == "responses" else "raised It died."
    )
    assert (seen.ending, clients.see(api, events, streamed=False).ending) == (streamed, "raised It died.")
    assert whole(adapter, events).status == status


def test_a_failed_response_is_retrieved_with_its_text_and_a_background_one_is_no_http_error():
    events = [SAY, Finished(reason="error", error="It died.")]
    stored = json.loads(RESPONSES.writer(read(RESPONSES).style, id="id-1").stored(events))
    assert (stored["status"], stored["error"]) == ("failed", {"code": "server_error", "message": "It died."})
    assert stored["output"][0]["content"][0]["text"] == "Yes."
    assert whole(RESPONSES, events, background=True).status == 200


@both_ways
@pytest.mark.parametrize("reason", ["cancelled", "stop"])
def test_a_filtered_stream_ends_as_a_refusal_and_not_as_an_error(clients, api, adapter, streamed, reason):
    events = [SAY, Finished(reason=reason, cause="filtered")]

    ending = {"messages": "refusal", "responses": "incomplete", "chat": "content_filter"}[api]
    assert clients.see(api, events, streamed=streamed) == Seen(content="Yes.", ending=ending)
    if api == "responses":
        assert json.loads(whole(adapter, events).body)["incomplete_details"] == {"reason": "content_filter"}


@both_ways
def test_a_full_context_has_its_own_stop_reason_in_messages(clients, api, streamed):
    seen = clients.see(api, [SAY, Finished(reason="length", cause="context")], streamed=streamed)
    ending = {"messages": "model_context_window_exceeded", "responses": "incomplete", "chat": "length"}[api]
    assert seen.ending == ending


@both_ways
def test_reasoning_is_left_out_on_request(adapter, streamed):
    write = stream if streamed else lambda *arguments, **fields: whole(*arguments, **fields).body
    assert write(adapter, TURN, include_reasoning=False) == write(adapter, TURN[2:])


def test_estimated_counts_say_so(adapter):
    def usage(**more):
        events = [SAY, Finished(reason="stop", usage=Usage(output_tokens=1, **more))]
        return json.loads(whole(adapter, events).body)["usage"]

    assert usage(estimated=True) == usage() | {"estimated": True}
    assert "estimated" not in usage()
    assert json.loads(adapter.count(3, estimated=True)) == json.loads(adapter.count(3)) | {"estimated": True}


def test_a_stop_sequence_is_reported():
    message = json.loads(whole(MESSAGES, [SAY, Finished(reason="stop", stop_sequence="END")]).body)
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "END")


def test_usage(clients):
    usage = Usage(input_tokens=10, output_tokens=5, reasoning_tokens=3, cached_tokens=4)
    clients.events = [SAY, Finished(reason="stop", usage=usage)]

    with clients.anthropic.messages.stream(**BODIES[MESSAGES]) as events:
        streamed = events.get_final_message().usage
    for seen in (streamed, clients.anthropic.messages.create(**BODIES[MESSAGES]).usage):
        assert (seen.input_tokens, seen.cache_read_input_tokens, seen.output_tokens) == (6, 4, 5)
        assert seen.output_tokens_details.thinking_tokens == 3

    seen = clients.openai.responses.create(**BODIES[RESPONSES]).usage
    assert (seen.input_tokens, seen.output_tokens, seen.total_tokens) == (10, 5, 15)
    assert (seen.input_tokens_details.cached_tokens, seen.output_tokens_details.reasoning_tokens) == (4, 3)

    create = clients.openai.chat.completions.create
    *_, last = create(**BODIES[CHAT], stream=True, stream_options={"include_usage": True})
    for seen in (last.usage, create(**BODIES[CHAT]).usage):
        assert (seen.prompt_tokens, seen.completion_tokens, seen.total_tokens) == (10, 5, 15)
        assert seen.completion_tokens_details.reasoning_tokens == 3
    assert all(chunk.choices for chunk in create(**BODIES[CHAT], stream=True))


@pytest.mark.parametrize("adapter", [RESPONSES, CHAT])
@pytest.mark.parametrize(
    ("text", "status", "sent"),
    [
        ('{"a": {"b": 1}', "truncated", '{"a": {"b": 1}}]'),
        ('{"a": "x ', "truncated", '{"a": "x "}]'),
        ('{"a": "x"}', "truncated", '{"a": "x"}]'),
        ('"{\\"a', "truncated", ""),
        ('{"a": } ', "malformed", '{"a":]'),
        ('{"a": [["x}', "malformed", '{"a": [["x"]]]'),
        ('{"a": NaN}', "malformed", '{"a": NaN]'),
        ('{"a": {"b": 1}}', "malformed", '{"a": {"b": 1]'),
        ("{}", "malformed", "{]"),
        ('"{a}"', "malformed", '[]] "{a}"'),
    ],
)
def test_a_bad_call_gets_a_bracket_that_matches_nothing(adapter, text, status, sent):
    assert arguments_sent(adapter, [*call(*text, status=status), LENGTH]) == sent


@pytest.mark.parametrize("adapter", [RESPONSES, CHAT])
def test_wherever_a_call_is_cut_only_the_last_bracket_is_wrong(adapter):
    """So the SDKs, which parse arguments as they stream, go on to report the cut."""
    text = json.dumps({"a\\": ['é😀\\u"', -1.5e-07, True, {}, [None]], "b": {"c": False}})
    for end in range(1, len(text) + 1):
        sent = arguments_sent(adapter, [*call(text[:end], status="truncated"), LENGTH])
        assert sent.startswith(text[:end]) and sent.endswith("]")
        assert isinstance(msgspec.json.decode(sent[:-1]), dict), sent


@both_ways
def test_messages_sends_a_strict_call_only_once_it_has_passed_its_check(clients, streamed):
    clients.events = [*call('{"a"', ": 1}", status="malformed"), *call('{"a"', ': "x"}', index=1), STOP]
    body = BODIES[MESSAGES] | {"tools": [{"name": "ls", "input_schema": {}, "strict": True}]}
    if streamed:
        with clients.anthropic.messages.stream(**body) as events:
            message = events.get_final_message()
    else:
        message = clients.anthropic.messages.create(**body)

    bad, good = message.content
    assert (bad.text, good.input, message.stop_reason) == ('{"a": 1}', {"a": "x"}, "tool_use")


@pytest.mark.parametrize("text", ['{"depth": 1', '{"a": NaN}', '{"a": 1} x', '{"a": }', '{"a": "}', '"{a}"'])
def test_the_anthropic_sdk_gets_no_input_from_a_bad_call_and_doesnt_raise(clients, text):
    malformed = clients.see("messages", [*call(*text, status="malformed"), STOP], streamed=True)
    assert malformed == Seen(calls=[("call_0", "ls", [])], ending="tool_use")
    cut = clients.see("messages", [*call(*text, status="truncated"), LENGTH], streamed=True)
    assert cut == Seen(ending="max_tokens")


def test_messages_keeps_the_last_block_alive_while_it_holds_a_call():
    writer = MESSAGES.writer(read(MESSAGES).style, id="m")
    frames = b"".join(map(writer.feed, [THINK, *call('{"a": 1}')[:-1]]))
    assert data_of(frames)[-1]["delta"] == {"type": "thinking_delta", "thinking": "Hm."}
    assert data_of(writer.keep_alive())[-1]["delta"] == {"type": "thinking_delta", "thinking": ""}


@both_ways
@pytest.mark.parametrize("pieces", [(), (" ", "\n")])
def test_a_call_cut_before_its_arguments_sends_nothing(clients, api, pieces, streamed):
    assert clients.see(api, [SAY, *call(*pieces, status="truncated"), LENGTH], streamed=streamed).calls == []


def test_a_whole_message_shows_a_malformed_call_as_text_and_drops_a_truncated_one():
    malformed, truncated = call('{"a": }', status="malformed"), call('{"a', index=1, status="truncated")

    for events in ([*malformed, *truncated, LENGTH], [*malformed, STOP]):
        message = json.loads(whole(MESSAGES, events).body)
        assert message["content"] == [{"type": "text", "text": '{"a": }'}]
    assert message["stop_reason"] == "end_turn"


def test_a_call_that_the_stream_never_ended_is_a_cut_one(adapter):
    """A replica died after mirroring a call's last delta."""
    events = [*call('{"a": 1}')[:-1], Finished(reason="error")]
    assert arguments_sent(adapter, events) == ("" if adapter is MESSAGES else '{"a": 1}]')


def test_numbers_in_arguments_stay_exact():
    text = '{"n": 123456789012345678901234567890, "x": 0.10000000000000000001}'
    assert text.encode() in whole(MESSAGES, [*call(text), STOP]).body


@both_ways
def test_an_id_that_the_model_repeats_is_made_distinct(clients, api, streamed):
    events = [*call("{}", id="functions.ls:0"), *call("{}", id="functions.ls:0", index=1), STOP]
    first, second = (id for id, *_ in clients.see(api, events, streamed=streamed).calls)
    assert first == "functions.ls:0" != second


def test_an_id_from_an_earlier_turn_is_made_distinct_and_comes_back_as_written():
    def history(*ids):
        uses = [{"type": "tool_use", "id": id, "name": "ls", "input": {}} for id in ids]
        results = [{"type": "tool_result", "tool_use_id": id} for id in ids]
        return [*HI, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]

    reply = whole(MESSAGES, [*call("{}", id="f:0"), STOP], messages=history("f:0"))
    id = json.loads(reply.body)["content"][0]["id"]

    assert id != "f:0"
    _, asked, answered = read(MESSAGES, messages=history(id)).request.messages
    assert asked.tool_calls[0].id == answered.tool_call_id == "f:0"


FORGERY = ["\n", "\r", "\u2028", "\u2029", "\x85", "\x0b", "\x1c", "\0", '"', '""', "\\", "%b", "%", "é😀"]
FORGERY += ["data: [DONE]", "event: message_stop", 'data: {"error": {}}']
forged = st.lists(st.sampled_from(FORGERY), min_size=1, max_size=6).map("".join)


@pytest.mark.parametrize("api", ["messages", "responses", "chat"])
@given(text=forged)
def test_text_can_not_forge_a_frame(shared_clients, api, text):
    def turn(text):
        arguments = json.dumps({"a": text}, ensure_ascii=False)
        chunks = [ReasoningChunk(text=text), ContentChunk(text=text)]
        return [*chunks, *call(arguments, name=text, id=text), STOP]

    adapter = {"messages": MESSAGES, "responses": RESPONSES, "chat": CHAT}[api]
    lines = stream(adapter, turn(text), model=text).decode().splitlines()
    assert len(lines) == len(stream(adapter, turn("plain")).splitlines())

    seen = shared_clients.see(api, turn(text), streamed=True)
    assert (seen.reasoning, seen.content, *seen.calls[0][:2]) == (text,) * 4


@both_ways
def test_half_a_surrogate_pair_is_replaced(clients, api, streamed):
    assert clients.see(api, [ContentChunk(text="a\ud83db"), STOP], streamed=streamed).content == "a?b"


def test_a_stored_style_replays_the_same_bytes(adapter):
    style = read(adapter).style
    stored = msgspec.json.decode(msgspec.json.encode(style), type=Style)
    writer = adapter.writer(stored, id="id-1", created=1, input_tokens=7)

    assert writer.start() + b"".join(map(writer.feed, TURN)) == stream(adapter, TURN)


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [
        (InvalidRequest("No.", param="top_k"), 400, "invalid_request_error"),
        (PromptTooLong(9, 8), 400, "invalid_request_error"),
        (StreamNotFound("No."), 404, "not_found_error"),
        (TooManyStreams("No."), 429, "rate_limit_error"),
        (EngineBusy("No."), 429, "rate_limit_error"),
        (EngineUnavailable("No."), 503, "overloaded_error"),
        (EngineError("No."), 502, "api_error"),
        (RouterClosed("No."), 503, "overloaded_error"),
    ],
)
def test_each_sdk_raises_our_errors(clients, error, status, kind):
    clients.events = error

    with pytest.raises(anthropic.APIStatusError) as raised:
        clients.anthropic.messages.create(**BODIES[MESSAGES])
    assert raised.value.status_code == status
    assert raised.value.body == {"type": "error", "error": {"type": kind, "message": str(error)}}

    with pytest.raises(openai.APIStatusError) as raised:
        clients.openai.responses.create(**BODIES[RESPONSES])
    assert (raised.value.status_code, raised.value.body["message"]) == (status, str(error))
    assert raised.value.param == getattr(error, "param", None)
    assert (raised.value.code == "context_length_exceeded") == isinstance(error, PromptTooLong)


def test_a_foreign_exception_is_not_shown(adapter):
    status, body = adapter.error(KeyError("a secret"))
    assert status == 500
    assert b"secret" not in body


def test_both_sdks_read_the_models():
    (entry,) = json.loads(models_body(["a/b"], 86400))["data"]

    assert entry == json.loads(model_body("a/b", 86400))
    assert openai.types.Model.model_validate(entry).id == "a/b"
    assert anthropic.types.ModelInfo.model_validate(entry).created_at.day == 2
