"""Runs the programs that a Markdown page shows.

Each `python` block runs as a script of its own, from the repository's root. A `text` block right after
it is what it must print. A comment on the line before it says what it needs: `<!-- needs: hub redis -->`.
A `console` block holds commands, each with what it must print.
"""

import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.chat import ChatUpstream, says
from tests.support.commands import ROOT, run
from tests.support.hub import SMALL_MODEL, THINKING_MODEL, model_folder
from tests.support.redis import redis_server

BLOCK = r"(?:<!-- needs: (.*?) -->\n)?```{}\n((?s:.*?))```\n(?:\n```text\n((?s:.*?))```)?"


def blocks(pages, language):
    return [
        pytest.param(found.groups(), id=f"{name}:{text.count(chr(10), 0, found.start()) + 1}")
        for name, text in pages.items()
        for found in re.finditer(BLOCK.format(language), text)
    ]


def run_at_root(command, **env):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return run(*command, cwd=ROOT, env=os.environ | {"PATH": path, **env})


def check_python(needs, code, prints):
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


def check_console(needs, session, _):
    if needs == "hub":
        model_folder(THINKING_MODEL)
    for command, prints in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session):
        assert run_at_root(["sh", "-c", command]) == prints
