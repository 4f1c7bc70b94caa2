"""Calls with one tag per argument: `<function=f><parameter=city>Oslo</parameter></function>`.

lexer.py       text into tokens, well spelt or not
machine.py     the strict order of those tokens, as a table
recovery.py    the repairs, as rows that insert, skip or replace one token
raw.py         a value's text, in which a tag may be markup or only text
nested.py      values that hold other values
lookahead.py   the tags in the rest of the turn, for `Outline`
grammar.py     drives all these, and writes the arguments as JSON
writer.py      the other direction
"""
