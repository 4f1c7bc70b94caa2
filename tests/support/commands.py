"""Running a command that must succeed."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout
