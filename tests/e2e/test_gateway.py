"""`rllm-model-gateway`, a trainer's proxy that stores each reply's tokens, in front of thinkroute."""

import openai
import pytest

from tests.router.models.support import ScriptedEngine, encode, logprob_of, tiny_model
from tests.router.server.wire import streamed_or_not
from tests.support.asking import CALL, CITY
from tests.support.engines.process import CACHE, free_ports, process_group, wait_for
from tests.support.server import eventually, http, in_process
from thinkroute import create_app

pytestmark = pytest.mark.heavy

PYTHON = CACHE / "gateway" / "bin" / "python"
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
OUTPUT = f"<think>\nA 🌞?\n</think>\n\nLet me see.\n{CALL}<|im_end|>"


@pytest.fixture(scope="module")
def engine():
    return ScriptedEngine(OUTPUT)


@pytest.fixture(scope="module")
def gateway(engine, tmp_path_factory):
    if not PYTHON.exists():
        pytest.skip("needs rllm-model-gateway: install it in a virtual environment at .cache/gateway")
    log, (port,) = tmp_path_factory.mktemp("gateway") / "log", free_ports(1)
    with in_process(create_app(tiny_model(engine))) as server:
        command = [PYTHON, "-m", "rllm_model_gateway", "--host", "127.0.0.1", "--port", port]
        command += ["--worker", f"{server.url}/v1", "--db-path", log.with_name("traces.db")]
        with process_group(command, {}, log) as process:
            wait_for(f"http://127.0.0.1:{port}/health", process, log)
            yield f"http://127.0.0.1:{port}"


@streamed_or_not
def test_its_trace_holds_the_engines_ids_and_logprobs(gateway, engine, stream):
    session = f"{gateway}/sessions/{'streamed' if stream else 'whole'}"
    asked = {"model": "m", "messages": [{"role": "user", "content": "Oslo?"}], "tools": TOOLS}
    with openai.OpenAI(base_url=f"{session}/v1", api_key="none", max_retries=0) as client:
        if stream:
            with client.chat.completions.stream(**asked) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(**asked)
    message = reply.choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == ("Let me see.", '{"city": "Oslo"}')

    (trace,) = eventually(lambda: http.get(f"{session}/traces").raise_for_status().json())
    assert trace["prompt_token_ids"] == engine.jobs[-1].ids
    assert trace["completion_token_ids"] == encode(OUTPUT)
    assert trace["logprobs"] == list(map(logprob_of, encode(OUTPUT)))
    assert trace["finish_reason"] == "tool_calls"
