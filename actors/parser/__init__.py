"""The state machine: no I/O, no async, and no model's name. Comments cite the rules of docs/parsing.md.

parser.py      `Parser`, which drives the machine
fastpath.py    the shortcut that plain tokens take past the machine
reader.py      the input; the only code that knows about chunks
blocks.py      the machine for a think block, an answer and calls
messages.py    the machine for turns made of messages, and their writer
forms.py       the forms in which one dialect's calls may come
grammars/      the call formats, each read and written in one place
outline.py     the markup in the rest of a turn, which shows where a raw value ends
parts.py       text into events
reasoning.py   when reasoning is emitted, held or given as the answer
calls.py       calls into events
writing.py     text in a dialect's format, for when we write in the model's place

Each piece of state has one owner, and changes only through that owner's methods.
"""

from thinkroute.actors.parser.fold import fold, parse
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.parser import Parser

__all__ = ["Parser", "Phase", "fold", "parse"]
