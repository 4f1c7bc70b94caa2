"""The call grammars that dialects share. Each reads one kind of `Dialect.calls`."""

from typing import Any

from thinkroute.actors.parser.grammars.base import Grammar
from thinkroute.actors.parser.grammars.headed import HeadedGrammar
from thinkroute.actors.parser.grammars.literal import LiteralGrammar
from thinkroute.actors.parser.grammars.objects import ObjectGrammar
from thinkroute.actors.parser.grammars.tags import TagGrammar
from thinkroute.schemas import HeadedCalls, JsonCalls, LiteralCalls, TagCalls

GRAMMARS: dict[type, type[Grammar[Any]]] = {
    JsonCalls: ObjectGrammar,
    HeadedCalls: HeadedGrammar,
    TagCalls: TagGrammar,
    LiteralCalls: LiteralGrammar,
}
