"""The docs agree with the product."""

import ast
import importlib
import inspect
import re
import sys
from itertools import pairwise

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
FLAGS = {
    name: {
        flag for param in command.params for flag in (*param.opts, *param.secondary_opts) if flag[0] == "-"
    }
    for name, command in typer.main.get_command(app).commands.items()
}
# The front door's docstring lists the other public modules.
MODULES = [
    thinkroute,
    *map(importlib.import_module, re.findall(r"(?m)^ +(thinkroute\.\S+)", thinkroute.__doc__)),
]
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}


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
    def flags_in(*names):
        return set(re.findall(r"`(--[a-z-]+)", "".join(PAGES[f"docs/{name}.md"] for name in names)))

    flags = set().union(*FLAGS.values())
    assert flags - flags_in("cli", "serving", "limits", "check") == set()
    assert flags_in("cli", "serving", "limits", "guide", "troubleshooting", "storage") - flags == set()


def test_a_command_that_is_shown_takes_its_flags():
    shown = re.findall(
        r"(?m)(?:^|[`/]|\$ |\| )thinkroute ([a-z]+)([^`|\n]*)(?<![.,])$", "".join(PAGES.values())
    )
    shown += re.findall(r"`thinkroute ([a-z]+)([^`]*)`", "".join(PAGES.values()))
    shown = [(name, flag) for name, rest in shown for flag in re.findall(r" (--[a-z-]+)", rest)]
    assert len(shown) > 20
    assert [(name, flag) for name, flag in shown if flag not in {*FLAGS[name], "--help"}] == []


def test_every_public_name_has_a_line_in_the_reference():
    heads = re.findall(r"(?m)^- (`.*?`†?): ", PAGES["docs/reference.md"])
    listed = dict(re.findall(r"`(\w+)[^`]*`(†?)", " ".join(heads)))
    assert listed.keys() == PUBLIC.keys()
    only_in_schemas = set(thinkroute.schemas.__all__) - set(thinkroute.__all__)
    assert {name for name, mark in listed.items() if mark} == only_in_schemas


def strings_after_assignments(module):
    """The names of a module's aliases and constants that a docstring follows."""
    for node, following in pairwise(ast.parse(inspect.getsource(module)).body):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(following, ast.Expr):
            yield ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)


def test_every_public_name_has_a_docstring_of_its_own():
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("thinkroute.")]
    constants = {name for module in ours for name in strings_after_assignments(module)}
    missing = []
    for name, value in PUBLIC.items():
        if inspect.isclass(value):
            missing += [] if vars(value).get("__doc__") else [name]
            missing += [
                f"{name}.{member}"
                for member, found in inspect.getmembers(value)
                if member[0] != "_"
                and (inspect.isfunction(found) or inspect.ismethod(found) or isinstance(found, property))
                and not found.__doc__
            ]
        elif not (value.__doc__ if inspect.isfunction(value) else name in constants):
            missing.append(name)
    assert missing == []


def test_the_dialect_table_is_current():
    from tests.actors.dialects.table import page

    assert page() == PAGES["docs/dialects.md"], "run: python -m tests.actors.dialects.table"
