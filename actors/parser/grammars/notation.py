"""Translates values in a notation like Python's into JSON text, as they arrive.

This is the notation alone. The literal grammar adds the schema and the repairs to it.
"""

import ast
import math
import re
from contextlib import suppress

from thinkroute.actors.parser.grammars.json_scan import HEX_DIGIT
from thinkroute.actors.parser.json_text import CONTROLS, MAX_DEPTH, MAX_DIGITS, RAW, dump, escape, load
from thinkroute.actors.parser.lexicon import Spelling
from thinkroute.actors.parser.reader import Reader, Reading, Sink, discard
from thinkroute.actors.parser.tools import Path

_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(
    r"[+-]?(?:0[xX][0-9a-fA-F_]{1,99}|0[oO][0-7_]{1,99}|0[bB][01_]{1,99}|[0-9_.]{1,99}(?:[eE][+-]?[0-9]{1,9})?)"
)
_QUOTES = ('"', "'", '"""', "'''")
_PREFIXED = tuple(prefix + quote for prefix in "fr" for quote in _QUOTES)
_LISTS = {"[": "]", "(": ")"}
AFTER_VALUE = (",", "}", "]", ")")
_MAX_KEY = 1024
_KEY_CHAR = r"""[^\n"'([{]"""

# Each escape of one letter, as JSON spells it. JSON's own "\/" is among them; any other keeps its backslash.
_LETTERS = {
    f"\\{letter}": escape(char) for letter, char in zip("\\'\"/abfnrtv", "\\'\"/\a\b\f\n\r\t\v", strict=True)
}
_LETTERS["\\\n"] = ""
_DIGITS = {"x": 2, "u": 4, "U": 8}
_TRANSLATIONS = {char: escape(char) for char in '"' + CONTROLS} | _LETTERS
_DIFFERENT = re.compile("|".join(map(re.escape, _TRANSLATIONS)))
_SAME_IN_JSON = re.compile(r'(?:[^"\\\x00-\x1f]+|\\["\\nrt])*')


def _translate(text: str) -> str:
    same = _SAME_IN_JSON.match(text)
    if same and same.end() == len(text):
        return text
    return _DIFFERENT.sub(lambda found: _TRANSLATIONS[found[0]], text)


_QUOTED = Spelling(_translate, special='"' + CONTROLS, escapes="|".join(map(re.escape, _LETTERS)))


def scalar(word: str) -> str | None:
    """The JSON for a number, boolean or null in JSON's or Python's spelling."""
    if number := _JSON_NUMBER.fullmatch(word):
        readable = math.isfinite(float(word)) if number.lastindex else len(word) <= MAX_DIGITS
        return word if readable else None
    if _PYTHON_NUMBER.fullmatch(word):
        with suppress(SyntaxError, ValueError):
            value = ast.literal_eval(word)
            return repr(value) if isinstance(value, int | float) and math.isfinite(value) else None
    return _WORDS.get(word)


class Notation:
    """Reads one value. A method gives False if its text is broken or cut, and has then written all it read.

    `path` says where in the arguments a value is, for a subclass that consults the schema.
    """

    def __init__(
        self, reader: Reader, stops: tuple[str, ...] = (), delimiter: str = "", *, sets: bool = False
    ) -> None:
        self.reader, self.stops, self.delimiter, self._sets = reader, stops, delimiter, sets
        self.quotes = (*_QUOTES, delimiter, *(() if delimiter else _PREFIXED))
        self.value_start = 0
        """The mark where the current value begins, with the whitespace before it."""

    def value(self, write: Sink, path: Path = ()) -> Reading[bool]:
        marker = yield from self.reader.skip("{", *_LISTS, *self.quotes)
        if marker is None:
            return (yield from self.word(write, path))
        if marker == "{" or marker in _LISTS:
            is_object = marker == "{" and not (self.may_be_set(path) and (yield from self._is_set()))
            opener, closer = "{}" if is_object else "[]"
            write(opener)
            assign = (":",) if is_object else ()
            closed = yield from self.members(
                write, path, _LISTS.get(marker, "}"), assign, bool(self.delimiter)
            )
            write(closer * closed)
            return closed
        return (yield from self.string(write, marker, path))

    def may_be_set(self, path: Path) -> bool:
        """Whether braces may stand for a list here, as in `{'a', 'b'}`."""
        return self._sets

    def _is_set(self) -> Reading[bool]:
        """After an opening brace: whether a string or a number follows that is no key. Reads nothing."""
        reader = self.reader
        mark = reader.offset
        plain = Notation(reader, self.stops, self.delimiter)
        is_set = (
            not (yield from reader.skip_to("{", *_LISTS, *_PREFIXED))
            and (yield from plain.value(discard))
            and bool((yield from reader.skip_to(",", "}")))
        )
        reader.seek(mark)
        return is_set

    def members(
        self, write: Sink, path: Path, close: str, assign: tuple[str, ...], bare_keys: bool
    ) -> Reading[bool]:
        """Read what stands in a pair of brackets, and the closing one. A list has no `assign`."""
        reader = self.reader
        count, self.value_start = 0, reader.offset
        while not (yield from reader.skip(close)):
            if len(path) >= MAX_DEPTH or reader.over:
                return False
            separator = ", " if count else ""
            written: bool | None
            if not assign:
                write(separator)
                written = yield from self.value(write, (*path, count))
            elif (key := (yield from self._key(write, separator, assign, bare=bare_keys))) is None:
                return False
            else:
                written = yield from self.member(write, f"{separator}{dump(key)}: ", (*path, key))
            if written is False:
                return False
            count += bool(written)
            if (yield from reader.skip_to(",", close, *self.stops)) == ",":
                reader.take()
                self.value_start = reader.offset
            elif not (yield from reader.peek(close)):
                ended = yield from self.without_comma(path)
                if ended is not None:
                    return ended
        return True

    def member(self, write: Sink, key: str, path: Path) -> Reading[bool | None]:
        """Write a key, which is JSON text already, and read its value. `None` if both are left out."""
        write(key)
        return (yield from self.value(write, path))

    def without_comma(self, path: Path) -> Reading[bool | None]:
        """No comma or bracket follows a value. Gives what `members` should give, or `None` to read on."""
        yield from ()
        return False

    def word(self, write: Sink, path: Path) -> Reading[bool]:
        word, marker = yield from self.read_word()
        value = scalar(word.strip()) if marker in AFTER_VALUE else None
        write(value or self.broken(word))
        return bool(value)

    def read_word(self) -> Reading[tuple[str, str | None]]:
        """A value with no quotes or brackets, and the marker after it, left unread."""
        reader = self.reader
        mark = reader.offset
        marker = yield from reader.find(
            reader.lexicon.run((*AFTER_VALUE, self.delimiter, *self.stops)), discard
        )
        return reader.since(mark), marker

    def broken(self, text: str) -> str:
        """What to keep of text that has no translation. Cut arguments must stay the beginning of JSON."""
        return '"' + escape(text) if self.reader.cut and text else text

    def string(self, write: Sink, quote: str, path: Path) -> Reading[bool]:
        write('"')
        closed = yield from self.string_body(write, quote, path)
        write('"' * closed)
        return closed

    def _key(
        self, write: Sink, separator: str, assign: tuple[str, ...], *, bare: bool
    ) -> Reading[str | None]:
        """Read a key and the sign after it. `None` if it is broken."""
        reader = self.reader
        if quote := (yield from reader.match(*self.quotes)):
            pieces = ['"']
            closed = yield from self.string_body(pieces.append, quote, ())
            written = "".join(pieces) + '"' * closed
            key = load(written)
        else:
            word = yield from reader.word(
                _KEY_CHAR, _MAX_KEY, *assign, *AFTER_VALUE, self.delimiter, *self.stops
            )
            key, written = (word.strip() or None) if bare else scalar(word.strip()), self.broken(word)
        if isinstance(key, str) and (yield from reader.skip(*assign)):
            return key
        write(separator + written)
        return None

    def string_body(self, write: Sink, quote: str, path: Path) -> Reading[bool]:
        """Read a string from after its opening quote, and write it without its quotes."""
        reader = self.reader
        if quote in _PREFIXED:
            return (yield from (self._raw_body if quote[0] == "r" else self._f_body)(write, quote[1:]))
        while marker := (yield from reader.find(reader.lexicon.run((quote, "\\"), _QUOTED), write)):
            if reader.accept(marker) == quote:
                return True
            write((yield from self._escape()))
        return False

    def _f_body(self, write: Sink, quote: str) -> Reading[bool]:
        """An f-string is a string only if it has no field, since we don't know what `{item}` would be."""
        pieces: list[str] = []
        closed = yield from self.string_body(pieces.append, quote, ())
        text = "".join(pieces)
        plain = closed and "{" not in text.replace("{{", "") and "}" not in text.replace("}}", "")
        write(text.replace("{{", "{").replace("}}", "}") if plain else text)
        return plain

    def _raw_body(self, write: Sink, quote: str) -> Reading[bool]:
        """In an r-string a backslash stays, and still keeps the next character from ending the string."""
        reader = self.reader
        while marker := (yield from reader.find(reader.lexicon.run((quote, "\\"), RAW), write)):
            if reader.accept(marker) == quote:
                return True
            write(escape(marker + ((yield from reader.match("\\", quote[0])) or "")))
        return False

    def stray_backslash(self) -> None:
        """Is told of a backslash that starts no escape. It stands for itself, as in Python."""

    def _escape(self) -> Reading[str]:
        """Read what follows a backslash."""
        reader = self.reader
        letter = yield from reader.match(*(pair[1] for pair in _LETTERS), *_DIGITS)
        if letter is None:
            octal = yield from reader.word("[0-7]", 3)
            if not octal:
                self.stray_backslash()
            return escape(chr(int(octal, 8)) if octal else "\\")
        if letter not in _DIGITS:
            return _LETTERS[f"\\{letter}"]
        digits = yield from reader.word(HEX_DIGIT, _DIGITS[letter])
        if len(digits) < _DIGITS[letter] or int(digits, 16) > 0x10FFFF:
            self.stray_backslash()
            return escape(f"\\{letter}{digits}")
        return dump(chr(int(digits, 16)))[1:-1]
