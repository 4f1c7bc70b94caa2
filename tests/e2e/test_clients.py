"""Agents and frameworks, set up as docs/clients.md says, through our server to a scripted upstream."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.server import in_process
from tests.support.upstream import Reply, Upstream
from thinkroute.router.engines import Model, UpstreamEngine
from thinkroute.router.server import create_app

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/clients.md").read_text(encoding="utf-8")
PAGE_URL = "http://127.0.0.1:8000"
INSTALLED = ROOT / ".cache/clients"
SCRIPTS = Path(__file__).parent / "clients"
KEY = "none"
# No client may call its maker's services: telemetry, updates and downloads are off.
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "npm_config_offline": "true",
}
NOTE = "the heron lands at noon"
DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"


def installed(pattern):
    return min(INSTALLED.glob(pattern), default=None) or pytest.skip("needs tests/e2e/clients/install.sh")


def node():
    return shutil.which("node") or pytest.skip("needs Node")


COMMANDS = {
    "claude": lambda: [node(), installed("node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs")],
    "codex": lambda: [node(), installed("node_modules/@openai/codex/bin/codex.js")],
    "opencode": lambda: [installed("node_modules/opencode-*-*/bin/opencode")],
    # Node looks for packages from the script's folder, so the script runs as a copy beside them.
    "Vercel AI SDK": lambda: [
        node(),
        shutil.copy(SCRIPTS / "ai_sdk.mjs", installed("node_modules/ai").parents[1]),
    ],
    "LangChain": lambda: [installed("python/bin/python"), SCRIPTS / "run_langchain.py"],
    "pydantic-ai": lambda: [installed("python/bin/python"), SCRIPTS / "run_pydantic_ai.py"],
    "openai-agents": lambda: [installed("python/bin/python"), SCRIPTS / "run_openai_agents.py"],
}


@pytest.fixture(scope="module")
def upstream(tokenizer):
    with Upstream(tokenizer) as upstream:
        yield upstream


@pytest.fixture(scope="module")
def server(tokenizer, upstream):
    model = Model(tokenizer, UpstreamEngine(upstream.url), name="local")
    with in_process(create_app(model, api_keys=[KEY])) as server:
        yield server


@pytest.fixture
def work(tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "note.txt").write_text(NOTE + "\n")
    (folder / "dot.png").write_bytes(base64.b64decode(DOT))
    return folder


@pytest.fixture
def run(request, work, tmp_path):
    """Run a client on one task in a fresh home, and return what it printed and the prompts that it caused."""

    def run(client, arguments, replies, *, status=0, exact=True):
        command = COMMANDS[client]()
        upstream, server = request.getfixturevalue("upstream"), request.getfixturevalue("server")
        page = PAGE.replace(PAGE_URL, server.url)
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
        path = os.pathsep.join([str(Path(shutil.which("node") or command[0]).parent), os.defpath])
        env = {"HOME": str(tmp_path), "PATH": path, **dict(re.findall(r"^export (\w+)=(\S+)$", page, re.M))}
        # Whatever would still leave the machine goes to our server, which refuses it.
        env |= OFFLINE | {"HTTPS_PROXY": server.url, "NO_PROXY": "127.0.0.1"}
        upstream.requests.clear()
        upstream.script(*replies)

        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            [*command, *(argument.replace(PAGE_URL, server.url) for argument in arguments)],
            cwd=work,
            env=env,
            text=True,
            start_new_session=True,
            **pipes,
        ) as process:
            try:
                printed, log = process.communicate(timeout=180)
            finally:
                # The launcher's child is the client itself.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == status, printed + log
        assert len(upstream.requests) == len(replies) or not exact, printed + log
        for reply, (earlier, later) in zip(replies * exact, pairwise(upstream.requests), strict=False):
            if "That is all." in str(reply):
                continue  # The next request begins another conversation.
            assert upstream.prompt(later).startswith(upstream.prompt(earlier))
            assert later["prompt"][: len(earlier["prompt"])] == earlier["prompt"]
            if isinstance(reply, str) and "NaN" not in reply:
                assert upstream.prompt(later).startswith(f"{upstream.prompt(earlier)}{reply}<|im_end|>")
        return (log if status else printed).strip(), [upstream.prompt(body) for body in upstream.requests]

    return run


def calls(thought, name, **arguments):
    """It is spelled otherwise than the template would write it."""
    call = json.dumps({"name": name, "arguments": arguments}, separators=(",", ":"))
    return f"<think>\n{thought}</think>\n<tool_call>\n{call}\n</tool_call>"


def says(text):
    return f"<think>\nThat is all.\n</think>\n\n{text}"


def cut_before_its_last_brace(reply):
    return Reply(reply.removesuffix("}}\n</tool_call>"), finish="length")


def test_claude_code_copies_a_note(run, work):
    replies = [
        calls("First the note.", "Read", file_path=str(work / "note.txt")),
        calls("Now the picture.", "Read", file_path=str(work / "dot.png")),
        calls("I may need another tool.", "ToolSearch", query="select:NotebookEdit", max_results=1),
        calls("Now the copy.", "Write", file_path=str(work / "copy.txt"), content="héron 🐦\n"),
        says("Copied."),
    ]

    printed, prompts = run("claude", ["-p", "Copy the note.", "--allowedTools", "Read,Write"], replies)

    assert printed == "Copied."
    assert (work / "copy.txt").read_text(encoding="utf-8") == "héron 🐦\n"
    assert str(work) in prompts[0], "it comes in a system entry inside `messages`"
    assert "billing-header" not in prompts[0]
    assert NOTE in prompts[1]
    assert "First the note." in prompts[1], "the client never saw this text"
    assert "image left out" in prompts[2]
    assert "notebook_path" not in prompts[2]
    assert "notebook_path" in prompts[3]


def test_claude_code_edits_a_note(run, work):
    replies = [
        calls("First the note.", "Read", file_path=str(work / "note.txt")),
        calls(
            "Now the change.", "Edit", file_path=str(work / "note.txt"), old_string="noon", new_string="dusk"
        ),
        calls("Did it work?", "Bash", command="cat note.txt"),
        says("Changed."),
    ]

    printed, prompts = run("claude", ["-p", "Change the note.", "--allowedTools", "Read,Edit,Bash"], replies)

    assert printed == "Changed."
    assert "the heron lands at dusk" in prompts[3]


def test_claude_code_does_not_run_a_cut_call(run, work):
    write = calls("Write it.", "Write", file_path=str(work / "cut.txt"), content="half")
    replies = [cut_before_its_last_brace(write), says("Gave up.")]

    # It leaves a turn that has only thinking out of its history, so this prompt doesn't extend the last.
    printed, prompts = run("claude", ["-p", "Write.", "--allowedTools", "Write"], replies, exact=False)

    assert (printed, len(prompts)) == ("Gave up.", 2)
    assert not (work / "cut.txt").exists()


def test_claude_code_does_not_run_a_malformed_call(run, work):
    write = calls("Write it.", "Write", file_path=str(work / "bad.txt"), content="x", extra=float("nan"))

    printed, prompts = run("claude", ["-p", "Write.", "--allowedTools", "Write"], [write, says("Gave up.")])

    assert printed == "Gave up."
    assert "could not be parsed as JSON" in prompts[1]
    assert not (work / "bad.txt").exists()


CODEX = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]


def test_codex_copies_a_note_and_answers_in_a_schema(run, work):
    schema = {"type": "object", "properties": {"was_copied": {"type": "boolean"}}, "required": ["was_copied"]}
    (work / "schema.json").write_text(json.dumps(schema))
    replies = [
        calls("First the note.", "exec_command", cmd="cat note.txt"),
        calls("Now the picture.", "view_image", path=str(work / "dot.png")),
        calls("Is there a goal?", "goals__get_goal"),
        calls("Now the copy.", "exec_command", cmd="cp note.txt copy.txt"),
        says('{"was_copied": true}'),
    ]

    printed, prompts = run("codex", [*CODEX, "--output-schema", "schema.json", "Copy the note."], replies)

    assert json.loads(printed) == {"was_copied": True}
    assert (work / "copy.txt").read_text() == NOTE + "\n"
    assert NOTE in prompts[1]
    assert "First the note." in prompts[1]
    assert "image left out" in prompts[2]
    assert '"goal":' in prompts[3].removeprefix(prompts[2])


def test_codex_searches_for_a_tool_and_applies_a_free_text_patch(run, work):
    patch = '*** Begin Patch\n*** Add File: new.txt\n+a "quoted" line\n*** End Patch\n'
    replies = [
        calls("Is there a tool for goals?", "tool_search", query="get goal"),
        calls("Add the file.", "apply_patch", input=patch),
        says("Added."),
    ]

    printed, prompts = run("codex", [*CODEX, "--model", "gpt-5.5", "Add a file."], replies)

    assert printed == "Added."
    assert (work / "new.txt").read_text() == 'a "quoted" line\n'
    assert "goals__get_goal" not in prompts[0]
    assert "goals__get_goal" in prompts[1]


def test_codex_does_not_run_a_cut_call(run, work):
    reply = cut_before_its_last_brace(calls("Make it.", "exec_command", cmd="touch cut.txt"))

    complaint, _ = run("codex", [*CODEX, "Make a file."], [reply], status=1)

    assert "max_output_tokens" in complaint
    assert not (work / "cut.txt").exists()


@pytest.mark.parametrize("package", ["@ai-sdk/openai-compatible", "@ai-sdk/anthropic", "@ai-sdk/openai"])
def test_opencode_copies_a_note(run, work, tmp_path, server, package):
    settings = re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1].replace(PAGE_URL, server.url)
    (folder := tmp_path / ".config/opencode").mkdir(parents=True)
    (folder / "opencode.json").write_text(settings.replace("@ai-sdk/openai-compatible", package))
    replies = [
        calls("First the note.", "read", filePath=str(work / "note.txt")),
        calls("Now the copy.", "write", filePath=str(work / "copy.txt"), content=NOTE),
        says("Copied."),
    ]

    # Without a title, it would ask the model for one at the same time.
    printed, prompts = run("opencode", ["run", "--title", "Copy", "Copy the note."], replies)

    assert printed.endswith("Copied.")
    assert (work / "copy.txt").read_text() == NOTE
    assert NOTE in prompts[1]
    assert "First the note." in prompts[2]
    assert "Now the copy." in prompts[2]


every_framework = pytest.mark.parametrize(
    "framework", ["Vercel AI SDK", "LangChain", "pydantic-ai", "openai-agents"]
)


def models_of(framework):
    models = re.findall(rf"^\| {framework} \| \w+ \| `(.*)` \|$", PAGE, re.MULTILINE)
    assert models
    if framework == "LangChain":  # Its chat model discards reasoning.
        models.append(models[0].replace(", use_responses_api=True", ""))
    return models


@every_framework
def test_no_framework_runs_a_bad_call(run, upstream, work, monkeypatch, framework):
    begun = '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "look_up", "arguments": '
    bad = [
        *(
            Reply(begun + cut, finish="length")
            for cut in ('{"topic": "tid', '{"topic": "tides"', '"{\\"topic')
        ),
        *(
            Reply(begun + rest + "}\n</tool_call>")
            for rest in ('{"topic": "a", "b": }', '{"topic": "a", "b": NaN}')
        ),
    ]
    models = models_of(framework)
    first_turns = []

    def respond(body):
        if upstream.prompt(body).count("<|im_start|>user") > 1:
            return says("Gave up.")
        first_turns.append(body)
        return bad[(len(first_turns) - 1) % len(bad)]

    monkeypatch.setattr(upstream, "respond", respond)
    printed, _ = run(framework, [model for model in models for _ in bad], [], exact=False)

    assert len(first_turns) >= len(models) * len(bad), printed
    assert not (work / "ran").exists()


@every_framework
def test_a_framework_runs_a_streamed_tool_loop_that_keeps_its_reasoning(run, work, framework):
    models = models_of(framework)
    replies = [
        calls("Tides first.", "look_up", topic="tides"),
        calls("Then herons.", "look_up", topic="herons"),
    ]

    printed, prompts = run(framework, models, [*replies, says("Found both.")] * len(models))

    assert printed.splitlines() == ["Found both."] * len(models)
    assert (work / "ran").exists()
    for model, last in zip(models, prompts[2::3], strict=True):
        for text in ("Tides first.", "All about tides.", "Then herons.", "All about herons."):
            assert last.count(text) == 1, (model, text)
