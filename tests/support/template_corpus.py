"""Real chat templates from trl, llama.cpp and vLLM, copies with new markers, and a check of a dialect on one.

The check shares no code and no test turns with detection's own proof.
"""

import json
import random
import re
from contextlib import suppress
from functools import cache
from itertools import product
from string import ascii_lowercase

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support import template_download, templates
from tests.support.parsing import random_chunks, streamed
from tests.support.writing import calls_of, tools_for
from thinkroute.actors import parse

_EOS = "\0"
_QUESTION = {"role": "user", "content": "Qasked"}
_THOUGHT, _TEXT = "Qthought: 1 < 2, so\n\ngo on.", "Qtext, naïve [x]."
_WEATHER = ("get_weather", {"city": "San José", "days": 3, "metric": False})
_ORDER = ("place-order", {"note": "Leave it.\nRing twice", "zip": "90210", "items": ["a b", "c"], "sum": 2.5})
_NOW = ("now", {})
TOOLS = [
    {"type": "function", "function": {"description": "A tool.", **tool.get("function", tool)}}
    for tool in tools_for([_WEATHER, _ORDER, _NOW])
]
for _tool in TOOLS:
    _tool["function"]["parameters"] |= {"type": "object", "required": []}
    for _schema in _tool["function"]["parameters"]["properties"].values():
        _schema["description"] = "A value."
        if _schema["type"] == "array":
            _schema["items"] = {"type": "string"}


@cache
def corpus():
    """Every template, by collection and name."""
    found = {f"trl/{name}": source for name, source in templates.SOURCES.items()}
    for collection in template_download.PACKAGES:
        if not (folder := template_download.FOLDER / collection).is_dir():
            pytest.skip(f"needs the templates of {collection}: python -m tests.support.template_download")
        found |= {f"{collection}/{path.stem}": path.read_text("utf-8") for path in sorted(folder.iterdir())}
    return found


_WORDS = r"[A-Za-z][\w:▁|｜/-]*"
_MARKER = re.compile(rf"<[|｜/]*{_WORDS}|\[/?[A-Z][A-Z_ ]+\]|｜DSML｜|minimax")
# Templates build some markers from a role's name, and HTML in their comments and prose is no marker.
_KEPT = {"user", "assistant", "system", "developer"}


def renamed(text, *, brackets=False):
    """The text with each word of each marker replaced by nonsense, and maybe with other brackets too."""

    def nonsense(word):
        rng = random.Random(word[0])
        return word[0] if word[0] in _KEPT else "".join(rng.choices(ascii_lowercase, k=rng.randrange(3, 9)))

    text = _MARKER.sub(lambda marker: re.sub("[A-Za-z]+", nonsense, marker[0]), text)
    return re.sub(rf"<([|｜/]*{_WORDS})>", r"⟦\1⟧", text) if brackets else text


def _render(source, reply=None, *, text_arguments=False, empty=""):
    """What follows the question: the reply, or else the generation prompt. `None` if the template raises."""
    messages = [_QUESTION]
    if reply:
        reasoning, content, calls = reply
        message = {"role": "assistant", "content": content or empty}
        if reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        for n, (name, given) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(given) if text_arguments else given}
            call = {"id": f"call0000{n}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        messages.append(message)
    settings = {"bos_token": "", "eos_token": _EOS, "enable_thinking": True, "thinking": True}
    for tools in ({"tools": TOOLS}, {"functions": "[]", "datetime": ""}):
        with suppress(Exception):
            [text], _ = render_jinja_template(
                [messages], chat_template=source, add_generation_prompt=not reply, **tools, **settings
            )
            return text.rpartition("Qasked")[2]
    return None


@cache
def _call_spelling(source):
    """How the template takes a call, or `None` if it writes none."""
    for empty, text_arguments in product(("", None), (False, True)):
        spelling = {"text_arguments": text_arguments, "empty": empty}
        text = _render(source, (None, None, [_WEATHER]), **spelling) or ""
        if "get_weather" in text and "days" in text and "{'city'" not in text:
            return spelling
    return None


def writes_calls(source):
    return _call_spelling(source) is not None


def _turns(source, dialect):
    """Prompts and outputs as the template writes them, each with what was said."""
    spelling, prompt = _call_spelling(source), _render(source)
    opener, think = dialect.turn.open.strip(), dialect.think
    several = [[_WEATHER], [_NOW, _WEATHER], [_ORDER]] if spelling else []
    if spelling and "(city=San" in _render(source, (None, None, [_WEATHER]), **spelling):
        several.pop()  # With no quotes, nothing says where a string of several lines ends.
    for reasoning, content, calls in product([None, _THOUGHT], [None, _TEXT], [[], *several]):
        if not (content or calls) or not (
            whole := _render(source, (reasoning, content, calls), **spelling or {})
        ):
            continue
        start = whole.index(opener) + len(opener)
        output = whole[start:].partition(_EOS)[0]
        # Some templates go on with the next prompt, or with instructions, after the turn's end.
        last = max(output.rfind(word) for word in ("Qt", "get_weather", "place-order", "now"))
        if opener in output[last:]:
            output = output[: last + output[last:].index(opener)]
        ends = [output.find(end, last) + len(end) for end in dialect.ends if end in output[last:]]
        if ends and "Write 'Action:'" in output:
            output = output[: min(ends)]
        said = (
            reasoning if "Qthought" in output else None,
            content if "Qtext" in output else None,
            [call for call in calls if call[0] in output],
        )
        if content and calls and "Qtext" in output:
            as_reasoning = _render(source, (content, None, calls), **spelling) == whole
            if as_reasoning or output.find("Qtext") > output.find(calls[0][0]):
                continue  # The template files this text as reasoning, or moves it after the calls.
        if think and think.open in output and think.close not in output:
            continue  # The template expects the content to close the think block.
        if said[0] and think and think.open.strip() not in output:
            yield prompt, output, said
        elif any(said):
            yield whole[:start], output, said


def misreading(source, dialect, think=None):
    """The first turn that the dialect reads wrongly, whole or streamed. `None` if there is none.

    `think` gives the markers of a model that reasons, whether or not its template keeps the reasoning.
    """
    prompt, rng = _render(source), random.Random(0)
    if prompt is None:
        return None
    if dialect.turn.open.strip() not in prompt:
        return f"the prompt {prompt!r} lacks the turn opener"
    turns = list(_turns(source, dialect))
    if think and think[1] not in prompt:
        turns.append(
            (prompt, think[0] * (think[0] not in prompt) + _THOUGHT + think[1] + _TEXT, (_THOUGHT, _TEXT, []))
        )
    for before, output, said in turns:
        turn = parse(dialect, output, prompt=before, tools=TOOLS)
        read = (turn.reasoning, turn.content, calls_of(turn))
        if json.dumps(read, sort_keys=True) != json.dumps(said, sort_keys=True):
            return f"{output!r} gave {read}"
        if streamed(dialect, random_chunks(output, rng), prompt=before, tools=TOOLS) != turn:
            return f"{output!r} depends on its chunks"
    return None
