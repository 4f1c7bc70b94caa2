"""The repairs of a tagged call (rule 22). Each is a row that inserts a token, skips one, or does both.

The machine asks only when a token doesn't fit, and a row is applied only if it is the one that the declared
tools allow. With `repairs=False` the table is empty.
"""

from collections.abc import Callable
from typing import NamedTuple

from thinkroute.actors.parser.grammars.tags.lexer import Token, TokenKind
from thinkroute.actors.parser.grammars.tags.place import Place, TagState
from thinkroute.actors.parser.reader import Reading
from thinkroute.schemas import Repair


class Row(NamedTuple):
    name: Repair
    states: tuple[TagState, ...]
    found: tuple[TokenKind, ...]
    allowed: Callable[[Token, Place], Reading[bool]]
    """It may read ahead."""
    insert: TokenKind | None = None
    skip: bool = False


def _always(token: Token, place: Place) -> Reading[bool]:
    yield from ()
    return True


def _key_is_awaited(token: Token, place: Place) -> Reading[bool]:
    yield from ()
    return place.awaits(token.name)


def _last_key_is_declared(token: Token, place: Place) -> Reading[bool]:
    yield from ()
    return place.key.name in place.scope.declared


def _nothing_is_left_over(token: Token, place: Place) -> Reading[bool]:
    return not (yield from place.grammar.outline(token.start)).has_leftover(token.start)


def _repeats_the_key(token: Token, place: Place) -> Reading[bool]:
    item, types = place.spec.item, place.schema.types((*place.scope.path, token.name))
    if item and (token.name == item or "object" in types):
        return False  # It may be a child with its parent's key.
    return not (yield from place.grammar.value_goes_on(token.start))


def _begins_next_argument(token: Token, place: Place) -> Reading[bool]:
    opener = place.spec.value.open
    if not (place.awaits(token.name) and place.key_stands_right):
        return False
    if opener and not (yield from place.reader.skip(opener)):
        return False
    return not (yield from place.grammar.value_goes_on(token.start))


def _ends_the_call(token: Token, place: Place) -> Reading[bool]:
    """The turn's end or a declared tool's call follows. Or it starts a line, and no value's closer comes."""
    following = yield from place.lexer.token()
    if following.kind == "block_close":
        following = yield from place.lexer.token()
    is_last = following.kind == "stop" or (following.kind == "call_open" and _is_tool(following, place))
    if not (is_last or place.starts_line):
        return False
    outline = yield from place.grammar.outline(token.start)
    return not outline.value_goes_on(token.start) and (is_last or outline.last_closer < token.start)


def _repeats_the_closer(token: Token, place: Place) -> Reading[bool]:
    yield from ()
    gap = place.reader.since(place.tag_end)[: token.start - place.tag_end]
    return token.name in ("", place.key.name) and gap in ("", "\n", place.spec.layout.after_value)


def _only_closers_follow(token: Token, place: Place) -> Reading[bool]:
    following = yield from place.lexer.token()
    closes = following.kind in ("other_close", "call_close", "block_close")
    return closes and (yield from _nothing_is_left_over(token, place))


def _repeats_the_name(token: Token, place: Place) -> Reading[bool]:
    yield from ()
    return token.name == place.calls.name


def _begins_next_call(token: Token, place: Place) -> Reading[bool]:
    is_repeat = token.name == place.calls.name and not place.scope.seen
    return _is_tool(token, place) and not is_repeat and (yield from _nothing_is_left_over(token, place))


def _is_tool(token: Token, place: Place) -> bool:
    return token.name in place.calls.tools


_BEFORE_KEY: tuple[TagState, ...] = ("after_name", "after_value")

ROWS = (
    Row("misspelt_key", (*_BEFORE_KEY, "after_child"), ("misspelt_key",), _key_is_awaited, "key", skip=True),
    Row("missing_marker", ("after_key",), ("text",), _last_key_is_declared, "value_open"),
    Row("doubled_marker", ("after_key",), ("key",), _repeats_the_key, skip=True),
    Row("doubled_marker", ("after_name",), ("call_open",), _repeats_the_name, skip=True),
    Row("unclosed_value", ("in_value",), ("key",), _begins_next_argument, "value_close"),
    Row("unclosed_value", ("in_value",), ("call_close", "block_close"), _ends_the_call, "value_close"),
    Row("unclosed_call", _BEFORE_KEY, ("block_close",), _nothing_is_left_over, "call_close"),
    Row("unclosed_call", _BEFORE_KEY, ("call_open",), _begins_next_call, "call_close"),
    Row("spare_closer", ("after_value",), ("value_close",), _repeats_the_closer, skip=True),
    Row("stray_tag", ("after_name",), ("value_close", "other_close"), _always, skip=True),
    Row("stray_tag", ("after_value",), ("other_close",), _only_closers_follow, skip=True),
)


def recover(state: TagState, token: Token, place: Place) -> Reading[Row | None]:
    """The one row that allows this token in this state, if there is exactly one."""
    allowing = []
    mark = place.reader.offset
    for row in ROWS if place.calls.repairs else ():
        if state in row.states and token.kind in row.found:
            if (yield from row.allowed(token, place)):
                allowing.append(row)
            place.reader.seek(mark)
    return allowing[0] if len(allowing) == 1 else None
