"""Dialects: how each model family frames its output, and how a model's is found.

`catalog` and `families` hold the built-in ones as data. `detect` finds a chat template's by proving
them on it, and `derivation` makes a new one where none passes. This package may use the parser and
load a tokenizer, but it knows nothing of streams.
"""

from thinkroute.actors.dialects.detect import detect_dialect
from thinkroute.actors.dialects.loading import load_tokenizer
from thinkroute.actors.dialects.names import aliases_of, dialect_names, get_dialect

__all__ = ["aliases_of", "detect_dialect", "dialect_names", "get_dialect", "load_tokenizer"]
