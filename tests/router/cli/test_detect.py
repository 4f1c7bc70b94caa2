"""`thinkroute detect`, and the dialect files that it writes."""

import json

import pytest
from typer.testing import CliRunner

from tests.support.template_corpus import renamed
from tests.support.templates import SOURCES
from thinkroute.router.cli import app
from thinkroute.schemas import UnknownDialect


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_derived_dialect_is_printed_as_a_file_that_parse_and_route_take(tmp_path):
    template, saved, output, recording = (tmp_path / name for name in ("t.jinja", "d.json", "out", "r.jsonl"))
    template.write_text(renamed(SOURCES["qwen3"]), encoding="utf-8")
    assert run("detect", template).stdout == "derived\n"
    saved.write_text(run("detect", template, "--json").stdout, encoding="utf-8")

    text = renamed("<think>Hm.</think>Yes.<|im_end|>")
    output.write_text(text, encoding="utf-8")
    lines = [
        {"format": "thinkroute-recording", "version": 1, "dialect": "plain"},
        {"text": text},
        {"end": "stop"},
    ]
    recording.write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
    for command in (("parse", output), ("route", "--json", recording)):
        turn = json.loads(run(*command, "--dialect", saved).stdout)
        assert (turn["reasoning"], turn["content"]) == ("Hm.", "Yes.")


def test_the_evidence_shows_each_turn_beside_what_was_parsed(tmp_path):
    (path := tmp_path / "t.jinja").write_text(
        SOURCES["qwen3"].replace("<tool_call>", "<do>\x1b"), encoding="utf-8"
    )
    result = run("detect", path, "--explain")
    assert result.stdout == "derived\n"
    assert result.stderr.startswith("qwen3 misreads one call.\n")
    proved = result.stderr.partition("derived reads back every test turn:\n")[2]
    assert 'rendered  "<think>\\n\\n</think>\\n\\n<do>\\u001b\\n{\\"name\\": \\"zqfirst\\"' in proved
    assert 'parsed    {"calls":[["zqfirst",{"zqa":"Zqvalue"}]]}' in proved


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (("arguments | tojson", "arguments.values() | join"), "No grammar fits this call:\n    rendered  "),
        (
            ("arguments | tojson", "arguments | tojson | replace('&', '+')"),
            "derived misreads a string with markup.",
        ),
    ],
)
def test_the_evidence_shows_where_derivation_failed(tmp_path, change, shown):
    (path := tmp_path / "t.jinja").write_text(SOURCES["qwen3"].replace(*change), encoding="utf-8")
    result = run("detect", path, "--explain")
    assert isinstance(result.exception, UnknownDialect)
    assert shown in result.stderr


def test_a_tokenizer_config_gives_its_template_for_tools_and_its_end_token(tmp_path):
    named = {"default": SOURCES["smollm2"], "tool_use": renamed(SOURCES["mistral_large_4"])}
    config = {
        "chat_template": [{"name": name, "template": source} for name, source in named.items()],
        "eos_token": {"content": "<fin>"},
    }
    (path := tmp_path / "tokenizer_config.JSON").write_text(json.dumps(config), encoding="utf-8")
    assert json.loads(run("detect", path, "--json").stdout)["turn"] == {
        "open": renamed("[/INST]"),
        "close": "<fin>",
    }


def test_a_template_saved_on_windows_gives_the_same_dialect(tmp_path):
    source = renamed(SOURCES["qwen3_coder"])
    (tmp_path / "clean").write_bytes(source.encode())
    (tmp_path / "saved").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, saved = (
        json.loads(run("detect", tmp_path / name, "--json").stdout) for name in ("clean", "saved")
    )
    assert saved == clean


def test_a_file_of_one_word_is_not_taken_for_a_models_name(tmp_path):
    (tmp_path / "word").write_text("hello")
    assert "No dialect fits" in str(run("detect", tmp_path / "word").exception)
