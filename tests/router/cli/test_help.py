"""What `--help` says."""

import re
import shlex

import pytest
import typer

from tests.router.cli.support import run_here
from thinkroute.router.cli import app

COMMANDS = typer.main.get_command(app).commands


def flags_of(name):
    return {flag for param in COMMANDS[name].params for flag in (*param.opts, *param.secondary_opts)}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_whose_flags_exist(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    status, page, _ = run_here(capsys, name, "--help")
    examples = re.split(r"\nExamples?:\n", page)[1].strip().splitlines()
    assert (status, bool(examples)) == (0, True)
    for example in examples:
        (command,) = [part for part in example.split("|") if "thinkroute" in part]
        words = shlex.split(command)
        assert words[:2] == ["thinkroute", name]
        assert {word for word in words if word.startswith("-")} <= flags_of(name)


@pytest.mark.parametrize("name", [None, *COMMANDS])
def test_help_names_every_flag_and_no_python_type(name, capsys):
    _, page, _ = run_here(capsys, *filter(None, [name, "-h"]))
    assert re.findall(r"<(?:bool|str|int|float|path|file|dir|list)\b|\bNone\b", page) == []
    wanted = {flag for flag in flags_of(name) if flag.startswith("-")} if name else set(COMMANDS)
    assert wanted <= set(re.findall(r"[\w-]+", page))


def test_no_command_gives_the_list_of_commands(capsys):
    assert "Commands:\n  parse" in run_here(capsys)[1]


def test_check_has_serves_flags_for_a_model_with_their_variables():
    def described(name):
        return {
            param.name: (param.opts, param.envvar, param.default, param.help)
            for param in COMMANDS[name].params
            if param.rich_help_panel in ("Model", "Parsing")
        }

    assert described("check") == described("serve") != {}
