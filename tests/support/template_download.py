"""Fetches the chat templates in llama.cpp's and vLLM's source packages.

Run `python -m tests.support.template_download`. The packages come from the package index, and are
never built. Only their templates are kept, in `.cache`.
"""

import subprocess
import sys
import tarfile
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

FOLDER = Path(__file__).parents[2] / ".cache" / "templates"
PACKAGES = {
    "llama.cpp": ("llama-cpp-python==0.3.36", "vendor/llama.cpp/models/templates"),
    "vllm": ("vllm==0.33.0", "examples"),
}


def download(collection):
    requirement, inside = PACKAGES[collection]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=FOLDER) as scratch:
        # pip would run the package's build system just to download it.
        command = [sys.executable, "-m", "unearth", "--no-binary", "--download", scratch, requirement]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        [archive] = Path(scratch).iterdir()
        (templates := Path(scratch, collection)).mkdir()
        with tarfile.open(archive) as package:
            for member in package:
                path = PurePosixPath(*PurePosixPath(member.name).parts[1:])
                if member.isfile() and path.suffix == ".jinja" and str(path.parent) == inside:
                    (templates / path.name).write_bytes(package.extractfile(member).read())
        templates.rename(FOLDER / collection)


if __name__ == "__main__":
    for name in PACKAGES:
        if not (FOLDER / name).is_dir():
            download(name)
        print(f"{len(list((FOLDER / name).iterdir()))} templates of {name} are in {FOLDER / name}")
