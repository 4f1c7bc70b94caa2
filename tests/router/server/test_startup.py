"""The command itself: its flags, its defaults and what it says when it can't start."""

import signal
import socket
import subprocess

import pytest
from aiohttp import web

from tests.router.server.wire import CHAT, MESSAGES, RESPONSES, claude, gpt, post, refusal
from tests.support.hub import SMALL_MODEL, THINKING_MODEL, load_tokenizer, model_folder
from tests.support.server import COMMAND, environment, serve
from tests.support.upstream import Upstream


def failure(*flags, **variables):
    """The last thing that the command says before it gives up."""
    command = [*COMMAND, "--port", "0", *flags]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        ([], {"THINKROUTE_API_KEY": ""}, "is empty"),
        (["--dialect", "qwen33"], {}, "qwen3"),
        (["--upstream", "localhost:8001"], {}, "base URL"),
        (["--redis", "localhost"], {}, "redis://"),
    ],
)
def test_a_bad_setting_is_named_before_the_model_loads(flags, variables, cause):
    said = failure("--model", "m", "--upstream", "http://127.0.0.1:1/v1", *flags, **variables)
    assert cause in said
    assert "loading" not in said


@pytest.mark.heavy
def test_without_redis_its_extra_is_not_needed(upstream, tmp_path):
    (tmp_path / "redis.py").write_text("raise ModuleNotFoundError(name='redis')")
    hidden = {"PYTHONPATH": str(tmp_path)}
    with serve("--upstream", upstream.url, env=hidden) as server:
        assert post(server, CHAT).status_code == 200
    assert "`redis` extra" in failure("--model", "m", "--redis", "redis://127.0.0.1:1", **hidden)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"port {port}" in failure(
            "--model", "m", "--upstream", "http://127.0.0.1:1/v1", "--port", port
        )


def test_a_mistake_in_a_models_table_is_named_before_any_model_loads(tmp_path):
    (tmp_path / "t.toml").write_text(
        '[models.a]\nupstream = "http://127.0.0.1:1"\n[models.b]\nupstream = "b:80"'
    )
    said = failure("--config", tmp_path / "t.toml")
    assert "models.b.upstream: " in said
    assert "loading" not in said


@pytest.mark.heavy
def test_the_model_may_be_left_out_where_the_upstream_serves_one(tokenizer):
    class Named(Upstream):
        async def _models(self, request):
            return web.json_response({"data": [{"id": "short", "root": model_folder(THINKING_MODEL)}]})

    with Named(tokenizer) as upstream, serve("--upstream", upstream.url, model=False) as server:
        upstream.script("<think>Hm.</think>Hello.")
        assert gpt(server).responses.create(model="m", input="Hi").output_text == "Hello."


@pytest.mark.heavy
def test_without_an_upstream_a_real_model_runs_in_process_on_loopback(tmp_path):
    pytest.importorskip("torch")
    folder = model_folder(SMALL_MODEL, weights=True)
    # The model's own template with a trap in it, saved as Windows would.
    own = load_tokenizer(SMALL_MODEL).chat_template
    trap = "{% if messages[-1].content == 'Boom' %}{{ raise_exception('no explosions') }}{% endif %}"
    (tmp_path / "chat.jinja").write_text(trap + own, encoding="utf-8-sig", newline="\r\n")

    with serve("--chat-template", tmp_path / "chat.jinja", model=folder) as server:
        assert server.url.startswith("http://127.0.0.1:")
        question = "What is the capital of France?"
        response = gpt(server).responses.create(
            model="m", input=question, temperature=0, max_output_tokens=16
        )
        assert "Paris" in response.output_text
        ask = {"model": "m", "messages": [{"role": "user", "content": "Tell a long story."}], "max_tokens": 3}
        with claude(server).messages.stream(**ask) as stream:
            assert stream.get_final_message().usage.output_tokens == 3
        for path in (MESSAGES, RESPONSES, CHAT):
            assert "no explosions" in refusal(post(server, path, "Boom"), 400)

        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert server.lines()[-1]["event"] == "stopped"
