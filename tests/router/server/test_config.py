"""Reading the configuration file and the flags, with no server started."""

import re
from pathlib import Path

import pytest
import typer
from msgspec.structs import fields
from typer.testing import CliRunner

from tests.support.commands import ROOT
from thinkroute.router.cli import app
from thinkroute.router.server import process
from thinkroute.router.server.config import Config, ModelConfig, read_config
from thinkroute.schemas import InvalidOptions

FLAGS = {flag.name: flag for flag in typer.main.get_command(app).commands["serve"].params}
FILE = """\
port = 9000
thinking-budget = 500
default_model = "fast"

[keys]
alice = "alices-key"
bob = { env = "BOBS_KEY" }

[models."qwen3.5"]
model = "Qwen/Qwen3.5-4B"
upstream = ["http://a:8000/v1", "http://b:8000/v1"]
aliases = ["fast", "café"]
chat_template = "own.jinja"
chat_template_kwargs = { env = "a template variable" }

[models.local]
upstream = "http://c:8000/v1"
thinking_budget = 100
repairs = false
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """What `serve` would run, given a file's content and flags."""
    found = []
    monkeypatch.setattr(process, "run", found.append)
    monkeypatch.setenv("BOBS_KEY", "bobs-key")

    def load(content, *flags, **variables):
        if content is not None:
            path = tmp_path / "thinkroute.toml"
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            flags += ("--config", str(path))
        result = CliRunner().invoke(app, ["serve", *flags], env=variables, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return found.pop()

    return load


def test_every_flag_has_its_environment_variable_and_is_a_setting_with_the_same_default():
    settings = {
        field.name: getattr(kind(), field.name) for kind in (Config, ModelConfig) for field in fields(kind)
    }
    assert settings.keys() ^ FLAGS.keys() == {"config", "default_model", "keys", "models", "aliases"}
    for name, flag in FLAGS.items():
        assert flag.envvar == f"THINKROUTE_{name.upper()}"
        assert (flag.default or None) == (settings.get(name) or None), name


def test_a_file_gives_models_and_keys(load, tmp_path):
    config = load(FILE)
    assert (config.port, config.default_model) == (9000, "fast")
    assert config.named_keys() == {"alice": "alices-key", "bob": "bobs-key"}
    assert config.models == {
        "qwen3.5": ModelConfig(
            model="Qwen/Qwen3.5-4B",
            upstream=("http://a:8000/v1", "http://b:8000/v1"),
            aliases=("fast", "café"),
            chat_template=tmp_path / "own.jinja",
            chat_template_kwargs={"env": "a template variable"},
            thinking_budget=500,
        ),
        "local": ModelConfig(upstream=("http://c:8000/v1",), thinking_budget=100, repairs=False),
    }


def test_the_file_in_the_docs_is_read(load):
    (text,) = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/serving.md").read_text(encoding="utf-8"))
    config = load(text, ADMIN_KEY="a", ALICES_KEY="b", CI_KEY="c")
    assert (list(config.models), config.keys) == (["smol", "qwen3:8b"], {"alice": "b", "ci": "c"})


def test_a_file_that_windows_saved_is_the_same(load):
    assert load(FILE.replace("\n", "\r\n").encode("utf-8-sig")) == load(FILE)


def test_a_flag_or_variable_wins_over_the_top_level_and_a_table_over_both(load):
    config = load(FILE, "--port", "8000", "--api-key", "third", THINKROUTE_THINKING_BUDGET="7")
    assert config.port == 8000
    assert [model.thinking_budget for model in config.models.values()] == [7, 100]
    assert sorted(config.named_keys().values()) == ["alices-key", "bobs-key", "third"]


def test_a_folder_or_a_dialect_beside_the_file_is_found_from_anywhere(load, tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "mine.json").touch()
    (model,) = load('model = "weights"\ndialect = "mine.json"').models.values()
    assert (Path(model.model), Path(model.dialect)) == (tmp_path / "weights", tmp_path / "mine.json")


def test_flags_repeat(load):
    config = load(None, "--upstream=http://a", "--upstream=http://b", "--api-key=k1", "--api-key=k2=")
    assert (config.models[""].upstream, config.api_key) == (("http://a", "http://b"), ("k1", "k2="))


def test_a_variable_holds_several_upstreams_but_one_key(load):
    config = load(None, THINKROUTE_UPSTREAM="http://a http://b", THINKROUTE_API_KEY="open sesame")
    assert (config.models[""].upstream, config.api_key) == (("http://a", "http://b"), ("open sesame",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot = 1", "prot: there is no such setting. Did you mean port?"),
        ('port = "80"', "port: Expected `int`, got `str`"),
        ("keep_alive = nan", "keep_alive: Expected `float`"),
        ("grace = inf", "grace: Expected `float`"),
        ("keep_alive = 1\nkeep-alive = 2", "keep-alive: this is set twice"),
        ('log_level = "loud"', "log_level: Invalid enum value 'loud'. The choices are debug, info,"),
        ("[models.a]\nupstrem = 1", "models.a.upstrem: there is no such setting. Did you mean upstream?"),
        ("[models.a]\nupstream = [1]", "models.a.upstream: Expected `str`, got `int`"),
        ('[models."a/b"]\ncontext_length = 1', 'models."a/b".context_length: Expected `int` >= 2'),
        ("[models.a]\nport = 1", "models.a.port: this is a setting of the whole server"),
        ("[models.qwen3.5]", "models.qwen3.5: there is no such setting. A name with a dot needs quotes"),
        ("[[models]]", "models: Expected `object`, got `array`"),
        ('models = { a = "b" }', "models.a: Expected `object`, got `str`"),
        ('model = "m"\n[models.a]', "model: with [models] tables, this belongs in one of them"),
        ('[models.a]\n[models.b]\naliases = "a"', "models.b.aliases: 'a' names another model too"),
        ('default_model = "c"\n[models.a]\n[models.b]', "default_model: 'c' isn't one of: a, b"),
        ('[models.a]\nupstream_protocol = "chat"', "models.a.upstream is needed for the chat protocol"),
        ('[keys]\nalice = ""', "keys.alice is empty"),
        ("[keys]\nalice = 12345", "keys.alice: Expected `str`, got `int`"),
        ('[keys]\na = "secret"\nb = "secret"', "keys.b: this is the same key as keys.a"),
        ('admin_key = { env = "NOT_SET" }', "admin_key: the environment variable NOT_SET isn't set"),
        ('model = "m"\nadmin_key = ""', "admin_key is empty"),
        ("\nport = ", "this isn't valid TOML: Invalid value"),
        ("model = “m”", "this isn't valid TOML: Invalid value (at line 1, column 9)"),
        ('model = "m"'.encode("utf-16"), "this isn't UTF-8 text"),
    ],
)
def test_a_mistake_in_the_file_is_named_by_its_path(load, tmp_path, content, message):
    with pytest.raises(InvalidOptions) as caught:
        load(content)
    assert str(caught.value).startswith(f"{tmp_path / 'thinkroute.toml'}: {message}")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ("--grace nan", {}, "--grace: "),
        ("--port 70000", {}, "--port: "),
        ("--max-streams 0", {}, "--max-streams: "),
        ("--chat-template-kwargs {a:1}", {}, "--chat-template-kwargs must be JSON"),
        ("--chat-template-kwargs [1]", {}, "--chat-template-kwargs: Expected `object`"),
        ("--upstream-protocol chat --thinking-budget 9", {}, "--thinking-budget can't be honoured"),
        ("", {"THINKROUTE_API_KEY": ""}, "--api-key (THINKROUTE_API_KEY) is empty"),
        ("", {"THINKROUTE_ADMIN_KEY": " "}, "--admin-key (THINKROUTE_ADMIN_KEY) is empty"),
    ],
)
def test_a_bad_flag_is_named(load, flags, variables, message):
    with pytest.raises(InvalidOptions) as caught:
        load(None, "--upstream", "http://a", *flags.split(), **variables)
    assert str(caught.value).startswith(message)


def test_with_nothing_to_serve_the_three_ways_are_named():
    with pytest.raises(InvalidOptions, match=r"--model.*--upstream.*--config"):
        read_config(None, {})


def test_a_variable_can_stand_in_a_list(tmp_path, monkeypatch):
    monkeypatch.setenv("SECOND_KEY", "b")
    path = tmp_path / "thinkroute.toml"
    path.write_text('model = "m"\napi_key = ["a", { env = "SECOND_KEY" }]')
    assert read_config(path, {}).api_key == ("a", "b")
