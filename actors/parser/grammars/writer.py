"""What the writers of all call grammars share: the block around the calls.

A writer gives a call's framing as a list of pieces. The same pieces make a whole call for a history, the
beginning of a forced call, and the call's description for constrained decoding, so the three can't disagree.
"""

import json
import string
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from thinkroute.actors.parser.grammars.shapes import Node, series
from thinkroute.schemas import Markers, Tool, dialect
from thinkroute.schemas.constraint import CallFormat, Characters, JsonValue, Many, OneOf, Shape

WrittenSpec = TypeVar("WrittenSpec", bound=dialect.CallSpec)
CallToWrite: TypeAlias = tuple[str, Mapping[str, Any]]
"""A tool's name, and its arguments."""


class Chosen(NamedTuple):
    """A piece that the model chooses, such as an id: what we write there, and what it may write."""

    text: str
    shape: Shape


Pieces: TypeAlias = Sequence[str | Chosen]


def number(value: int) -> Chosen:
    return Chosen(str(value), Characters(string.digits, most=6))


def text_of(pieces: Pieces) -> str:
    return "".join(piece if isinstance(piece, str) else piece.text for piece in pieces)


def shape_of(pieces: Iterable[str | Chosen | Shape]) -> Shape:
    return series(*(piece.shape if isinstance(piece, Chosen) else piece for piece in pieces))


class CallWriter(ABC, Generic[WrittenSpec]):
    """Writes and describes the calls of one grammar."""

    array = False
    """The calls stand in square brackets, with commas between them."""
    separator = ""

    def __init__(self, spec: WrittenSpec) -> None:
        self.spec: WrittenSpec = spec
        self.layout = spec.layout
        self.block = spec.block
        """The block's markers, if the template writes them."""

    @abstractmethod
    def before_name(self, index: int) -> Pieces:
        """The start of the turn's call number `index`."""

    @abstractmethod
    def after_name(self, index: int) -> Pieces:
        """What stands between the name and the arguments."""

    @abstractmethod
    def after_arguments(self) -> Pieces: ...

    def arguments(self, arguments: Mapping[str, Any]) -> str:
        return self.as_json(arguments)

    def describe_arguments(self, parameters: Node) -> Shape:
        return JsonValue(parameters.standalone() | {"type": "object"})

    def name(self, name: str) -> str:
        return name

    def write(self, calls: Sequence[CallToWrite], first: int = 0) -> str:
        """Whole calls, numbered from `first`."""
        texts = [
            text_of([*self._head(name, index), self.arguments(arguments), *self.after_arguments()])
            for index, (name, arguments) in enumerate(calls, first)
        ]
        if self._one_block and texts:
            texts = [self._between.join(texts)]
        opening, closing = self._around(self.block)
        return self._between.join(text_of([*opening, text, *closing]) for text in texts)

    def begin(self, name: str | None) -> str:
        """The start of a turn's first call: up to the name, or up to the arguments if the name is given."""
        head = self.before_name(0) if name is None else self._head(name, 0)
        # A space belongs to the token that follows it, so the model writes that itself.
        return text_of([*self._around(self.block)[0], *head]).rstrip(" ")

    def describe(self, tools: Sequence[Tool], *, required: bool, parallel: bool) -> CallFormat | None:
        """`None` if calls are optional and no marker tells an engine where one begins."""
        if not (required or self.spec.block.open):
            return None
        choice = OneOf(tuple(map(self._describe_tool, tools)))
        call: list[str | Chosen | Shape] = [*self.before_name(0), choice, *self.after_arguments()]
        more = [Many(shape_of([self._between, *call]))] if parallel and self._one_block else []
        opening, closing = self._around(self.block if required else self.spec.block)
        opener, *rest = filter(None, [*opening, *call, *more, *closing])
        assert isinstance(opener, str)
        return CallFormat(
            opener=opener,
            block=shape_of(rest),
            required=required,
            repeats=parallel and not self._one_block,
            separator=self._between,
        )

    def as_json(self, value: Any) -> str:
        separators = (",", ":") if self.layout.compact else None
        return json.dumps(value, ensure_ascii=False, separators=separators, sort_keys=self.layout.sorted_keys)

    def spell(self, value: Any) -> str:
        """A value in JSON or as Python prints it, whichever the model writes."""
        style = self.layout.values
        python = style == "python" or (style == "python_scalars" and not isinstance(value, dict | list))
        return repr(value) if python else self.as_json(value)

    def in_order(self, members: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        return sorted(members.items()) if self.layout.sorted_keys else members.items()

    def _head(self, name: str, index: int) -> Pieces:
        return [*self.before_name(index), self.name(name), *self.after_name(index)]

    def _describe_tool(self, tool: Tool) -> Shape:
        arguments = self.describe_arguments(Node.of(tool))
        return shape_of([self.name(tool.name), *self.after_name(0), arguments])

    @property
    def _one_block(self) -> bool:
        return self.array or self.layout.one_block

    @property
    def _between(self) -> str:
        return ("," if self.array else self.separator) + self.layout.between

    def _around(self, block: Markers) -> tuple[list[str], list[str]]:
        """The pieces before a block's first call, and those after its last."""
        gap = self.layout.gap
        last_gap = gap.rstrip(" ") if self.array or block.close else ""
        return [block.open, "[" * self.array, gap], [last_gap, "]" * self.array, block.close]
