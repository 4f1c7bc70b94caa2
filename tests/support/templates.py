"""The real chat templates in the `trl` wheel, as writers of model output."""

import json
import re
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.writing import tools_for
from thinkroute.actors import get_dialect

if (TRL := find_spec("trl")) is None:
    pytest.skip("needs trl, for its chat templates", allow_module_level=True)
FOLDER = Path(TRL.submodule_search_locations[0]) / "chat_templates"
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}


# By the name of trl's file, which detection never sees. The first that matches counts.
_FAMILIES = {
    r"llama3_1_v2": None,  # A variant without any call markers.
    r"deepseekv3_v[56]": "deepseek_v31",
    r"deepseek_r1|deepseekv3": "deepseek_r1",
    r"deepseekv4_1": "deepseek_v41",
    r"gemma4|diffusion_gemma": "gemma4",
    r"glm4moe": "glm45",
    r"glm4_7|glm5": "glm47",
    r"gptoss": "gpt_oss",
    r"inkling": "inkling",
    r"lfm2": "lfm2",
    r"llama3_[12]": "llama3_json",
    r"mistral_(large_4|medium_3_5)": "mistral",
    r"nemotron_3": "nemotron3",
    r"olmo3": "olmo3",
    r"qwen3_([568]|coder)": "qwen3_coder",
    r"qwen3|qwen2_5(?!_vl)": "qwen3",
}
DETECTED = {
    name: dialect
    for name in SOURCES
    if (dialect := next((dialect for start, dialect in _FAMILIES.items() if re.match(start, name)), None))
}
"""The templates of the catalog's families, each with its dialect. A test checks that detection agrees."""

EARLIER = [("look_up", {"topic": "tides"})]


class Said(NamedTuple):
    """An assistant's message. `calls` are pairs of name and arguments."""

    reasoning: str | None = None
    content: str | None = None
    calls: list = ()


def _spell(said, *, strings, inline):
    message = {"role": "assistant", "content": said.content or ""}
    if said.reasoning and inline:
        message["content"] = inline.open + said.reasoning + inline.close + message["content"]
    elif said.reasoning:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), said.reasoning)
    if said.calls:
        message["tool_calls"] = [
            {
                "id": f"call0000{n}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given) if strings else given},
            }
            for n, (name, given) in enumerate(said.calls)
        ]
    return message


def _render(name, messages, tools, thinking, *, prompt=False):
    dialect = get_dialect(DETECTED[name])
    [text], _ = render_jinja_template(
        [messages],
        tools=tools,
        chat_template=SOURCES[name],
        add_generation_prompt=prompt,
        bos_token="",
        eos_token=dialect.turn.close,
        enable_thinking=thinking,
        thinking=thinking,
    )
    return text


@cache
def _takes_strings(name):
    """Some templates want a call's arguments as JSON text, and raise or print a Python dict otherwise."""
    messages = [{"role": "user", "content": "Hi"}, _spell(Said(calls=EARLIER), strings=False, inline=None)]
    try:
        return str(EARLIER[0][1]) in _render(name, messages, tools_for(EARLIER), True)
    except (TypeError, TemplateError):
        return True


@cache
def _takes_inline_thoughts(name):
    """Some templates have no field for reasoning, and expect the think block inside the content."""
    messages = [{"role": "user", "content": "Hi"}, _spell(Said("Qthought", "a"), strings=False, inline=None)]
    return "Qthought" not in _render(name, messages, None, True)


def write(name, said, *, thinking, after_result):
    """The prompt, the output and the tools of a turn, as the template writes them."""
    tools, strings = tools_for([*EARLIER, *said.calls]), _takes_strings(name)
    history = [{"role": "user", "content": "Is <think> or </think> a tag?"}]
    if after_result:
        result = {"role": "tool", "name": "look_up", "tool_call_id": "call00000", "content": "High at noon."}
        history += [_spell(Said(calls=EARLIER), strings=strings, inline=None), result]
    dialect = get_dialect(DETECTED[name])
    think = dialect.think if _takes_inline_thoughts(name) else None
    prompt = _render(name, history, tools, thinking, prompt=True)
    whole = _render(name, [*history, _spell(said, strings=strings, inline=think)], tools, thinking)
    # A template may write a finished turn unlike the prompt for it, say without an opened think block.
    shared, opener = len(list(takewhile(bool, map(eq, prompt, whole)))), dialect.turn.open
    if 0 <= (start := whole.find(opener, shared - len(opener) + 1)) <= shared:
        shared = start + len(opener)
    return whole[:shared], whole[shared:], tools


@cache
def abilities(name):
    """Whether the template itself writes the framing of reasoning, and of calls."""
    _, output, _ = write(name, Said("Qthought", "Qtext"), thinking=True, after_result=False)
    _, calls, _ = write(name, Said(calls=[("Qname", {})]), thinking=False, after_result=False)
    in_a_field = "Qthought" in output and not _takes_inline_thoughts(name)
    return {ability for ability, has in (("reasoning", in_a_field), ("calls", "Qname" in calls)) if has}
