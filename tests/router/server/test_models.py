"""One process with several models, upstreams and keys from a configuration file, and a span collector."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import psutil
import pytest
from aiohttp import web
from msgspec.structs import replace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.router.server.wire import CHAT, MESSAGES, SCHEMA, every_api, gpt, post, refusal
from tests.support.chat import ChatUpstream, says
from tests.support.hub import SMALL_MODEL, THINKING_MODEL, model_folder
from tests.support.server import eventually, in_process, serve
from tests.support.upstream import Reply, Upstream
from thinkroute.actors import get_dialect
from thinkroute.actors.dialects.files import to_stored
from thinkroute.router.engines import Model, UpstreamEngine
from thinkroute.router.server import ServedModel, create_app

KEY = {"x-api-key": "alices-key"}
TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
SLIPPED = '<think>Hm.</think>{"name": "weather", "arguments": {"city": "Oslo"}}'
FILE = """
default_model = "big"

[keys]
alice = {{ env = "ALICES_KEY" }}

[models.big]
model = '{thinking}'
upstream = ["{urls[0]}", "{urls[1]}"]
aliases = ["claude-sonnet"]

[models.literal]
model = '{thinking}'
upstream = "{urls[2]}"
dialect = "qwen3.json"
repairs = false
unclosed = "content"
force_nonempty_content = true
chat_template_kwargs = {{ enable_thinking = false }}

[models.small]
model = '{small}'
upstream = "{urls[3]}"

[models.hosted]
upstream = "{urls[4]}"
upstream_protocol = "chat"
"""


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.batches += ExportTraceServiceRequest.FromString(body).resource_spans
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.batches = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def shared_upstreams(tokenizer):
    with ExitStack() as stack:
        completions = [Upstream(one) for one in (tokenizer, tokenizer, tokenizer, None)]
        yield [stack.enter_context(upstream) for upstream in (*completions, ChatUpstream())]


@pytest.fixture
def upstreams(shared_upstreams):
    for upstream in shared_upstreams[:4]:
        upstream.script("<think>Hm.</think>Hello." if upstream.tokenizer else "Hello.")
        upstream.requests.clear()
    return shared_upstreams[:4]


@pytest.fixture(scope="module")
def server(shared_upstreams, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (folder / "qwen3.json").write_text(json.dumps(to_stored(replace(get_dialect("qwen3"), name="mine"))))
    urls = [upstream.url for upstream in shared_upstreams]
    text = FILE.format(thinking=model_folder(THINKING_MODEL), small=model_folder(SMALL_MODEL), urls=urls)
    (folder / "thinkroute.toml").write_text(text)
    env = {
        "ALICES_KEY": "alices-key",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
    }
    with serve("--config", folder / "thinkroute.toml", model=False, env=env) as server:
        yield server


def grown(server, name, action):
    before = server.metrics(KEY, by=["model", "repaired"])
    result = action()
    return result, server.metrics(KEY, by=["model", "repaired"])[name] - before[name]


@every_api
@pytest.mark.parametrize(
    ("name", "label"), [("big", "big"), ("claude-sonnet", "big"), ("other", "big"), ("small", "small")]
)
def test_the_requests_model_picks_by_name_alias_or_default(server, upstreams, path, name, label):
    reply = post(
        server, path, headers=KEY, model=name, **({} if "resp" in path else {"max_tokens": 99})
    ).json()
    assert reply["model"] == (label if name == "other" else name)
    big, other_big, literal, small = (len(upstream.requests) for upstream in upstreams)
    assert (big + other_big, literal, small) == ((1, 0, 0) if label == "big" else (0, 0, 1))
    (line,) = eventually(lambda: [one for one in server.lines("stream ended") if one["id"] == reply["id"]])
    assert {"model": label, "key": "alice"}.items() <= line["labels"].items()


def test_each_model_counts_with_its_own_tokenizer(server):
    ask = gpt(server, "alices-key").responses.input_tokens.count
    assert ask(model="small", input="Hi").input_tokens < 50 < ask(model="big", input="Hi").input_tokens


def test_a_chat_upstream_serves_beside_the_others_and_its_count_is_an_estimate(server, shared_upstreams):
    shared_upstreams[4].script(says("<think>Hm.</think>", "From afar."))
    assert gpt(server, "alices-key").responses.create(model="hosted", input="Hi").output_text == "From afar."
    counts = [post(server, f"{MESSAGES}/count_tokens", headers=KEY, model=name) for name in ("hosted", "big")]
    assert ["estimate" in count.text for count in counts] == [True, False]


def test_models_and_aliases_are_listed(server):
    assert [one.id for one in gpt(server, "alices-key").models.list()] == [
        "big",
        "literal",
        "small",
        "hosted",
        "claude-sonnet",
    ]


def test_conversations_are_spread_over_the_upstreams(server, upstreams):
    for number in range(24):
        assert post(server, CHAT, f"Question {number}", KEY).status_code == 200
    assert upstreams[0].requests and upstreams[1].requests


def test_a_try_to_continue_a_stream_is_counted(server, upstreams):
    for upstream in upstreams[:2]:
        upstream.script(Reply("<think>Hm.</think>So far", then="die"), " so good.")
    name = "thinkroute_stream_retries_total{model=big}"
    reply, retries = grown(server, name, lambda: post(server, CHAT, headers=KEY))
    assert reply.status_code == 200
    assert retries == sum(len(upstream.requests) for upstream in upstreams) - 1 >= 1


@pytest.mark.parametrize(("name", "repairs"), [("big", True), ("literal", False)])
def test_repairs_are_counted_and_can_be_switched_off(server, upstreams, name, repairs):
    for upstream in upstreams:
        upstream.script(SLIPPED)
    metric = f"thinkroute_tool_calls_total{{model={name}}}{{repaired=true}}{{status=ok}}"
    reply, count = grown(server, metric, lambda: post(server, MESSAGES, headers=KEY, model=name, tools=TOOLS))
    assert (reply.json()["content"][-1]["type"], count) == (("tool_use", 1) if repairs else ("text", 0))


def test_repairs_are_counted_and_logged_by_name(server, upstreams):
    for upstream in upstreams:
        upstream.script(SLIPPED)
    metric = "thinkroute_tool_call_repairs_total{model=big}{repair=missing_marker}"
    reply, count = grown(
        server, metric, lambda: post(server, MESSAGES, headers=KEY, model="big", tools=TOOLS)
    )
    lines = eventually(
        lambda: [one for one in server.lines("stream ended") if one["id"] == reply.json()["id"]]
    )
    assert (count, [line["repairs"] for line in lines]) == (1, [["missing_marker"]])


@pytest.mark.parametrize("output", ["<think>Paris.", "<think>Paris.</think>"], ids=["unclosed", "no answer"])
@pytest.mark.parametrize(("name", "content"), [("big", None), ("literal", "Paris.")])
def test_a_models_parsing_options_apply(server, upstreams, output, name, content):
    for upstream in upstreams:
        upstream.script(output)
    message = post(server, CHAT, headers=KEY, model=name).json()["choices"][0]["message"]
    assert (message["content"] or None) == content


def test_a_models_template_variables_apply_until_a_request_sets_its_own(server, upstreams):
    post(server, CHAT, headers=KEY, model="literal")
    assert "/no_think" in upstreams[2].prompt()
    post(server, CHAT, headers=KEY, model="literal", chat_template_kwargs={"enable_thinking": True})
    assert "/no_think" not in upstreams[2].prompt()


def test_a_model_without_markers_is_served_as_plain_and_one_line_says_so(server):
    (line,) = [line for line in server.lines() if "plain" in line["event"]]
    assert "SmolLM2" in line["model"]


def test_with_only_upstreams_torch_is_not_imported(server):
    assert not [
        one.path for one in psutil.Process(server.process.pid).memory_maps() if "libtorch" in one.path
    ]


def test_spans_reach_the_collector_that_the_standard_variable_names(server, upstreams, collector):
    id = post(server, CHAT, headers=KEY, model="small", max_tokens=99).json()["id"]
    (batch,) = eventually(lambda: [batch for batch in collector.batches if id in str(batch)])
    assert "chat small" in [span.name for span in batch.scope_spans[0].spans]
    assert {one.key: one.value.string_value for one in batch.resource.attributes}[
        "service.name"
    ] == "thinkroute"


def test_without_a_default_an_unknown_model_is_a_404_and_an_adapter_is_found(tokenizer, model, upstream):
    class WithAdapter(Upstream):
        async def _models(self, request):
            return web.json_response({"data": [{"id": "base"}, {"id": "sql", "parent": "base"}]})

    with WithAdapter(tokenizer) as tuned:
        other = Model(tokenizer, UpstreamEngine(tuned.url), name="base", dialect="qwen3")
        with in_process(create_app([model, ServedModel(other, "tuned")])) as server:
            assert "smol, tuned, sql" in refusal(post(server, MESSAGES, model="gpt-5"), 404)
            with pytest.raises(openai.NotFoundError):
                gpt(server).models.retrieve("gpt-5")
            for name in ("sql", "tuned"):
                assert post(server, CHAT, model=name).status_code == 200
    assert ([request["model"] for request in tuned.requests], upstream.requests) == (["sql", "base"], [])
