"""Images on real engines: a real vision model on llama-server, and vLLM's real image processing."""

import json
from pathlib import Path

import pytest

from tests.support.chat import png
from tests.support.engines import launch_engine
from tests.support.engines.apis import ask, claude, every_api
from tests.support.hub import model_folder
from tests.support.llama import llama_server
from tests.support.server import in_process
from tests.support.to_gguf import VISION_MODEL, vision_ggufs
from thinkroute.router.engines import Model, UpstreamEngine
from thinkroute.router.models import ChatModel
from thinkroute.router.server import create_app

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

RED = png(255, 0, 0)
PARAMETERS = {"type": "object", "properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}
PARAMETERS["additionalProperties"] = False


@pytest.fixture(scope="module")
def folder():
    return model_folder(VISION_MODEL)


@pytest.fixture(scope="module")
def vllm(folder):
    """It has no parsers of its own, so only ours can split its replies."""
    with launch_engine("vllm", "--max-model-len", 4096, model=folder) as engine:
        yield engine.wait_until_ready()


@pytest.fixture(scope="module")
def server(vllm, folder):
    with in_process(create_app(Model.load(folder, UpstreamEngine(vllm.url), dialect="qwen3"))) as server:
        yield server


def image_tokens(vllm, folder):
    image = json.loads(Path(folder, "config.json").read_bytes())["image_token_id"]
    return vllm.requests()[-1]["ids"].count(image)


@every_api
def test_vllm_gets_the_image_and_our_parser_reads_its_ids(server, vllm, folder, api):
    vllm.script("<think>\nLook.\n</think>\n\nRed.")
    answer = ask(server, api, "What colour is this?", image=RED)
    assert (answer.reasoning, answer.content) == ("Look.", "Red.")
    assert image_tokens(vllm, folder) > 0
    assert ask(server, api, "And with no image?").content == "Red."
    assert image_tokens(vllm, folder) == 0


def test_a_forced_call_beside_an_image_is_held_to_its_schema(server, vllm):
    vllm.script('Well. <tool_call>\n{"name": "paint", "arguments": {"colour": "red"}}\n</tool_call>')
    answer = ask(server, "chat", "Paint it.", image=RED, tool=("paint", PARAMETERS))
    assert (answer.content, answer.calls) == ("", [("paint", {"colour": "red"})])


def test_a_tools_screenshot_reaches_vllm(server, vllm, folder):
    vllm.script("Red.")
    shot = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": RED.split(",")[1]},
    }
    messages = [
        {"role": "user", "content": "Look at the screen."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": [shot]}]},
    ]
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    reply = claude(server).messages.create(model="any", max_tokens=9, messages=messages, tools=tools)
    assert reply.content[0].text == "Red."
    assert image_tokens(vllm, folder) > 0
    assert reply.usage.input_tokens == len(vllm.requests()[-1]["ids"])


def test_a_real_vision_model_names_the_colour(folder):
    weights, projector = vision_ggufs()
    template = json.loads(Path(folder, "chat_template.json").read_bytes())["chat_template"]
    flags = ["--mmproj", projector, "--chat-template", template, "--ctx-size", 1024, "--parallel", 1]
    with (
        llama_server(*flags, "--no-warmup", "--threads", 2, weights=weights) as url,
        in_process(create_app(ChatModel(UpstreamEngine(url, protocol="chat")))) as server,
    ):
        answer = ask(server, "messages", "What color is this image?", image=png(0, 0, 255), max_tokens=12)
    assert "blue" in answer.content.lower()
