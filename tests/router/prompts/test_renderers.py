"""Beside `renderers`, whose code for a family extends a prompt with the sampled ids and a tool's result."""

import random
import re
from importlib import import_module

import pytest

from tests.router.prompts.loops import TOOL, loop, model_of
from tests.support.commands import ROOT
from thinkroute.actors.templates.spelling import define

pytestmark = [pytest.mark.heavy, pytest.mark.anyio]

FOLDER = ROOT / ".cache/renderers"
PACKAGES = "renderers==0.1.12 prime-pydantic-config==0.4.3 openai-harmony==0.0.8"
_SPECIAL = re.compile(r'"(<｜[^"\s{]+｜>|<bos>|<eos>|(?<=_id\(")[^"\s]+)"')
# Our template for each of its renderers. That for gpt-oss takes no tokenizer, that for DeepSeek-R1
# extends no prompt here, and that for Laguna XS.2 leaves out a newline that the template writes.
FAMILIES = {
    "qwen3": "qwen3",
    "qwen3.5": "qwen3_5_think",
    "qwen3.6": "qwen3_6",
    "qwen3.8": "qwen3_8",
    "qwen3-vl": "qwen3_vl",
    "gemma4": "gemma4_v10",
    "glm-4.5": "glm4moe",
    "glm-5": "glm5",
    "glm-5.1": "glm5_1",
    "glm-5.3": "glm5_3",
    "minimax-m2": "llama.cpp/MiniMax-M2",
    "deepseek-v3": "deepseekv3_v2",
    "deepseek-v4": "llama.cpp/deepseek-ai-DeepSeek-V4-Flash-0731",
    "kimi-k2": "llama.cpp/Kimi-K2-Instruct",
    "nemotron-3": "nemotron_3_nano",
    "nemotron-3-ultra": "nemotron_3_ultra",
    "nemotron-3.5": "nemotron_3_5_lightning",
    "llama-3": "llama3_2",
    "laguna-xs-2.1": "laguna_v4",
    "laguna-s-2.1": "llama.cpp/poolside-Laguna-S-2.1",
    "inkling": "inkling",
    "hy3": "llama.cpp/tencent-Hy3",
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def renderers(monkeypatch):
    if not FOLDER.exists():
        pytest.skip(f"needs the peer: pip install --no-deps --target .cache/renderers {PACKAGES}")
    monkeypatch.syspath_prepend(FOLDER)
    return import_module("renderers")


@pytest.mark.parametrize("family", FAMILIES)
async def test_the_next_prompt_is_the_peers(renderers, family):
    # It wants each of a family's special tokens in the vocabulary, even those that no template writes.
    source = "".join(path.read_text(encoding="utf-8") for path in FOLDER.glob("renderers/*.py"))
    model = model_of(FAMILIES[family], *_SPECIAL.findall(source))
    rng, compared = random.Random(family), 0
    for step in [step for _ in range(6) for step in await loop(model, rng)]:
        result = step.following.messages[-1]
        config = renderers.config_from_name(family)
        switches = type(config).model_fields.keys() & {"enable_thinking", "thinking"}
        if (
            step.following.thinking is False
            and not switches
            and "</think>" in model.tokenizer.decode(step.prompt[-3:])
        ):
            continue  # Where a template can't turn thinking off, only we close the block.
        for switch in switches:
            config = config.model_copy(update={switch: bool(step.following.thinking)})
        given = {
            "role": "tool",
            "content": result.content,
            "name": TOOL.name,
            "tool_call_id": result.tool_call_id,
        }
        peer = renderers.create_renderer(model.tokenizer, config)
        theirs = peer.bridge_to_next_turn(step.prompt, step.reply, [given], tools=[define(TOOL)])
        if theirs is not None and step.is_kept:
            decode, size = model.tokenizer.decode, len(step.prompt) + len(step.reply)
            assert step.is_exact
            assert decode(step.next_prompt[size:]) == decode(theirs.token_ids[size:])
            assert step.next_prompt == list(theirs.token_ids)
            compared += 1
    assert compared
