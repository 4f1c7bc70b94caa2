"""`thinkroute parse --jsonl`, on rows and files as people have them."""

import json
import subprocess
import sys

import msgspec
import pytest

from tests.router.cli.support import run_here
from tests.support.cases import CASES, FILES, expected, summary
from thinkroute.schemas import Turn

CALL = '<tool_call>\n{"name": "ls", "arguments": {}}\n</tool_call>'
TOOLS = [{"name": "ls", "parameters": {"type": "object"}}]


@pytest.fixture
def split(tmp_path, capsys):
    """Gives the status, the turns and the faults for some rows. Bytes are a line as it stands."""

    def run(*rows, flags=("--dialect", "qwen3"), end=b"\n"):
        path = tmp_path / "rows.jsonl"
        path.write_bytes(end.join(row if type(row) is bytes else json.dumps(row).encode() for row in rows))
        status, out, err = run_here(capsys, "parse", "--jsonl", path, *flags)
        faults = [line.removeprefix(f"{path}:") for line in err.splitlines()]
        return status, [json.loads(line) for line in out.splitlines()], faults

    return run


def test_the_cases_work_as_they_are(split):
    status, turns, _ = split(*(path.read_bytes() for path in FILES), flags=())
    assert status == 0
    for case, row in zip(CASES, turns, strict=True):
        turn = msgspec.convert(row, Turn)
        assert (row["id"], summary(turn)) == (case["id"], expected(case, turn))


def test_call_ids_differ_between_rows_even_where_the_model_wrote_them_and_are_the_same_on_each_run(split):
    numbered = {
        "dialect": "kimi_k2",
        "options": {"thinking": False},
        "output": "<|tool_calls_section_begin|><|tool_call_begin|>functions.ls:0<|tool_call_argument_begin|>"
        "{}<|tool_call_end|><|tool_calls_section_end|>",
    }
    rows = [{"id": 1, "tools": TOOLS, **row} for row in ({"output": CALL * 2}, numbered) * 2]
    _, turns, _ = split(*rows)
    assert len({call["id"] for turn in turns for call in turn["tool_calls"]}) == 6
    assert split(*rows)[1] == turns


def test_the_flags_are_defaults_that_a_row_may_replace(split, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    flags = ["--dialect", "qwen3", "--tools", tools, "--finish", "length", "--options", '{"thinking": true}']
    _, turns, _ = split(
        f"Hm.</think>{CALL}",
        {"text": "Hi.", "finish_reason": "end_turn", "options": {"thinking": False}, "score": float("nan")},
        {"completion": "Hi.", "prompt": "<|im_start|>assistant\n<think>\n</think>", "tools": None, "id": 7},
        {"response": f"</think>{CALL}", "tools": "[]", "prompt": [{"role": "user"}], "finish": ""},
        flags=flags,
    )
    assert [(one["reasoning"], one["content"], len(one["tool_calls"]), one["finish"]) for one in turns] == [
        ("Hm.", None, 1, "length"),
        (None, "Hi.", 0, "stop"),
        (None, "Hi.", 0, "length"),
        (None, CALL, 0, "length"),
    ]
    assert [turn["id"] for turn in turns] == [None, None, 7, None]


def test_field_names_the_output(split):
    _, turns, _ = split(
        {"text": "Asked.", "reply": "Said."}, flags=["--dialect", "qwen3", "--field", "reply"]
    )
    assert turns[0]["content"] == "Said."


BAD_ROWS = {
    "isn't one JSON value: Unterminated string": b'{"output": "Hi',
    "isn't UTF-8": '{"output": "é"}'.encode("latin-1"),
    "nested too deeply": b"[" * 100_000,
    "is a JSON array": [{"output": "Hi."}],
    "neither a JSON string nor an object": None,
    "has no `output` or": {"answer": "Hi."},
    "has `output` and `text`. Say which is the output with --field": {"output": "A", "text": "B"},
    "`output` isn't a string": {"output": [1, 2]},
    "Unknown dialect": {"output": "Hi.", "dialect": "./x\x1b[2J\n.json"},
    "must be one of stop, length": {"output": "Hi.", "finish": "done"},
    "disagree": {"output": "Hi.", "finish": "stop", "finish_reason": "length"},
    "tools[0] has no name": {"output": "Hi.", "tools": [{}]},
    "unknown field `thinks": {"output": "Hi.", "options": {"thinks\x1b\n": True}},
    "$.prompt": {"output": "Hi.", "prompt": 3},
}


def test_a_bad_row_is_reported_by_its_line_and_the_others_are_still_split(split):
    status, turns, faults = split("First.", *BAD_ROWS.values(), "Last.")
    assert (status, [(turn["line"], turn["content"]) for turn in turns]) == (
        1,
        [(1, "First."), (len(BAD_ROWS) + 2, "Last.")],
    )
    for line, (cause, fault) in enumerate(zip(BAD_ROWS, faults, strict=True), 2):
        assert fault.startswith(f"{line}: ") and cause in fault and fault.isprintable()


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_a_file_as_editors_and_programs_save_it(split, end):
    rows = [
        '\ufeff"A\u2028B\x85C"'.encode(),
        b"",
        b" \t",
        '\ufeff{"id": "\\ud83d", "text": "D\\ud83d"}'.encode(),
    ]
    status, turns, _ = split(*rows, end=end)
    assert (status, [(turn["line"], turn["id"], turn["content"]) for turn in turns]) == (
        0,
        [(1, None, "A\u2028B\x85C"), (4, "\ufffd", "D\ufffd")],
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('"A"\n"B"\n'.encode("utf-16"), "UTF-16"),
        ('"A"\n"B"\n'.encode("utf-16-le"), "UTF-16"),
        (json.dumps([{"output": "A"}] * 2, indent=1).encode(), "a JSON array"),
    ],
)
def test_a_file_of_another_kind_gets_one_message(split, data, cause):
    message, turns, faults = split(data)
    assert (f"rows.jsonl:1: this is {cause}" in message, turns, faults) == (True, [], [])


def test_each_turn_comes_as_its_row_arrives_and_a_closed_pipe_ends_it_quietly():
    command = [sys.executable, "-m", "thinkroute.router.cli", "parse", "--jsonl", "--dialect", "qwen3"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(b'"A"\n')
        assert json.loads(process.stdout.readline())["content"] == "A"
        process.stdout.close()
        process.stdin.write(b'"B"\n')
        assert process.stderr.read() == b""
