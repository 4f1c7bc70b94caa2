"""The declared tools, and what their JSON Schemas say about keys and types (rules 21, 22 and 25).

Schemas come from clients, so a broken one says nothing. Only a strict tool's must be valid.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from thinkroute.actors.parser.validation import Validator, compile_tools
from thinkroute.schemas import InvalidRequest, InvalidTools, Tool

Tools: TypeAlias = Sequence[Mapping[str, Any] | Tool]
Path: TypeAlias = tuple[str | int, ...]
"""The keys and positions that lead from a call's arguments to a value."""
Types: TypeAlias = frozenset[str]

STRING: Types = frozenset({"string"})
ANY: Types = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
WRAPPERS = ("arguments", "input")
"""Keys that models wrap all the arguments in by mistake."""

_MAX_NESTING = 200  # of schemas within schemas; anything deeper says nothing
_MAX_PREFIX = 256  # elements of an array that can have schemas of their own
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_FREE_TEXT = {"properties": {"input": {"type": "string"}}}
_INDIRECT = frozenset({"$ref", "allOf", "anyOf", "oneOf", "const", "enum", "nullable"})
_ONE_TYPE = {name: frozenset({name}) for name in ANY} | {"number": frozenset({"number", "integer"})}


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


class Declared(NamedTuple):
    """A stream's tools, by their names."""

    schemas: dict[str, object]
    validators: dict[str, Validator]
    """Those of the strict tools."""


def read_tools(tools: Tools) -> Declared:
    """Read `Tool`s, or definitions as any of the three APIs spells them.

    Raises:
        InvalidTools: one can't be read, or is strict and has a schema that can't be compiled.
    """
    schemas: dict[str, object] = {}
    strict: dict[str, Any] = {}
    for name, schema, is_strict in _definitions(tools):
        schemas[name] = schema
        if is_strict and schema is not None:
            strict[name] = schema
    try:
        return Declared(schemas, compile_tools(strict) if strict else {})
    except InvalidRequest as error:
        raise InvalidTools(str(error)) from None


def _definitions(tools: Tools) -> Iterator[tuple[str, object, object]]:
    """Each tool's name, its schema, and whether it is strict."""
    if not isinstance(tools, (list, tuple)):
        raise InvalidTools(f"tools must be a list of tool definitions, not {type(tools).__name__}.")
    for position, entry in enumerate(tools):
        if not isinstance(entry, (dict, Mapping)):
            if not isinstance(entry, Tool):
                raise InvalidTools(f"tools[{position}] must be a dict or a Tool, not {type(entry).__name__}.")
            yield entry.name, entry.parameters, entry.strict
            continue
        kind = entry.get("type", "function")
        tool = entry.get("function") or entry.get("custom") or entry
        name = tool.get("name") if isinstance(tool, (dict, Mapping)) else None
        if kind == "namespace":
            yield from _definitions(entry.get("tools", ()))
        elif isinstance(name, str):
            default = _FREE_TEXT if kind == "custom" else None
            schema = tool.get("parameters") or tool.get("input_schema") or default
            yield name, schema, tool.get("strict") or entry.get("strict")
        elif kind in ("function", "custom"):  # built-in tools such as web_search have no name
            raise InvalidTools(f"tools[{position}] has no name. Give it a string under 'name'.")


class Schema:
    """One tool's parameters. A question visits each subschema once, so cyclic or shared `$ref`s are cheap."""

    __slots__ = ("_last", "_plain", "_root", "keys")

    def __init__(self, root: object) -> None:
        self._root = root
        self._last: tuple[Path | None, Types] = None, ANY
        # Most schemas are a plain list of properties, which needs no search.
        plain = isinstance(root, dict) and _INDIRECT.isdisjoint(root)
        self._plain: dict[str, Any] = _typed(root, "properties", dict) if plain else {}
        self.keys = set(self._plain) if plain else self.keys_of(root)
        """The arguments that the tool declares."""

    @property
    def required(self) -> set[str]:
        return self.required_of(self._root)

    @property
    def known_keys(self) -> set[str]:
        """The keys that the tool declares or requires."""
        return self.keys | self.required

    def keys_at(self, path: Path) -> set[str]:
        """The keys that are declared for the object at a path."""
        if not path:
            return self.keys
        return self.keys_of(*self._nodes_at(path))

    def requires(self, path: Path) -> bool:
        """Whether the value at a path can't be left out."""
        nodes = self._nodes_at(path[:-1])
        return isinstance(path[-1], int) or any(path[-1] in self.required_of(node) for node in nodes)

    def keys_of(self, *nodes: object) -> set[str]:
        return {key for node in self._reach(nodes, choices=True) for key in _typed(node, "properties", dict)}

    def required_of(self, node: object) -> set[str]:
        listed = (
            key for part in self._reach([node], choices=False) for key in _typed(part, "required", list)
        )
        return {key for key in listed if isinstance(key, str)}

    def types_of(self, node: object) -> Types:
        return self._types(node, (), {}, 0) or ANY

    def types(self, path: Path) -> Types:
        """The types admitted at a path. Where the schema is silent, all are."""
        if len(path) == 1:
            node = self._plain.get(path[0])  # type: ignore[arg-type]
            if type(node) is dict and type(name := node.get("type")) is str and _INDIRECT.isdisjoint(node):
                return _ONE_TYPE.get(name, ANY)
        if self._root is None:
            return ANY
        # Far into an array all elements are alike, so the last answer often holds again.
        if path and type(last := path[-1]) is int and last > _MAX_PREFIX:
            path = (*path[:-1], _MAX_PREFIX)
        if path != self._last[0]:
            self._last = path, self._types(self._root, self._unwrapped(path) or path, {}, 0) or ANY
        return self._last[1]

    def _unwrapped(self, path: Path) -> Path:
        """The path without a wrapper that rule 22 will take off."""
        return path[1:] if path and path[0] in WRAPPERS and path[0] not in self.keys else path

    def _nodes_at(self, path: Path) -> list[object]:
        nodes = [self._root]
        for step in self._unwrapped(path):
            nodes = [_child(node, step) for node in self._reach(nodes, choices=True)]
        return nodes

    def _reach(self, nodes: Sequence[object], *, choices: bool) -> Iterator[dict[str, Any]]:
        """These schemas and all that hold together with them. With `choices`, their alternatives too."""
        seen, waiting = set(), list(nodes)
        while waiting:
            node = waiting.pop()
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                waiting += self._conjuncts(node)
                if choices:
                    waiting += _typed(node, "anyOf", list) + _typed(node, "oneOf", list)

    def _types(
        self, node: object, path: Path, known: dict[tuple[int, int], Types | None], depth: int
    ) -> Types | None:
        """The types that `node` admits at a path below it, or `None` if it doesn't say."""
        if not isinstance(node, dict) or depth > _MAX_NESTING:
            return None
        key = (id(node), len(path))
        if key in known:
            return known[key]
        known[key] = None if path else frozenset()  # a cycle adds nothing
        limits = [self._types(other, path, known, depth + 1) for other in self._conjuncts(node)]
        limits += (
            [self._types(_child(node, path[0]), path[1:], known, depth + 1)] if path else _own_types(node)
        )
        for keyword in ("anyOf", "oneOf"):
            choices = [self._types(other, path, known, depth + 1) for other in _typed(node, keyword, list)]
            # A branch silent about a member says nothing; one silent about itself admits all.
            spoken = [choice for choice in choices if choice is not None]
            if spoken and (path or len(spoken) == len(choices)):
                limits.append(frozenset().union(*spoken))
        stated = [limit for limit in limits if limit is not None]
        known[key] = ANY.intersection(*stated) if stated else None
        return known[key]

    def _conjuncts(self, node: dict[str, Any]) -> list[object]:
        """The schemas that hold together with this one."""
        return [resolve(self._root, node), *_typed(node, "allOf", list)]


def resolve(root: object, node: dict[str, Any]) -> object:
    """What a node's `$ref` points to within `root`, or `None`."""
    reference = _typed(node, "$ref", str)
    target = root if reference == "#" or reference.startswith("#/") else None
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            is_index = step.isdecimal() and len(step) < 10 and int(step) < len(target)
            target = target[int(step)] if is_index else None
        else:
            target = target.get(step) if isinstance(target, dict) else None
    return target


def _typed(node: Any, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if its type is wrong: a broken schema must not break a stream."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else kind()


def _child(node: dict[str, Any], step: str | int) -> object:
    if isinstance(step, str):
        return _typed(node, "properties", dict).get(step, node.get("additionalProperties"))
    leading = _typed(node, "prefixItems", list) or _typed(node, "items", list)
    return leading[step] if step < len(leading) else node.get("items")


def _own_types(node: dict[str, Any]) -> Iterator[Types]:
    named = _typed(node, "type", list) or [node.get("type")]
    listed = [node["const"]] if "const" in node else _typed(node, "enum", list)
    for names in ({name for name in ANY if name in named}, set(map(type_of, listed))):
        if names:
            names |= {"integer"} if "number" in names else set()
            yield frozenset(names | {"null"} if node.get("nullable") is True else names)
