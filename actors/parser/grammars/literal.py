"""Calls written like a function call: `f(city='Oslo', days=3)`. Their reader and their writer.

Values type themselves here, and the schema only overrules a type that it doesn't admit (rule 21).
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from thinkroute.actors.parser.grammars.base import RawGrammar
from thinkroute.actors.parser.grammars.notation import AFTER_VALUE, Notation, scalar
from thinkroute.actors.parser.grammars.shapes import Node, repeated, series
from thinkroute.actors.parser.grammars.values import admitted, typed
from thinkroute.actors.parser.grammars.writer import CallWriter, Pieces
from thinkroute.actors.parser.json_text import RAW, dump, escape, load
from thinkroute.actors.parser.outline import QUOTING, Sign
from thinkroute.actors.parser.reader import Reader, Reading, Sink, discard
from thinkroute.actors.parser.tools import ANY, STRING, Path
from thinkroute.schemas import LiteralCalls, Markers
from thinkroute.schemas.constraint import Exact, OneOf, Raw, Shape
from thinkroute.schemas.dialect import NO_MARKERS

_BRACKETS = {"(": ")", "{": "}"}
_BEFORE_STRING = (":", ",", "[")
_BARE_WORD = re.compile(r"""[^\n"'([{=]+""")
_MAX_WATCHED = 64  # keys that an unclosed string is searched for, and characters in each


class LiteralGrammar(RawGrammar[LiteralCalls]):
    @staticmethod
    def around_call(spec: LiteralCalls, *, repairs: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return (spec.lead,) * bool(spec.lead), (",",)

    def call(self) -> Reading[bool]:
        spec, reader, calls = self.spec, self.reader, self.calls
        brackets = _BRACKETS | {spec.arguments.open: spec.arguments.close}
        if spec.lead and not self.saw_final_opener and not self.headless:
            yield from reader.match(spec.lead[:-1], spec.lead[-1])  # half of it may be there
        name = yield from self.name("[", *brackets, *self.stops)
        opener = (yield from reader.match(*brackets)) if name else None
        if opener != spec.arguments.open:
            self.slip("sibling_form")
        if not opener or not self.start(name):
            return False
        doubled = (
            opener == "{"
            and calls.repairs
            and (yield from reader.match(opener))
            and calls.repair("doubled_braces")
        )
        # With a sibling's brackets the model may use the sibling's sign too.
        assign = (spec.assign,) if opener == spec.arguments.open else (spec.assign, ":", "=")
        calls.write("{")
        arguments = _Arguments(self)
        closed = yield from arguments.members(calls.write, (), brackets[opener], assign, True)
        if (
            closed
            and not arguments.ends_in_example
            and not (arguments.has_text and (yield from self.was_cut_short()))
        ):
            self.close()
            if doubled and (yield from reader.skip("}")):
                reader.settle()
            return True
        # Braces also enclose values, so their count says nothing about where the call ends.
        pair = NO_MARKERS if opener == "{" else Markers(opener, brackets[opener])
        if spec.delimiter:
            yield from self.abandon_raw(pair, may_go_on=arguments.ends_in_example)
        else:
            yield from self.abandon(pair)
        return True

    def signs(self) -> Reading[list[tuple[int, Sign]]]:
        """List the delimiters and the calls' markers in the rest of the turn."""
        reader, framing, delimiter = self.reader, self.framing, self.spec.delimiter
        calls = (*framing.openers, *framing.head)
        # The lead `call:` may also be the end of a key, as in `recall:`.
        openings = (*_openings(delimiter), *(lead + delimiter for lead in framing.head))
        run = reader.lexicon.run((delimiter, *openings, *calls, *framing.closers))
        signs: list[tuple[int, Sign]] = []
        while marker := (yield from reader.find(run, discard)):
            start = reader.offset
            reader.accept(marker)
            if not marker.endswith(delimiter):
                quoted = marker not in calls and (yield from reader.skip_to(*QUOTING))
                signs.append((start, "call" if marker in calls else "quoted" if quoted else "other"))
            elif (yield from _value_ends(reader, framing.stops)):
                signs.append((start, "either" if marker in openings else "close"))
            elif marker in openings:
                signs.append((start, "open"))
        return signs

    def _call_follows(self) -> Reading[bool]:
        return not self.spec.lead or bool((yield from self.reader.peek(self.spec.lead)))


class _Arguments(Notation):
    """The notation, with what the tool's schema adds to it: types (rule 21) and repairs (rule 22)."""

    def __init__(self, grammar: LiteralGrammar) -> None:
        super().__init__(grammar.reader, grammar.framing.stops, grammar.spec.delimiter)
        self._grammar, self._spec, self._closers = grammar, grammar.spec, grammar.framing.closers
        self._calls, self._schema = grammar.calls, grammar.calls.schema
        self.has_text = False
        """There is a raw string, which could be a file."""
        self.ends_in_example = False
        """A raw string ended inside another that it shows, so it may not have ended at all."""
        self._seen: set[object] = set()
        self._after_brackets = False  # the last argument was an array or an object
        self._no_delimiter_before = 0  # a mark, which keeps the search for a closing delimiter linear

    def member(self, write: Sink, key: str, path: Path) -> Reading[bool | None]:
        reader, schema = self.reader, self._schema
        if len(path) == 1:
            if self._calls.guessing and path[0] not in schema.known_keys:
                return False
            if self.has_text and path[0] in self._seen:
                self._calls.doubt()  # One of the two may be the text of a string.
            self._seen.add(path[0])
        self.value_start = reader.offset
        first = yield from reader.skip_to("{", "[", "(", *self.quotes)
        if first in self.quotes and "string" not in schema.types(path):
            pieces: list[str] = []
            closed = yield from self.value(pieces.append, path)
            if closed and "".join(pieces) == '""' and not schema.requires(path):
                return None
            write(key + "".join(pieces))
        elif first in ("{", "[", "(") and not self.delimiter and schema.types(path) == STRING:
            mark = reader.offset
            closed = yield from Notation(reader, self.stops).value(discard, path)
            write(key + (dump(reader.since(mark)) if closed else self.broken(reader.since(mark))))
        else:
            write(key)
            closed = yield from self.value(write, path)
        self._after_brackets = first in ("{", "[", "(")
        return closed

    def may_be_set(self, path: Path) -> bool:
        return "array" in self._schema.types(path)

    def without_comma(self, path: Path) -> Reading[bool | None]:
        reader = self.reader
        if path or reader.over:
            return False
        # After brackets, the one that is missing may be theirs, and they may have taken in later arguments.
        if (yield from reader.peek(*self._closers)):
            return not self._after_brackets and self._calls.repair("unclosed_call")
        mark = reader.offset
        keys = [key + self._spec.assign for key in self._schema.keys - self._seen]
        found = (yield from reader.spell(keys)) in keys
        reader.seek(mark)
        return None if found and self._calls.repair("missing_comma") else False

    def string(self, write: Sink, quote: str, path: Path) -> Reading[bool]:
        if self.delimiter and quote != self.delimiter:
            self._calls.repair("sibling_form")
        types = self._schema.types(path)
        if "string" in types:
            return (yield from super().string(write, quote, path))
        pieces: list[str] = []
        closed = yield from super().string(pieces.append, quote, path)
        text = load("".join(pieces))
        write(typed(text, types) if closed and isinstance(text, str) else "".join(pieces))
        return closed

    def word(self, write: Sink, path: Path) -> Reading[bool]:
        reader, types = self.reader, self._schema.types(path)
        space = reader.since(self.value_start)
        word, marker = yield from self.read_word()
        text = word.strip()
        ends = marker in AFTER_VALUE or marker in self._closers
        if ends and (value := scalar(text)):
            # A null means that there is no value, so it never becomes the word "null".
            write(value if value == "null" else admitted(text, types) or value)
            return True
        if self.delimiter and text:
            rest, closed = yield from self._up_to_closing_delimiter()
            if closed:
                self._calls.repair("unquoted_string")  # It lacks only its opening delimiter.
                write(dump(space + word + rest))
                return True
            word, ends = word + rest, ends and not reader.cut
        if ends and "string" in types and types != ANY and _BARE_WORD.fullmatch(text):
            self._calls.repair("unquoted_string")
            write(dump(text))
            return True
        write(self.broken(word))
        return False

    def stray_backslash(self) -> None:
        self._calls.stray_backslash()

    def string_body(self, write: Sink, quote: str, path: Path) -> Reading[bool]:
        return self._raw(write, path) if quote == self.delimiter else super().string_body(write, quote, path)

    def _raw(self, write: Sink, path: Path) -> Reading[bool]:
        """Rule 20: a raw string ends at a delimiter that the end of a value follows."""
        reader, calls, delimiter, spec = self.reader, self._calls, self.delimiter, self._spec
        self.has_text = True
        openings = _openings(delimiter)
        # Rule 22: where an argument would end if its closing delimiter were missing, and the key there.
        endings: dict[str, str | None] = {}
        if len(path) == 1 and calls.repairs:
            keys = sorted(key for key in self._schema.keys if len(key) <= _MAX_WATCHED)[:_MAX_WATCHED]
            endings |= {f",{key}{spec.assign}": key for key in keys}
            endings |= {spec.arguments.close + closer: None for closer in self._closers}
        run = reader.lexicon.run((delimiter, *openings, *endings, *self._grammar.framing.openers), RAW)
        depth = 0  # the strings that seem to have begun inside this one
        shows_markup = False  # so only its own delimiter can end it
        while marker := (yield from reader.find(run, write)):
            start = reader.offset
            end = start + len(reader.accept(marker))
            if marker in endings:
                is_text = shows_markup or endings[marker] in self._seen
                if not (is_text or (yield from self._grammar.value_goes_on(start))):
                    calls.repair("unclosed_value")
                    reader.seek(start)
                    return True
                end = start + 1  # A string may begin at the marker's last character.
            elif not marker.endswith(delimiter) or not (yield from _value_ends(reader, self.stops)):
                depth += marker in openings
                shows_markup = True
            elif depth and (yield from self._grammar.value_goes_on(end)):
                depth -= 1
            else:
                write(escape(marker.removesuffix(delimiter)))
                self.ends_in_example |= depth > 0
                return True
            reader.seek(end)
            write(escape(reader.since(start)))
        return False

    def _up_to_closing_delimiter(self) -> Reading[tuple[str, bool]]:
        """Read up to the next delimiter if it closes a string, and up to the end on a cut. Else read nothing.

        Gives the text, and whether it was closed.
        """
        reader = self.reader
        mark = reader.offset
        if mark < self._no_delimiter_before:
            return "", False
        found = yield from reader.find(reader.lexicon.run((self.delimiter, *self.stops)), discard)
        text, end = reader.since(mark), reader.offset
        if found == self.delimiter and not text.endswith(self._spec.assign):
            reader.accept(found)
            if (yield from _value_ends(reader, self.stops)):
                return text, True
        if reader.cut:
            return text, False
        self._no_delimiter_before = end
        reader.seek(mark)
        return "", False


@lru_cache(maxsize=256)
def _openings(delimiter: str) -> tuple[str, ...]:
    """The delimiter, in the places where it can begin a string."""
    return tuple(before + delimiter for before in _BEFORE_STRING)


def _value_ends(reader: Reader, stops: tuple[str, ...]) -> Reading[bool]:
    return bool((yield from reader.skip_to(*AFTER_VALUE, ":", *stops))) or reader.over


class LiteralWriter(CallWriter[LiteralCalls]):
    def __init__(self, spec: LiteralCalls) -> None:
        super().__init__(spec)
        self.array = spec.array
        self._comma = "," if spec.layout.compact else ", "

    def before_name(self, index: int) -> Pieces:
        return [self.spec.lead]

    def after_name(self, index: int) -> Pieces:
        return [self.spec.arguments.open]

    def after_arguments(self) -> Pieces:
        return [self.spec.arguments.close]

    def arguments(self, arguments: Mapping[str, Any]) -> str:
        return self._write_members(arguments, self.spec.assign)

    def _write_members(self, members: Mapping[str, Any], assign: str) -> str:
        return self._comma.join(
            key + assign + self._write_value(value) for key, value in self.in_order(members)
        )

    def _write_value(self, value: Any) -> str:
        if delimiter := self.spec.delimiter:
            if isinstance(value, str):
                return delimiter + value + delimiter
            if isinstance(value, dict):
                return "{" + self._write_members(value, ":") + "}"
            if isinstance(value, list):
                return "[" + self._comma.join(map(self._write_value, value)) + "]"
        return self.spell(value)

    def describe_arguments(self, parameters: Node) -> Shape:
        return self._describe_members(parameters, self.spec.assign)

    def _describe_members(self, node: Node, assign: str) -> Shape:
        def member(key: str | Shape, value: Node) -> Shape:
            return series(key, assign, self._describe_value(value))

        return node.members(member, self._comma, sort=self.layout.sorted_keys)

    def _describe_value(self, node: Node) -> Shape:
        """The model's own spelling where the schema is plain enough. Otherwise JSON, which we read too."""
        delimiter, types = self.spec.delimiter, node.types
        literal = node.literal(python=self.layout.values != "json")
        if node.choices:
            spelt = tuple(Exact(self._write_value(choice)) for choice in node.choices)
            return OneOf(spelt if delimiter else (*spelt, literal))
        if not delimiter:
            return literal
        if "string" in types:
            raw = series(delimiter, Raw(delimiter))
            return raw if len(types) == 1 else OneOf((raw, literal))
        if types == {"object"} and node.properties:
            return series("{", self._describe_members(node, ":"), "}")
        if types == {"array"} and (element := node.items):
            return series("[", repeated(self._describe_value(element), self._comma), "]")
        return literal
