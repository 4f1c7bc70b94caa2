"""A dialect as JSON, in a file and in stored data."""

import json

import pytest
from msgspec.structs import replace

from thinkroute.actors import dialect_names, get_dialect, parse
from thinkroute.actors.dialects.files import from_json, from_stored, to_json, to_stored
from thinkroute.schemas import InvalidDialect, UnknownDialect

VERSION_1 = """{
  "format": "thinkroute-dialect", "version": 1, "name": "acme",
  "turn": {"open": "<|bot|>", "close": "<|done|>"},
  "think": {"open": "«plan»", "close": "«/plan»"},
  "calls": {"grammar": "json", "block": {"open": "<do>", "close": "</do>"}}
}
"""


@pytest.mark.parametrize("name", dialect_names())
def test_every_built_in_dialect_comes_back_from_json(name):
    dialect = get_dialect(name)
    assert from_json(json.loads(json.dumps(to_json(dialect)))) == dialect


@pytest.mark.parametrize("data", [VERSION_1.encode(), VERSION_1.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_file_of_version_1_goes_wherever_a_name_does(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    for name in ("acme.json", "acme"):
        (tmp_path / name).write_bytes(data)
    for given in (tmp_path / "acme", "acme.json", "./acme"):
        output = '«plan»Hm.«/plan»<do>{"name": "now", "arguments": {}}</do><|done|>'
        turn = parse(given, output, tools=[{"name": "now"}])
        assert (turn.reasoning, turn.content, turn.tool_calls[0].name) == ("Hm.", None, "now")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (VERSION_1.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (VERSION_1.replace('"version": 1', '"version": "1"'), "whole number"),
        (VERSION_1.replace('"think"', '"thinks"'), "unknown field `thinks`"),
        (VERSION_1.replace('"json"', '"yaml"'), r"\$\.calls\.grammar"),
        (VERSION_1.replace("«/plan»", "«plan»"), "must differ"),
        (VERSION_1.replace('"acme",', '"acme"'), "line 3"),
        (VERSION_1.replace('"think"', '"name": "other", "think"'), '"name" comes twice'),
        (VERSION_1.replace("<do>", r"\ud83c"), "half a character"),
        (VERSION_1.encode("utf-16"), "UTF-8"),
        ('{"chat_template": "..."}', "detect --json"),
        ("[" * 50_000, "nested too deeply"),
        (VERSION_1 + " " * 70_000, "at most 64 KiB"),
        (None, "No such file"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, data, cause):
    path = tmp_path / "mine.json"
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(InvalidDialect, match=rf"mine\.json.*{cause}"):
        get_dialect(str(path))


def test_only_a_built_in_dialect_is_stored_by_its_name():
    qwen3 = get_dialect("qwen3")
    changed = replace(qwen3, other_ends=("<stop>",))
    assert to_stored(qwen3) == "qwen3"
    assert [from_stored(to_stored(dialect)) for dialect in (qwen3, changed)] == [qwen3, changed]


def test_stored_data_cannot_point_at_a_file(tmp_path):
    (tmp_path / "acme.json").write_text(VERSION_1, encoding="utf-8")
    with pytest.raises(UnknownDialect):
        from_stored(str(tmp_path / "acme.json"))
