"""`thinkroute check` on real engines: it blames a sound set-up for nothing, and finds real faults."""

import json
import subprocess
import sys

import pytest

from tests.router.cli.test_check import GOOD, SIGNS
from tests.support.engines import MODEL_FOLDER, engine_server
from tests.support.hub import SMALL_MODEL, THINKING_MODEL, model_folder
from tests.support.llama import OLLAMA_MODEL, llama_server, ollama_server
from thinkroute.router.check.probes import ASK_SUM

pytestmark = pytest.mark.heavy


@pytest.fixture
def check(tmp_path):
    """Gives each probe's status, with the blame if it has one."""

    def run(url, *flags):
        given = ["--upstream", url, "--json", "--record", tmp_path, "--max-tokens", 100, *flags]
        command = [sys.executable, "-m", "thinkroute.router.cli", "check", *map(str, given)]
        done = subprocess.run(command, capture_output=True, text=True)
        results = json.loads(done.stdout)["probes"]
        assert done.returncode == any(result["status"] == "fail" for result in results)
        return {one["probe"]: " ".join(filter(None, [one["status"], one["blame"]])) for one in results}

    return run


def all_but(status, results):
    return {probe: found for probe, found in results.items() if found != status}


def test_vllm_with_its_prefix_cache_off(check):
    flags = "--max-model-len 4096 --enable-prompt-tokens-details --no-enable-prefix-caching"
    parsers = "--enable-auto-tool-choice --tool-call-parser hermes"
    replies = GOOD | {"cache": "21."}
    rules = [
        (f"{ASK_SUM}<|im_end|>\n<|im_start|>assistant\n<think>", GOOD["thinking off"]),
        *((sign, replies[probe]) for probe, sign in SIGNS.items() if sign),
        ("capital of France", GOOD["schema"]),
    ]
    with engine_server("vllm", *flags.split(), *parsers.split()) as vllm:
        vllm.script("Hello.", rules=rules)
        by_ids, by_chat = (
            check(vllm.url, "--model", MODEL_FOLDER),
            check(vllm.url, "--upstream-protocol", "chat"),
        )
    assert all_but("pass", by_ids) == {"cache": "fail setup"}
    assert all_but("pass", by_chat) == {"tokenizer": "n/a", "second turn": "n/a", "cache": "fail setup"}


def test_llama_server_with_a_model_that_is_too_small_for_tools(check):
    key = ("--upstream-api-key", "dummy")
    with llama_server("--ctx-size", 2048, "--parallel", 1, "--api-key", "dummy") as url:
        results = check(url, "--model", model_folder(SMALL_MODEL), *key)
        no_key = check(url, "--model", model_folder(SMALL_MODEL))
        other_model = check(url, "--model", model_folder(THINKING_MODEL), *key)
    assert [probe for probe, found in results.items() if found.endswith("setup")] == []
    assert {results[probe] for probe in ("tokenizer", "answer", "schema", "cut", "second turn", "cache")} == {
        "pass"
    }
    assert (results["thinking on"], results["several calls"]) == ("n/a", "fail model")
    assert all_but("not run", no_key) == {"engine": "fail setup"}
    assert all_but("not run", other_model) == {"engine": "pass", "tokenizer": "fail setup"}


def test_ollama_with_a_template_that_has_no_tools(check):
    with ollama_server(OLLAMA_CONTEXT_LENGTH="2048") as url:
        results = check(url, "--model", OLLAMA_MODEL, "--upstream-protocol", "chat", "--context-length", 2048)
    assert {results[probe] for probe in ("engine", "schema", "cut")} == {"pass"}
    assert {results[probe] for probe in ("thinking on", "forced call", "cache")} == {"n/a"}
    assert results["one call"] == "fail setup"
