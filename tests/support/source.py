"""The package's source, for tests that install it as users do."""

import shutil

from tests.support.commands import ROOT

FOLDERS = ("public", "schemas", "actors", "router")


def copy_source(folder):
    """Build from a copy, since a build leaves files behind that a later one would pack."""
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder
