"""The order of the tokens in a well-formed call, and the one step that reads by it.

A step reads from one value to the next. It changes nothing but the reader's position, and only lists the
repairs that it needed. So the reader of a raw value can try a step at a tag, and go back if that was text.
"""

from collections.abc import Mapping

from msgspec import Struct

from thinkroute.actors.parser.grammars.tags.lexer import Token, TokenKind
from thinkroute.actors.parser.grammars.tags.place import Place, TagState
from thinkroute.actors.parser.grammars.tags.recovery import recover
from thinkroute.actors.parser.reader import Reading
from thinkroute.schemas import Repair

TRANSITIONS: Mapping[TagState, Mapping[TokenKind, TagState]] = {
    "after_name": {"key": "after_key", "call_close": "closed"},
    "after_key": {"value_open": "in_value"},
    "in_value": {"value_close": "after_value"},
    # Rule 19: a turn that stops after a whole value needs no more closers.
    "after_value": {"key": "after_key", "call_close": "closed", "stop": "closed"},
    "in_child": {"value_close": "after_child"},
    "after_child": {"key": "after_key", "element_close": "closed"},
}
_BETWEEN_VALUES = ("after_value", "after_child")
_MAX_REPAIRS = 4  # in one step. A limit keeps the work linear where a value is full of closing tags.


class TagStep(Struct, gc=False):
    state: TagState
    """`broken` if the token fits neither the table nor a repair."""
    token: Token
    """The last that was read."""
    repairs: tuple[Repair, ...] = ()


def step(state: TagState, token: Token, place: Place) -> Reading[TagStep]:
    """Take this token and read on, up to a key, the start of a value, or the end of a call or element."""
    repairs: tuple[Repair, ...] = ()
    while True:
        kind, used = token.kind, True
        if kind not in TRANSITIONS[state]:
            row = (yield from recover(state, token, place)) if len(repairs) < _MAX_REPAIRS else None
            if row is None:
                return TagStep("broken", token, repairs)
            repairs += (row.name,)
            if row.insert is None:
                token = yield from place.token(state)
                continue
            kind, used = row.insert, row.skip
        state = TRANSITIONS[state][kind]
        if state not in _BETWEEN_VALUES:
            if not used:
                place.reader.seek(token.start)
            return TagStep(state, token, repairs)
        if used:
            token = yield from place.token(state)
