"""Lists the public names, arguments and flags of the installed thinkroute.

To pin a release, run `python -m tests.release.surface > tests/release/surfaces/COMMIT.json` on it, and add
its routes to that file under "routes".
"""

import importlib
import inspect
import json
import pkgutil
import typing

import msgspec
import typer

import thinkroute
from thinkroute.router.cli import app

# docs/architecture.md marks these as provisional, so only their names are held.
PROVISIONAL = {
    *("Dialect", "HeadedCalls", "JsonCalls", "LiteralCalls", "Markers", "Messages", "TagCalls"),
    *("Store", "State", "Write", "Written", "Engine", "Job"),
}
PROTOCOLS = {"__aenter__", "__aexit__", "__enter__", "__exit__", "__aiter__", "__anext__", "__iter__"}


def parameters(function):
    """Each parameter as its name, its kind and its default, which is None if it must be given."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception that takes whatever `Exception` takes
        return []
    return [
        [one.name, one.kind.name, None if one.default is one.empty else default(one.default)]
        for one in found
        if one.name != "self"
    ]


def default(value):
    return repr(value) if isinstance(value, str | int | float | tuple | None) else "an object"


def describe(value):
    if inspect.isroutine(value):
        return {"async": inspect.iscoroutinefunction(value), "parameters": parameters(value)}
    if typing.get_origin(value) is typing.Literal:
        return {"choices": list(typing.get_args(value))}
    kind = value if inspect.isclass(value) else type(value)
    if not kind.__module__.startswith("thinkroute"):
        return {}
    names = [name for name in dir(kind) if not name.startswith("_") or name in PROTOCOLS]
    members = {name: getattr(value, name) for name in names}
    described = {
        "members": {name: describe(one) if inspect.isroutine(one) else {} for name, one in members.items()}
    }
    if kind is value:
        described["parameters"] = parameters(kind)
        if issubclass(kind, Exception):
            described["bases"] = [base.__name__ for base in kind.__mro__]
        if issubclass(kind, msgspec.Struct):
            described["tag"] = kind.__struct_config__.tag
    return described


def names():
    modules = [found.name for top in ("schemas", "actors", "router") for found in submodules(top)]
    exported = {}
    for path in ["thinkroute.schemas", "thinkroute.actors", "thinkroute.router", *modules]:
        module = importlib.import_module(path)
        for name in getattr(module, "__all__", ()):
            exported[f"{path}:{name}"] = {} if name in PROVISIONAL else describe(getattr(module, name))
    return exported


def submodules(top):
    package = importlib.import_module(f"{thinkroute.__name__}.{top}")
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [one for one in found if one.ispkg or one.name.endswith("stores.redis")]


def flags():
    root = typer.main.get_command(app)
    return {
        f"{name} {flag}".strip(): {"required": param.required, "variable": param.envvar}
        for name, command in {"": root, **root.commands}.items()
        for param in command.params
        for flag in (*param.opts, *param.secondary_opts)
    }


if __name__ == "__main__":
    print(json.dumps({"names": names(), "flags": flags()}))
