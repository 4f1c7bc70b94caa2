"""What we write for a model is, to the character, what its real chat template writes."""

import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.template_corpus import corpus
from tests.support.writing import tools_for
from thinkroute.actors import get_dialect
from thinkroute.actors.parser.writing import close_reasoning, open_call, write_calls

# The keys are in order, since some templates sort them.
GET = ("get", {"city": "São <b>", "days": 3, "metric": True, "tags": ["a", {"b": False}]})
NOW = ("now", {})
TEMPLATES = {
    "apertus": "llama.cpp/Apertus-8B-Instruct",
    "cohere_command4": "llama.cpp/Cohere2MoE",
    "deepseek_r1": "trl/deepseekv3",
    "deepseek_v31": "trl/deepseekv3_v5",
    "deepseek_v32": "llama.cpp/deepseek-ai-DeepSeek-V3.2",
    "deepseek_v4": "llama.cpp/deepseek-ai-DeepSeek-V4",
    "deepseek_v41": "trl/deepseekv4_1_flash",
    "gemma4": "trl/gemma4",
    "glm45": "trl/glm4moe",
    "glm47": "trl/glm4_7",
    "gpt_oss": "trl/gptoss",
    "inkling": "trl/inkling",
    "kimi_k2": "llama.cpp/moonshotai-Kimi-K2",
    "kimi_k3": "llama.cpp/Kimi-K3",
    "lfm2": "trl/lfm2_2_5",
    "llama3_json": "trl/llama3_1",
    "minicpm5": "llama.cpp/openbmb-MiniCPM5-1B",
    "minimax_m2": "llama.cpp/MiniMax-M2",
    "minimax_m3": "llama.cpp/MiniMax-M3",
    "mistral": "trl/mistral_large_4",
    "muse": "trl/muse_spark",
    "nemotron3": "trl/nemotron_3_nano",
    "olmo3": "trl/olmo3_instruct",
    "qwen3": "trl/qwen3",
    "qwen3_coder": "trl/qwen3_6",
    "seed_oss": "llama.cpp/ByteDance-Seed-OSS",
    "solar_open": "llama.cpp/upstage-Solar-Open-100B",
}
ONE_CALL = ("gpt_oss", "llama3_json")  # their templates write no more
ARGUMENTS_AS_TEXT = ("deepseek_r1", "deepseek_v31")
# The others drop a finished turn's reasoning, or write an empty answer between it and the calls.
WITH_REASONING = [
    *(
        "cohere_command4",
        "deepseek_v32",
        "deepseek_v4",
        "deepseek_v41",
        "gemma4",
        "glm45",
        "glm47",
        "gpt_oss",
    ),
    *("lfm2", "minimax_m3", "mistral", "muse", "nemotron3", "qwen3", "qwen3_coder", "seed_oss"),
]


def rendered(name, calls, reasoning=None):
    """The assistant's turn as the template writes it."""
    spell = (lambda given: json.dumps(given, ensure_ascii=False)) if name in ARGUMENTS_AS_TEXT else dict
    message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"id": f"call{n:05}", "type": "function", "function": {"name": tool, "arguments": spell(given)}}
            for n, (tool, given) in enumerate(calls)
        ],
    }
    if reasoning:
        message |= dict.fromkeys(("reasoning_content", "thinking"), reasoning)
    tools = tools_for([(tool, {"city": ""}) for tool, _ in calls])
    for tool in tools:
        tool["function"]["parameters"]["properties"]["city"]["description"] = "A city."
    [text], _ = render_jinja_template(
        [[{"role": "user", "content": "Qasked"}, message]],
        tools=tools,
        chat_template=corpus()[TEMPLATES[name]],
        bos_token="",
        eos_token="",
        enable_thinking=True,
        thinking=True,
    )
    return text.rpartition("Qasked")[2]


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_written_as_the_template_writes_them(name):
    for calls in ([GET], [NOW]) if name in ONE_CALL else ([GET], [GET, NOW, GET]):
        assert write_calls(get_dialect(name), calls) in rendered(name, calls)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("tool", ["get", None])
def test_a_forced_call_begins_as_the_templates_calls_do(name, tool):
    assert open_call(get_dialect(name), tool, "undecided") in rendered(name, [GET])


@pytest.mark.parametrize("name", WITH_REASONING)
def test_a_forced_call_ends_the_reasoning_as_the_template_does(name):
    dialect = get_dialect(name)
    assert "Qthought" + open_call(dialect, "get", "reasoning") in rendered(name, [GET], "Qthought")
    assert dialect.think.close in close_reasoning(dialect)
