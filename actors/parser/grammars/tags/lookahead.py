"""Lists the tags in the rest of a turn, as the signs that an `Outline` is made of."""

from collections.abc import Collection

from thinkroute.actors.parser.calls import Calls
from thinkroute.actors.parser.grammars.tags.lexer import OPENS_VALUE, Lexer, TokenKind
from thinkroute.actors.parser.outline import QUOTING, Sign
from thinkroute.actors.parser.reader import Reader, Reading, discard

_NO_MARKUP = ("text", "other_close", "start_tag")


def read_signs(lexer: Lexer, reader: Reader, calls: Calls) -> Reading[list[tuple[int, Sign]]]:
    """Read to the end of the turn."""
    signs: list[tuple[int, Sign]] = []
    run = reader.lexicon.run(lexer.tags.own)
    keys: Collection[str] = ()  # of the last call that began, so that its misspelt keys count
    last: TokenKind = "call_close"
    while True:
        token = yield from lexer.token(keys if last in ("call_open", "value_close") else ())
        after_call = token.kind == "text" and last in ("call_close", "block_close")
        if after_call:
            token = (yield from lexer.call_without_opener()) or token
        kind = token.kind
        if last == "value_close" and kind in _NO_MARKUP:
            signs[-1] = signs[-1][0], "inner_close"
        if kind in ("stop", "cut"):
            return signs
        if kind == "call_open" and token.name:
            keys = calls.schema_of(token.name).keys
            signs.append((token.start, "call"))
        elif kind == "value_close":
            signs.append((token.start, "close"))
        elif after_call and (yield from reader.peek(*QUOTING)):
            signs.append((token.start, "quoted"))
        elif kind not in OPENS_VALUE:
            signs.append((token.start, "other"))
        elif not (kind == "value_open" and last in ("key", "misspelt_key")):  # Those two open one value.
            signs.append((token.start, "open"))
        if kind == "text":
            reader.take()
            yield from reader.find(run, discard)
        last = kind
