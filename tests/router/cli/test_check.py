"""`thinkroute check` on scripted upstreams: each probe passes, and fails with the right blame."""

import json
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.router.cli.support import run_here
from tests.router.prompts.support import byte_tokenizer, source_of
from tests.support.chat import STALL, ChatUpstream, call, delta, says, usage
from tests.support.server import eventually
from tests.support.upstream import Reply, Upstream
from thinkroute.actors import get_dialect
from thinkroute.actors.dialects.files import to_json
from thinkroute.router.check import probes
from thinkroute.router.check.probes import PROBES
from thinkroute.router.engines.upstream.discovery import PROBE_TEXT
from thinkroute.router.recordings.replay import Recording

KEY = "sk-not-to-be-shown"
TOKENIZER = byte_tokenizer("<|im_start|>", "<|im_end|>", "<think>", "</think>")
THOUGHT = "<think>\nHm.\n</think>\n\n"
# What tells each request from the others. The first that is in its prompt counts.
SIGNS = {
    "cache": "And on 3?",
    "first turn": probes.ASK_STOCK,
    "tool result": "temperature_celsius",
    "one call": probes.ASK_WEATHER,
    "several calls": probes.ASK_TWO_CITIES,
    "forced call": probes.SAY_GOODBYE,
    "strict tool": probes.ASK_HEATING,
    "schema": "continent",
    "answer": probes.ASK_CAPITAL,
    "thinking on": probes.ASK_SUM,
    "cut": probes.ASK_COUNT,
    "engine": "",
}


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


OSLO, LIMA = calling("get_weather", city="Oslo"), calling("get_weather", city="Lima")
GOOD = {
    "engine": "Hello.",
    "answer": THOUGHT + "Paris.",
    "thinking on": THOUGHT + "205.",
    "thinking off": "205.",
    "one call": THOUGHT + OSLO,
    "several calls": THOUGHT + OSLO + LIMA,
    "tool result": THOUGHT + "23 degrees.",
    "forced call": OSLO,
    "strict tool": calling("set_heating", room="LIVING_ROOM", degrees=21),
    "schema": '{"city": "Paris", "continent": "EUROPE"}',
    "cut": "1, 2, 3, " * 9,
    "first turn": "14.",
    "cache": Reply("21.", cached=2500),
}


class Engine(Upstream):
    """Answers each probe well, unless `replies` has something else: a text, a `Reply` or a function."""

    def __init__(self, replies=(), **settings):
        tokenize = {"/tokenize": {"tokens": TOKENIZER.encode(PROBE_TEXT + TOKENIZER.eos_token)}}
        super().__init__(TOKENIZER, **{"routes": tokenize, **settings})
        self.replies = GOOD | dict(replies)

    def respond(self, body):
        prompt = self.prompt(body)
        name = next(name for name, sign in SIGNS.items() if sign in prompt)
        is_off = name == "thinking on" and prompt.endswith("<think>\n\n</think>\n\n")
        reply = self.replies["thinking off" if is_off else name]
        reply = reply(body, prompt) if callable(reply) else reply
        return Reply(reply, per_chunk=8) if isinstance(reply, str) else reply


class ChatEngine(ChatUpstream):
    def __init__(self, replies, **settings):
        super().__init__(**settings)
        self.replies = replies

    def respond(self, body):
        text = json.dumps(body)
        return self.replies.get(next(name for name, sign in SIGNS.items() if sign in text), says("Hello."))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    TOKENIZER.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(source_of("qwen3"))
    return folder


@pytest.fixture
def check(model, tmp_path, capsys):
    """Gives the exit status, and each probe's result by its name."""

    def run(engine, *flags, model=model):
        with engine:
            given = ["--model", model, "--upstream", engine.url, "--record", tmp_path / "recordings"]
            status, out, _ = run_here(capsys, "check", *given, "--json", *flags)
        report = json.loads(out)
        assert report["passed"] == (status == 0)
        return status, {result["probe"]: result for result in report["probes"]}

    return run


def assert_found(results, wanted, others="pass"):
    """`wanted` has each probe's status, blame and some words of its row. `others` is the rest's status."""
    for name, result in results.items():
        status, blame, words = wanted.get(name, (others or result["status"], None, ""))
        assert result["status"] == status, result
        assert result["blame"] == blame or name not in wanted, result
        assert words in f"{result['detail']} {result['advice']}", result
        assert not result["blame"] or result["advice"]
    assert list(results) == list(PROBES)


def test_a_sound_set_up_passes_every_probe_and_records_its_prompts(check, tmp_path):
    status, results = check(Engine(api_key=KEY), "--upstream-api-key", KEY)
    assert status == 0
    assert_found(results, {})
    assert [name for name, result in results.items() if not result["recording"]] == ["tokenizer"]
    header = Recording.read(results["one call"]["recording"]).header
    assert header.labels["probe"] == "one call" and header.rendered and header.request
    assert not any(KEY in path.read_text() for path in (tmp_path / "recordings").iterdir())


def test_the_models_faults(check):
    replies = {
        "answer": THOUGHT + "Lyon.",
        "thinking on": "205.",
        "one call": THOUGHT + "It is sunny.",
        "several calls": OSLO,
        "tool result": "It is 23 degrees.</tool_call> Or <tool_call>",
        "forced call": '<tool_call>\n{"name": "get_time", "arguments": {"city": ]}\n</tool_call>',
        "strict tool": "<think>\n" + "".join(f"{n} is not it. " for n in range(99)),
    }
    status, results = check(Engine(replies | {"thinking off": "Hm.</think>205."}), "--max-tokens", 200)
    assert status == 1
    faults = {
        "answer": 'answered "Lyon."',
        "thinking on": "didn't think",
        "thinking off": "still thinks",
        "one call": "declined to call",
        "several calls": "one call of two",
        "tool result": "outside any call",
        "forced call": "is malformed",
        "strict tool": "thought until the limit of 200",
    }
    assert_found(results, {name: ("fail", "model", words) for name, words in faults.items()})


def test_the_set_ups_faults(check):
    replies = {
        "answer": "[THINK]Hm.[/THINK]Paris.",
        "thinking on": Reply(THOUGHT + "2", finish="length"),
        "thinking off": Reply(status=500, error="out of memory"),
        "one call": '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}',
        "several calls": Reply(OSLO, then="error", status=200, error="bad kernel"),
        "tool result": "23.<|im_start|>user",
        "strict tool": calling("set_heating", room="living room", degrees=21),
        "schema": "Paris.",
        "cut": Reply([*"1,2,3,4,5,6,7,8,"]),
        "cache": "21.",
    }
    _, results = check(Engine(replies))
    faults = {
        "answer": "marker [THINK] leaked",
        "thinking on": "The engine cut the reply after",
        "thinking off": "out of memory",
        "one call": "--dialect mistral",
        "several calls": "bad kernel",
        "tool result": "marker <|im_start|> leaked",
        "strict tool": "breaks its schema",
        "schema": "breaks its schema",
        "cut": "said that it had ended by itself",
        "cache": "Turn on the engine's prefix cache",
    }
    assert_found(results, {name: ("fail", "setup", words) for name, words in faults.items()})
    assert Recording.read(results["thinking off"]["recording"]).steps[-1].outcome.refused


def test_help_that_hid_a_fault_is_a_warning(check):
    def no_grammar(body, prompt):
        return Reply(status=400, error="no grammars") if "response_format" in body else GOOD["schema"]

    replies = {
        "answer": lambda body, prompt: "Paris." if prompt.endswith("</think>\n\n") else "<think>\nParis.",
        "one call": OSLO.removeprefix("<tool_call>").removesuffix("</tool_call>"),
        "forced call": lambda body, prompt: (
            'get_time", "arguments": {"city": "Oslo"}}\n</tool_call>'
            if prompt.endswith('"name": "')
            else "Have a good trip."
        ),
        "schema": no_grammar,
    }
    status, results = check(Engine(replies))
    warnings = {
        "answer": ("warn", "model", "only after a rescue"),
        "one call": ("warn", "model", "needed a repair"),
        "forced call": ("warn", "setup", "had to be opened"),
        "schema": ("warn", "setup", "refused our grammar"),
    }
    assert_found(results, warnings)
    assert status == 0


def test_a_wrong_dialect_is_the_set_ups_fault_though_its_calls_are_repaired(check):
    _, results = check(Engine(), "--dialect", "qwen3_coder")
    assert_found(results, {"one call": ("warn", "setup", "The dialect isn't this model's")}, others=None)


def test_a_template_that_rewrites_earlier_turns(check, tmp_path):
    (template := tmp_path / "counting.jinja").write_text("{{ messages | length }}" + source_of("qwen3"))
    _, results = check(Engine({"cache": "21."}), "--chat-template", template)
    faults = {
        "second turn": ("fail", "setup", "departs from the last one at token 0"),
        "cache": ("fail", "setup", "doesn't continue the first"),
    }
    assert_found(results, faults)


def test_a_result_that_goes_unused_is_the_fault_of_whoever_lost_it(check, tmp_path):
    _, results = check(Engine({"tool result": OSLO}))
    assert_found(results, {"tool result": ("fail", "model", "called a tool again")})
    opener = "{{- '\\n<tool_response>\\n' }}"
    (template := tmp_path / "cutting.jinja").write_text(
        source_of("qwen3").replace(opener, opener + "{% set content = content[:20] %}")
    )
    _, results = check(Engine(), "--chat-template", template)
    assert_found(results, {"tool result": ("fail", "setup", "isn't in the prompt")})


def test_a_model_that_thinks_unseen_still_gets_room(check):
    class Hiding(ChatEngine):
        def respond(self, body):
            is_cut = "tools" in body and body["max_tokens"] < 1000
            return says(finish="length") if is_cut else super().respond(body)

    _, results = check(Hiding({"one call": says(OSLO)}), "--upstream-protocol", "chat", model="scripted")
    wanted = {"thinking on": ("n/a", None, "no reasoning"), "one call": ("pass", None, "Oslo")}
    assert_found(results, wanted, others=None)


def test_what_doesnt_apply_is_neither_a_pass_nor_a_failure(check):
    replies = {"answer": "Paris.", "schema": GOOD["schema"], "cut": "No."}
    status, results = check(Engine(replies, routes={}), "--dialect", "plain")
    assert status == 0
    tools = ("one call", "several calls", "tool result", "forced call", "strict tool")
    lacking = {"tokenizer": "/tokenize", "thinking on": "no thinking", "thinking off": "", "cut": "stopped"}
    lacking |= dict.fromkeys(tools, "can't use tools")
    assert_found(results, {name: ("n/a", None, words) for name, words in lacking.items()})


def test_thinking_that_a_dialect_leaves_in_the_answer_is_no_leak(check, tmp_path):
    inline = to_json(replace(get_dialect("qwen3"), name="inline", inline_think=True))
    (dialect := tmp_path / "inline.json").write_text(json.dumps(inline))
    _, results = check(Engine(), "--dialect", dialect)
    wanted = {"answer": ("pass", None, "<think>"), "thinking on": ("n/a", None, "leaves thinking")}
    assert_found(results, wanted, others=None)


def test_a_chat_upstream(check):
    replies = {
        "answer": says("Paris.\x1b[2J <|channel|>"),
        "thinking on": [delta(reasoning_content="Hm."), *says("205.")],
        "one call": [call(0, "a", "get_weather", '{"city": "Oslo"}'), delta("tool_calls")],
        "several calls": says(OSLO, LIMA),
        "tool result": says("23."),
        "strict tool": says(GOOD["strict tool"]),
        "schema": [delta(reasoning_content=GOOD["schema"]), delta("stop")],
        "cut": [*says(*"1,2," * 10, finish="length"), usage(9, 40)],
    }
    _, results = check(ChatEngine(replies), "--upstream-protocol", "chat", model="scripted")
    wanted = {
        "tokenizer": ("n/a", None, "chat protocol"),
        "answer": ("fail", "setup", "<|channel|> leaked"),
        "thinking off": ("n/a", None, "can't be told"),
        "forced call": ("fail", "setup", "gave no call"),
        "schema": ("fail", "setup", "reasoning parser"),
        "cut": ("fail", "setup", "wrote 40 tokens, though the limit was 16"),
        "second turn": ("n/a", None, "chat protocol"),
        "cache": ("n/a", None, "reports no cached tokens"),
    }
    assert_found(results, wanted)


@pytest.mark.parametrize(
    ("settings", "flags", "probe", "words"),
    [
        ({"api_key": "another"}, ["--upstream-api-key", KEY], "engine", "--upstream-api-key"),
        ({"replies": {"engine": Reply(status=503)}}, [], "engine", "once the engine has loaded"),
        ({"replies": {"engine": Reply(wait=60)}}, ["--timeout", 0.2], "engine", "nothing for 0.2 seconds"),
        ({"cards": [{"id": "a"}, {"id": "b"}]}, [], "engine", "--upstream-model"),
        ({"routes": {"/tokenize": {"tokens": [5, 6]}}}, [], "tokenizer", "the same ids mean other text"),
    ],
    ids=["wrong key", "loading", "silent", "other models", "other tokenizer"],
)
def test_a_fault_that_no_probe_gets_past_is_one_row(check, settings, flags, probe, words):
    status, results = check(Engine(**settings), *flags)
    assert status == 1
    assert_found(
        results, {"engine": ("pass", None, "")} | {probe: ("fail", "setup", words)}, others="not run"
    )


def test_a_dead_replica_is_named_and_the_live_one_is_still_probed(check):
    with Upstream() as dead:
        pass
    _, results = check(Engine(), "--upstream", dead.url)
    assert_found(results, {"engine": ("fail", "setup", f"are down: {dead.url}")}, others=None)
    assert results["answer"]["status"] in ("pass", "warn")


def test_the_table_for_each_model_of_a_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("THINKROUTE_UPSTREAM_API_KEY", KEY)
    with Upstream() as dead:
        pass
    replies = {"answer": (500, f"\x1b[2J[bold]no[/] {KEY}"), "one call": says("\x1b]0;x\x07\ncache  pass")}
    with ChatEngine(replies) as live:
        (config := tmp_path / "thinkroute.toml").write_text(
            f'upstream_protocol = "chat"\nmodels.a.upstream = ["{live.url}"]\n'
            f'models.b.upstream = ["{dead.url}"]'
        )
        status, out, progress = run_here(capsys, "check", "--config", config)
    (folder,) = tmp_path.glob("thinkroute-check-*")
    assert (status, stat.S_IMODE(folder.stat().st_mode)) == (1, 0o700)
    assert "[3/14] answer\n" in progress
    assert "\x1b" not in out and "\ncache  pass" not in out and "\\x1b[2J[bold]no[/] [key]" in out
    assert not any(KEY in path.read_text() for path in folder.iterdir())
    last_table = out.partition("\nb\n")[2].splitlines()
    assert last_table[2].startswith("engine         FAIL    set-up  The upstream engine can't be reached")
    assert last_table[3].strip() == f"To do: Start the engine at {dead.url}, or correct --upstream."
    assert Path(last_table[4].strip()).is_file()
    assert last_table[-2].endswith("13 couldn't run.")
    assert last_table[-1].endswith(f"thinkroute inspect {folder}")


def test_ctrl_c_gives_the_results_so_far(tmp_path):
    with ChatEngine({"answer": [delta(content="Par"), STALL]}) as engine:
        flags = ["--upstream", engine.url, "--upstream-protocol", "chat", "--record", tmp_path, "--json"]
        command = [sys.executable, "-m", "thinkroute.router.cli", "check", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            eventually(lambda: len(engine.requests) == 2 and engine.active)
            process.send_signal(signal.SIGINT)
            out, err = process.communicate()
    report = json.loads(out)
    assert (process.returncode, report["passed"], report["interrupted"]) == (130, False, True)
    assert [result["probe"] for result in report["probes"]] == ["engine", "tokenizer"]
    assert err.endswith("[3/14] answer\n")
