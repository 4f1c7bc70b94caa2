"""The docs agree with the product.

Each `python` block runs as a script of its own, from the repository's root. A `text` block right after
it is what it must print. A comment on the line before it says what it needs: `<!-- needs: hub redis -->`.
"""

import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer

from tests.support.chat import ChatUpstream, says
from tests.support.commands import ROOT, run
from tests.support.hub import SMALL_MODEL, THINKING_MODEL, model_folder
from tests.support.redis import redis_server
from thinkroute.router.cli import app

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCK = r"(?:<!-- needs: (.*?) -->\n)?```{}\n((?s:.*?))```\n(?:\n```text\n((?s:.*?))```)?"


def blocks(language):
    return [
        pytest.param(*found.groups(), id=f"{name}:{text.count(chr(10), 0, found.start()) + 1}")
        for name, text in PAGES.items()
        for found in re.finditer(BLOCK.format(language), text)
    ]


def run_at_root(command, **env):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return run(*command, cwd=ROOT, env=os.environ | {"PATH": path, **env})


@pytest.mark.parametrize(("needs", "code", "prints"), blocks("python"))
def test_a_python_example_runs(needs, code, prints):
    needs, env = (needs or "").split(), {}
    if "hub" in needs:
        model_folder(THINKING_MODEL)
    if "torch" in needs:
        pytest.importorskip("torch")
        model_folder(SMALL_MODEL, weights=True)
    with ExitStack() as stack:
        if "redis" in needs:
            env["REDIS_URL"] = stack.enter_context(redis_server()).url
        if "chat" in needs:
            upstream = stack.enter_context(ChatUpstream())
            upstream.script(says("<think>A greeting.</think>", "Hello!"))
            env |= {"OPENAI_BASE_URL": upstream.url, "OPENAI_API_KEY": "none"}
        printed = run_at_root([sys.executable, "-c", code], **env)
    assert prints is None or printed == prints


@pytest.mark.parametrize(("needs", "session", "_"), blocks("console"))
def test_a_terminal_session_goes_as_shown(needs, session, _):
    if needs == "hub":
        model_folder(THINKING_MODEL)
    for command, prints in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session):
        assert run_at_root(["sh", "-c", command]) == prints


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
