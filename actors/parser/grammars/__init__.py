"""The call formats that dialects share. Each has one file, which reads it, writes it and describes it.

objects.py     `JsonCalls`
headed.py      `HeadedCalls`
tags.py        `TagCalls`
literal.py     `LiteralCalls`

The other files hold what these share. A grammar reads from the `Reader` and reports to `Calls`, and
touches nothing else.
"""

from typing import Any

from thinkroute.actors.parser.grammars.base import Grammar
from thinkroute.actors.parser.grammars.headed import HeadedGrammar, HeadedWriter
from thinkroute.actors.parser.grammars.literal import LiteralGrammar, LiteralWriter
from thinkroute.actors.parser.grammars.objects import ObjectGrammar, ObjectWriter
from thinkroute.actors.parser.grammars.tags import TagGrammar, TagWriter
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
