import asyncio
import json
import socket
from contextlib import asynccontextmanager

import anyio
import pytest

from tests.support.asking import CITY, ask, request, until
from tests.support.upstream import Reply, Upstream, chunk, frame
from thinkroute.router import Router
from thinkroute.router.engines import UpstreamEngine
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import (
    End,
    EngineBusy,
    EngineError,
    EngineLost,
    EngineUnavailable,
    InvalidOptions,
    InvalidRequest,
    PromptTooLong,
    Sampling,
    Usage,
)

pytestmark = pytest.mark.anyio

JOB = TokenJob(ids=[1, 2, 3], max_tokens=100, model="smol")


async def items_of(url, job=JOB, pause=0, **settings):
    """The items that came, followed by the error, if there was one."""
    items = []
    async with UpstreamEngine(url, **settings) as engine, engine.generate(job) as source:
        try:
            async for item in source:
                items.append(item)
                await anyio.sleep(pause)
        except EngineError as error:
            items.append(error)
    return items


@asynccontextmanager
async def raw_upstream(*writes, status="200 OK"):
    """A server with no /models, which answers with exactly these writes."""

    async def answer(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if head.startswith(b"GET"):
            writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        else:
            await reader.readexactly(int(head.split(b"Content-Length: ")[1].split()[0]))
            writer.write(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n".encode())
            for data in writes:
                writer.write(data)
                await asyncio.sleep(0)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize("reply", [{}, {"per_chunk": 3}, {"ids": False}])
async def test_ids_and_text_give_the_same_turn(model, upstream, tokenizer, reply):
    text = "<think>\nHm 🌞.\n</think>\n\nこんにちは<|im_end|>"
    upstream.script(Reply(text, **reply))
    turn, _ = await ask(model, request())
    assert (turn.reasoning, turn.content, turn.finish) == ("Hm 🌞.", "こんにちは", "stop")
    assert turn.usage.output_tokens == len(tokenizer.encode(text))
    assert turn.usage.input_tokens == len(upstream.requests[0]["prompt"])


async def test_the_request_has_ids_limits_and_no_stop_strings(model, upstream, tokenizer):
    sampling = Sampling(max_tokens=10**6, temperature=0.5, top_k=0, seed=7, presence_penalty=1.0)
    await ask(model, request(sampling=sampling, stop=("END",)))
    (body,) = upstream.requests
    assert upstream.prompt().endswith("Hello<|im_end|>\n<|im_start|>assistant\n")
    assert body["max_tokens"] == 4096 - len(body["prompt"])
    assert (body["temperature"], body["top_k"], body["seed"], body["presence_penalty"]) == (0.5, -1, 7, 1.0)
    assert (body["model"], body["stop_token_ids"]) == ("scripted", [tokenizer.eos_token_id])
    assert {"<think>", "</tool_call>"} <= set(body["preserved_tokens"])
    assert not {"stop", "top_p", "response_format"} & set(body)


async def test_a_schema_goes_as_response_format_alone(model, upstream):
    """SGLang refuses an object under `json_schema`."""
    await ask(model, request(output_schema=(schema := CITY | {"additionalProperties": False})))
    assert upstream.requests[0]["response_format"]["json_schema"]["schema"] == schema
    assert "json_schema" not in upstream.requests[0]


@pytest.mark.parametrize(
    ("theirs", "ours"), [("abort", "cancelled"), ("repetition", "length"), ("eos_token", "stop")]
)
async def test_finish_reasons_are_translated(model, upstream, theirs, ours):
    upstream.script(Reply("Hi", finish=theirs))
    turn, _ = await ask(model, request())
    assert (turn.content, turn.finish) == ("Hi", ours)


@pytest.mark.parametrize(
    ("status", "kind"), [(400, InvalidRequest), (429, EngineBusy), (503, EngineBusy), (500, EngineError)]
)
async def test_a_refusal_is_raised_before_there_is_a_stream(model, upstream, status, kind):
    upstream.script(Reply(status=status, error="no room\nTraceback: secrets"))
    async with Router() as router:
        with pytest.raises(kind, match=rf"HTTP {status}\): no room$"):
            await model.open(router, model.prepare(request()))
        assert router.open_streams == 0


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [
        (400, "Grammar error: Invalid type: nope", InvalidRequest),
        (400, "Input length (3 tokens) exceeds the maximum allowed length (3 tokens).", PromptTooLong),
        (
            400,
            "Trying to keep the first 9 tokens when context the overflows. However, the model is loaded with "
            "context length of only 3 tokens, which is not enough.",
            PromptTooLong,
        ),
        (
            400,
            "The number of tokens to keep from the initial prompt is greater than the context length "
            "(n_keep: 9>= n_ctx: 3).",
            PromptTooLong,
        ),
        (503, "The request queue is full.", EngineBusy),
        (503, "Loading model", EngineUnavailable),
        (500, "oops", EngineError),
        (502, "bad gateway", EngineLost),
    ],
)
async def test_a_refusal_inside_a_200_is_what_it_would_be_outside(code, message, kind):
    error = {"error": {"message": message, "code": code}}
    # vLLM's Rust frontend sends an empty chunk before it knows whether the engine takes the request.
    inside = raw_upstream(b": hello\n\n", chunk("", []), frame(error), b"data: [DONE]\n\n")
    raised = []
    for server in (inside, raw_upstream(json.dumps(error).encode(), status=f"{code} No")):
        async with server as url:
            with pytest.raises(kind) as caught:
                await items_of(url)
        raised.append((type(caught.value), str(caught.value)))
    assert raised[0] == raised[1]
    assert raised[0][0] is kind


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Invalid schema: unknown type 'maximum context length is 2 tokens'", InvalidRequest),
        ("This model's maximum context length is 2 tokens.", PromptTooLong),
    ],
)
async def test_one_requests_error_never_changes_the_context_length(upstream, message, kind):
    upstream.context_length = 777
    upstream.script(Reply(status=400, error=message))
    async with UpstreamEngine(upstream.url) as engine:
        with pytest.raises(kind) as caught:
            await engine.generate(JOB).__aenter__()
        assert (type(caught.value), engine.context_length) == (kind, 777)


@pytest.mark.parametrize(
    ("status", "message", "hinted"),
    [
        ("404 Not Found", "Not Found", True),
        ("404 Not Found", "This is a chat model and not supported in the v1/completions endpoint.", True),
        (
            "400 Bad",
            "cannot unmarshal array into Go struct field CompletionRequest.prompt of type string",
            True,
        ),
        ("404 Not Found", "The model `zz` does not exist.", False),
    ],
)
async def test_an_upstream_without_completions_names_the_chat_protocol(status, message, hinted):
    async with raw_upstream(json.dumps({"error": {"message": message}}).encode(), status=status) as url:
        with pytest.raises(EngineError) as caught:
            await items_of(url)
    assert ("--upstream-protocol chat" in str(caught.value)) == hinted


@pytest.mark.parametrize(
    ("last", "lost"),
    [
        (b"", True),
        (b'data: {"cho', True),
        (frame({"error": {"message": "EngineCore died", "code": 500}}), True),
        (frame({"error": {"message": "bad grammar", "code": 400}}), False),
        (b"data: {oops\n\n", False),
    ],
)
async def test_only_a_death_is_a_lost_engine(last, lost):
    async with raw_upstream(chunk("a"), last) as url:
        _, error = await items_of(url)
    assert isinstance(error, EngineLost) == lost


async def test_an_error_in_place_of_events_is_read():
    async with raw_upstream(b'{"error": "Unexpected endpoint or method."}') as url:
        with pytest.raises(EngineError, match="Unexpected endpoint"):
            await items_of(url)


async def test_a_byte_order_mark_several_data_lines_and_bad_bytes_lose_nothing():
    first = "\ufeff".encode() + b'data: {"choices":\ndata: [{"text": "a"}]}\n\n'
    async with raw_upstream(first, b"data:\n\n", chunk("b?", finish="stop").replace(b"?", b"\xff")) as url:
        assert await items_of(url) == ["a", "b\ufffd", End("stop")]


async def test_a_late_refusal_ends_the_stream(model, upstream):
    upstream.script(Reply(status=400, error="bad grammar", wait=0.2))
    _, finished = await ask(model, request(), wait=0.01)
    assert finished.reason == "error"
    assert "bad grammar" in finished.error


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 3 tokens. However, your prompt contains 3 input tokens",
        "The input (3 tokens) is longer than the model's context length (3 tokens).",
        "The decoder prompt (length 3) is longer than the maximum model length of 3.",
    ],
)
async def test_the_upstreams_own_context_limit_is_prompt_too_long(upstream, message):
    upstream.script(Reply(status=400, error=message))
    with pytest.raises(PromptTooLong, match="3 tokens > 2 maximum"):
        await items_of(upstream.url)


async def test_a_limit_that_the_context_has_no_room_for_is_lowered(upstream):
    too_many = "Requested token count exceeds the model's maximum context length of 50 tokens."
    upstream.script(Reply(status=400, error=too_many), "Hi")
    assert (await items_of(upstream.url))[-1].reason == "stop"
    assert [body["max_tokens"] for body in upstream.requests] == [100, 47]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"then": "die"}, "ended before"),
        ({"then": "stall"}, "stalled"),
        ({"then": "error", "error": "out of memory"}, "out of memory"),
        ({"finish": None}, "ended before"),
        ({"finish": "error"}, "'error'"),
    ],
)
async def test_a_failure_in_mid_stream_flushes_the_text_first(loaded, upstream, reply, cause):
    upstream.script(Reply("<think>\nSo far ", **reply))
    loaded.engine = UpstreamEngine(upstream.url, timeout=0.5)
    async with loaded:
        turn, finished = await ask(loaded, request())
    assert (turn.reasoning, turn.finish) == ("So far ", "error")
    assert cause in finished.error


async def test_a_slow_reader_still_gets_all_that_came_before_a_death(upstream):
    upstream.script(Reply(["a", "b", "c", "d"], then="die", delay=0.005))
    *texts, error = await items_of(upstream.url, pause=0.1)
    assert texts == ["a", "b", "c", "d"]
    assert isinstance(error, EngineError)


async def test_steady_tokens_never_count_as_a_stall(upstream):
    upstream.script(Reply(["a"] * 20, delay=0.05))
    assert (await items_of(upstream.url, timeout=0.6))[-1].reason == "stop"


async def test_silence_before_the_headers_is_a_stall(upstream):
    upstream.script(Reply(wait=30))
    with pytest.raises(EngineError, match="stalled"):
        await items_of(upstream.url, timeout=0.1)


@pytest.mark.parametrize("reply", [Reply("Hi", then="stall"), Reply(wait=60), Reply("a " * 999, delay=0.05)])
async def test_ending_the_stream_closes_the_upstreams_connection(model, upstream, reply):
    upstream.script(reply)
    async with Router() as router:
        async with await model.open(router, model.prepare(request()), wait=0):
            await until(lambda: upstream.active)
        await until(lambda: upstream.disconnects)
    assert upstream.active == 0


async def test_a_caller_that_gives_up_while_waiting_leaves_nothing_running(model, upstream):
    upstream.script(Reply(wait=60))
    async with Router() as router:
        opening = asyncio.create_task(model.open(router, model.prepare(request())))
        await until(lambda: upstream.active)
        opening.cancel()
        await until(lambda: upstream.disconnects)
        assert router.open_streams == 0


async def test_the_key_is_sent_and_never_shown():
    with Upstream(api_key="sesame", context_length=777) as upstream:
        upstream.script("Hi", Reply(status=500, error="bad header sesame"))
        async with UpstreamEngine(upstream.url, api_key="sesame\n") as engine:
            assert engine.context_length == 777
        assert (await items_of(upstream.url, api_key="sesame"))[0] == "Hi"
        with pytest.raises(EngineError, match=r"bad header \[key\]"):
            await items_of(upstream.url, api_key="sesame")
        with pytest.raises(EngineError, match="API key"):
            await items_of(upstream.url, api_key="wrong")


async def test_an_upstream_that_is_down_fails_requests_and_not_start_up():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(EngineError, match="can't be reached") as caught:
            await items_of(f"http://127.0.0.1:{deaf.getsockname()[1]}/v1")
    assert "127.0.0.1" not in str(caught.value)


async def test_frames_may_break_anywhere_and_use_crlf():
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
    body = b": ping\n\n" + 'data:{"choices":[{"text":"é\u2028"}]}\n\n'.encode() + chunk("!", finish="stop")
    body = (body + frame({"choices": [], "usage": usage}) + b"data: [DONE]\n\n").replace(b"\n", b"\r\n")
    async with raw_upstream(*(bytes([byte]) for byte in body)) as url:
        counted = Usage(input_tokens=3, output_tokens=2, cached_tokens=1)
        assert await items_of(url) == ["é\u2028", "!", End("stop", counted)]


async def test_text_that_lags_behind_its_ids_is_not_repeated():
    async with raw_upstream(chunk("", [5]), chunk("late", [], "stop")) as url:
        assert await items_of(url) == [[5], End("stop")]


@pytest.mark.parametrize("last", [frame({"error": {"message": "oom"}}), b"data: {oops\n\n"])
async def test_ids_that_arrive_together_are_one_item_and_outlive_a_failure_behind_them(last):
    async with raw_upstream(chunk("a", [5]) + chunk("bc", [6, 7]) + last + chunk("d", [8])) as url:
        ids, error = await items_of(url)
    assert ids == [5, 6, 7]
    assert isinstance(error, EngineError)


@pytest.mark.parametrize("junk", [b"data: {oops\n\n", b'data: {"choices": 3}\n\n', b"<html>", b'data: {"cho'])
async def test_junk_is_an_engine_error(junk):
    async with raw_upstream(chunk("a"), junk) as url:
        text, error = await items_of(url)
    assert text == "a"
    assert isinstance(error, EngineError)


async def test_sglangs_flat_error_body_is_read():
    body = json.dumps({"object": "error", "message": "top_p must be in (0, 1]", "code": 400}).encode()
    async with raw_upstream(body, status="400 Bad Request") as url:
        with pytest.raises(InvalidRequest, match="top_p must be"):
            await items_of(url)


@pytest.mark.parametrize("ending", ["", "/", "/v1/", "/v1/completions"])
async def test_the_url_may_be_typed_in_the_usual_ways(upstream, ending):
    assert (await items_of(upstream.url.removesuffix("/v1") + ending))[-1].reason == "stop"


@pytest.mark.parametrize("url", ["localhost:8001", "ftp://localhost/v1", "http://", "http://localhost:x/v1"])
def test_what_is_no_url_is_refused_at_once(url):
    with pytest.raises(InvalidOptions, match="base URL"):
        UpstreamEngine(url)
