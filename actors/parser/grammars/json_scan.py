"""Passes JSON text through as it arrives, and finds where it ends. Whether it is valid is checked later."""

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.json_text import CONTROLS, escape
from thinkroute.actors.parser.lexicon import Spelling
from thinkroute.actors.parser.reader import Reader, Reading, Sink
from thinkroute.schemas import Markers

HEX_DIGIT = "[0-9a-fA-F]"

_BRACKETS = {"{": Markers("{", "}"), "[": Markers("[", "]")}
_IN_STRING = ('"', "\\", *CONTROLS)
_ESCAPE_LETTERS = tuple('"\\/bfnrt')
_ESCAPED = Spelling(escapes=rf'\\["\\/bfnrt]|\\u{HEX_DIGIT}{{4}}')
_AFTER_STRING = ',:}]"'


def read_value(reader: Reader, write: Sink, stops: tuple[str, ...], calls: Calls) -> Reading[bool]:
    """Read one value. False if the stream's end, or one of `stops` outside a string, came before its end."""
    first = yield from reader.peek('"', "{", "[", *stops)
    if first == '"':
        write(reader.accept(first))
        return (yield from _read_string(reader, write, calls))
    if first not in _BRACKETS:
        return (yield from reader.find(reader.lexicon.run((",", "}", *stops)), write)) in (",", "}")
    brackets, depth = _BRACKETS[first], 0
    run = reader.lexicon.run(('"', brackets.open, brackets.close, *stops))
    while (marker := (yield from reader.find(run, write))) and marker not in stops:
        write(reader.accept(marker))
        if marker != '"':
            depth += 1 if marker == brackets.open else -1
            if not depth:
                return True
        elif (yield from _read_string(reader, write, calls)):
            following = yield from reader.next_char()
            if following.isspace():
                write((yield from reader.spaces()))
                following = yield from reader.next_char()
            if following not in _AFTER_STRING:
                # A stray quote has turned the strings inside out. Trusting them
                # any further would hide the call's closer, and the next call.
                return (yield from swallow(reader, write, stops, brackets, depth))
    return False


def _read_string(reader: Reader, write: Sink, calls: Calls) -> Reading[bool]:
    """Read the rest of a string, with its closing quote. False if the stream ends first."""
    run = reader.lexicon.run(_IN_STRING, _ESCAPED)
    while marker := (yield from reader.find(run, write)):
        reader.accept(marker)
        if marker == '"':
            write(marker)
            return True
        if marker == "\\":
            write((yield from _read_escape(reader, calls)))
        else:
            write(escape(marker) if calls.repair("control_character") else marker)
    return False


def _read_escape(reader: Reader, calls: Calls) -> Reading[str]:
    """Read what follows a backslash. One that starts no escape stands for itself (rule 22)."""
    letter = (yield from reader.match(*_ESCAPE_LETTERS, "u", "'")) or ""
    if letter == "u":
        letter += yield from reader.word(HEX_DIGIT, 4)
    # A backslash before an apostrophe has two readings, since Python would drop it. So it stays an error.
    as_written = letter in _ESCAPE_LETTERS or len(letter) == len("u0000") or letter == "'" or reader.over
    if as_written or not calls.repair("stray_backslash"):
        return "\\" + letter
    calls.stray_backslash()
    return "\\\\" + letter


def swallow(
    reader: Reader, write: Sink, stops: tuple[str, ...], brackets: Markers, depth: int = 1
) -> Reading[bool]:
    """Pass broken text on until its brackets balance (True), or up to one of `stops` or the end."""
    run = reader.lexicon.run((brackets.open, brackets.close, *stops))
    while (marker := (yield from reader.find(run, write))) and marker not in stops:
        write(reader.accept(marker))
        depth += 1 if marker == brackets.open else -1
        if not depth:
            return True
    return False
