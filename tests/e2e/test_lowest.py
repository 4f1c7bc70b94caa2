"""The declared dependencies are true: each import is declared, and the lowest declared versions serve."""

import ast
import re
import sys
import tomllib
from importlib.metadata import distributions, packages_distributions

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import server as servers
from tests.support.cases import CASES
from tests.support.commands import ROOT, run
from tests.support.redis import redis_server
from tests.support.source import FOLDERS
from tests.support.upstream import Upstream

LOWEST = ROOT / ".cache" / "lowest" / "bin"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
HELLO = [{"role": "user", "content": "Hi."}]
BODIES = {
    "messages": {"max_tokens": 99, "messages": HELLO, "tools": [{"name": "weather", "input_schema": CITY}]},
    "responses": {
        "input": HELLO,
        "tools": [{"type": "function", "name": "weather", "parameters": CITY, "strict": True}],
    },
    "chat/completions": {
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
    },
}
ENDINGS = {"messages": '"tool_use"', "responses": '"completed"', "chat/completions": '"tool_calls"'}
CHECK_CASES = """
from tests.support.cases import CASES, expected, setup_of, summary
from thinkroute.actors import Parser, fold

for case in CASES:
    turns = []
    for chunks in ([case["output"]], case["output"]):
        parser = Parser(case["dialect"], **setup_of(case))
        events = [event for chunk in chunks for event in parser.feed(chunk)]
        turns.append(fold([*events, *parser.finish(case["finish"])]))
    print(case["id"], all(summary(turn) == expected(case, turn) for turn in turns))
"""


def requirements(*extras):
    lines = [
        *PROJECT["dependencies"],
        *(one for name in extras for one in PROJECT["optional-dependencies"][name]),
    ]
    return {canonicalize_name(found.name): found for found in map(Requirement, lines)}


def imported_modules():
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
                )
                yield from (name.partition(".")[0] for name in names)


def test_every_imported_library_is_declared():
    declared = requirements(*(PROJECT["optional-dependencies"].keys() - {"test"}))
    # An engine or trio is imported only when we run inside it. `compression` comes with Python 3.14.
    provided = {"thinkroute", "vllm", "sglang", "xgrammar", "trio", "compression", *sys.stdlib_module_names}
    owners = packages_distributions()
    assert {
        module
        for module in set(imported_modules()) - provided
        if declared.keys().isdisjoint(map(canonicalize_name, owners.get(module, [module])))
    } == set()


@pytest.fixture
def lowest():
    if not LOWEST.exists():
        pytest.skip("needs the lowest versions: run make lowest")
    return LOWEST


@pytest.mark.heavy
def test_the_lowest_versions_are_the_declared_ones(lowest):
    """A floor that the resolver has to pass over is one that we have never tested."""
    packages = list(map(str, lowest.parent.glob("lib/python*/site-packages")))
    installed = {canonicalize_name(one.name): Version(one.version) for one in distributions(path=packages)}
    floors = {
        name: Version(bound.version)
        for name, requirement in requirements("server", "redis", "otel").items()
        for bound in requirement.specifier
        if bound.operator == ">=" and name in installed
    }
    assert len(floors) > 15
    assert {name: str(installed[name]) for name, floor in floors.items() if installed[name] != floor} == {}


@pytest.mark.heavy
@pytest.mark.parametrize("command", [[], ["parse"], ["route"], ["detect"], ["serve"], ["watch"]])
def test_help_prints_on_the_lowest_versions(lowest, command):
    assert "Usage:" in run(lowest / "thinkroute", *command, "--help")


@pytest.mark.heavy
def test_every_case_holds_on_the_lowest_versions(lowest):
    """Python's regular expressions changed within 3.11, and the parser once saw no marker before 3.11.5."""
    checked = run(lowest / "python", "-c", CHECK_CASES, cwd=ROOT).splitlines()
    assert checked == [f"{case['id']} True" for case in CASES]


@pytest.mark.heavy
def test_all_three_apis_answer_on_the_lowest_versions(lowest, tokenizer, monkeypatch):
    monkeypatch.setattr(servers, "COMMAND", [str(lowest / "thinkroute"), "serve"])
    assert "call: get_weather" in run(lowest / "thinkroute", "route", ROOT / "examples/one-call.jsonl")
    with (
        Upstream(tokenizer) as upstream,
        redis_server() as redis,
        servers.serve("--upstream", upstream.url, "--redis", redis.url) as server,
    ):
        call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
        upstream.script(f"<think>\nLook\n</think>\n\nWait\n{call}")
        for route, body in BODIES.items():
            for stream in (False, True):
                asked = body | {"model": "m", "stream": stream}
                reply = httpx.post(f"{server.url}/v1/{route}", json=asked, timeout=60)
                assert reply.status_code == 200, reply.text
                assert re.search('(?s)"Look".*"weather"', reply.text) and '"Wait"' in reply.text
                assert ENDINGS[route] in reply.text
        assert [line for line in server.lines() if line["level"] == "error"] == []
