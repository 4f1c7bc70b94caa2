"""The call formats that dialects share. Each is read, written and described in one file or folder.

objects.py     `JsonCalls`
headed.py      `HeadedCalls`
tags/          `TagCalls`
literal.py     `LiteralCalls`

The other files hold what these share. A grammar reads from the `Reader` and reports to `Calls`, and
touches nothing else.
"""

from typing import Any

from thinkroute.actors.parser.grammars.base import Grammar
from thinkroute.actors.parser.grammars.headed import HeadedGrammar, HeadedWriter
from thinkroute.actors.parser.grammars.literal import LiteralGrammar, LiteralWriter
from thinkroute.actors.parser.grammars.objects import ObjectGrammar, ObjectWriter
from thinkroute.actors.parser.grammars.tags.grammar import TagGrammar
from thinkroute.actors.parser.grammars.tags.writer import TagWriter
from thinkroute.actors.parser.grammars.writer import CallWriter
from thinkroute.schemas import HeadedCalls, JsonCalls, LiteralCalls, TagCalls, dialect

GRAMMARS: dict[type, type[Grammar[Any]]] = {
    JsonCalls: ObjectGrammar,
    HeadedCalls: HeadedGrammar,
    TagCalls: TagGrammar,
    LiteralCalls: LiteralGrammar,
}
_WRITERS: dict[type, type[CallWriter[Any]]] = {
    JsonCalls: ObjectWriter,
    HeadedCalls: HeadedWriter,
    TagCalls: TagWriter,
    LiteralCalls: LiteralWriter,
}


def writer_of(spec: dialect.CallSpec) -> CallWriter[Any]:
    return _WRITERS[type(spec)](spec)
