"""vLLM's and SGLang's servers with thinkroute installed beside them, and the qwen3 cases as requests."""

import json
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import openai
import pytest
from tokenizers import Tokenizer

from tests.support.cases import CASES
from tests.support.commands import run
from tests.support.engines import MODEL_FOLDER, PYTHON, SERVED_NAME, engine_server
from tests.support.source import copy_source

TURN = "<|im_start|>assistant\n"
NO_THOUGHT = "<think>\n\n</think>\n\n"
# The engines' requests have no field for our other options.
QWEN3_CASES = [
    case for case in CASES if case["dialect"] == "qwen3" and set(case.get("options", ())) <= {"thinking"}
]


@contextmanager
def installed_plugin():
    """Install thinkroute with the engines' pip, but apart from them. Yields the `env` that finds it."""
    if not PYTHON.exists():
        pytest.skip("needs the engines: run tests/support/engines/setup.sh .cache/engines")
    with tempfile.TemporaryDirectory() as name:
        prefix = Path(name, "prefix")
        run(PYTHON, "-m", "pip", "install", "--quiet", "--prefix", prefix, copy_source(Path(name, "source")))
        (packages,) = prefix.glob("lib/python*/site-packages")
        yield {"PYTHONPATH": str(packages)}


def parser_flags(kind, reasoning="thinkroute", calls="thinkroute"):
    flags = ["--reasoning-parser", reasoning, "--tool-call-parser", calls]
    return [*flags, "--enable-auto-tool-choice"] if kind == "vllm" else flags


@contextmanager
def case_server(kind, *flags, env=None):
    """A server whose template, given the variable `verbatim`, takes the first message as the prompt."""
    with tempfile.TemporaryDirectory() as name:
        own = (MODEL_FOLDER / "chat_template.jinja").read_text()
        template = Path(name, "template.jinja")
        template.write_text(
            "{%- if verbatim -%}{{ messages[0].content }}{%- else -%}" + own + "{%- endif -%}"
        )
        with engine_server(kind, *flags, "--chat-template", template, env=env) as server:
            yield server


def client_of(server):
    return openai.OpenAI(base_url=server.url, api_key="none", max_retries=0, timeout=120)


def chat(server, *, stream, **request):
    """A chat reply as its reasoning, its content, and each call's name and arguments."""
    with client_of(server) as client:
        reply = client.chat.completions.create(model=SERVED_NAME, stream=stream, **request)
        parts = (
            [one.delta for chunk in reply for one in chunk.choices] if stream else [reply.choices[0].message]
        )
    reasoning = content = ""
    calls = {}
    for part in parts:
        reasoning += part.model_extra.get("reasoning") or part.model_extra.get("reasoning_content") or ""
        content += part.content or ""
        for place, call in enumerate(part.tool_calls or ()):
            name, arguments = calls.get(index := call.index if stream else place, ("", ""))
            calls[index] = name + (call.function.name or ""), arguments + (call.function.arguments or "")
    return reasoning, content, list(calls.values())


@cache
def _tokenizer():
    return Tokenizer.from_file(str(MODEL_FOLDER / "tokenizer.json"))


def run_case(server, case, *, stream):
    """Have the model write a case's output. Any cut is made with `max_tokens`."""
    thinking = case.get("options", {}).get("thinking")
    tail = {True: "<think>\n", False: NO_THOUGHT, None: ""}[thinking]
    prompt = case["prompt"] or f"<|im_start|>user\nHi<|im_end|>\n{TURN}{tail}"
    written = prompt.rpartition(TURN)[2]
    server.script(written + case["output"])
    tokens = len(_tokenizer().encode(case["output"], add_special_tokens=False))
    return chat(
        server,
        stream=stream,
        messages=[{"role": "user", "content": prompt}],
        tools=case.get("tools") or openai.omit,
        max_tokens=tokens + 1 if case["finish"] == "stop" else tokens,
        extra_body={"chat_template_kwargs": {"verbatim": True, "enable_thinking": "</think>" not in written}},
    )


def runnable(calls):
    """The calls that a client would run. These APIs give no status, so those are all that read as JSON."""
    found = []
    for name, arguments in calls:
        try:
            found.append((name, json.loads(arguments or "{}")))
        except ValueError:
            continue
    return found


def meaning(reasoning, content, calls):
    """What a reply means, apart from the whitespace around its parts."""
    return reasoning.strip(), content.strip(), runnable(calls)


def expected_meaning(case):
    expect = case["expect"]
    calls = [(call["name"], call["arguments"]) for call in expect["tool_calls"] if call["status"] == "ok"]
    return (expect["reasoning"] or "").strip(), (expect["content"] or "").strip(), calls
