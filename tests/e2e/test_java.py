"""Java's own HTTP client, which Spring AI and LangChain4j can use, against `thinkroute serve`."""

import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest

from tests.support.server import serve
from tests.support.upstream import Upstream

pytestmark = pytest.mark.heavy

PROGRAM = Path(__file__).parent / "clients/Chat.java"


def test_javas_client_posts_at_its_defaults(tokenizer, tmp_path):
    # Only a JDK can run a source file, and `javac` tells it from a bare runtime.
    java = Path(shutil.which("javac") or pytest.skip("needs a JDK, 17 or later")).with_name("java")
    choices = ("sized", "chunked"), ("small", "large"), ("direct", "expect"), ("whole", "stream")
    ways = list(map(",".join, product(*choices)))

    with Upstream(tokenizer) as upstream, serve("--upstream", upstream.url) as server:
        upstream.script("<think>Hm.</think>Hello")
        command = [java, PROGRAM, f"{server.url}/v1", *ways]
        ran = subprocess.run(command, env={"HOME": tmp_path}, capture_output=True, text=True, timeout=180)

        assert ran.returncode == 0, ran.stderr
        for way, reply, request in zip(ways, ran.stdout.splitlines(), upstream.requests, strict=True):
            assert reply.startswith("200 ") and '"content":"Hello"' in reply, (way, reply)
            assert ("data: [DONE]" in reply) == ("stream" in way)
            assert way in upstream.prompt(request)
        assert [line for line in server.lines() if line["level"] != "info"] == []
