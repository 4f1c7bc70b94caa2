"""thinkroute in front of the real `vllm-router`, which is in front of two real vLLM servers."""

import re
from contextlib import ExitStack

import pytest

from tests.router.server.wire import CHAT, answer, http, read_until, streaming
from tests.support.commands import ROOT
from tests.support.engines import MODEL_FOLDER, launch_engine
from tests.support.engines.process import CACHE, free_ports, process_group, wait_for
from tests.support.server import eventually, serve

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

PROGRAM = CACHE / "balancer" / "bin" / "vllm-router"
ANSWER = " ".join(f"word{number}" for number in range(60))
OUTPUT = f"<think>\nHm.\n</think>\n{ANSWER}"


def documented_flags():
    """The docs' own command, less the workers' addresses."""
    page = (ROOT / "docs/engines.md").read_text()
    return re.search(r"(?m)^vllm-router (.*?) --worker-urls", page)[1].split()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    if not PROGRAM.exists():
        pytest.skip("needs vllm-router: install it in a virtual environment at .cache/balancer")
    log = tmp_path_factory.mktemp("balancer") / "log"
    with ExitStack() as stack:
        engines = [stack.enter_context(launch_engine("vllm", "--enable-prompt-tokens-details")) for _ in "ab"]
        workers = [engine.wait_until_ready().url.removesuffix("/v1") for engine in engines]
        port, metrics_port = free_ports(2)
        listen = ["--host", "127.0.0.1", "--port", port]
        listen += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
        command = [PROGRAM, *documented_flags(), *listen, "--worker-urls", *workers]
        url = f"http://127.0.0.1:{port}/v1"
        wait_for(f"{url}/models", stack.enter_context(process_group(command, {}, log)), log)
        yield stack.enter_context(serve("--upstream", url, model=MODEL_FOLDER)), engines


def ask(server, messages):
    reply = http.post(server.url + CHAT, json={"model": "m", "messages": messages}, timeout=120)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_a_conversation_stays_on_one_worker_and_hits_its_cache(fleet):
    server, engines = fleet
    for engine in engines:
        engine.script(OUTPUT)
    homes = set()
    for number in range(12):
        before = [len(engine.requests()) for engine in engines]
        messages = [{"role": "user", "content": f"Question {number}. " * 200}]
        for _ in range(3):
            reply = ask(server, messages)
            assert reply["choices"][0]["message"]["content"] == ANSWER
            messages += [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": "More."}]
        served = [len(engine.requests()) - count for engine, count in zip(engines, before, strict=True)]
        assert sorted(served) == [0, 3]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 600
        homes.add(served.index(3))
    assert homes == {0, 1}


def test_a_client_that_leaves_stops_the_worker(fleet):
    server, engines = fleet
    for engine in engines:
        engine.script(OUTPUT * 20, delay=0.05)
    with streaming(server, CHAT) as (_, frames):
        read_until(frames, "word1")
        assert sum(engine.running() for engine in engines) == 1
    eventually(lambda: not any(engine.running() for engine in engines))


def test_a_stream_outlives_its_worker(fleet):
    server, engines = fleet
    for engine in engines:
        engine.script(OUTPUT, delay=0.05)
    with streaming(server, CHAT) as (_, frames):
        seen = read_until(frames, "word3")
        (worker,) = [engine for engine in engines if engine.running()]
        worker.kill()
        seen += frames
    assert (answer(seen), seen[-1]["choices"][0]["finish_reason"]) == (ANSWER, "stop")
    assert server.metrics()["thinkroute_stream_retries_total"] >= 1
