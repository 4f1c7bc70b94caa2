"""The shape of the source: one front door, imports that run one way, and one meaning for a name."""

import ast
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

import thinkroute
from tests.support.commands import ROOT, run

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for folder in ("schemas", "actors", "router")
    for path in (ROOT / folder).rglob("*.py")
}


def imports(module):
    """Our modules that this one imports anywhere, also inside a function or only for its types."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("thinkroute"):
            source = node.module.removeprefix("thinkroute.")
            yield from (
                inner if (inner := f"{source}.{one.name}") in MODULES else source for one in node.names
            )


def test_the_front_door_loads_no_model_library_and_none_of_the_servers():
    loaded = run(sys.executable, "-c", "import sys; from thinkroute import *; print(*sys.modules)").split()
    heavy = {"torch", "transformers", "aiohttp", "starlette", "uvicorn", "prometheus_client", "redis"}
    assert "thinkroute.router.router" in loaded
    assert heavy.isdisjoint(loaded)


def test_every_public_class_and_function_has_a_docstring():
    named = {name: getattr(thinkroute, name) for name in thinkroute.__all__}
    assert [name for name, value in named.items() if not value.__doc__] == []


def test_no_module_imports_itself_through_others():
    TopologicalSorter({module: set(imports(module)) for module in MODULES}).prepare()


def test_imports_run_one_way_between_the_packages():
    order = [
        "schemas",
        *(f"actors.{name}" for name in ("dialects", "parser", "templates", "detection", "policies")),
        *(f"router.{name}" for name in ("stores", "prompts", "recordings", "models", "engines", "adapters")),
        *(f"router.{name}" for name in ("plugins", "inspector", "server", "check", "cli")),
    ]

    def rank(module):
        return next((n for n, package in enumerate(order) if f"{module}.".startswith(f"{package}.")), None)

    pairs = [(module, other) for module in MODULES for other in imports(module)]
    ranked = [(module, other) for module, other in pairs if None not in (rank(module), rank(other))]
    assert len(ranked) > 500
    assert [(module, other) for module, other in ranked if rank(other) > rank(module)] == []
    assert [pair for pair in pairs if pair[0].startswith("actors") and pair[1].startswith("router")] == []


def test_no_two_classes_share_a_name():
    """The wire types are exempt: they have each API's own names, and are used as `wire.Message`."""
    homes = defaultdict(set)
    for module, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not module.startswith("schemas.wire"):
                homes[node.name.lstrip("_")].add(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
