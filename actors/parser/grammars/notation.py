"""Translates values in a notation like Python's into JSON text, as they arrive."""

import ast
import math
import re
from contextlib import suppress

from thinkroute.actors.parser.json_text import CONTROLS, MAX_DEPTH, MAX_DIGITS, RAW, dump, escape
from thinkroute.actors.parser.lexicon import Spelling
from thinkroute.actors.parser.reader import Reader, Reading, Sink

_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(
    r"[+-]?(?:0[xX][0-9a-fA-F_]{1,99}|0[oO][0-7_]{1,99}|0[bB][01_]{1,99}|[0-9_.]{1,99}(?:[eE][+-]?[0-9]{1,9})?)"
)
_QUOTES = ('"', "'", '"""', "'''")
_LISTS = {"[": "]", "(": ")"}
_AFTER_VALUE = (",", "}", "]", ")")
_MAX_KEY = 1024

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
    """Each method gives False if its text is broken or cut. All that it has read has then been written."""

    def __init__(self, reader: Reader, write: Sink, stops: tuple[str, ...] = (), delimiter: str = "") -> None:
        self._reader, self._write, self._stops, self._delimiter = reader, write, stops, delimiter

    def members(self, close: str, assign: str, *, bare_keys: bool, depth: int = 1) -> Reading[bool]:
        """Read an object or a list, from after its opening bracket. A list has no `assign`."""
        reader, write = self._reader, self._write
        write("{" if assign else "[")
        separator = ""
        while not (yield from reader.skip(close)):
            if depth > MAX_DEPTH or reader.over:
                return False
            write(separator)
            if assign and not (yield from self._key(assign, bare=bare_keys)):
                return False
            if not (yield from self.value(depth)):
                return False
            if not (yield from reader.skip(",")) and not (yield from reader.peek(close)):
                return False
            separator = ", "
        write("}" if assign else "]")
        return True

    def value(self, depth: int = 0) -> Reading[bool]:
        reader = self._reader
        marker = yield from reader.skip("{", *_LISTS, *_QUOTES, self._delimiter)
        if marker is None:
            return (yield from self._word())
        if marker == "{":
            return (yield from self.members("}", ":", bare_keys=bool(self._delimiter), depth=depth + 1))
        if marker in _LISTS:
            return (yield from self.members(_LISTS[marker], "", bare_keys=False, depth=depth + 1))
        return (yield from self._string(marker))

    def _key(self, assign: str, *, bare: bool) -> Reading[bool]:
        reader = self._reader
        if quote := (yield from reader.match(*_QUOTES, self._delimiter)):
            if not (yield from self._string(quote)):
                return False
        else:
            ends = (assign, *_AFTER_VALUE, self._delimiter, *self._stops)
            word = yield from reader.word(_MAX_KEY, *ends, allowed=lambda word: word[-1] not in "\n\"'([{")
            key = word.strip() if bare else scalar(word.strip())
            if not key or not (yield from reader.peek(assign)):
                self._write_broken(word)
                return False
            self._write(dump(key))
        if found := (yield from reader.skip(assign)):
            self._write(": ")
        return bool(found)

    def _word(self) -> Reading[bool]:
        reader, delimiter = self._reader, self._delimiter
        pieces: list[str] = []
        marker = yield from reader.find(
            reader.lexicon.run((*_AFTER_VALUE, delimiter, *self._stops)), pieces.append
        )
        value = scalar("".join(pieces).strip())
        if value and marker in _AFTER_VALUE:
            self._write(value)
            return True
        if delimiter and pieces:
            # Rule 22: a string that lacks its opening delimiter. If a value doesn't
            # end at this one, it opens a later string, and the word is just broken.
            marker = yield from reader.find(reader.lexicon.run((delimiter, *self._stops)), pieces.append)
            if marker == delimiter:
                closer = reader.accept(marker) + (yield from reader.spaces())
                if (yield from reader.peek(*_AFTER_VALUE)):
                    self._write(dump("".join(pieces)))
                    return True
                pieces.append(closer)
        self._write_broken("".join(pieces))
        return False

    def _write_broken(self, text: str) -> None:
        """Keep text that has no translation. Cut arguments must stay the beginning of a JSON text."""
        self._write('"' + escape(text) if self._reader.cut and text else text)

    def _string(self, quote: str) -> Reading[bool]:
        self._write('"')
        if closed := (yield from self._raw() if quote == self._delimiter else self._quoted(quote)):
            self._write('"')
        return closed

    def _raw(self) -> Reading[bool]:
        reader = self._reader
        while marker := (yield from reader.find(reader.lexicon.run((self._delimiter,), RAW), self._write)):
            read = reader.accept(marker) + (yield from reader.spaces())
            if (yield from reader.peek(*_AFTER_VALUE, ":", *self._stops)) or reader.over:
                return True
            self._write(escape(read))  # rule 20
        return False

    def _quoted(self, quote: str) -> Reading[bool]:
        reader = self._reader
        while marker := (yield from reader.find(reader.lexicon.run((quote, "\\"), _QUOTED), self._write)):
            if reader.accept(marker) == quote:
                return True
            self._write((yield from self._escape()))
        return False

    def _escape(self) -> Reading[str]:
        """Read what follows a backslash."""
        reader = self._reader
        letter = yield from reader.match(*(pair[1] for pair in _LETTERS), *_DIGITS)
        if letter is None:
            octal = yield from reader.word(3, allowed=lambda word: word[-1] in "01234567")
            return escape(chr(int(octal, 8)) if octal else "\\")
        if letter not in _DIGITS:
            return _LETTERS[f"\\{letter}"]
        digits = yield from reader.word(
            _DIGITS[letter], allowed=lambda word: word[-1] in "0123456789abcdefABCDEF"
        )
        if len(digits) < _DIGITS[letter] or int(digits, 16) > 0x10FFFF:
            return escape(f"\\{letter}{digits}")
        return dump(chr(int(digits, 16)))[1:-1]
