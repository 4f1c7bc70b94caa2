"""Where the reading of one tagged call stands, and what that call has had so far."""

from typing import Literal, TypeAlias

from thinkroute.actors.parser.grammars.base import RawGrammar
from thinkroute.actors.parser.grammars.tags.lexer import Lexer, Token
from thinkroute.actors.parser.lexicon import is_special
from thinkroute.actors.parser.reader import Reading
from thinkroute.actors.parser.tools import Path
from thinkroute.schemas import Repair, TagCalls

TagState: TypeAlias = Literal[
    "after_name", "after_key", "in_value", "after_value", "in_child", "after_child", "closed", "broken"
]
"""A *child* is a value inside another, where values nest."""


class Scope:
    """The call, or a value that holds others, with the keys that it may have and has had."""

    __slots__ = ("declared", "key", "path", "seen")

    def __init__(self, declared: set[str], key: str | None = None, path: Path = ()) -> None:
        self.declared, self.key, self.path = declared, key, path
        self.seen: set[str] = set()


class Place:
    def __init__(self, grammar: RawGrammar[TagCalls], lexer: Lexer) -> None:
        self.grammar, self.lexer = grammar, lexer
        self.spec, self.reader, self.calls = grammar.spec, grammar.reader, grammar.calls
        self.schema = grammar.calls.schema
        self.scope = Scope(self.schema.keys)
        self.key = Token("key", 0)
        """The last one."""
        self.newlines = 0
        """So many are framing between a value and the next tag, if its closer is missing."""
        # Of the tag in a value that a step is being tried at.
        self.starts_line = False
        self.tag_end = 0
        # What the call as a whole is judged by.
        self.repairs: set[Repair] = set()
        self.has_text = False
        """It has a value that could be a file."""
        self.holds_tags = False
        self.holds_unpaired = False
        self.passed_keys: set[str] = set()
        """Keys that it still lacked, and that were taken for a value's text."""
        self.ends_in_example = False
        """A value ended in the middle of a call that it shows, so it may not have ended at all."""

    def token(self, state: TagState) -> Reading[Token]:
        if state == "after_key":
            return self.lexer.value_opener(self.key)
        return self.lexer.token(self.scope.declared, self.scope.key)

    def awaits(self, key: str) -> bool:
        """Whether the schema has this key here, and it can still come."""
        return key in self.scope.declared and (key == self.spec.item or key not in self.scope.seen)

    @property
    def key_stands_right(self) -> bool:
        """A file may well hold plain XML, so that counts only at a line's start, in a format of lines."""
        spec = self.spec
        gap = spec.layout.after_value
        anywhere = not gap or (not gap.strip("\n") and (is_special(spec.key.open) or bool(spec.value.open)))
        return anywhere or self.starts_line

    @property
    def guessed_an_end(self) -> bool:
        return not self.repairs.isdisjoint(("unclosed_value", "unclosed_call", "spare_closer"))

    def has_two_readings(self) -> bool:
        """Having read the whole call: whether it could as well have been meant in another way."""
        schema, seen = self.schema, self.scope.seen
        # A value holds the format's tags, and the end of a value was guessed too.
        if self.holds_tags and self.guessed_an_end:
            return True
        # After any guess, the keys must be the tool's. A wrong guess loses a key or makes one up.
        guessed = self.repairs or self.holds_unpaired
        if guessed and not (schema.required <= seen and (not schema.keys or seen <= schema.known_keys)):
            return True
        return not self.passed_keys <= seen
