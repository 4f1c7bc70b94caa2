"""The command, run as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.hub import THINKING_MODEL, model_folder
from thinkroute.router.cli import main

EXAMPLES = Path(__file__).parents[3] / "examples"
FILES = sorted(EXAMPLES.glob("*.jsonl"))
COMMAND = [sys.executable, "-m", "thinkroute.router.cli"]
PLAIN = {
    name: value
    for name, value in os.environ.items()
    if name not in ("FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR")
}
HOSTILE = "\x1b[2J\x1b]0;x\x07\x9b1m\r[bold red]hi[/] [/oops] :smile:"


def run(*arguments, stdin=b"", status=0, flags=(), **env):
    command = [sys.executable, *flags, *COMMAND[1:], *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=PLAIN | env)
    assert done.returncode == status, done.stderr
    return done.stdout.decode(), done.stderr.decode()


def refusal(*arguments):
    """The message that the command exits with. It runs in this process, since a new one costs a second."""
    with patch("sys.argv", ["thinkroute", *map(str, arguments)]), pytest.raises(SystemExit) as caught:
        main()
    assert re.fullmatch("thinkroute: .*", caught.value.code)
    return caught.value.code


def recording(path, *steps, **header):
    lines = [{"format": "thinkroute-recording", "version": 1, "dialect": "qwen3", **header}, *steps]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def as_on_windows(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


def in_terminal(*arguments, interrupt_at=None):
    """Everything written to a terminal of 120 by 30, and the exit status."""
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    env = PLAIN | {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "30"}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        seen = b""
        try:
            while data := os.read(ours, 65536):
                seen += data
                if interrupt_at and interrupt_at.encode() in seen:
                    process.send_signal(signal.SIGINT)
                    interrupt_at = None
        except OSError:  # how Linux says that the other end has closed
            pass
    os.close(ours)
    return seen.decode(), process.returncode


def test_parse_prints_a_turn():
    out, _ = run(
        "parse", "--dialect", "qwen3", "--prompt", "<think>", "--finish", "length", stdin="é </th".encode()
    )
    turn = json.loads(out)
    assert (turn["reasoning"], turn["fragment"], turn["finish"]) == ("é ", "</th", "length")


@pytest.mark.parametrize("wrap", [lambda tool: [tool], lambda tool: {"tools": [tool]}, lambda tool: tool])
def test_parse_reads_windows_files_and_types_arguments_by_the_tools(tmp_path, wrap):
    tool = {"name": "f", "input_schema": {"properties": {"a": {"type": "string"}}}}
    (tmp_path / "tools").write_bytes(as_on_windows(json.dumps(wrap(tool), indent=1)))
    call = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    (tmp_path / "out").write_bytes(as_on_windows(f"<think>\na\nb\n</think>\n{call}<|im_end|>\n"))
    turn = json.loads(
        run("parse", "--dialect", "qwen3-coder", "--tools", tmp_path / "tools", tmp_path / "out")[0]
    )
    assert (turn["reasoning"], turn["content"]) == ("a\nb", None)
    assert json.loads(turn["tool_calls"][0]["arguments"]) == {"a": "1"}


def test_events_come_while_the_input_is_still_open():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*COMMAND, "parse", "--dialect", "qwen3", "--events"], **pipes) as process:
        process.stdin.write("<think>Hmé".encode()[:-1])
        assert json.loads(process.stdout.readline()) == {"type": "reasoning_chunk", "text": "Hm"}
        rest = process.communicate("é".encode()[1:])[0].splitlines()
    assert [json.loads(line).get("text") for line in rest] == ["é", None]


def test_each_mistake_gets_one_line_that_names_it(tmp_path):
    (tmp_path / "tools.json").write_text('[\n{"name": "f"},\n]')
    (tmp_path / "nameless.json").write_text("[{}]")
    (tmp_path / "latin.txt").write_bytes("one\ntwo é".encode("latin-1"))
    broken = recording(tmp_path / "broken.jsonl", {"text": "a"}, {"text": 1})
    qwen = ("parse", "--dialect", "qwen3")
    out, err = run("parse", "--dialect", "qwen33", status=1)
    assert (out, err.count("\n"), "qwen3" in err) == ("", 1, True)
    assert "gone.txt: No such file" in refusal(*qwen, tmp_path / "gone.txt")
    assert "latin.txt:2: " in refusal(*qwen, tmp_path / "latin.txt")
    assert re.search(r"tools.json:[23]: ", refusal(*qwen, "--tools", tmp_path / "tools.json"))
    assert "nameless.json: " in refusal(*qwen, "--tools", tmp_path / "nameless.json")
    assert "length" in refusal(*qwen, "--finish", "cut")
    assert "thinkin" in refusal(*qwen, "--options", '{"thinkin": true}')
    assert "broken.jsonl:3: " in refusal("route", FILES[0], broken)
    assert "Is a directory" in refusal("route", tmp_path)
    assert "gone.jinja: No such file" in refusal("detect", tmp_path / "gone.jinja")


def test_route_prints_plain_text_into_a_pipe_whatever_the_locale():
    out, err = run("route", *FILES, PYTHONIOENCODING="ascii")
    assert ("\x1b" not in out, err) == (True, "")
    assert "answer: 12 times 11 equals 132.\nfinish: stop" in out
    assert 'call: get_weather {"city": "Lima"}' in out
    assert "🌞" in out


def test_route_cuts_at_max_tokens_and_keeps_the_files_order():
    files = [EXAMPLES / "thought-answer.jsonl", EXAMPLES / "one-call.jsonl"] * 2
    turns = [json.loads(line) for line in run("route", "--json", "--max-tokens", 16, *files)[0].splitlines()]
    assert [(turn["finish"], turn["usage"]["output_tokens"]) for turn in turns] == [("length", 16)] * 4
    assert [[call["status"] for call in turn["tool_calls"]] for turn in turns] == [[], ["truncated"]] * 2


def test_a_recording_saved_on_windows_reads_like_a_clean_one(tmp_path):
    clean = EXAMPLES / "non-latin-emoji.jsonl"
    (tmp_path / "saved").write_bytes(
        as_on_windows("\n" + clean.read_text(encoding="utf-8").replace("\n", "\n \n"))
    )
    first, second = run("route", "--json", clean, tmp_path / "saved")[0].splitlines()
    assert first == second


def test_a_models_text_is_never_obeyed(tmp_path):
    path = recording(
        tmp_path / "[red]x.jsonl", {"text": HOSTILE + "\nfinish: x"}, {"end": "stop"}, title=HOSTILE
    )
    shown = r"\x1b[2J\x1b]0;x\x07\x9b1m\r[bold red]hi[/] [/oops] :smile:"
    piped, as_json, (screen, _) = (
        run("route", path)[0],
        run("route", "--json", path)[0],
        in_terminal("route", path),
    )
    assert shown in piped and shown in screen and "[red]x" in screen
    assert not any(code in out for code in ("\x1b[2J", "\x07", "\x9b") for out in (piped, as_json, screen))
    assert re.findall(r"(?m)^finish: .*", piped) == ["finish: stop"]
    assert json.loads(as_json)["content"].startswith(HOSTILE)


def test_a_terminal_shows_streams_side_by_side_as_they_run():
    screen, status = in_terminal("route", EXAMPLES / "one-call.jsonl", EXAMPLES / "thinking-off.jsonl")
    assert status == 0
    assert "streaming" in screen
    assert any("one-call" in line and "thinking-off" in line for line in screen.splitlines())


def test_ctrl_c_cancels_and_shows_what_was_held(tmp_path):
    held = recording(
        tmp_path / "held",
        {"text": "<think>Unsaid"},
        {"at": 600, "end": "stop"},
        options={"stream_reasoning": False},
    )
    seen = recording(tmp_path / "seen", {"text": "Ready"}, {"at": 600, "end": "stop"})
    screen, status = in_terminal("route", "--speed", 1, held, seen, interrupt_at="Ready")
    assert status == 130
    assert screen.index("Ready") < screen.index("Unsaid")
    assert (screen.count("cancelled"), "Traceback" in screen) == (2, False)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["dialects"], ["route", *FILES]], ids=lambda arguments: arguments[0]
)
def test_neither_transformers_nor_torch_is_loaded(arguments):
    out, imports = run(*arguments, flags=["-X", "importtime"])
    assert out and " thinkroute.actors\n" in imports
    assert not re.search(r" (transformers|torch|aiohttp|huggingface_hub)\n", imports)


def test_dialects_lists_names_with_their_aliases():
    rows = {line.split("\t")[0]: line for line in run("dialects")[0].splitlines()}
    assert len(rows) >= 24
    assert "hermes" in rows["qwen3"]


def test_detect_reads_a_models_folder():
    assert run("detect", model_folder(THINKING_MODEL))[0] == "qwen3\n"


def test_the_version_is_the_projects():
    project = tomllib.loads((EXAMPLES.parent / "pyproject.toml").read_text())["project"]
    assert run("--version") == (f"thinkroute {project['version']}\n", "")


def test_route_shows_repairs_and_on_request_the_raw_text(tmp_path):
    written = '<tool_call><tool_call>{"name": "f", "arguments": {}}</tool_call>'
    file = recording(
        tmp_path / "r.jsonl", {"text": written + HOSTILE}, {"end": "stop"}, tools=[{"name": "f"}]
    )
    plain, raw = (run("route", file, *flags)[0] for flags in ([], ["--raw"]))
    assert "call (repaired: doubled_marker): f {}" in plain and written not in plain
    assert written in raw and "\x1b" not in raw
    assert json.loads(run("route", file, "--raw", "--json")[0])["raw"] == written + HOSTILE
