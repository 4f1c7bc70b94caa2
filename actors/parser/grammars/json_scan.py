"""Passes JSON text through as it arrives, and finds where it ends. Whether it is valid is checked later."""

from thinkroute.actors.parser.json_text import CONTROLS, escape
from thinkroute.actors.parser.lexicon import Spelling
from thinkroute.actors.parser.reader import Reader, Reading, Sink
from thinkroute.schemas import Markers

_BRACKETS = {"{": Markers("{", "}"), "[": Markers("[", "]")}
_IN_STRING = ('"', "\\", *CONTROLS)
_ESCAPED = Spelling(escapes=r'\\["\\/bfnrtu]')
_AFTER_STRING = ',:}]"'


def read_value(reader: Reader, write: Sink, stops: tuple[str, ...]) -> Reading[bool]:
    """Read one value. False if the stream's end, or one of `stops` outside a string, came before its end."""
    first = yield from reader.peek('"', *_BRACKETS, *stops)
    if first == '"':
        write(reader.accept(first))
        return (yield from read_string(reader, write))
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
        elif (yield from read_string(reader, write)):
            if space := (yield from reader.spaces()):
                write(space)
            if (yield from reader.next_char()) not in _AFTER_STRING:
                # A stray quote has turned the strings inside out. Trusting them
                # any further would hide the call's closer, and the next call.
                return (yield from swallow(reader, write, stops, brackets, depth))
    return False


def read_string(reader: Reader, write: Sink) -> Reading[bool]:
    """Read the rest of a string, with its closing quote. False if the stream ends first."""
    run = reader.lexicon.run(_IN_STRING, _ESCAPED)
    while marker := (yield from reader.find(run, write)):
        reader.accept(marker)
        if marker == '"':
            write(marker)
            return True
        if marker == "\\":
            write(marker + ((yield from reader.match('"', "\\")) or ""))
        else:
            write(escape(marker))  # rule 22
    return False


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
