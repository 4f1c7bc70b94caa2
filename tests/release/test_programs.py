"""A program that follows the docs of the last release keeps working.

`ff8b937/` holds that release's examples, and the programs in its docs, unchanged.
"""

import runpy
from pathlib import Path

import httpx
import pytest

from tests.support.commands import ROOT
from tests.support.hub import SMALL_MODEL, model_folder
from tests.support.programs import blocks, check_console, check_python
from tests.support.server import in_process
from thinkroute.router.recordings import Recording

RELEASE = Path(__file__).parent / "ff8b937"
PAGES = {"docs.md": (RELEASE / "docs.md").read_text(encoding="utf-8")}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def example(name):
    return runpy.run_path(str(RELEASE / "examples" / f"{name}.py"))


@pytest.mark.heavy
@pytest.mark.parametrize("block", blocks(PAGES, "python"))
def test_a_python_example_runs(block):
    check_python(*block)


@pytest.mark.heavy
@pytest.mark.parametrize("block", blocks(PAGES, "console"))
def test_a_terminal_session_goes_as_shown(block):
    check_console(*block)


@pytest.mark.anyio
@pytest.mark.parametrize(("name", "printed"), [("audit_log", '"tool_call"'), ("moderation", ": filtered:")])
async def test_an_example_that_replays_a_recording_runs(name, printed, capfd):
    await example(name)["main"]([str(ROOT / "examples/parallel-calls.jsonl")])
    assert printed in capfd.readouterr().out


def test_the_example_app_answers():
    body = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
    with in_process(example("fastapi_app")["app"]) as server:
        assert "You said: Hi" in httpx.post(f"{server.url}/v1/chat/completions", json=body).text


@pytest.mark.heavy
@pytest.mark.anyio
async def test_the_example_recorder_records(tmp_path):
    pytest.importorskip("torch")
    record = example("record")["record"]
    record.__globals__["MODEL"] = model_folder(SMALL_MODEL, weights=True)
    await record(["cut-mid-thought"], tmp_path)
    assert Recording.read(tmp_path / "cut-mid-thought.jsonl").steps[-1].usage.output_tokens > 0
