"""The package as users get it: built from the files that git tracks, and run far from the checkout."""

import os
import shutil
import sys
import sysconfig
import zipfile

import pytest

from tests.support.commands import ROOT, run
from tests.support.source import FOLDERS, copy_source

pytestmark = pytest.mark.heavy
EXAMPLES = sorted(ROOT.glob("examples/*.jsonl"))


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--quiet")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_source(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", shutil.copytree(source, folder / "copy"), "--wheel-dir", folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "--message", "test")):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


def test_the_wheel_holds_every_module_the_inspectors_page_and_nothing_else(wheel):
    modules = {path.relative_to(ROOT).as_posix() for name in FOLDERS for path in (ROOT / name).rglob("*.py")}
    page = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("router/inspector/page/*")}
    files = modules | page | {f"{name}/py.typed" for name in FOLDERS}
    expected = {f"thinkroute/{name.removeprefix('public/')}" for name in files}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_the_demo_runs_when_installed(origin, request, tmp_path):
    pip("install", request.getfixturevalue(origin), "--target", tmp_path)
    # -S keeps the editable install out, and the dependencies come in by their folder.
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), sysconfig.get_path("purelib")])}
    printed = run(
        sys.executable, "-S", tmp_path / "bin/thinkroute", "route", *EXAMPLES, cwd=tmp_path, env=env
    )
    assert printed.count("\nfinish: ") == len(EXAMPLES) >= 8
    assert 'call: get_weather {"city": "Oslo"}' in printed
