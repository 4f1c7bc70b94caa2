"""Writes tagged calls, and describes them to constrained decoding."""

from collections.abc import Iterable, Mapping
from typing import Any

from thinkroute.actors.parser.grammars.shapes import Node, series
from thinkroute.actors.parser.grammars.writer import CallWriter, Pieces, number, text_of
from thinkroute.actors.parser.tools import type_of
from thinkroute.schemas import TagCalls
from thinkroute.schemas.constraint import Exact, Many, Maybe, OneOf, Raw, Shape


class TagWriter(CallWriter[TagCalls]):
    def before_name(self, index: int) -> Pieces:
        return [self.spec.call.open]

    def after_name(self, index: int) -> Pieces:
        spec = self.spec
        counter: Pieces = [number(index + 1), spec.index_end] if spec.index_end else []
        return [spec.name_end, *counter, self.layout.after_name]

    def after_arguments(self) -> Pieces:
        return [self.spec.call.close]

    def arguments(self, arguments: Mapping[str, Any]) -> str:
        return self._write_members(self.in_order(arguments)) or self.layout.no_arguments

    def _write_members(self, members: Iterable[tuple[str, Any]]) -> str:
        return "".join(
            text_of(
                [
                    *self._before_value(key, _json_type(value)),
                    self._write_value(value),
                    *self._after_value(key),
                ]
            )
            for key, value in members
        )

    def _write_value(self, value: Any) -> str:
        spec = self.spec
        if isinstance(value, str) and not self._all_json:
            enclose = not {spec.key.open[0], "&", "\n"}.isdisjoint(value)
            return spec.verbatim.open + value + spec.verbatim.close if enclose else value
        if spec.item and isinstance(value, dict):
            return self._write_members(self.in_order(value))
        if spec.item and isinstance(value, list):
            return self._write_members((spec.item, element) for element in value)
        return self.spell(value)

    @property
    def _all_json(self) -> bool:
        """Every value is JSON, strings too."""
        return self.spec.json_key == self.spec.key.close and not self.spec.string_key

    def _before_value(self, key: str, kind: str) -> list[str]:
        spec = self.spec
        close = (spec.string_key if kind == "string" else spec.json_key) or spec.key.close
        typed = [kind, spec.type_end] if spec.type_end else []
        return [spec.key.open, key, close, *typed, self.layout.after_key, spec.value.open, "\n" * spec.padded]

    def _after_value(self, key: str) -> list[str]:
        spec = self.spec
        named = key + spec.key.close if spec.item else ""
        return ["\n" * spec.padded, spec.value.close, named, self.layout.after_value]

    def describe_arguments(self, parameters: Node) -> Shape:
        members = parameters.members(self._describe_member, "", sort=self.layout.sorted_keys)
        return (
            series(members, Maybe(Exact(self.layout.no_arguments))) if self.layout.no_arguments else members
        )

    def _describe_member(self, key: str | Shape, node: Node) -> Shape:
        spec = self.spec
        if not isinstance(key, str) and spec.item:
            # A closer repeats its key, which no shape can say. So an undeclared key holds only text.
            return series(spec.key.open, key, spec.key.close, Raw(spec.value.close), key, spec.key.close)
        # The tag can differ with the value's type, so each way of writing it is an option.
        kinds = sorted({"number" if kind == "integer" else kind for kind in node.types})
        tags = {tuple(self._before_value("", kind)[2:]): kind for kind in kinds}
        name = key if isinstance(key, str) else ""
        options = (
            series(
                *tag,
                self._describe_value(
                    name, node, raw=kind == "string" or (len(tags) == 1 and "string" in kinds)
                ),
            )
            for tag, kind in tags.items()
        )
        return series(spec.key.open, key, OneOf(tuple(options)))

    def _describe_value(self, key: str, node: Node, *, raw: bool) -> Shape:
        """A value and its closer."""
        spec, types = self.spec, node.types
        after = self._after_value(key)
        _, closer, named, gap = after
        value: Shape
        if node.choices:
            value = OneOf(tuple(series(self._write_value(choice)) for choice in node.choices))
        elif spec.item and types == {"object"} and node.properties:
            value = node.members(self._describe_member, "", sort=self.layout.sorted_keys)
        elif spec.item and types == {"array"} and (element := node.items):
            value = Many(self._describe_member(spec.item, element))
        elif (raw and not self._all_json) or not node.strict or (spec.item and types & {"array", "object"}):
            return series(Raw(closer + named), gap)
        else:
            value = node.literal(python=self.layout.values != "json")
        return series(value, *after)


def _json_type(value: object) -> str:
    return type_of(value).replace("integer", "number")
