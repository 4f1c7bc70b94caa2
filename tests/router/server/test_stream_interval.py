"""How many tokens an upstream is asked to put in each event, which must never change a reply."""

import pytest

from tests.router.server.wire import CALL, CHAT, SCHEMA, every_api, frames, post
from tests.support.server import in_process
from tests.support.upstream import Upstream
from thinkroute.router.engines import Model, UpstreamEngine
from thinkroute.router.models.files import ModelFiles
from thinkroute.router.server import Settings, create_app

INTERVALS = (1, 2, 5, 64)
OTHER_END = "<|end_of_text|>"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@every_api
@pytest.mark.parametrize(
    ("interval", "stream", "asked"), [(1, True, None), (1, False, 16), (4, True, 4), (64, False, 64)]
)
def test_a_whole_reply_asks_for_large_events_and_a_streamed_one_as_set(
    start_app, upstream, path, interval, stream, asked
):
    server = start_app(settings=Settings(stream_interval=interval))
    assert post(server, path, stream=stream).status_code == 200
    assert upstream.requests[-1].get("stream_interval") == asked


@pytest.fixture(scope="module")
def replies(tokenizer):
    """A function that gives a request's streamed reply at each interval, without what varies anyway."""
    files = ModelFiles(stop_ids=frozenset(tokenizer.encode(OTHER_END)))
    with Upstream(tokenizer) as upstream:
        model = Model(tokenizer, UpstreamEngine(upstream.url), name="m", dialect="qwen3", files=files)

        def replies(script, fields):
            for interval in INTERVALS:
                upstream.script(*script)
                with in_process(create_app(model, settings=Settings(stream_interval=interval))) as server:
                    asked = {"stream": True, "stream_options": {"include_usage": True}, **fields}
                    chunks = list(frames(post(server, CHAT, **asked).text.splitlines()))
                choices = [choice for chunk in chunks for choice in chunk["choices"]]
                deltas = [choice["delta"] for choice in choices]
                calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
                yield (
                    *("".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning", "content")),
                    "".join(call.get("arguments", "") for call in calls),
                    choices[-1]["finish_reason"],
                    chunks[-1]["usage"],
                )

        yield replies


WORDS = " ".join(map(str, range(20)))


@pytest.mark.parametrize(
    ("script", "fields", "content"),
    [
        (
            [f"One{OTHER_END} two{OTHER_END}{OTHER_END} three{OTHER_END}"],
            {"ignore_eos": True},
            "One two three",
        ),
        ([f"<think>Hm.</think>{WORDS}"], {"stop": [" 7"]}, "0 1 2 3 4 5 6"),
        ([f"<think>{WORDS}</think>No.", "Yes."], {"thinking_token_budget": 7}, "Yes."),
        ([CALL + CALL], {"tools": TOOLS, "parallel_tool_calls": False}, "On it."),
        ([CALL], {"tools": TOOLS, "max_tokens": 21}, "On it."),
    ],
    ids=["stop ids under ignore_eos", "a stop sequence", "a budget", "one call", "a cut call"],
)
def test_the_interval_changes_no_result(replies, script, fields, content):
    first, *others = replies(script, fields)
    assert first[1] == content
    assert others == [first] * len(others)
