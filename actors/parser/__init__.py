"""The state machine: no I/O, no async, and no model's name. Comments cite the rules of docs/parsing.md.

parser.py      `Parser`: drives the machine, and takes shortcuts past it
reader.py      the input; the only code that knows about chunks
blocks.py      the machine for a think block, an answer and calls
messages.py    the machine for turns made of messages
grammars/      the ways of writing a call
parts.py       text into events
calls.py       calls into events
"""

from thinkroute.actors.parser.fold import fold, parse
from thinkroute.actors.parser.machine import Phase
from thinkroute.actors.parser.parser import Parser

__all__ = ["Parser", "Phase", "fold", "parse"]
