"""The docs agree with the product."""

import re

import pytest
import typer

import thinkroute
from tests.support.commands import ROOT
from tests.support.programs import blocks, check_console, check_python
from thinkroute.router.cli import app

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("block", blocks(PAGES, "python"))
def test_a_python_example_runs(block):
    check_python(*block)


@pytest.mark.parametrize("block", blocks(PAGES, "console"))
def test_a_terminal_session_goes_as_shown(block):
    check_console(*block)


def test_examples_import_from_the_front_door_whatever_it_has():
    texts = [*PAGES.values(), *(path.read_text(encoding="utf-8") for path in ROOT.glob("examples/*.py"))]
    deep = re.findall(r"from thinkroute\.[\w.]+ import (\([^)]*\)|.*)", "\n".join(texts))
    assert deep and set(re.findall(r"\w+", " ".join(deep))).isdisjoint(thinkroute.__all__)


def anchors(text):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)
    }


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_somewhere(name):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", PAGES[name])
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / name).parent / file if file else ROOT / name
        assert target.exists(), file
        assert not anchor or anchor in anchors(target.read_text(encoding="utf-8")), anchor


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if name != "README.md" and f"({name})" not in PAGES["README.md"]] == []


def test_every_flag_is_documented_and_no_other():
    commands = typer.main.get_command(app).commands.values()
    flags = {
        flag
        for command in commands
        for param in command.params
        for flag in (*param.opts, *param.secondary_opts)
        if flag[0] == "-"
    }
    pages = "".join(PAGES[f"docs/{name}.md"] for name in ("cli", "serving", "limits"))
    assert set(re.findall(r"`(--[a-z-]+)", pages)) - {"--help"} == flags


def test_the_dialect_table_is_current():
    from tests.actors.dialects.table import page

    assert page() == PAGES["docs/dialects.md"], "run: python -m tests.actors.dialects.table"
