"""Values that hold other values, where closing tags name their keys: `<tags><item>a</item></tags>`."""

from collections.abc import Callable
from typing import TypeAlias

from thinkroute.actors.parser import json_text
from thinkroute.actors.parser.grammars.tags.machine import TagStep, step
from thinkroute.actors.parser.grammars.tags.place import Place, Scope, TagState
from thinkroute.actors.parser.grammars.tags.raw import Output
from thinkroute.actors.parser.grammars.values import typed
from thinkroute.actors.parser.json_text import MAX_DEPTH, dump
from thinkroute.actors.parser.reader import Reading
from thinkroute.actors.parser.tools import ANY, Path, Types

ReadValue: TypeAlias = Callable[[TagStep, Path, Output, str], Reading[tuple[TagStep, bool]]]
"""Reads the value of a step's key, and writes it after a prefix. Gives the next step, and if it wrote."""


def read_element(
    place: Place, path: Path, types: Types, out: Output, prefix: str, read_value: ReadValue
) -> Reading[TagStep | None]:
    """Read the last key's value if it holds others, and what follows it. If it is text, read nothing."""
    reader, outer, key, item = place.reader, place.scope, place.key, place.spec.item
    mark = reader.offset
    declared = place.schema.keys_at(path) | ({item} if "array" in types and types != ANY else set())
    place.scope = Scope(declared, key.name, path)
    token = yield from place.token("after_child")
    if token.kind not in ("key", "misspelt_key"):
        place.scope = outer
        reader.seek(mark)
        return None
    out.write(prefix)
    last = (
        TagStep("broken", token) if len(path) >= MAX_DEPTH else (yield from step("after_child", token, place))
    )
    if last.state == "after_key":
        is_list = token.name == item and "array" in types
        read = _stream if _has_one_shape(place, types, is_list=is_list) else _gather
        last = yield from read(place, last, out, read_value, is_list=is_list)
    place.scope, place.key, place.tag_end = outer, key, reader.offset
    if last.state != "closed":
        return last
    state: TagState = "after_value" if outer.key is None else "after_child"
    return (yield from step(state, (yield from place.token(state)), place))


def _has_one_shape(place: Place, types: Types, *, is_list: bool) -> bool:
    """Whether the schema says how to write the element, whichever children come."""
    scope = place.scope
    if is_list:
        return "object" not in types
    lists = (key for key in scope.declared if "array" in place.schema.types((*scope.path, key)))
    return bool(scope.declared) and all(key == place.spec.item for key in lists)


def _stream(
    place: Place, last: TagStep, out: Output, read_value: ReadValue, *, is_list: bool
) -> Reading[TagStep]:
    scope, count = place.scope, 0
    opener, closer = "[]" if is_list else "{}"
    while last.state == "after_key":
        name, separator = last.token.name, ", " if count else opener
        if name in scope.seen and not is_list:
            place.calls.doubt()  # The schema allows no list here.
        prefix = separator if is_list else f"{separator}{dump(name)}: "
        last, written = yield from read_value(last, (*scope.path, count if is_list else name), out, prefix)
        count += written
    if last.state == "closed":
        out.write(closer if count else opener + closer)
    return last


def _gather(
    place: Place, last: TagStep, out: Output, read_value: ReadValue, *, is_list: bool
) -> Reading[TagStep]:
    """Hold the children. They are an array only if all are items, and a key that repeats makes a list."""
    item, path = place.spec.item, place.scope.path
    children: dict[str, list[str]] = {}
    while last.state == "after_key":
        name, buffer = last.token.name, Output.buffer()
        position = len(children.get(item, ())) if is_list and name == item else name
        last, written = yield from read_value(last, (*path, position), buffer, "")
        if written:
            children.setdefault(name, []).append("".join(buffer.pieces))
    if is_list and len(children) == 1:
        text, closer = "[" + ", ".join(children[item]), "]"
    else:
        members = (
            f"{dump(name)}: {_joined(values, place.schema.types((*path, name, 0)))}"
            for name, values in children.items()
        )
        text, closer = "{" + ", ".join(members), "}"
    out.write(text + closer * (last.state == "closed"))
    return last


def _joined(values: list[str], item_types: Types) -> str:
    """The JSON for all the values that one key had. They were typed as if each were the only one."""
    if len(values) == 1:
        return values[0]
    texts = map(json_text.load, values)
    items = (
        typed(text, item_types) if isinstance(text, str) else value
        for text, value in zip(texts, values, strict=True)
    )
    return f"[{', '.join(items)}]"
