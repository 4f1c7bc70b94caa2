"""From a body's JSON to typed values, with errors that name the field at fault."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import msgspec

from thinkroute.schemas import InvalidRequest
from thinkroute.schemas.wire.common import Json, Typed

T = TypeVar("T")

REQUIRED = "this field is required"


class Unreadable(Exception):
    """The value at `path` can't be read or honoured.

    A reader catches this where a note to the model can stand in for the value. Otherwise `refusing` turns
    it into the `InvalidRequest` that the client gets.
    """

    def __init__(self, path: str, problem: str) -> None:
        self._path, self._problem = path, problem

    def explain(self) -> tuple[str, str]:
        """The path of the field at fault, and what is wrong with it."""
        return self._path, self._problem


class _WrongType(Unreadable):
    """Finding the field at fault is slow, so that waits until a client is to be told."""

    def __init__(self, path: str, value: object, expected: object) -> None:
        self._path, self._value, self._expected = path, value, expected

    def explain(self) -> tuple[str, str]:
        return _find_fault(self._value, self._expected, self._path)


@contextmanager
def refusing() -> Iterator[None]:
    """Raise `InvalidRequest` for whatever is unreadable inside the block."""
    try:
        yield
    except Unreadable as error:
        path, problem = error.explain()
        path = path.lstrip(".")
        raise InvalidRequest(f"{path}: {problem}.", param=path) from None


def typed(value: object, struct: type[T], path: str = "") -> T:
    """`value`, which stands at `path` in the body, as a `struct`."""
    try:
        return msgspec.convert(value, struct)
    except msgspec.ValidationError:
        raise _WrongType(path, value, struct) from None


def type_of(entry: Any, path: str, default: str | None = None) -> str:
    """The `type` field of a list's entry."""
    if isinstance(entry, dict):
        kind = entry.get("type")
        if isinstance(kind := default if kind is None else kind, str):
            return kind
    raise _WrongType(path, entry, Typed)


def each(entries: Sequence[Json], path: str, default: str | None = None) -> Iterator[tuple[str, Json, str]]:
    """The type, value and path of each entry of a list."""
    for index, entry in enumerate(entries):
        at = f"{path}[{index}]"
        yield type_of(entry, at, default), entry, at


def unsupported(path: str, kind: str, why: str) -> Unreadable:
    return Unreadable(path, f"{kind[:80]!r} is not supported: {why}")


def refuse_fields(body: object, *names: str) -> None:
    """Refuse the first of these fields that asks for anything."""
    for name in names:
        if getattr(body, name):
            raise Unreadable(name, "this server doesn't support this field. Leave it out")


def json_text(value: object) -> str:
    """JSON spaced as models and their templates write it."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _find_fault(value: Any, expected: Any, path: str) -> tuple[str, str]:
    """Go down from a value that doesn't fit its type to the innermost field or entry that doesn't."""
    for choice in get_args(expected) if get_origin(expected) in (Union, UnionType) else (expected,):
        if isinstance(value, dict) and isinstance(choice, type) and issubclass(choice, msgspec.Struct):
            for field in msgspec.structs.fields(choice):
                if field.required and field.name not in value:
                    return f"{path}.{field.name}", REQUIRED
                if field.name in value and _problem(value[field.name], field.type):
                    return _find_fault(value[field.name], field.type, f"{path}.{field.name}")
        elif isinstance(value, list) and get_origin(choice) is list:
            index = _first_misfit(value, choice)
            return _find_fault(value[index], get_args(choice)[0], f"{path}[{index}]")
    return path, _problem(value, expected)[:200]


def _first_misfit(entries: list[Any], expected: Any) -> int:
    """A list may be long, so this converts a few of its prefixes and not each entry."""
    return bisect_left(
        range(len(entries)), True, key=lambda last: bool(_problem(entries[: last + 1], expected))
    )


def _problem(value: object, expected: Any) -> str:
    try:
        msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        return str(error)
    return ""
