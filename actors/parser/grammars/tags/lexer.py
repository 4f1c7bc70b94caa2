"""Turns the markup of a tagged call into tokens. Only this file knows how a tag may be misspelt, or cut.

It decides nothing: a misspelt tag is a token of a kind of its own, which the strict machine never takes.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Literal, TypeAlias

from msgspec import Struct, json

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars.base import MAX_NAME, NAME_CHAR, QUOTES, Framing, curly
from thinkroute.actors.parser.reader import Reader, Reading
from thinkroute.actors.parser.tools import ANY
from thinkroute.schemas import Repair, TagCalls

TokenKind: TypeAlias = Literal[
    "key",  # <parameter=city>
    "misspelt_key",  # <parameter="city">, or city>
    "broken_key",  # <parameter=, and then no key
    "value_open",  # <arg_value>. In most formats it is empty.
    "value_close",  # </parameter>
    "element_close",  # where values nest, the closer of the value that holds this one
    "call_open",  # <tool_call><function=weather>, with a name or without
    "call_close",  # </function>
    "block_close",  # </tool_call>, where that isn't the call's own closer
    "start_tag",  # <parameter id="1">, which is no key, but has the same closer in a file
    "other_close",  # </div>
    "text",
    "stop",
    "cut",
]
OPENS_VALUE = ("key", "misspelt_key", "value_open", "start_tag")

_USUAL_KEY = re.compile(r"[\w.-]+")
_KEY_CHAR = r"[^\n<]"
_BARRED_WORD = re.compile(r"(｜)\w+｜ ?")
_END_TAG = re.compile(r"(.)/(.+)(.)")


class Token(Struct, gc=False):
    kind: TokenKind
    start: int
    """Its mark in the reader."""
    name: str = ""
    """The key or the tool that it names."""
    type: str = ""
    """What a key's tag says of its value: `string`, `json` or nothing."""


class Tags:
    """One format's tags, in all the spellings that the lexer knows. Streams share it."""

    def __init__(self, framing: Framing) -> None:
        spec = framing.spec
        assert isinstance(spec, TagCalls)
        self.spec = spec
        self.call_openers = (*framing.openers, *framing.spellings(spec.call.open))
        self.call_ends = (spec.call.close, *framing.closers)
        self.key_openers = tuple(dict.fromkeys((spec.key.open, curly(spec.key.open))))
        types = {spec.key.close: "", spec.json_key: "json", spec.string_key: "string"}
        self.key_closers = {closer: name for closer, name in types.items() if closer}
        """Each with the type that it gives the value."""
        self.curly_closers = {curly(closer): closer for closer in self.key_closers if '"' in closer}
        self.key_ends = (*self.key_closers, *self.curly_closers)
        self.name_is_tagged = bool(spec.name_end.strip()) and not spec.key.open.startswith(spec.name_end)

        end_tag = None if spec.item else _END_TAG.fullmatch(spec.value.close)
        self.start_tag = end_tag[1] + end_tag[2] if end_tag else ""
        """How an XML element begins that the value's closer would close: `<parameter`."""
        self.bracket = (spec.call.close or spec.block.close)[-1]
        kinds: list[tuple[TokenKind, Collection[str]]] = [
            ("other_close", [spec.value.close[0] + "/"]),
            ("text", framing.stops),
            ("start_tag", [self.start_tag]),
            ("call_open", self.call_openers),
            ("block_close" if spec.call.close else "call_close", framing.closers),
            ("call_close", [spec.call.close]),
            ("value_open", [spec.value.open]),
            ("value_close", [spec.value.close]),
            ("key", self.key_openers),
        ]
        self.kinds = {marker: kind for kind, markers in kinds for marker in markers if marker}
        self.markers = tuple(self.kinds)
        self.spaced = any(marker[0].isspace() for marker in self.markers)
        """One of them begins with whitespace."""
        self.own = tuple(marker for marker, kind in self.kinds.items() if kind != "other_close")
        """Those that mean something in this format."""
        self.name_ends = (spec.name_end, curly(spec.name_end), *self.key_ends, *self.own)


tags_of = lru_cache(maxsize=256)(Tags)


def misspelt_formats(spec: TagCalls) -> list[TagCalls]:
    """A format whose tags have a word between bars, with all those bars doubled, and without that word.

    These are formats of their own, so a call with the right tags can hold the wrong ones as text.
    """
    if not (spec.call.open and (token := _BARRED_WORD.search(spec.key.open))):
        return []
    text = json.encode(spec).decode()
    spellings = (token[0].replace(token[1], token[1] * 2), "")
    return [json.decode(text.replace(token[0], other), type=TagCalls) for other in spellings]


class Lexer:
    __slots__ = ("_calls", "_reader", "_spec", "tags")

    def __init__(self, framing: Framing, reader: Reader, calls: Calls) -> None:
        self.tags = tags_of(framing)
        self._spec, self._reader, self._calls = self.tags.spec, reader, calls

    def token(self, keys: Collection[str] = (), element: str | None = None) -> Reading[Token]:
        """Read whitespace and one token. Text is left unread.

        Args:
            keys: those that the schema has here. Only they can be made out in a misspelt tag.
            element: the key of the value that holds this place, where values nest.
        """
        reader = self._reader
        marker = yield from (reader.after_spaces if self.tags.spaced else reader.skip_to)(*self.tags.markers)
        start = reader.offset
        token: Token | None = None
        if marker is None:
            if reader.stopped:
                return Token("stop", start)
            token = yield from self._key_without_opener(start, keys)
        elif (kind := self.tags.kinds[reader.accept(marker)]) == "key":
            token = yield from self._key(start, marker, keys)
        elif kind == "call_open":
            token = yield from self._call_opener(start, keys)
        elif kind == "start_tag":
            token = yield from self._start_tag(start)
        elif kind == "other_close" or (kind == "value_close" and self._spec.item):
            token = yield from self._named_closer(start, kind, element)
        elif kind != "text":
            return Token(kind, start)
        if token:
            return token
        if reader.cut:
            return Token("cut", start)
        reader.seek(start)
        return Token("text", start)

    def value_opener(self, key: Token) -> Reading[Token]:
        """Read what follows a key: the value's opener, the key's whole tag again, or else nothing."""
        spec, reader = self._spec, self._reader
        start = reader.offset
        markers = (spec.key.open, spec.value.open)
        marker = yield from reader.skip(*markers) if spec.value.open else reader.match(*markers)
        if marker == spec.value.open:
            return Token("value_open", start)
        if marker:
            again = yield from self._key(start, marker, ())
            if again and (again.kind, again.name) == ("key", key.name):
                return again
        if not spec.value.open:
            reader.seek(start)
            return Token("value_open", start)
        if reader.over:
            return Token("cut" if reader.cut else "stop", start)
        reader.seek(start)
        if spec.layout.after_key:
            yield from reader.match(spec.layout.after_key)
        return Token("text", reader.offset)

    # Names

    def name(self, word: str, *, spaced: bool) -> Reading[tuple[str, Repair | None]]:
        """Read the rest of a call's tag, from after its first word. Gives the name, if any, and its slip.

        `spaced` says that whitespace came before the word.
        """
        spec, reader, tools = self._spec, self._reader, self._calls.tools
        if not word:
            return "", None
        if self.tags.name_is_tagged:
            return (yield from self._tagged_name(word))
        if word not in tools and (yield from reader.peek(spec.key.close)):
            # The first key has lost its opener, so the name runs into it: `readpath</arg_key>`.
            names = [name for name in tools if word.startswith(name)]
            names = [name for name in names if word[len(name) :] in self._calls.schema_of(name).keys]
            if len(names) != 1:
                return "", None
            reader.seek(reader.offset - len(word) + len(names[0]))
            return names[0], "misspelt_key"
        # With no tag after the name, "<tool_call> tags" in prose must not become a call at the line's end.
        ends = (spec.key.open, *self.tags.call_ends)
        if word in tools or not spaced:
            ends += (spec.name_end, *self.tags.markers, "{" * (word in tools))
        mark = reader.offset
        if not (yield from reader.after_spaces(*ends)):
            return "", None
        reader.seek(mark)
        return word, None

    def _tagged_name(self, name: str) -> Reading[tuple[str, Repair | None]]:
        spec, reader = self._spec, self._reader
        if end := (yield from reader.match(spec.name_end, curly(spec.name_end))):
            slip: Repair | None = None if end == spec.name_end else "misspelt_marker"
            if not spec.index_end:
                return name, slip
            if (yield from reader.repeats(end)):
                slip = "doubled_marker"
            ends = (spec.index_end, curly(spec.index_end))
            yield from reader.word(NAME_CHAR, MAX_NAME, *ends, *self.tags.own)
            if end := (yield from reader.match(*ends)):
                return name, slip if end == spec.index_end else "misspelt_marker"
        elif not reader.over and not (yield from reader.match(spec.index_end)):
            yield from reader.spell([spec.name_end])
        # The tag isn't closed, so what follows must show that the name has ended.
        ended = yield from reader.skip_to("{", spec.key.open, *self.tags.call_ends)
        return name.removesuffix(spec.name_end[-1]) if ended else "", "missing_marker"

    def call_without_opener(self) -> Reading[Token | None]:
        """Read a call's tag that begins with a declared tool's name, or else nothing."""
        reader = self._reader
        start = reader.offset
        word = yield from reader.spell(self._calls.tools)
        if word in self._calls.tools and (yield from self.name(word, spaced=False))[0]:
            return Token("call_open", start, word)
        reader.seek(start)
        return None

    def _call_opener(self, start: int, keys: Collection[str]) -> Reading[Token | None]:
        """Read a call's tag from after its first marker."""
        reader, tools = self._reader, self._calls.tools
        after_marker = mark = reader.offset
        for _ in range(3):  # the block's opener and the call's, and one of them again
            if not (yield from reader.skip(*self.tags.call_openers)):
                break
            mark = reader.offset
        spaced = reader.offset > mark
        word = yield from reader.word(NAME_CHAR, MAX_NAME, *self.tags.name_ends)
        # A call's opener in the place of a key's: `<tool_call>city</arg_key>`.
        if (
            word in keys
            and word not in tools
            and (close := (yield from reader.match(*self.tags.key_closers)))
        ):
            return (yield from self._rest_of_key(Token("misspelt_key", start, word), close))
        name, _ = yield from self.name(word, spaced=spaced)
        if reader.cut:
            return None
        if not name:
            reader.seek(after_marker)
        return Token("call_open", start, name)

    # Keys

    def _key(self, start: int, opener: str, keys: Collection[str]) -> Reading[Token | None]:
        """Read a key's tag from after its opener."""
        spec, reader, tags = self._spec, self._reader, self.tags
        misspelt = (yield from reader.repeats(opener)) or opener != spec.key.open
        mark = reader.offset
        name = (yield from reader.word(_KEY_CHAR, MAX_NAME, *tags.key_ends, spec.type_end, *tags.own)).strip()
        close = yield from reader.match(*tags.key_ends)
        if name not in keys and name.strip(QUOTES) in keys:
            name, misspelt = name.strip(QUOTES), True
        # In `<parameter=textif a > b`, the bracket is the value's, and the key has lost its own.
        if close and name and (name in keys or _USUAL_KEY.fullmatch(name) or not name.startswith((*keys,))):
            token = Token("misspelt_key" if misspelt or close in tags.curly_closers else "key", start, name)
            return (yield from self._rest_of_key(token, close))
        if reader.cut:
            return None
        reader.seek(mark)
        if key := (yield from self._key_without_closer(start, name, keys)):
            return key
        if tags.start_tag and opener.startswith(tags.start_tag):
            reader.seek(start + len(tags.start_tag))
            if tag := (yield from self._start_tag(start)):
                return tag
        reader.seek(start + len(opener))
        return Token("broken_key", start)

    def _key_without_closer(self, start: int, text: str, keys: Collection[str]) -> Reading[Token | None]:
        """Read the declared key that `text` begins with. Its closing bracket is missing, or typed as `=`."""
        spec, reader = self._spec, self._reader
        readings = [key for key in keys if key and text.startswith(key)]
        # Where a value starts on a new line or in a tag of its own, it can't have run into the key.
        if spec.padded or spec.value.open:
            readings = [key for key in readings if text[len(key) :][:1] in ("", "=", spec.key.close[0])]
        if len(readings) != 1:
            return None
        yield from reader.skip()
        yield from reader.spell(readings)
        misspelt = {end[:-1] + sign: end for end in self.tags.key_closers for sign in ("", "=")}
        found = yield from reader.match("=", spec.key.close[-1] * (len(spec.key.close) > 1), *misspelt)
        # A lone `=` where `">` belongs may be a typo for it, or the value's first character. And after
        # `name="city"` and a space, another attribute may follow. We can't tell, so this is no key.
        is_short = found and len(found) <= len('"=') and len(spec.key.close) > 1 and not spec.value.open
        if is_short and (spec.string_key or found == "=" or (yield from reader.next_char()) == " "):
            return None
        token = Token("misspelt_key", start, readings[0])
        return (yield from self._rest_of_key(token, misspelt.get(found or "=", "")))

    def _key_without_opener(self, start: int, keys: Collection[str]) -> Reading[Token | None]:
        reader = self._reader
        if (name := (yield from reader.spell(keys))) not in keys:
            return None
        close = yield from reader.match(*self.tags.key_closers)
        return (yield from self._rest_of_key(Token("misspelt_key", start, name), close)) if close else None

    def _rest_of_key(self, token: Token, close: str) -> Reading[Token]:
        """Read a key's tag from after `close`, and give the token its type."""
        spec, reader, tags = self._spec, self._reader, self.tags
        token.type = tags.key_closers.get(tags.curly_closers.get(close, close), "")
        # A second `>` or `">` may be the start of the value, unless a newline or a tag begins that.
        misspelt = False
        if close and (len(close) > len('">') or spec.padded or spec.value.open):
            misspelt = yield from reader.repeats(close)
        if spec.type_end:
            name = yield from reader.spell(ANY)
            token.type = name if name in ("", "string") else "json"
            end = yield from reader.match(spec.type_end, curly(spec.type_end))
            misspelt |= (yield from reader.repeats(end)) if end == spec.type_end else not reader.over
        if misspelt:
            token.kind = "misspelt_key"
        return token

    # Other tags

    def _start_tag(self, start: int) -> Reading[Token | None]:
        """Read an XML start tag from after its name. One that closes itself is only text."""
        reader, bracket = self._reader, self._spec.value.close[-1]
        rest = yield from reader.word("[^<]", MAX_NAME, bracket, *self.tags.own)
        if rest[:1].strip() in ("", "=") and not rest.endswith("/") and (yield from reader.match(bracket)):
            return Token("start_tag", start)
        return None

    def _named_closer(self, start: int, kind: TokenKind, element: str | None) -> Reading[Token | None]:
        """Read the name in a closing tag, and its bracket."""
        reader, close = self._reader, self._spec.key.close if kind == "value_close" else self.tags.bracket
        name = yield from reader.word(_KEY_CHAR if kind == "value_close" else NAME_CHAR, MAX_NAME, close)
        if not (name and (yield from reader.match(close))):
            return None
        return Token("element_close" if kind == "value_close" and name == element else kind, start, name)
